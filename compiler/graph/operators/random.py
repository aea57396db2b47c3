"""Random numbers that depend only on a seed and a position, so that a kernel can draw them again.

The generator is Philox-2x32 with ten rounds (Salmon, Moraes, Dror and Shaw, 2011).
"""

import math

from ..expressions import Expr, constant, fma, value_of, where
from ..functions import cos, log, sqrt
from ..indices import Index
from ..types import F32, F64, S32, S64, Type

ROUNDS, MULTIPLIER, KEY_STEP = 10, 0xD256D193, 0x9E3779B9


def philox(low: Expr, high: Expr, key: Expr) -> tuple[Expr, Expr]:
    for _ in range(ROUNDS):
        # ptxas would not join two multiplications for the halves.
        product = Expr("LMUL.WIDE.U32", S64, low, constant(MULTIPLIER, S32))
        low, high = (product >> 32).to(S32) ^ key ^ high, product.to(S32)
        key = key + KEY_STEP
    return low, high


def _words(seed: Expr, position: Index) -> tuple[Expr, Expr]:
    counter = value_of(position, S64)
    high = (seed >> 32) + (counter >> 32) if position.high >> 32 else seed >> 32
    return philox(counter.to(S32), high.to(S32), seed.to(S32))


def whole(seed: Expr, position: Index) -> Expr:
    """63 random bits."""
    low, high = _words(seed, position)
    return (high & 0x7FFFFFFF).to(S64) << 32 | low.to(S64) & 0xFFFFFFFF


def uniform(seed: Expr, position: Index, type: Type) -> Expr:
    """From 0 to below 1, in steps that the type holds exactly."""
    if type is F64:
        return (whole(seed, position) >> 10).to(F64) * 2.0**-53
    bits = {"F32": 24, "F16": 11, "BF16": 8}[type.name]
    word = where(value_of(position % 2).eq(0), *_words(seed, position // 2))
    return (word & (1 << bits) - 1).to(F32) * 2.0**-bits


def normal(seed: Expr, position: Index, type: Type) -> Expr:
    """It uses Box and Muller's transform."""
    size, turn = (uniform(seed, position * 2 + n, type.compute_type) for n in range(2))
    return sqrt(log(1 - size) * -2) * cos(fma(turn, 2 * math.pi, -math.pi))
