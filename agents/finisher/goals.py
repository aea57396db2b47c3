"""Works backwards from a target to goals that are a known instruction or two away from it.

Results that lie evenly spaced are whole numbers in disguise. Within one binade a float's bits
count those steps, so the goal is an integer under an exponent, and the offset is solved for.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...envs.tasks.types import F32, FloatType, WordType
from ...grammar import Kind
from ..common.drafts import Constant

_ARITHMETIC = {
    Kind.F32: ("FADD", "FFMA", 23),
    Kind.F16X2: ("HADD2", "HFMA2", 10),
    Kind.BF16X2: ("HADD2.BF16", "HFMA2.BF16", 7),
}
_PACKING = {Kind.F16X2: "F2FP.F16", Kind.BF16X2: "F2FP.BF16"}


class Goal(NamedTuple):
    """Values to reach, and then the instructions, each with its constants, that give the target."""

    values: np.ndarray
    steps: tuple[tuple[str, *tuple[Constant, ...]], ...] = ()


def _lattice(samples: np.ndarray) -> tuple[float, float, int] | None:
    """The least value, the step and the number of steps, if the samples are evenly spaced."""
    levels = np.unique(samples)
    if len(levels) < 2 or not np.isfinite(levels).all():
        return None
    span = levels[-1] - levels[0]
    steps = span / np.diff(levels).min()
    if steps > 2**24:
        return None
    step = span / round(steps)
    counts = (levels - levels[0]) / step
    return (levels[0], step, round(steps)) if abs(counts - counts.round()).max() < 0.01 else None


def float_goals(type_: FloatType, target: np.ndarray, samples: np.ndarray) -> Iterator[Goal]:
    """`target` holds the values on the probes, and `samples` many more."""
    add, multiply_add, mantissa = _ARITHMETIC[type_.kind]
    lattices = [_lattice(x) for x in samples.reshape(len(samples), -1).T]
    if None in lattices:
        return
    low, step, count = np.array(lattices).T.reshape(3, *type_.shape)
    counts = np.rint((target - low) / step)

    def word(value: np.ndarray | float) -> Constant:
        return Constant(type_.words(np.asarray(value, float)[None])[0])

    if type_.bits == 32:
        for first in dict.fromkeys([0.0, float(np.rint(low / step))]):
            scaling = (multiply_add, word(step), word(low - first * step))
            steps = [("I2F",)] + [scaling] * bool(step != 1 or low != first)
            yield Goal((counts + first).astype(np.int64).astype(np.uint32), tuple(steps))
    room = [range(mantissa + 1 - int(x - 1).bit_length()) for x in np.ravel(count)]
    # Fields that start at a nibble come first, and then those that lie alike in both halves.
    places = sorted(itertools.product(*room), key=lambda x: (sum(y % 4 for y in x), np.ptp(x)))
    exact = (np.frexp(step)[0] == 0.5).all()
    for place in places:
        base = 2.0 ** (mantissa - np.reshape(place, type_.shape))
        if exact:
            yield Goal(type_.words((base + counts) * step), ((add, word(low - base * step)),))
        if not exact or type_.kind == Kind.BF16X2 and not any(place):
            rounded = type_.decode(type_.encode(np.asarray(step)))
            scaling = (multiply_add, word(step), word(low - base * rounded))
            yield Goal(type_.words(base + counts), (scaling,))


def halves(
    type_: FloatType, target: np.ndarray, samples: np.ndarray
) -> tuple[str, list[list[Goal]]]:
    """A pair can also be packed from two float32, the high one first."""
    return _PACKING[type_.kind], [
        [Goal(F32().words(target[:, half])), *float_goals(F32(), target[:, half], samples[:, half])]
        for half in (1, 0)
    ]


def word_goals(type_: WordType, target: np.ndarray, samples: np.ndarray) -> Iterator[Goal]:
    """Packed signed numbers of a small range are unsigned ones with an offset."""
    for lanes in (np.uint8, np.uint16):
        signs = np.array([-1], np.int32).view(lanes) // 2 + 1
        biased = samples.astype(np.uint32).view(lanes).reshape(len(samples), -1) ^ signs
        if (np.ptp(biased, axis=0) < signs).all() and (biased.min(0) < signs).all():
            flip, offset = (Constant(x.view(np.uint32)[0]) for x in (signs, biased.min(0)))
            counts = (type_.words(target) ^ np.uint32(flip)) - np.uint32(offset)
            yield Goal(counts, (("IADD", offset), ("LOP.XOR", flip)))
