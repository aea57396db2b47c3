"""Bit vectors as a graph of operations, which is simplified as it is built.

Equal expressions are one object. A shift's count may have any width, and counts beyond the value's
width all act alike. A `call` is a PTX instruction that stays whole, such as `fma.rn.f32`. An
`address` is an offset into a region of memory, and has no number.
"""

import functools
import itertools
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from .facts import Facts, facts_of


class Unsupported(Exception):
    """The code does something that has no rule here. The message says what."""


class Value:
    __slots__ = ("__weakref__", "bits", "cases", "detail", "facts", "op", "operands")

    def __init__(self, op: str, operands: "tuple[Value, ...]", detail: Any, facts: Facts) -> None:
        self.op, self.operands, self.detail, self.facts = op, operands, detail, facts
        self.bits = facts.bits
        self.cases: Any = None  # kept for `paths.py`

    @property
    def number(self) -> int | None:
        return self.detail if self.op == "constant" else None


_MADE = weakref.WeakValueDictionary[Hashable, Value]()
_COUNTER = itertools.count()
_COMMUTES = {"add", "mul", "and", "or", "xor", "eq", "umin", "umax", "smin", "smax"}


@functools.lru_cache(maxsize=4096)
def _constant(bits: int, number: int) -> Value:
    facts = Facts(bits, number, number).refined()
    return _MADE.setdefault((bits, number), Value("constant", (), number, facts))


def constant(bits: int, number: int) -> Value:
    return _constant(bits, number % (1 << bits))


TRUE, FALSE = constant(1, 1), constant(1, 0)


def symbol(name: str, facts: Facts) -> Value:
    return Value("symbol", (), name, facts.refined())


def unknown(bits: int, name: str = "unknown") -> Value:
    """Some value that the code does determine."""
    return symbol(f"{name}{next(_COUNTER)}", Facts.of_bits(bits))


def undefined(bits: int) -> Value:
    """What a register holds before it is written."""
    return Value("undefined", (), f"undefined{next(_COUNTER)}", Facts.of_bits(bits))


def made(op: str, bits: int, operands: Sequence[Value], detail: Hashable = None) -> Value:
    key = (op, bits, detail, *map(id, operands))
    if (value := _MADE.get(key)) is None:
        facts = facts_of(op, bits, [x.facts for x in operands], detail)
        if op == "and" and _clears_lowest_one(*operands):  # so that `x &= x - 1` ends
            low = min(x.facts.trailing_zeros for x in operands if x.op != "add")
            facts = facts._replace(zeros=facts.zeros | (2 << low) - 1).refined()
        if facts.is_constant:
            return constant(bits, facts.low)
        value = _MADE[key] = Value(op, tuple(operands), detail, facts)
    return value


def _clears_lowest_one(a: Value, b: Value) -> bool:
    less_one = constant(a.bits, -1)
    return any(
        x.op != "add" and y.op == "add" and y.operands == (x, less_one) for x, y in ((a, b), (b, a))
    )


def address(region: Hashable, offset: Value) -> Value:
    return made("address", 64, [offset], region)


def binary(op: str, a: Value, b: Value | int) -> Value:
    b = constant(a.bits, b) if isinstance(b, int) else b
    if a.bits != b.bits and op not in ("shl", "ushr", "sshr"):
        raise Unsupported(f"an instruction mixes values of {a.bits} and {b.bits} bits")
    if op in _COMMUTES and (a.op == "constant" or b.op == "address"):
        a, b = b, a
    simpler = _of_address(op, a, b) if a.op == "address" else _simpler(op, a, b)
    return simpler or made(op, 1 if op in ("eq", "ult", "slt") else a.bits, [a, b])


def _of_address(op: str, a: Value, b: Value) -> Value | None:
    (offset,) = a.operands
    if b.op == "address":
        if a.detail != b.detail or op not in ("sub", "eq", "ult", "slt"):
            return None
        return binary("slt" if op == "ult" else op, offset, b.operands[0])
    # nvcc adds with `or` where it knows that the address has zeros.
    within_alignment = op == "or" and b.facts.ends()[1] < a.detail.region.alignment
    if op in ("add", "sub") or within_alignment:
        return address(a.detail, binary(op, offset, b))
    return None


