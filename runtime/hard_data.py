"""Inputs on which a nearly right kernel goes wrong: one-signed, zero, tied, tiny and large data."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import DTypeLike

Shape = tuple[int, ...]
Range = tuple[float, float]
Kind = Callable[[np.random.Generator, Shape], np.ndarray]

ANY: Range = (-math.inf, math.inf)
UNWRITTEN = 0xFFFDFFAD  # fills memory that nothing has written. It is a NaN in every type of float.
_SCALES = (1, 40, 1e3, 1e6, 1e-3, 1e-6, 1e-12)
_MIXTURES = 8  # cases whose arrays are of different kinds, and as many whose rows are


def unwritten(count: int, dtype: DTypeLike) -> np.ndarray:
    words = -(-count * np.dtype(dtype).itemsize // 4)
    return np.full(words, UNWRITTEN, np.uint32).view(dtype)[:count]


def _scaled(scale: float) -> Kind:
    return lambda rng, shape: abs(rng.standard_normal(shape)) * scale


# Tied values are short in binary, so that a sum of them is exact in any order.
_MAGNITUDES: tuple[Kind, ...] = (
    *map(_scaled, _SCALES),
    lambda rng, shape: rng.normal(100, 2, shape),
    lambda rng, shape: rng.uniform(5e8, 1e9, shape),
    lambda rng, shape: 10 ** rng.uniform(-12, 9, shape),
    lambda rng, shape: rng.integers(7, size=shape) / 2,
    lambda rng, shape: np.full(shape, rng.integers(1, 7) / 2),
    lambda rng, shape: abs(rng.standard_normal(shape)) * (rng.random(shape) < 0.1),
    lambda rng, shape: np.zeros(shape),
)
_OVERFLOWING: tuple[Kind, ...] = (_scaled(1e20), lambda rng, shape: rng.uniform(1e38, 3e38, shape))


def _signed(magnitude: Kind, signs: Sequence[int]) -> Kind:
    return lambda rng, shape: magnitude(rng, shape) * rng.choice(signs, shape) + 0.0  # never -0.0


def _by_rows(kinds: Sequence[Kind]) -> Kind:
    def draw(rng: np.random.Generator, shape: Shape) -> np.ndarray:
        values = np.empty(shape or 1)
        rows = np.moveaxis(values, rng.integers(values.ndim), 0)
        chosen = rng.integers(len(kinds), size=len(rows))
        for number in np.unique(chosen):
            rows[chosen == number] = kinds[number](rng, rows[chosen == number].shape)
        return values.reshape(shape)

    return draw


def _with_gaps(gaps: Sequence[float], share: float) -> Kind:
    return lambda rng, shape: np.where(
        rng.random(shape) < share, rng.choice(gaps, shape), rng.standard_normal(shape)
    )


def within(values: np.ndarray, limits: Range) -> np.ndarray:
    """As float32. Finite values outside the range are folded into it, and ties stay ties."""
    low, high = limits
    if limits == ANY:
        return np.asarray(values, np.float32)
    values = np.asarray(values, np.float64)
    with np.errstate(invalid="ignore"):
        steps = abs(values) % (high - low) if high > low else 0
    inside = (low <= values) & (values <= high) | ~np.isfinite(values)
    folded = np.where(inside, values, low + steps if math.isfinite(low) else high - steps)
    rounded = folded.astype(np.float32)
    beyond = (rounded > np.float64(high)).astype(int) - (rounded < np.float64(low))
    inward = np.nextafter(rounded, np.where(beyond > 0, -np.inf, np.inf).astype(np.float32))
    return np.where((beyond != 0) & np.isfinite(rounded), inward, rounded)


def hard_cases(
    rng: np.random.Generator,
    shapes: Sequence[Shape],
    ranges: Sequence[Range],
    *,
    nan: bool = False,
    overflow: bool = False,
) -> Iterator[list[np.ndarray]]:
    """Each case has an array for each shape. The first mixes all kinds, row by row.

    `nan` adds inputs that are NaN or infinite, and `overflow` some near float32's largest.
    """
    magnitudes = _MAGNITUDES + _OVERFLOWING * overflow
    kinds = [_signed(*x) for x in itertools.product(magnitudes, ([-1, 1], [-1], [1]))]
    gaps = itertools.product(([math.nan], [math.inf], [-math.inf]), (0.02, 0.5, 1))
    kinds += [_with_gaps(*x) for x in gaps if nan]

    def case(chosen: Sequence[Kind]) -> list[np.ndarray]:
        triples = zip(chosen, shapes, ranges, strict=True)
        return [within(kind(rng, shape), limits) for kind, shape, limits in triples]

    for kind in [_by_rows(kinds)] * _MIXTURES + kinds:
        yield case([kind] * len(shapes))
    for _ in range(_MIXTURES * (len(shapes) - 1)):
        yield case([kinds[number] for number in rng.integers(len(kinds), size=len(shapes))])
    if any(limits != ANY for limits in ranges):
        yield case([_spanning(limits, only_ends=False) for limits in ranges])
        yield case([_spanning(limits, only_ends=True) for limits in ranges])


def _spanning(limits: Range, only_ends: bool) -> Kind:
    ends = [x for x in limits if math.isfinite(x)] or [-1.0, 1.0]
    if only_ends:
        return lambda rng, shape: rng.choice(ends, shape)
    return lambda rng, shape: rng.uniform(ends[0], ends[-1], shape)
