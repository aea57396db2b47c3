"""Bit-vector terms that both the PTX rules and the NumPy tracer need."""

from typing import Any

import z3 as _z3

from ..symbolic.values import Unsupported

z3: Any = _z3  # Its functions return unions that no type checker can narrow.
Term = Any
Unprovable = Unsupported

z3.Z3_enable_concurrent_dec_ref(z3.main_ctx().ref())  # Any thread may free a term.


def resized(term: Term, bits: int, signed: bool = False) -> Term:
    more = bits - term.size()
    if more <= 0:
        return z3.Extract(bits - 1, 0, term) if more else term
    return (z3.SignExt if signed else z3.ZeroExt)(more, term)


def as_bit(condition: Term) -> Term:
    return z3.If(condition, z3.BitVecVal(1, 1), z3.BitVecVal(0, 1))


def pieces(term: Term, bits: int) -> list[Term]:
    """From the low end."""
    return [z3.Extract(at + bits - 1, at, term) for at in range(0, term.size(), bits)]


def joined(parts: list[Term]) -> Term:
    return z3.Concat(parts[::-1]) if parts[1:] else parts[0]


def count_ones(term: Term) -> Term:
    """As a byte."""
    counts = pieces(term, 1)
    while len(counts) > 1:
        width = counts[0].size() + 1
        counts = [
            resized(a, width) + resized(b, width)
            for a, b in zip(counts[::2], counts[1::2], strict=True)
        ]
    return resized(counts[0], 8)


def bit_length(term: Term) -> Term:
    length = z3.BitVecVal(0, 32)
    for index, bit in enumerate(pieces(term, 1)):
        length = z3.If(bit == 1, z3.BitVecVal(index + 1, 32), length)
    return length


def less(a: Term, b: Term, signed: bool) -> Term:
    return a < b if signed else z3.ULT(a, b)


def shifted_right(term: Term, count: Term, signed: bool) -> Term:
    return term >> count if signed else z3.LShR(term, count)