def _simpler(op: str, a: Value, b: Value) -> Value | None:
    number, full = b.number, a.facts.mask
    if a is b and op in ("eq", "ult", "slt"):
        return constant(1, op == "eq")
    if a is b and op in ("and", "or", "sub", "xor"):
        return a if op in ("and", "or") else constant(a.bits, 0)
    if op == "sub" and b.op == "and" and b.operands[0] is a and b.operands[1].number is not None:
        return binary("and", a, ~b.operands[1].detail)
    if op in ("sdiv", "srem") and min(a.facts.ends(True)[0], b.facts.ends(True)[0]) >= 0:
        return binary("u" + op[1:], a, b)
    if number is None:
        return None
    if op == "sub":
        return binary("add", a, -number)
    if number == 0 and op in ("add", "or", "xor", "shl", "ushr", "sshr"):
        return a
    if (op, number) == ("mul", 1) or op == "and" and number | a.facts.zeros == full:
        return a
    if op in ("add", "xor", "and") and a.op == op and a.operands[1].number is not None:
        return binary(op, a.operands[0], binary(op, a.operands[1], b))
    if op == "eq" and a.bits == 1:
        return a if number else inverted(a)
    if op == "eq" and a.op == "select" and all(x.op == "constant" for x in a.operands[1:]):
        return select(a.operands[0], *(binary("eq", x, b) for x in a.operands[1:]))
    return None


def inverted(a: Value) -> Value:
    return binary("xor", a, -1)


def select(condition: Value, yes: Value, no: Value) -> Value:
    if yes.bits != no.bits:
        raise Unsupported(f"an instruction mixes values of {yes.bits} and {no.bits} bits")
    if condition.number is not None or yes is no:
        return yes if condition.number else no
    if condition.op == "xor" and condition.operands[1] is TRUE:
        return select(condition.operands[0], no, yes)
    if {yes, no} == {TRUE, FALSE}:
        return condition if yes is TRUE else inverted(condition)
    if yes.op == no.op == "address" and yes.detail == no.detail:
        return address(yes.detail, select(condition, yes.operands[0], no.operands[0]))
    return made("select", yes.bits, [condition, yes, no])


def extract(a: Value, low: int, bits: int) -> Value:
    if bits == a.bits:
        return a
    if a.op == "extract":
        return extract(a.operands[0], a.detail + low, bits)
    if a.op in ("concat", "sext") and low + bits <= a.operands[0].bits:
        return extract(a.operands[0], low, bits)
    if a.op == "concat" and low >= a.operands[0].bits:
        return extract(a.operands[1], low - a.operands[0].bits, bits)
    return made("extract", bits, [a], low)


def concat(low: Value, high: Value) -> Value:
    """It undoes `pieces`, also through a selection, since memory holds single bytes."""
    if low.op == high.op == "extract" and low.operands == high.operands:
        if low.detail + low.bits == high.detail:
            return extract(low.operands[0], low.detail, low.bits + high.bits)
    if low.op == high.op == "select" and low.operands[0] is high.operands[0]:
        return select(low.operands[0], *map(concat, low.operands[1:], high.operands[1:]))
    if low.op == high.op == "undefined":
        return made("undefined", low.bits + high.bits, [], f"{low.detail}+{high.detail}")
    return made("concat", low.bits + high.bits, [low, high])


def pieces(a: Value, bits: int) -> list[Value]:
    """From the low end."""
    return [extract(a, at, bits) for at in range(0, a.bits, bits)]


def joined(parts: Sequence[Value]) -> Value:
    middle = len(parts) // 2
    return concat(joined(parts[:middle]), joined(parts[middle:])) if middle else parts[0]


def resized(a: Value, bits: int, signed: bool = False) -> Value:
    if bits <= a.bits:
        return extract(a, 0, bits)
    if signed and a.facts.ends(signed=True)[0] < 0:
        return made("sext", bits, [a])
    return concat(a, constant(bits - a.bits, 0))


def all_of(conditions: Iterable[Value]) -> Value:
    return functools.reduce(functools.partial(binary, "and"), conditions, TRUE)


def walk(roots: Iterable[Value], known: Any = ()) -> list[Value]:
    """Every value that the roots need and that is not `known`, each after its operands."""
    order: dict[Value, None] = {}
    stack = [(root, False) for root in roots][::-1]
    while stack:
        value, ready = stack.pop()
        if ready:
            order[value] = None
        elif value not in order and value not in known:
            stack += [(value, True), *((x, False) for x in reversed(value.operands))]
    return list(order)
