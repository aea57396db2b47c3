"""How an array is described to TMA."""

import struct
from typing import Any, NamedTuple

BYTES, LINE = 128, 128  # of a description, and of a row of a box
MOST_AXES = 5


class TensorMap(NamedTuple):
    """TMA moves boxes whose rows are 128 swizzled bytes of the last axis. Outside it reads 0.

    A box's rows follow the axis before the last. With `windows` the map is for im2col, and the axes
    are the batch, the spatial ones and the channels: then the rows follow all the windows' places,
    across the edges of the image and into the next sample.
    """

    size: int  # of an element
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, and multiples of 16, of all axes but the last
    box_rows: int
    offset: int = 0  # in bytes
    windows: tuple[tuple[int, int, int], ...] = ()  # each one's first place, its count and its step
    rounds: bool = False  # whether a load rounds float32 to TF32
    group: int = 1  # With more, a box's rows carry into the next axis after so many.

    def within(self, length: int | None) -> "TensorMap":
        """For an array of only so many bytes, if given. It is shorter along its slowest axis."""
        if length is None:
            return self
        shape = list(self.shape)
        axes = range(len(self.strides))
        slowest = max(axes, key=lambda axis: self.strides[axis] if shape[axis] > 1 else 0)
        shape[slowest] = min(shape[slowest], max(length // self.strides[slowest], 1))
        return self._replace(shape=tuple(shape))

    def for_cpu(self, pointer: int) -> bytes:
        """In the order of `native.layout.TensorMap`, whose axes start with the fastest."""
        missing = MOST_AXES - len(self.shape)
        strides = *self.strides[::-1], *[0] * missing
        shape = *self.shape[::-1], *[1] * missing
        windows = *self.windows[::-1], *[(0, 1, 1)] * (MOST_AXES - 2 - len(self.windows))
        of_windows = sum(zip(*windows, strict=True), ())
        numbers = self.size, self.box_rows, self.rounds, self.group, *shape, *of_windows
        return struct.pack("<5Q9I9i", pointer + self.offset, *strides, *numbers).ljust(BYTES, b"\0")

    def for_gpu(self, api: Any, pointer: int) -> tuple[Any, Any]:
        """The driver's status and description. `api` is that of cuda-bindings."""
        type = "TFLOAT32" if self.rounds else f"UINT{8 * self.size}"
        array = (
            getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{type}"),
            api.cuuint32_t(len(self.shape)),
            pointer + self.offset,
            [api.cuuint64_t(x) for x in self.shape[::-1]],
            [api.cuuint64_t(x) for x in self.strides[::-1]],
        )
        modes = (
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        rows = [self.group, self.box_rows // self.group] if self.group > 1 else [self.box_rows]
        box = [api.cuuint32_t(x) for x in (LINE // self.size, *rows)]
        if not self.windows:
            ones = [api.cuuint32_t(1)] * len(self.shape)
            return api.cuTensorMapEncodeTiled(*array, box + ones[len(box) :], ones, *modes)
        lower, upper, steps = [], [], []
        for (first, count, step), size in zip(self.windows[::-1], self.shape[-2:0:-1], strict=True):
            lower.append(first)
            upper.append(first + (count - 1) * step - (size - 1))  # from the image's last place
            steps.append(step)
        steps = [api.cuuint32_t(x) for x in (1, *steps, 1)]
        return api.cuTensorMapEncodeIm2col(*array, lower, upper, *box, steps, *modes)
