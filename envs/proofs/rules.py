"""What each integer instruction of PTX computes, as z3 terms. A predicate is a vector of one bit.

A rule takes an `Op` and gives the result. The tests run every rule against the CPU device.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from ...grammar.ptx.syntax import TYPE_BITS
from .terms import (
    Term,
    Unprovable,
    as_bit,
    bit_length,
    count_ones,
    joined,
    less,
    pieces,
    resized,
    shifted_right,
    z3,
)

_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_RELATIONS = {"eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs"}


class Op(NamedTuple):
    modifiers: tuple[str, ...]
    types: list[str]
    source: Callable[[int, int], Term]  # by its place from 0, at a width

    @property
    def bits(self) -> int:
        return TYPE_BITS[self.types[-1]]

    @property
    def signed(self) -> bool:
        return self.types[-1][0] == "s"

    def sources(self, count: int) -> list[Term]:
        return [self.source(place, self.bits) for place in range(count)]


def _unspecified(condition: Term, otherwise: Term) -> Term:
    return z3.If(condition, z3.FreshConst(otherwise.sort()), otherwise)


def _clamped(wide: Term, bits: int, signed: bool) -> Term:
    low, high = (-(1 << bits - 1), (1 << bits - 1) - 1) if signed else (0, (1 << bits) - 1)
    ends = [z3.BitVecVal(x, bits) for x in (low, high)]
    return z3.If(wide < low, ends[0], z3.If(wide > high, ends[1], resized(wide, bits)))


def _sum(apply: Callable[[Term, Term], Term]) -> Callable[[Op], Term]:
    def rule(op: Op) -> Term:
        if "sat" in op.modifiers:
            return _clamped(apply(*(resized(x, 34, True) for x in op.sources(2))), 32, True)
        return apply(*op.sources(2))

    return rule


def _product(op: Op) -> Term:
    if "lo" in op.modifiers:
        return operator.mul(*op.sources(2))
    whole = operator.mul(*(resized(x, 2 * op.bits, op.signed) for x in op.sources(2)))
    return whole if "wide" in op.modifiers else pieces(whole, op.bits)[1]


def _multiply_add(op: Op) -> Term:
    product = _product(op)
    return product + op.source(2, product.size())


def _quotient(op: Op) -> Term:
    a, b = op.sources(2)
    return _unspecified(b == 0, a / b if op.signed else z3.UDiv(a, b))


def _remainder(op: Op) -> Term:
    a, b = op.sources(2)
    return _unspecified(b == 0, (z3.SRem if op.signed else z3.URem)(a, b))


def _extreme(larger: bool) -> Callable[[Op], Term]:
    def rule(op: Op) -> Term:
        a, b = op.sources(2)
        return z3.If(less(a, b, op.signed), *((b, a) if larger else (a, b)))

    return rule


def _absolute(op: Op) -> Term:
    (a,) = op.sources(1)
    return z3.If(a < 0, -a, a)


def _distance(op: Op) -> Term:
    a, b, c = op.sources(3)
    return c + z3.If(less(a, b, op.signed), b - a, a - b)


def _count(op: Op) -> Term:
    """Counts beyond the width all act alike."""
    count = op.source(1, 32)
    return resized(z3.If(z3.UGT(count, op.bits), op.bits, count), op.bits)


def _funnel(op: Op) -> Term:
    low, high, count = op.sources(3)
    count = count & 31 if "wrap" in op.modifiers else z3.If(z3.UGT(count, 32), 32, count)
    both, count = joined([low, high]), resized(count, 64)
    return (
        pieces(both << count, 32)[1] if "l" in op.modifiers else resized(z3.LShR(both, count), 32)
    )


def _lookup(op: Op) -> Term:
    a, b, c, table = op.sources(4)
    table = z3.simplify(table).as_long()
    terms = [
        (a if term & 4 else ~a) & (b if term & 2 else ~b) & (c if term & 1 else ~c)
        for term in range(8)
        if table >> term & 1
    ]
    return reduce(operator.or_, terms, z3.BitVecVal(0, 32))


def _permute(op: Op) -> Term:
    a, b, selector = op.sources(3)
    chosen = []
    for nibble in pieces(selector, 4)[:4]:
        byte = resized(z3.LShR(joined([a, b]), resized(nibble & 7, 64) << 3), 8)
        chosen.append(z3.If(nibble < 0, byte >> 7, byte))
    return joined(chosen)


def _field(op: Op, first: int) -> tuple[Term, Term, Term]:
    """A field's position and length, and as many ones as it is long."""
    position, length = (resized(op.source(x, 8), op.bits) for x in (first, first + 1))
    return position, length, ~(z3.BitVecVal(-1, op.bits) << length)


