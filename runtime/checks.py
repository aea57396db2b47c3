"""Checks of the arguments that a caller gives. Each raises `ValueError`."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np


def check_number(name: str, value: Any, may_be_zero: bool = False) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf) or not (
        value or may_be_zero
    ):
        wanted = "zero or a positive number" if may_be_zero else "a positive number"
        raise ValueError(f"{name} must be {wanted}, not {value!r}")
    return float(value)


def check_count(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    if not (isinstance(value, numbers.Integral) and least <= int(value) <= most):
        bounded = f"a whole number from {least} to {most:,}"
        wanted = "a positive whole number" if (least, most) == (1, math.inf) else bounded
        raise ValueError(f"{name} must be {wanted}, not {value!r}")
    return int(value)


def check_choice(kind: str, value: Any, known: Iterable[str]) -> None:
    if value not in (names := list(known)):
        raise ValueError(
            f"unknown {kind} {value!r}: use {(', ' if names[2:] else ' or ').join(names)}"
        )


def finite_array(name: str, values: Any) -> np.ndarray:
    values = values.detach().cpu() if hasattr(values, "detach") else values
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}")
    if not (finite := np.isfinite(array)).all():
        place = tuple(map(int, np.unravel_index(finite.argmin(), array.shape)))
        found = "NaN" if np.isnan(array[place]) else "an infinite value"
        raise ValueError(f"{name} has {found}{f' at index {place}' * bool(place)}")
    return array
