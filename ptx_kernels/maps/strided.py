"""Copies between arrays of any strides, from any real type to a float."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...runtime import DeviceArray
from ..launching import Launches, ceil_div, load_kernel
from .layouts import check_size


class View(NamedTuple):
    memory: DeviceArray  # from the first element to the last
    type: str  # as in PTX
    steps: Sequence[int]  # in bytes


def add_strided_copy(launches: Launches, shape: tuple[int, ...], source: View, out: View) -> None:
    check_size("a copy", shape)
    axes: list[tuple[int, int, int]] = []
    for axis in sorted(zip(shape, source.steps, out.steps, strict=True), key=lambda x: x[2]):
        if axes and axis[1:] == (axes[-1][0] * axes[-1][1], axes[-1][0] * axes[-1][2]):
            axes[-1] = axes[-1][0] * axis[0], *axes[-1][1:]
        elif axis[0] > 1:
            axes.append(axis)
    template, size = Path(__file__).with_name("strided.ptx.jinja"), math.prod(shape)
    launches.add(
        load_kernel(
            out.memory.device, template, source=source.type, stored=out.type, rank=len(axes)
        ),
        *(source.memory, out.memory, size, *(x for axis in axes for x in axis)),
        grid=ceil_div(size, 256),
        block=256,
    )
