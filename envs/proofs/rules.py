"""What the integer instructions that stay whole in a `Value` compute, as z3 terms.

A rule takes an `Op` and gives the result. The tests run every rule against the CPU device.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from .terms import Term, bit_length, count_ones, joined, pieces, resized, z3


class Op(NamedTuple):
    modifiers: list[str]
    sources: list[Term]

    @property
    def signs(self) -> list[bool]:
        """Of each of its types."""
        return [x[0] == "s" for x in self.modifiers if x[1:].isdigit()]


def _funnel(op: Op) -> Term:
    low, high, count = op.sources
    count = count & 31 if "wrap" in op.modifiers else z3.If(z3.UGT(count, 32), 32, count)
    both, count = joined([low, high]), resized(count, 64)
    return (
        pieces(both << count, 32)[1] if "l" in op.modifiers else resized(z3.LShR(both, count), 32)
    )


def _lookup(op: Op) -> Term:
    a, b, c, table = op.sources
    terms = [
        (a if term & 4 else ~a) & (b if term & 2 else ~b) & (c if term & 1 else ~c)
        for term in range(8)
        if table.as_long() >> term & 1
    ]
    return reduce(operator.or_, terms, z3.BitVecVal(0, 32))


def _permute(op: Op) -> Term:
    a, b, selector = op.sources
    chosen = []
    for nibble in pieces(selector, 4)[:4]:
        byte = resized(z3.LShR(joined([a, b]), resized(nibble & 7, 64) << 3), 8)
        chosen.append(z3.If(nibble < 0, byte >> 7, byte))
    return joined(chosen)


def _find(op: Op) -> Term:
    (a,) = op.sources
    length = bit_length(z3.If(a < 0, ~a, a) if op.signs[0] else a)
    return z3.If(length == 0, -1, a.size() - length if "shiftamt" in op.modifiers else length - 1)


def _dot(bits: int) -> Callable[[Op], Term]:
    def rule(op: Op) -> Term:
        a, b, c = op.sources
        parts = pieces(a, bits), pieces(b, 8)[2 * ("hi" in op.modifiers) :]
        wide = (
            [resized(x, 32, signed) for x in xs] for xs, signed in zip(parts, op.signs, strict=True)
        )
        return sum(map(operator.mul, *wide), c)

    return rule


# Each rule, and the modifiers that it knows.
RULES: dict[str, tuple[Callable[[Op], Term], set[str]]] = {
    "abs": (lambda op: z3.If(op.sources[0] < 0, -op.sources[0], op.sources[0]), {"s32"}),
    "lop3": (_lookup, {"b32"}),
    "shf": (_funnel, {"l", "r", "wrap", "clamp", "b32"}),
    "prmt": (_permute, {"b32"}),
    "popc": (lambda op: resized(count_ones(op.sources[0]), 32), {"b32"}),
    "clz": (lambda op: 32 - bit_length(op.sources[0]), {"b32"}),
    "bfind": (_find, {"shiftamt", "u32", "s32", "u64", "s64"}),
    "brev": (lambda op: joined(pieces(op.sources[0], 1)[::-1]), {"b32"}),
    "dp4a": (_dot(8), {"u32", "s32"}),
    "dp2a": (_dot(16), {"lo", "hi", "u32", "s32"}),
}
