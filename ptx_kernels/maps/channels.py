"""Batch norm, residual addition and ReLU: alone, or as the ending of another kernel."""

from typing import Any, NamedTuple

import numpy as np

from ...runtime import Device, DeviceArray
from ..gemm.pack import packed
from ..launching import (
    DOUBLE,
    PTX_TYPES,
    SINGLE,
    Arguments,
    Launches,
    ceil_div,
    load_builtin,
    or_null,
)
from .layouts import Maps, check_size, converted


def sum_dtype(dtype: Any) -> np.dtype:
    return DOUBLE if dtype == DOUBLE else SINGLE


def _vector(launches: Launches, array: DeviceArray | None, dtype: Any) -> DeviceArray | None:
    if array is None:
        return None
    return packed(launches, array.reshape(1, 1, array.size), PTX_TYPES[sum_dtype(dtype)])


class Ending(NamedTuple):
    """relu(x * scale[channel] + shift[channel] + residual), where any part may be missing."""

    scale: DeviceArray | None = None
    shift: DeviceArray | None = None
    residual: Maps | None = None
    relu: bool = False

    def suited_to(self, launches: Launches, out: Maps) -> "Ending":
        """With its arrays in the types and the layout that a kernel which writes `out` reads."""
        dtype, residual = out.array.dtype, self.residual
        for name, vector in (("scale", self.scale), ("bias", self.shift)):
            if vector is not None and vector.size != out.shape[1]:
                raise ValueError(f"the {name} has {vector.size} values for {out.shape[1]} channels")
        if residual and residual.shape != out.shape:
            raise ValueError(f"the residual has shape {residual.shape}, and not {out.shape}")
        residual = residual and converted(launches, residual, dtype, out.channels_last)
        vectors = _vector(launches, self.scale, dtype), _vector(launches, self.shift, dtype)
        return Ending(*vectors, residual, self.relu)

    def arguments(self, out: Maps) -> tuple[Any, ...]:
        residual = self.residual.array if self.residual else None
        return out.array, *map(or_null, (self.scale, self.shift, residual)), int(self.relu)


class Norm(NamedTuple):
    mean: DeviceArray
    variance: DeviceArray
    gamma: DeviceArray | None = None
    beta: DeviceArray | None = None
    eps: float = 1e-5


def add_fold(launches: Launches, norm: Norm, dtype: Any) -> tuple[DeviceArray, DeviceArray]:
    """The scale and the shift that stand for a batch norm."""
    device, count, dtype = norm.mean.device, norm.mean.size, sum_dtype(dtype)
    given = norm.mean, norm.variance, norm.gamma, norm.beta
    if any(x is not None and x.shape != (count,) for x in given):
        shapes = [x.shape for x in given if x is not None]
        raise ValueError(f"batch norm needs one value for each channel, not the shapes {shapes}")
    scale, shift = (launches.empty(device, (count,), dtype) for _ in range(2))
    kernel = load_builtin(device, "maps/fold", type=PTX_TYPES[dtype])
    vectors = [or_null(_vector(launches, x, dtype)) for x in given]
    grid = ceil_div(count, 128)
    launches.add(kernel, *vectors, scale, shift, float(norm.eps), count, grid=grid, block=128)
    return scale, shift


def add_ending(
    launches: Launches, x: DeviceArray, out: Maps, ending: Ending, channel_first: bool = False
) -> None:
    """`x` is laid out as `out`, which it may be, or else as [channels, images, pixels]."""
    (n, c, h, w), size = out.shape, out.array.size
    check_size("the result", out.shape)
    types = {"source": PTX_TYPES[x.dtype], "stored": PTX_TYPES[out.array.dtype]}
    with launches.scratch():
        launches.add(
            load_builtin(x.device, "maps/channels", channel_first=channel_first, **types),
            *(x, size, n, c, 1 if out.channels_last else h * w),
            *ending.suited_to(launches, out).arguments(out),
            grid=ceil_div(size, 256),
            block=256,
        )


def batch_norm(
    x: Any,
    mean: Any,
    variance: Any,
    gamma: Any = None,
    beta: Any = None,
    eps: float = 1e-5,
    device: str | Device | None = None,
    *,
    residual: Any = None,
    relu: bool = False,
) -> Any:
    """Batch norm with running statistics, over axis 1. The residual is added before the ReLU."""
    given = {"x": x, "mean": mean, "variance": variance, "gamma": gamma, "beta": beta}
    arguments, launches = Arguments(device, *given.values(), residual), Launches()
    x, mean, variance, gamma, beta = (arguments.optional(*item) for item in given.items())
    residual = arguments.optional("the residual", residual)
    if x.ndim < 2 or (residual is not None and residual.shape != x.shape):
        raise ValueError(f"x needs a batch and channels, and a residual its shape {x.shape}")
    out = arguments.device.empty(x.shape, x.dtype)
    shape = (*x.shape[:2], 1, np.prod(x.shape[2:], dtype=int))
    scale, shift = add_fold(launches, Norm(mean, variance, gamma, beta, eps), x.dtype)
    added = None if residual is None else Maps(residual.reshape(shape))
    add_ending(launches, x, Maps(out.reshape(shape)), Ending(scale, shift, added, relu))
    launches()
    return arguments.result(out)
