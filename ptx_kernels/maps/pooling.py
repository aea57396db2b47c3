"""Max, average and adaptive pooling, with PyTorch's arguments and rules."""

from dataclasses import dataclass
from typing import Any

from ...runtime import Device
from ..launching import PTX_TYPES, Arguments, Launches, ceil_div, load_builtin
from .layouts import Maps, Pair, Shape, check_size, pair


@dataclass(frozen=True)
class Pooling:
    largest: bool
    window: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    ceil_mode: bool = False
    counts_padding: bool = False
    divisor: int = 0
    adaptive: tuple[int | None, ...] = ()  # the result's size, where None keeps the input's

    @classmethod
    def sliding(
        cls, largest: bool, kernel_size: Any, stride: Any, padding: Any, dilation: Any, *more: Any
    ) -> "Pooling":
        window = pair("kernel_size", kernel_size, 1)
        is_default = stride is None or isinstance(stride, tuple | list) and not stride
        stride = window if is_default else pair("stride", stride, 1)
        padding, dilation = pair("padding", padding, 0), pair("dilation", dilation, 1)
        if any(2 * pad > size for pad, size in zip(padding, window, strict=True)):
            raise ValueError(f"the padding {padding} is more than half of the window {window}")
        return cls(largest, window, stride, padding, dilation, *more)

    @classmethod
    def to_size(cls, largest: bool, output_size: Any) -> "Pooling":
        sizes = list(output_size) if hasattr(output_size, "__len__") else [output_size]
        pair("output_size", [1 if x is None else x for x in sizes], 1)
        return cls(largest, adaptive=tuple(x and int(x) for x in (sizes[0], sizes[-1])))

    def result_shape(self, shape: Shape) -> Shape:
        rows, columns = (self._results(shape[2 + axis], axis) for axis in (0, 1))
        if min(rows, columns, *shape[2:]) < 1:
            raise ValueError(f"the window {self.window} does not fit in maps of {shape[2:]}")
        return *shape[:2], rows, columns

    def _results(self, size: int, axis: int) -> int:
        if self.adaptive:
            return self.adaptive[axis] or size
        stride, pad = self.stride[axis], self.padding[axis]
        room = size + 2 * pad - self.dilation[axis] * (self.window[axis] - 1) - 1
        count = (ceil_div(room, stride) if self.ceil_mode else room // stride) + 1
        # A last window must start before the padding does.
        return count - (self.ceil_mode and (count - 1) * stride >= size + pad)


def add_pooling(launches: Launches, pooling: Pooling, x: Maps, out: Maps) -> None:
    """Both have the same layout and type."""
    for maps in (x, out):
        check_size("the batch", maps.shape)
    values = {"largest": pooling.largest, "adaptive": bool(pooling.adaptive)}
    size = out.array.size
    launches.add(
        load_builtin(x.array.device, "maps/pool", stored=PTX_TYPES[x.array.dtype], **values),
        *(x.array, out.array, size, x.shape[1] if x.channels_last else 1),
        *(*x.shape[2:], *out.shape[2:], *pooling.window, *pooling.stride, *pooling.padding),
        *(*pooling.dilation, int(pooling.counts_padding), pooling.divisor),
        grid=ceil_div(size, 128),
        block=128,
    )


def _pool(pooling: Pooling, x: Any, device: str | Device | None) -> Any:
    arguments, launches = Arguments(device, x), Launches()
    x = arguments.floats("x", x)
    if x.ndim not in (3, 4):
        raise ValueError(f"x must have shape ([images,] channels, height, width), not {x.shape}")
    maps = Maps(x.reshape((1, *x.shape)[-4:]))
    out = arguments.device.empty(pooling.result_shape(maps.shape), x.dtype)
    add_pooling(launches, pooling, maps, Maps(out))
    launches()
    return arguments.result(out.reshape(out.shape[-x.ndim :]))


def max_pool2d(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    device: str | Device | None = None,
) -> Any:
    """The maximum of each window, with PyTorch's arguments."""
    return _pool(
        Pooling.sliding(True, kernel_size, stride, padding, dilation, ceil_mode), x, device
    )


def avg_pool2d(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    device: str | Device | None = None,
) -> Any:
    """The average of each window, with PyTorch's arguments."""
    rules = ceil_mode, count_include_pad, divisor_override or 0
    return _pool(Pooling.sliding(False, kernel_size, stride, padding, 1, *rules), x, device)


def adaptive_avg_pool2d(x: Any, output_size: Any, device: str | Device | None = None) -> Any:
    """Averages each map down to the given size, as PyTorch does."""
    return _pool(Pooling.to_size(False, output_size), x, device)


def adaptive_max_pool2d(x: Any, output_size: Any, device: str | Device | None = None) -> Any:
    """Takes maxima of each map down to the given size, as PyTorch does."""
    return _pool(Pooling.to_size(True, output_size), x, device)
