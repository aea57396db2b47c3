"""One tile's D = A·B + C, on registers in the layout of `mma`, with Hopper's rounding.

A tensor core does not add as floats do. It aligns a row's exact products and the accumulator to the
largest exponent among them, cuts each to 25 bits behind the point, and cuts their sum to float32.
"""

from functools import reduce
from typing import NamedTuple

from ..compiler.op import Op
from ..ir import F64, I16, I32, PTR, Builder, Unit, Value
from ..native.layout import WARP_SIZE
from .formats import (
    DOUBLE,
    F16,
    FORMATS,
    SINGLE,
    canonical,
    halves,
    join_halves,
    magnitude,
    narrow,
    propagate_nan,
    widen,
)
from .integers import field

BITS = {"f16": 16, "bf16": 16, "tf32": 32, "f32": 32, "f64": 64, "s32": 32}
BITS |= {"s8": 8, "u8": 8, "s4": 4, "u4": 4}
_ROWS, _COLUMNS = 16, 8
_KEPT_BITS = 25
REGISTER_BYTES = 4 * WARP_SIZE


class Types(NamedTuple):
    d: str
    a: str
    b: str
    c: str
    saturates: bool = False

    @property
    def go_together(self) -> bool:
        if self.a[0] in "su":
            are_narrow = self.b[0] in "su" and BITS[self.a] == BITS[self.b] < 32
            return are_narrow and self[::3] == ("s32",) * 2
        sums = {"f16": {"f16", "f32"}, "f64": {"f64"}, "f32": set()}.get(self.a, {"f32"})
        return self.a == self.b and {self.c, self.d} <= sums and not self.saturates


