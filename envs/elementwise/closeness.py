"""How near a register's values are to a target's, from 0 to 1. Only a full pass gives 1."""

import math

import numba
import numpy as np

from ...grammar.code import FLAGS, RESULT, SOURCES
from ...grammar.vocabulary import REGISTERS
from .probes import FLIP, LANES

NEAR_MISS = 0.95  # the most that anything short of a pass can score


@numba.njit(cache=True)
def ones(word: np.int64) -> np.int64:
    word = word - (word >> 1 & 0x55555555)
    word = (word & 0x33333333) + (word >> 2 & 0x33333333)
    return ((word + (word >> 4) & 0x0F0F0F0F) * 0x01010101 & 0xFFFFFFFF) >> 24


@numba.njit(cache=True)
def _passes(values: np.ndarray, windows: np.ndarray) -> int:
    count = 0
    for lane in range(LANES):
        passed = True
        for half in range(2):
            word = np.int64(values[lane]) << 16 * half & 0xFFFFFFFF
            key = word ^ (word >> 31) * FLIP
            passed &= key - windows[2 * half, lane] & 0xFFFFFFFF <= windows[2 * half + 1, lane]
        count += passed
    return count


@numba.njit(cache=True)
def _bit_agreement(values: np.ndarray, targets: np.ndarray) -> float:
    """The correlation of the bits, so that zeros earn nothing on a target that is mostly zeros."""
    mine = theirs = both = 0
    for lane in range(LANES):
        value, target = np.int64(values[lane]), np.int64(targets[lane])
        mine = mine + ones(value)
        theirs = theirs + ones(target)
        both = both + ones(value & target)
    total = 32 * LANES
    spread = mine * (total - mine) * theirs * (total - theirs)
    return max(0.0, (total * both - mine * theirs) / math.sqrt(spread)) if spread else 0.0


@numba.njit(cache=True)
def float_agreement(values: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
    """The digits that agree: as the values are, and once they are scaled and shifted to fit."""
    n = x = y = xx = yy = xy = error = 0.0
    for lane in range(LANES):
        value, target = np.float64(values[lane]), np.float64(targets[lane])
        if math.isfinite(target):
            n, x, y, error = n + 1, x + value, y + target, error + (value - target) ** 2
            xx, yy, xy = xx + value * value, yy + target * target, xy + value * target
    if n == 0 or not math.isfinite(xx):
        return 0.0, 0.0
    xx, yy, xy = xx - x * x / n, yy - y * y / n, xy - x * y / n
    if yy <= 0 or xx <= 1e-12 * x * x / n:
        return 0.0, 0.0
    return _digits(error / yy), _digits(1 - xy * xy / (xx * yy))


@numba.njit(cache=True)
def _digits(unexplained: float) -> float:
    """From 0 for no digit to 1 for five or more."""
    return min(1.0, math.log10(1 + 1 / max(unexplained, 1e-12)) / 10)


@numba.njit(cache=True)
def relate(
    values: np.ndarray, targets: np.ndarray, windows: np.ndarray, floating: bool
) -> tuple[float, float, float]:
    """Returns the closeness, the share of probes passed, and the agreement in shape."""
    passed = _passes(values, windows) / LANES
    if floating:
        direct, shape = float_agreement(values.view(np.float32), targets.view(np.float32))
    else:
        direct, shape = passed, _bit_agreement(values, targets)
    return 1.0 if passed == 1 else NEAR_MISS * (direct + shape) / 2, passed, shape


@numba.njit(cache=True)
def relate_all(
    owners: np.ndarray,
    statements: np.ndarray,
    written: np.ndarray,
    targets: np.ndarray,
    windows: np.ndarray,
    floating: np.ndarray,
    relations: np.ndarray,
    used: np.ndarray,
) -> None:
    """Notes what each new statement read, and how its values relate to each output."""
    for owner, statement, values in zip(owners, statements, written):  # noqa: B905
        for source in range(4):
            if not statement[FLAGS] >> source & 1:
                used[owner, statement[SOURCES + source]] = True
        row = statement[RESULT]
        used[owner, row] = False
        for output in range(len(floating) if row < REGISTERS else 0):
            found = relate(values, targets[owner, output], windows[owner, output], floating[output])
            relations[owner, output, row] = found
