"""Launches the kernels that move particles."""

from typing import NamedTuple

from ...runtime import DeviceArray
from ..launching import PTX_TYPES, Launches, ceil_div, load_builtin

_THREADS = 128


class Stage(NamedTuple):
    """The coefficients of advance.ptx.jinja."""

    keep: float
    weight: float
    along_field: float
    along_slope: float


def add_advance(
    launches: Launches,
    stage: Stage,
    start: DeviceArray,
    point: DeviceArray,
    pull: DeviceArray,
    slope: DeviceArray,
    out: DeviceArray,
) -> None:
    device, d = start.device, start.shape[-1]
    lanes = 1 if d <= 4 else 8 if d <= 64 else 32
    rows, type_ = start.size // d, PTX_TYPES[out.dtype]
    kernel = load_builtin(device, "particles/advance", type=type_, lanes=lanes, threads=_THREADS)
    arguments = start, point, pull, slope, out, rows, d, *map(float, stage)
    launches.add(kernel, *arguments, grid=ceil_div(rows * lanes, _THREADS), block=_THREADS)


def draw_noise(
    x: DeviceArray, out: DeviceArray, keep: float, spread: float, seed: int, step: int
) -> None:
    """out = keep * x + spread * (standard normal numbers, fixed by the seed and the step)."""
    kernel = load_builtin(x.device, "particles/noise", type=PTX_TYPES[x.dtype])
    kernel(x, out, x.size, seed, step, keep, spread, grid=ceil_div(x.size, 256), block=256)