def _extract(op: Op) -> Term:
    position, length, ones = _field(op, 1)
    field = shifted_right(op.source(0, op.bits), position, op.signed)
    negative = z3.And(op.signed, length != 0, (field >> length - 1) & 1 == 1)
    return z3.If(negative, field | ~ones, field & ones)


def _insert(op: Op) -> Term:
    (a, b), (position, _, ones) = op.sources(2), _field(op, 2)
    return b & ~(ones << position) | (a & ones) << position


def _find(op: Op) -> Term:
    (a,) = op.sources(1)
    length = bit_length(z3.If(a < 0, ~a, a) if op.signed else a)
    return z3.If(length == 0, -1, op.bits - length if "shiftamt" in op.modifiers else length - 1)


def _comparison(op: Op) -> Term:
    (a, b), relation = op.sources(2), op.modifiers[0]
    if relation in ("gt", "le", "hi", "ls"):
        a, b = b, a
    holds = a == b if relation in ("eq", "ne") else less(a, b, op.signed)
    bit = as_bit(z3.Not(holds) if relation in ("ne", "le", "ge", "ls", "hs") else holds)
    logic = _LOGIC.get(op.modifiers[1])
    return logic(bit, op.source(2, 1)) if logic else bit


def _convert(op: Op) -> Term:
    to, (a,) = op.types[0], op.sources(1)
    if "sat" in op.modifiers:
        return _clamped(resized(a, 66, op.signed), TYPE_BITS[to], to[0] == "s")
    return resized(a, TYPE_BITS[to], op.signed)


def _dot(op: Op) -> Term:
    a, b = (
        [resized(byte, 32, type_[0] == "s") for byte in pieces(word, 8)]
        for word, type_ in zip(op.sources(2), op.types, strict=True)
    )
    return sum(map(operator.mul, a, b), op.source(2, 32))


# Each rule, and the modifiers beside types that it knows.
RULES: dict[str, tuple[Callable[[Op], Term], set[str]]] = {
    "mov": (lambda op: op.source(0, op.bits), set()),
    "add": (_sum(operator.add), {"sat"}),
    "sub": (_sum(operator.sub), {"sat"}),
    "mul": (_product, {"lo", "hi", "wide"}),
    "mad": (_multiply_add, {"lo", "hi", "wide"}),
    "div": (_quotient, set()),
    "rem": (_remainder, set()),
    "neg": (lambda op: -op.source(0, op.bits), set()),
    "abs": (_absolute, set()),
    "sad": (_distance, set()),
    "min": (_extreme(larger=False), set()),
    "max": (_extreme(larger=True), set()),
    **{name: (lambda op, f=f: f(*op.sources(2)), set()) for name, f in _LOGIC.items()},
    "not": (lambda op: ~op.source(0, op.bits), set()),
    "cnot": (lambda op: resized(as_bit(op.source(0, op.bits) == 0), op.bits), set()),
    "lop3": (_lookup, set()),
    "shl": (lambda op: op.source(0, op.bits) << _count(op), set()),
    "shr": (lambda op: shifted_right(op.source(0, op.bits), _count(op), op.signed), set()),
    "shf": (_funnel, {"l", "r", "wrap", "clamp"}),
    "prmt": (_permute, set()),
    "bfe": (_extract, set()),
    "bfi": (_insert, set()),
    "popc": (lambda op: resized(count_ones(op.source(0, op.bits)), 32), set()),
    "clz": (lambda op: op.bits - bit_length(op.source(0, op.bits)), set()),
    "bfind": (_find, {"shiftamt"}),
    "brev": (lambda op: joined(pieces(op.source(0, op.bits), 1)[::-1]), set()),
    "setp": (_comparison, {*_RELATIONS, *_LOGIC}),
    "set": (lambda op: resized(_comparison(op), 32, True), {*_RELATIONS, *_LOGIC}),
    "selp": (lambda op: z3.If(op.source(2, 1) == 1, *op.sources(2)), set()),
    "cvt": (_convert, {"sat"}),
    "dp4a": (_dot, set()),
}


def result_of(name: str, modifiers: tuple[str, ...], source: Callable[[int, int], Term]) -> Term:
    types = [x for x in modifiers if x in TYPE_BITS]
    rule, known = RULES.get(name, (None, set()))
    integers = all(x == "pred" or x[0] in "bus" and x[1:].isdigit() for x in types)
    wide_field = name in ("bfe", "bfi") and types[-1][1:] == "64"
    if rule is None or not types or not integers or wide_field or set(modifiers) - {*types, *known}:
        raise Unprovable(f"there is no rule for {'.'.join((name, *modifiers))}")
    return rule(Op(modifiers, types, source))
