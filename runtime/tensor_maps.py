"""How a batch of matrices is described to Hopper's copy engine (TMA)."""

import struct
from typing import Any, NamedTuple

BYTES, LINE = 128, 128  # of a description, and of a row of a box


class TensorMap(NamedTuple):
    """The engine moves boxes whose rows are 128 swizzled bytes, with zeros past the edges."""

    size: int  # of an element
    shape: tuple[int, int, int]  # batch, rows and columns
    strides: tuple[int, int]  # in bytes, and multiples of 16
    box_rows: int
    offset: int = 0  # in bytes

    def within(self, length: int | None) -> "TensorMap":
        """For an array of only so many bytes, if given. It is shorter along its slowest axis."""
        if length is None:
            return self
        batch, rows, columns = self.shape
        if rows == 1 or batch > 1 and self.strides[0] > self.strides[1]:
            return self._replace(shape=(min(batch, length // self.strides[0]), rows, columns))
        return self._replace(shape=(batch, min(rows, length // self.strides[1]), columns))

    def for_cpu(self, pointer: int) -> bytes:
        """In the order of `native.layout.TensorMap`."""
        batch, rows, columns = self.shape
        fields = pointer + self.offset, *self.strides, columns * self.size, batch, rows
        return struct.pack("<8Q", *fields, self.size, self.box_rows).ljust(BYTES, b"\0")

    def for_gpu(self, api: Any, pointer: int) -> tuple[Any, Any]:
        """The driver's status and description. `api` is that of cuda-bindings."""
        return api.cuTensorMapEncodeTiled(
            getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * self.size}"),
            api.cuuint32_t(3),
            pointer + self.offset,
            [api.cuuint64_t(x) for x in self.shape[::-1]],
            [api.cuuint64_t(x) for x in self.strides[::-1]],
            [api.cuuint32_t(x) for x in (LINE // self.size, self.box_rows, 1)],
            [api.cuuint32_t(1)] * 3,
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
