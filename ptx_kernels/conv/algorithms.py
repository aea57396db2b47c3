"""The table of algorithms, what each can do, and how one is run."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

from ...runtime import Device, DeviceArray
from ...runtime.checks import check_choice
from ..gemm import PRECISIONS
from ..launching import DOUBLE, MAX_SIZE, SINGLE, Launches, ceil_div, has_mma
from ..maps.channels import add_ending
from ..maps.layouts import add_copy, converted, new_maps
from . import fourier, tensor, windows, winograd
from .geometry import Convolution, Geometry

GUESS, FAST_PATH = "guess", "implicit gemm"
ORDINARY = ("fp32", "fp64")
WORKSPACE = 2 << 30  # bytes


class Algorithm(NamedTuple):
    add: Callable[[Launches, Convolution, str], None]  # on planar maps in float32 or float64
    unless: Callable[[Geometry], str] = lambda _: ""  # what it cannot take, or nothing
    workspace: Callable[[Geometry], int] = lambda _: 0  # in elements
    precisions: tuple[str, ...] = ORDINARY
    guessed: bool = True


class Choice(NamedTuple):
    name: str
    variant: str = ""  # a tile, where the algorithm has several

    def __str__(self) -> str:
        return self.name + f" ({self.variant})" * bool(self.variant)


ALGORITHMS = {
    "direct": Algorithm(windows.add_direct),
    "gemm": Algorithm(windows.add_im2col, workspace=windows.im2col_elements, precisions=PRECISIONS),
    FAST_PATH: Algorithm(windows.add_implicit, precisions=PRECISIONS),
    "implicit precomp gemm": Algorithm(
        functools.partial(windows.add_implicit, precomputed=True),
        workspace=lambda geometry: 4 * (geometry.terms + 32),
    ),
    "winograd": Algorithm(winograd.add_fused, lambda x: winograd.unless_square(x, 3)),
    "winograd nonfused": Algorithm(
        winograd.add_nonfused, lambda x: winograd.unless_square(x, 3, 5), winograd.nonfused_elements
    ),
    "fft": Algorithm(
        fourier.add_whole, Geometry.unless_plain, lambda x: fourier.elements(x, tiled=False)
    ),
    "fft tiling": Algorithm(
        fourier.add_tiled, fourier.unless_within_tile, lambda x: fourier.elements(x, tiled=True)
    ),
}
_BUILT_IN = frozenset([*ALGORITHMS, GUESS])


def _spelled(name: str) -> str:
    return " ".join(name.lower().replace("_", " ").replace("-", " ").split())


def known_name(name: object) -> str:
    if not isinstance(name, str) or _spelled(name) not in (*ALGORITHMS, GUESS):
        raise ValueError(f"unknown algorithm {name!r}: use {', '.join(ALGORITHMS)} or {GUESS}")
    return _spelled(name)


def register_algorithm(
    name: str,
    run: Callable[[DeviceArray, DeviceArray, DeviceArray, Geometry], object],
    unless: Callable[[Geometry], str] = lambda _: "",
    guessed: bool = False,
) -> None:
    """Adds a convolution algorithm: `run(x, weight, out, geometry)` fills `out`, less the bias.

    Its arrays are planar, in float32 or float64. `unless` names what it cannot take of a geometry,
    or returns nothing. If `guessed`, `guess` times it with the others.
    """
    if not isinstance(name, str) or not _spelled(name) or _spelled(name) in _BUILT_IN:
        raise ValueError(f"an algorithm needs a name that is not a built-in one, not {name!r}")

    def add(launches: Launches, conv: Convolution, _variant: str) -> None:
        launches.add(run, conv.x.array, conv.weight.array, conv.out.array, conv.geometry)
        add_ending(launches, conv.out.array, conv.out, conv.ending)

    ALGORITHMS[_spelled(name)] = Algorithm(add, unless, guessed=guessed)


def has_added_algorithms() -> bool:
    """One of those may work on the host, which a CUDA graph would leave out."""
    return not _BUILT_IN.issuperset(ALGORITHMS)


def _workspace_bytes(name: str, geometry: Geometry, precision: str, images: int) -> float:
    count = ALGORITHMS[name].workspace(dataclasses.replace(geometry, images=images))
    return count * (8 if precision == "fp64" else 4)


def why_not(name: str, geometry: Geometry, precision: str, workspace: int = WORKSPACE) -> str:
    algorithm = ALGORITHMS[name]
    if precision not in algorithm.precisions:
        return f"the precision {precision}"
    if name == FAST_PATH and precision not in ORDINARY:
        return tensor.unless_divisible(geometry)
    if reason := algorithm.unless(geometry):
        return reason
    needed, limit = _workspace_bytes(name, geometry, precision, 1), min(workspace, 4 * MAX_SIZE)
    return f"a workspace of {needed:,} bytes an image, over the limit of {limit:,}" * (
        needed > limit
    )


def able(geometry: Geometry, precision: str, workspace: int = WORKSPACE) -> list[str]:
    return [name for name in ALGORITHMS if not why_not(name, geometry, precision, workspace)]


def check_able(name: str, geometry: Geometry, precision: str, workspace: int = WORKSPACE) -> None:
    check_choice("precision", precision, PRECISIONS)
    if name != GUESS and (reason := why_not(name, geometry, precision, workspace)):
        others = ", ".join(able(geometry, precision, workspace))
        raise ValueError(f"{name} cannot take {reason}; these can: {others}")


def on_tensor_cores(name: str, device: Device, precision: str) -> bool:
    return name == FAST_PATH and precision not in ORDINARY and has_mma(device)


def add_choice(launches: Launches, conv: Convolution, choice: Choice, workspace: int) -> None:
    """A batch that would need too large a workspace goes in parts."""
    geometry, name = conv.geometry, choice.name
    part, limit = geometry.images, min(workspace, 4 * MAX_SIZE)
    while part > 1 and _workspace_bytes(name, geometry, conv.precision, part) > limit:
        part = ceil_div(part, 2)
    for start in range(0, geometry.images, part):
        x, out = (maps.images(start, start + part) for maps in (conv.x, conv.out))
        residual = conv.ending.residual and conv.ending.residual.images(start, start + part)
        sizes = dataclasses.replace(geometry, images=x.shape[0])
        ending = conv.ending._replace(residual=residual)
        with launches.scratch():
            _add_part(
                launches, Convolution(sizes, x, conv.weight, out, conv.precision, ending), choice
            )


def _add_part(launches: Launches, conv: Convolution, choice: Choice) -> None:
    if on_tensor_cores(choice.name, conv.device, conv.precision):
        suited = dataclasses.replace(conv, ending=conv.ending.suited_to(launches, conv.out))
        tensor.add_tensor(launches, suited, choice.variant)
        return
    dtype, out = DOUBLE if conv.precision == "fp64" else SINGLE, conv.out
    if out.channels_last or out.array.dtype != dtype:
        out = new_maps(launches, conv.device, out.shape, dtype)
    x, weight = (converted(launches, maps, dtype) for maps in (conv.x, conv.weight))
    planar = Convolution(
        conv.geometry, x, weight, out, conv.precision, conv.ending.suited_to(launches, out)
    )
    ALGORITHMS[choice.name].add(launches, planar, choice.variant)
    if out is not conv.out:
        add_copy(launches, out, conv.out)
