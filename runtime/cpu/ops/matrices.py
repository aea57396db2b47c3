"""Tensor-core instructions: `ldmatrix`, and `mma.sync` with Hopper's rounding.

A tensor core does not add as floats do. It aligns a row's exact products and the accumulator to the
largest exponent among them, cuts each to 25 bits behind the point, and cuts their sum to float32.
"""

from functools import reduce

from ..compiler.op import Op, handles
from ..ir import F64, I16, I32, PTR, Builder, Value
from ..native.layout import WARP_SIZE, Fault
from .access import GENERIC, Site
from .formats import DOUBLE, FORMATS, SINGLE, canonical, magnitude, narrow, widen

_DEPTHS = {"f16": (8, 16), "bf16": (8, 16), "tf32": (4, 8)}
_ROWS, _COLUMNS = 16, 8
_KEPT_BITS = 25
_REGISTER = 4 * WARP_SIZE  # bytes


def _whole_warp(op: Op) -> None:
    op.need("sync")
    op.need("aligned")
    lanes = op.lanes
    op.c.fault_in(lanes.eq(0).select(0, ~lanes), Fault.PARTIAL_WARP, op.step.line)


@handles("ldmatrix")
def load_matrices(op: Op) -> None:
    _whole_warp(op)
    op.expect(2)
    op.need("m8n8")
    op.need("b16")
    count, transposed = int(op.need("x1", "x2", "x4")[1]), op.has("trans")
    site = Site(op, op.operands[1], op.pick("shared", "shared::cta"), 16, GENERIC)
    site.lanes &= (1 << 8 * count) - 1  # Each of these lanes names a row.
    site.call("load16")
    for index, target in enumerate(op.items(op.operands[0], count)):
        matrix = op.running.data.at(index * _REGISTER).load(I16.times(64))
        if transposed:
            matrix = matrix.shuffle(8 * (i % 8) + i // 8 for i in range(64))
        words = I32.times(WARP_SIZE)
        op.write(target, op.b.value(words, f"bitcast {matrix} to {words}"))


@handles("mma")
def multiply(op: Op) -> None:
    _whole_warp(op)
    op.expect(4)
    type_ = op.need(*_DEPTHS)
    depth = int(op.need(*(f"m16n8k{k}" for k in _DEPTHS[type_]))[6:])
    for word in ("row", "col", "f32", type_, "f32"):
        op.need(word)
    steps, data = depth // _DEPTHS[type_][0], op.running.data
    results, a, b, c = op.operands
    values = [op.read(x, "f32").as_int() for x in op.items(c, 4)]
    values += [op.read(x, "b32") for x in (*op.items(a, 2 * steps), *op.items(b, steps))]
    for index, value in enumerate(values):
        data.at(index * _REGISTER).store(value.spread(WARP_SIZE))
    name = f"mma_{type_}_k{depth}"
    if name not in op.b.unit.functions:
        _define(op.b.unit.function(name, None, PTR), type_, depth)
    op.b.call(name, None, data)
    for index, target in enumerate(op.items(results, 4)):
        op.write(target, data.at(index * _REGISTER).load(I32.times(WARP_SIZE)))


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


def _define(b: Builder, type_: str, depth: int) -> None:
    """A function on the registers of C, A and B, side by side. It leaves D in the place of C."""
    data, width = b.arguments[0], _DEPTHS[type_][0]  # Four lanes hold `width` steps of k.
    a_start, b_start = 4 * _REGISTER, (4 + 2 * depth // width) * _REGISTER
    left = [b.variable(x).pointer for x in _elements(data.at(a_start), type_, _ROWS * depth)]
    right = _elements(data.at(b_start), type_, _COLUMNS * depth)
    with b.count(b.constant(I32, _ROWS)) as row:
        even = data.at((row >> 3) * 2 * _REGISTER + (row & 7) * 16)
        odd, order = even.at(_REGISTER), [0, 4, 1, 5, 2, 6, 3, 7]
        start = even.load(I32.times(4)).shuffle(order, odd.load(I32.times(4))).as_float().resize(64)
        terms, units = [start], [_unit(start, 2.0**-126)]
        for k in range(depth):
            step, within = divmod(k, width)
            ours = (row + step * _ROWS) * width + within
            theirs = [(step * _COLUMNS + column) * width + within for column in range(_COLUMNS)]
            for found, x, y in zip((terms, units), left, right, strict=True):
                found.append(x.at(ours * 8).load(F64) * y.shuffle(theirs))
        result = _add(terms, reduce(_larger, units))
        even.store(result.shuffle(range(0, _COLUMNS, 2)))
        odd.store(result.shuffle(range(1, _COLUMNS, 2)))


def _add(terms: list[Value], unit: Value) -> Value:
    step = _larger(unit, unit.like(2.0**-133)) * 2.0**-_KEPT_BITS
    scale = 1.0 / step
    total = reduce(Value.__add__, ((x * scale).intrinsic("trunc") for x in terms)) * step
    plain = reduce(Value.__add__, terms)
    total = magnitude(plain).ge(DOUBLE.infinity).select(plain, total)
    overflows = magnitude(total).as_float().ge(2.0**128)
    bits = overflows.select(narrow(total, SINGLE), narrow(total, SINGLE, "rz"))
    return canonical(magnitude(bits).eq(0).select(0, bits).as_float()).as_int()
