"""A batch of feature maps, in either layout."""

import math
import numbers
from typing import Any, NamedTuple

from ...runtime import Device, DeviceArray
from ..gemm.pack import packed
from ..launching import MAX_SIZE, PTX_TYPES, Launches

Pair = tuple[int, int]
Shape = tuple[int, int, int, int]  # images, channels, height and width


def pair(name: str, value: Any, least: int) -> Pair:
    """One number for both axes, or one for each, as in PyTorch."""
    values = list(value) if hasattr(value, "__len__") else [value]
    if len(values) not in (1, 2) or not all(
        isinstance(x, numbers.Integral) and least <= int(x) < 1 << 24 for x in values
    ):
        raise ValueError(f"{name} must be one or two whole numbers from {least} up, not {value!r}")
    return int(values[0]), int(values[-1])


def check_size(name: str, shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_SIZE:
        raise ValueError(
            f"{name} of shape {shape} has more than the limit of {MAX_SIZE:,} elements: "
            "divide the batch"
        )


class Maps(NamedTuple):
    array: DeviceArray  # [images, channels, height, width], or with the channels last
    channels_last: bool = False

    @property
    def shape(self) -> Shape:
        n, a, b, c = self.array.shape
        return (n, c, a, b) if self.channels_last else (n, a, b, c)

    def images(self, start: int, stop: int) -> "Maps":
        return Maps(self.array[start:stop], self.channels_last)


def new_maps(
    launches: Launches, device: Device, shape: Shape, dtype: Any, channels_last: bool = False
) -> Maps:
    n, c, h, w = shape
    stored = (n, h, w, c) if channels_last else shape
    return Maps(launches.empty(device, stored, dtype), channels_last)


def _as_matrices(maps: Maps) -> DeviceArray:
    n, c, h, w = maps.shape
    return maps.array.reshape((n, h * w, c) if maps.channels_last else (n, c, h * w))


def add_copy(launches: Launches, source: Maps, out: Maps) -> None:
    """Into the layout and the type of `out`."""
    transpose = source.channels_last != out.channels_last
    packed(launches, _as_matrices(source), PTX_TYPES[out.array.dtype], transpose, out=out.array)


def converted(launches: Launches, maps: Maps, dtype: Any, channels_last: bool = False) -> Maps:
    """The maps themselves, if they are already so."""
    n, c, h, w = maps.shape
    if maps.array.dtype == dtype and (maps.channels_last == channels_last or 1 in (c, h * w)):
        return Maps(
            maps.array.reshape((n, h, w, c) if channels_last else maps.shape), channels_last
        )
    out = new_maps(launches, maps.array.device, maps.shape, dtype, channels_last)
    add_copy(launches, maps, out)
    return out


def padded_channels_last(launches: Launches, maps: Maps, form: str, groups: int) -> DeviceArray:
    """[images * groups, pixels, a group's channels], with zeros up to a multiple of 16 bytes."""
    n, c, h, w = maps.shape
    if groups == 1 and (maps.channels_last or h * w == 1):
        return packed(launches, maps.array.reshape(n, h * w, c), form, align=16)
    planes = converted(launches, maps, maps.array.dtype).array
    return packed(launches, planes.reshape(n * groups, c // groups, h * w), form, True, align=16)
