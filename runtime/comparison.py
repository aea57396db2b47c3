"""Compares float32 results with a float64 reference, each by an allowance of its own.

A result that cancels, as in a dot product near 0, is uncertain by far more than its own size, and
one that is copied is not uncertain at all. The reference tells which is which: it runs again with
small errors put into its inputs and its steps, and a result may be off by as much as that moves it.
These runs are made only while some result is outside its allowance.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

Reference = Callable[..., Any]

LARGEST = float(np.finfo(np.float32).max)
# The bounds of the float32s that are normal, as are their reciprocals.
_SMALLEST, _INVERTIBLE = 2.0**-126, 2.0**126
_FLUSHED = 2.0**-100  # what a denormal that was flushed to zero may have grown to
_RUNS = 16
# A kernel gets these exactly if float32 holds the result. It approximates the rest, even a / b.
_EXACT = "add subtract multiply matmul square negative positive absolute fabs sign copysign clip"
_EXACT += " maximum minimum fmax fmin floor ceil rint trunc remainder fmod floor_divide"
_ROUNDING, _FAINT = 2e-5, 2.0**-45
_EACH_TERM, _ALL_TERMS = 2.0**-25, 1e-2  # of a sum that adds one term at a time


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float = 0.0
    terms: int = 1
    """how many elements of an input go into one result"""
    drifts: bool = False
    """whether a long sum's roundings may all go one way, as on one-signed or tied data"""
    overflow: bool = False
    """whether a result counts although one of the reference's steps overflows float32"""

    @property
    def relative(self) -> float:
        drift = min(self.terms * _EACH_TERM, _ALL_TERMS)
        return max(self.rtol, drift) if self.drifts and self.rtol else self.rtol


def errors(got: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """0 where both are NaN or the same infinity in float32, and infinite where only one is."""
    with np.errstate(all="ignore"):
        got = np.where(np.isinf(got), np.copysign(np.fmax(abs(expected), LARGEST), got), got)
        same = (got == expected) | np.isnan(got) & np.isnan(expected)
        return np.where(same, 0, np.nan_to_num(abs(got - expected), nan=np.inf, posinf=np.inf))


def results_of(reference: Reference, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    found = reference(*inputs)
    return [np.asarray(x, np.float64) for x in (found if isinstance(found, tuple) else [found])]


def count_terms(reference: Reference, inputs: Sequence[np.ndarray]) -> int:
    """How many elements of an input go into one result, judging by how many one element moves."""
    plain, most = [x.astype(np.float64) for x in inputs], 1
    with np.errstate(all="ignore"), suppress(Exception):
        before = results_of(reference, [x.copy() for x in plain])
        for number, x in enumerate(plain):
            moved = [y.copy() for y in plain]
            moved[number][tuple(size // 2 for size in x.shape)] *= 0.75
            for old, new in zip(before, results_of(reference, moved), strict=True):
                most = max(most, np.count_nonzero(errors(new, old)) * x.size // old.size)
    return int(most)


class Comparison:
    deadline = math.inf  # By `time.monotonic`. After it, no further run widens the allowances.

    def __init__(
        self,
        reference: Reference,
        inputs: Sequence[np.ndarray],
        tolerance: Tolerance,
        rng: np.random.Generator,
    ) -> None:
        self._reference, self._inputs, self._rng, events = reference, inputs, rng, []
        with np.errstate(all="ignore", over="call", under="call", call=lambda *x: events.append(x)):
            self.expected = results_of(reference, [x.astype(np.float64) for x in inputs])
        self.allowances = []
        for x in self.expected:
            own = tolerance.relative * np.where(np.isfinite(x), abs(x), 0)
            # Where float64 itself ran out of range, a NaN or an infinity may be its own fault.
            unknown = ~np.isfinite(x) & bool(events)
            # And so may a 0, if it divided by that infinity. The true quotient is below 1.
            vanished = (x == 0) & any(kind == "overflow" for kind, _ in events) & tolerance.overflow
            self.allowances.append(np.where(unknown, np.inf, own + _FLUSHED + vanished))
        self.atol, self._deviations = tolerance.atol, self._measured(tolerance)

    def wrong(self, number: int, got: np.ndarray) -> np.ndarray:
        """Which elements of this output are outside their allowances."""
        with np.errstate(over="ignore"):
            rounded = got == self.expected[number].astype(np.float32)
        excess = np.where(rounded, 0, errors(got, self.expected[number]) - self.atol)
        while (
            wrong := excess > self.allowances[number]
        ).any() and time.monotonic() < self.deadline:
            if (deviations := next(self._deviations, None)) is None:
                break
            self.allowances = list(map(np.maximum, self.allowances, deviations))
        return wrong

    def _deviation(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        with np.errstate(all="ignore"), suppress(Exception):  # It may refuse such inputs.
            results = results_of(self._reference, inputs)
            return [errors(*pair) for pair in zip(results, self.expected, strict=True)]
        return [np.zeros(x.shape) for x in self.expected]

    def _measured(self, tolerance: Tolerance) -> Iterator[list[np.ndarray]]:
        level = tolerance.relative if tolerance.terms > 1 else min(tolerance.rtol, _ROUNDING)
        rough = _rough_arrays(self._rng, tolerance.relative / 4, not tolerance.overflow)
        for run in range(_RUNS * bool(tolerance.rtol)):
            noises = [self._rng.uniform(-1, 1, x.shape) for x in self._inputs]
            clear, faint = (
                self._deviation(
                    [
                        np.asarray(x * (1 + size * y))
                        for x, y in zip(self._inputs, noises, strict=True)
                    ]
                )
                for size in (level, _FAINT)
            )
            # If the faintest noise does as much, an input lies at a tie, and inputs are exact.
            yield [np.where(x > 2 * y, x, 0) for x, y in zip(clear, faint, strict=True)]
            yield self._deviation([x.astype(np.float64).view(rough) for x in self._inputs])
            if not run and not tolerance.overflow:  # for a reference that drops our array type
                yield self._deviation([x.copy() for x in self._inputs])


def _rough_arrays(rng: np.random.Generator, level: float, narrow: bool) -> type[np.ndarray]:
    """An array type whose inexact results are off by up to `level`, and float32s if `narrow`."""

    def plain(x: Any) -> Any:
        if isinstance(x, tuple | list):
            return type(x)(map(plain, x))
        return x.view(np.ndarray) if isinstance(x, Rough) else x

    def marked(x: Any) -> Any:
        is_float = isinstance(x, np.ndarray | np.generic) and x.dtype == np.float64
        return np.asarray(x).view(Rough) if is_float else x

    class Rough(np.ndarray):
        def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
            return marked(super().__array_function__(function, types, args, kwargs))

        def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
            options = {name: plain(x) for name, x in kwargs.items()}
            result = marked(getattr(ufunc, method)(*plain(args), **options))
            if isinstance(result, Rough):
                values = plain(result)
                inexact = (values != values.astype("f4")) | (ufunc.__name__ not in _EXACT.split())
                if ufunc in (np.add, np.subtract) and method == "__call__":
                    # Even float64 may have lost the smaller one whole.
                    a, b = map(np.asarray, args)
                    inexact |= (abs(values) == np.maximum(abs(a), abs(b))) & (a != 0) & (b != 0)
                values *= 1 + level * inexact * rng.uniform(-1, 1, values.shape)
                if narrow:
                    scale = np.select(
                        [abs(values) < _SMALLEST, abs(values) > _INVERTIBLE], [0, np.inf], 1
                    )
                    values[...] = (values * scale).astype("f4")
            return result

    return Rough
