"""Arithmetic on numbers of several words, the lowest first."""

from ...grammar import Immediate
from .emitter import ZERO, Emitter, Word, word

Words = list[Word]


def summed(emit: Emitter, a: Words, b: Words, subtract: bool = False) -> Words:
    plain, carrying = ("ISUB", "ISUB.X") if subtract else ("IADD", "IADD.X")
    if len(a) == 2:  # In this order ptxas needs one instruction for each word.
        return [emit(plain, a[0], b[0]), emit(plain, emit(carrying, a[0], b[0], a[1]), b[1])]
    if subtract and a[1:]:
        ones: Words = [word(1), *[ZERO] * (len(a) - 1)]
        return summed(emit, summed(emit, a, [emit("LOP.NOT", x) for x in b]), ones)
    total, carry = [], ZERO
    for x, y in zip(a, b, strict=True):
        partial = emit(plain, x, y)
        total.append(emit("IADD", partial, carry))
        carry = emit("IADD.X", x, y, emit("IADD.X", partial, carry, ZERO))
    return total


def product(emit: Emitter, a: Words, b: Words) -> Words:
    total: Words = [ZERO] * len(a)
    for i, x in enumerate(a):
        for j, y in enumerate(b[: len(a) - i]):
            if ZERO not in (x, y):
                part = [emit("IMUL", x, y), emit("IMUL.HI.U32", x, y), *[ZERO] * len(a)]
                total[i + j :] = summed(emit, total[i + j :], part[: len(a) - i - j])
    return total


def bits_from(emit: Emitter, a: Words, first: int, fill: Word = ZERO) -> Word:
    """32 bits that start at any place. There are zeros below the number, and `fill` above it."""
    index, shift = divmod(first, 32)
    low, high = (ZERO if x < 0 else a[x] if x < len(a) else fill for x in (index, index + 1))
    if not shift:
        return low
    if ZERO in (low, high) or isinstance(low, Immediate) and isinstance(high, Immediate):
        return emit(
            "LOP.OR", emit("SHR.U32", low, word(shift)), emit("SHL", high, word(32 - shift))
        )
    if index >= len(a) - 1:
        return emit("SHR.S32", low, word(shift))
    return emit("SHF.R.W", low, word(shift), high)


def shifted(emit: Emitter, op: str, a: Words, count: Word) -> Words:
    """Of one or two words, by a count that varies."""
    *low, high = a
    name = {"shl": "SHL", "ushr": "SHR.U32", "sshr": "SHR.S32"}[op]
    if not low:
        return [emit(name, high, count)]
    if op == "shl":
        return [emit(name, low[0], count), emit("SHF.L.U64.HI", low[0], count, high)]
    return [emit(f"SHF.R.{op[0].upper()}64", low[0], count, high), emit(name, high, count)]