def per_register(type_: str) -> int:
    return max(32 // BITS[type_], 1)


def multiply_tile(
    op: Op, types: Types, a: list[Value], b: list[Value], c: list[Value]
) -> list[Value]:
    a, b, c = ([x.spread(WARP_SIZE) for x in registers] for registers in (a, b, c))
    if types.d in ("s32", "f64"):
        rows = len(c) // 2
        return [_exact(op, types, n % 2, x, a[n // 2 :: rows], b) for n, x in enumerate(c)]
    if types.c == "f16":
        c = [widen(half, F16).as_int() for x in c for half in halves(x)]
    data, depth = op.running.data, 4 * per_register(types.a) * len(b)
    is_half = types[::3] == ("f16",) * 2
    for index, value in enumerate([*c, *a, *b]):
        data.at(index * REGISTER_BYTES).store(value)
    op.b.call(tile_function(op.b.unit, types.a, depth, is_half), None, data)
    d = [data.at(index * REGISTER_BYTES).load(I32.times(WARP_SIZE)) for index in range(4)]
    if types.d == "f16":
        d = [narrow(x.as_float(), F16) for x in d]
        return [join_halves(*d[:2]), join_halves(*d[2:])]
    return d


def tile_function(unit: Unit, type_: str, depth: int, is_half: bool = False) -> str:
    name = f"mma_{type_}_k{depth}_{is_half}"
    if name not in unit.functions:
        _define(unit.function(name, None, PTR), type_, depth, is_half)
    return name


def _exact(op: Op, types: Types, column: int, c: Value, a: list[Value], b: list[Value]) -> Value:
    """One register of D, in integers or by a chain of float64 FMAs."""
    name, given = f"mma_{'_'.join(map(str, types))}_{column}_{len(b)}", [c, *a, *b]
    if name not in op.b.unit.functions:
        own = op.b.unit.function(name, None, PTR)
        data, size = own.arguments[0], REGISTER_BYTES * c.type.bits // 32
        start, *rest = (data.at(n * size).load(c.type) for n in range(len(given)))
        pairs = [
            (
                x.shuffle(lane - lane % 4 + n for lane in range(WARP_SIZE)),
                y.shuffle(4 * (lane % 4 * 2 + column) + n for lane in range(WARP_SIZE)),
            )
            for x, y in zip(rest[: len(a)], rest[len(a) :], strict=True)
            for n in range(4)
        ]
        data.store((_chained if types.d == "f64" else _dotted)(types, start, pairs))
    for index, value in enumerate(given):
        op.running.data.at(index * REGISTER_BYTES * c.type.bits // 32).store(value)
    op.b.call(name, None, op.running.data)
    return op.running.data.load(c.type)


def _chained(_: Types, start: Value, pairs: list[tuple[Value, Value]]) -> Value:
    total = start.as_float()
    for x, y in ((x.as_float(), y.as_float()) for x, y in pairs):
        total = propagate_nan(x.intrinsic("fma", y, total), y, total, x)
    return total.as_int()


def _dotted(types: Types, start: Value, pairs: list[tuple[Value, Value]]) -> Value:
    bits, a_signed, b_signed = BITS[types.a], types.a[0] == "s", types.b[0] == "s"
    terms = (
        field(x, n, bits, a_signed) * field(y, n, bits, b_signed)
        for x, y in pairs
        for n in range(32 // bits)
    )
    total = reduce(Value.__add__, terms)
    return start.intrinsic("sadd.sat", total) if types.saturates else start + total


def _unit(x: Value, least: float) -> Value:
    """The power of two in a number's exponent field, or 0 for zero."""
    power = (x.as_int() & DOUBLE.infinity).as_float()
    return x.eq(0.0).select(0.0, _larger(power, power.like(least)))


def _larger(x: Value, y: Value) -> Value:
    return x.gt(y).select(x, y)


def _elements(pointer: Value, type_: str, count: int) -> tuple[Value, Value]:
    """Numbers in the order of their registers, as float64, and their units."""
    if type_ == "tf32":
        numbers = (pointer.load(I32.times(count)) & ~0x1FFF).as_float().resize(64)
    else:
        numbers = widen(pointer.load(I16.times(count)), FORMATS[type_]).resize(64)
    return numbers, _unit(numbers, 2.0 ** (-14 if type_ == "f16" else -126))


def _define(b: Builder, type_: str, depth: int, is_half: bool) -> None:
    """A function on the registers of C, A and B, side by side. It leaves D in the place of C."""
    data, width = b.arguments[0], 4 * per_register(type_)  # Four lanes hold `width` steps of k.
    a_start, b_start = 4 * REGISTER_BYTES, (4 + 2 * depth // width) * REGISTER_BYTES
    left = [b.variable(x).pointer for x in _elements(data.at(a_start), type_, _ROWS * depth)]
    right = _elements(data.at(b_start), type_, _COLUMNS * depth)
    with b.count(b.constant(I32, _ROWS)) as row:
        even = data.at((row >> 3) * 2 * REGISTER_BYTES + (row & 7) * 16)
        odd, order = even.at(REGISTER_BYTES), [0, 4, 1, 5, 2, 6, 3, 7]
        start = even.load(I32.times(4)).shuffle(order, odd.load(I32.times(4))).as_float().resize(64)
        terms, units = [start], [_unit(start, 2.0 ** (-14 if is_half else -126))]
        for k in range(depth):
            step, within = divmod(k, width)
            ours = (row + step * _ROWS) * width + within
            theirs = [(step * _COLUMNS + column) * width + within for column in range(_COLUMNS)]
            for found, x, y in zip((terms, units), left, right, strict=True):
                found.append(x.at(ours * 8).load(F64) * y.shuffle(theirs))
        result = _add(terms, reduce(_larger, units), is_half)
        even.store(result.shuffle(range(0, _COLUMNS, 2)))
        odd.store(result.shuffle(range(1, _COLUMNS, 2)))


def _add(terms: list[Value], unit: Value, is_half: bool) -> Value:
    step = _larger(unit, unit.like(2.0**-133)) * 2.0**-_KEPT_BITS
    scale = 1.0 / step
    total = reduce(Value.__add__, ((x * scale).intrinsic("trunc") for x in terms)) * step
    plain = reduce(Value.__add__, terms)
    total = magnitude(plain).ge(DOUBLE.infinity).select(plain, total)
    if is_half:  # A float16 sum is rounded to nearest.
        total = widen(narrow(total, F16), F16).resize(64)
    overflows = magnitude(total).as_float().ge(2.0**128)
    bits = overflows.select(narrow(total, SINGLE), narrow(total, SINGLE, "rz"))
    return canonical(magnitude(bits).eq(0).select(0, bits).as_float()).as_int()
