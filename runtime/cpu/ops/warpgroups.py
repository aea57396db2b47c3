"""`wgmma`, and `setmaxnreg`. Each warp multiplies its 16 rows at once, with `mma`'s rounding."""

import re

from ....grammar.ptx.syntax import Number
from ..compiler.op import Op, handles
from ..compiler.steps import Operand, Several
from ..ir import I16, I32, I64, PTR, Value
from ..native.context import PREFIX, Context
from ..native.layout import WARP_SIZE, Access, Queue, Status
from .matrices import transposed, whole_warp
from .products import REGISTER_BYTES, per_register, tile_function
from .tensor_copies import end_group, swizzled

_WORDS, _MOST_SUMS = I32.times(WARP_SIZE), 128


@handles("setmaxnreg")
def set_registers(op: Op) -> None:
    whole_warp(op)
    op.need("inc", "dec")
    op.need("u32")
    op.expect(1)


def _flag(op: Op, operand: Operand, *allowed: int) -> int:
    if not isinstance(operand, Number) or operand.value not in allowed:
        raise op.error(f"expected {' or '.join(map(str, allowed))} for a sign or a transposition")
    return int(operand.value)


@handles("wgmma")
def multiply(op: Op) -> None:
    action = op.need("fence", "commit_group", "wait_group", "mma_async")
    whole_warp(op)
    if action != "mma_async":
        end_group(op, action, Queue.WGMMA)
        return
    op.need("f32")
    type_ = op.need(op.need("f16", "bf16", "tf32"))
    shapes = (f"m64n{n}k{8 * per_register(type_)}" for n in range(8, 257, 8))
    columns = int(re.split("[nk]", op.need(*shapes))[1])
    in_registers = len(op.operands) > 1 and isinstance(op.operands[1], Several)
    op.expect(6 if type_ == "tf32" else 8 - in_registers)
    sums, a, b, adds, *flags = list(op.operands)
    signs = [_flag(op, x, 1, -1) for x in flags[:2]]
    turned = [0, 0, *(_flag(op, x, 0, 1) for x in flags[2:])][-2:]
    name = f"wgmma_{type_}_{in_registers}_{turned[0]}_{turned[1]}_{signs[0] == signs[1]}"
    if PREFIX + name not in op.b.unit.functions:
        function = Context.define(op.b.unit, name, PTR, I64, I64, I32, I32, I32)
        _define(function, type_, in_registers, turned, signs[0] != signs[1])
    registers = op.b.scratch("wgmma", (4 + _MOST_SUMS) * REGISTER_BYTES)
    targets, given = op.items(sums, columns // 2), op.items(a, 4) if in_registers else ()
    for n, x in [*enumerate(given), *enumerate(targets, 4)]:
        registers.at(n * REGISTER_BYTES).store(op.read(x, "b32").spread(WARP_SIZE))
    a, b = (op.read(x, "b64").lane(0) for x in (b if in_registers else a, b))
    keeps = op.read(adds, "pred").lane(0).resize(32)
    with op.b.when(op.lanes.ne(0)):
        op.c.call_or_fault(name, registers, a, b, columns // 8, keeps, op.step.line)
    for n, target in enumerate(targets, 4):
        op.write(target, registers.at(n * REGISTER_BYTES).load(_WORDS))


def _row_addresses(descriptor: Value, group: Value, chunk: Value, row: Value, turned: int) -> Value:
    """Of a row of the matrix of 8 x 16 bytes that is `group` down the operand and `chunk` in k."""
    start, leading, stride = ((descriptor >> n & 0x3FFF).resize(32) << 4 for n in (0, 16, 32))
    mode = (descriptor >> 62).resize(32)
    chunks = mode.eq(0).select(1, 16) >> mode
    if turned:
        offset = group.binary("urem", chunks) * 16 + group.binary("udiv", chunks) * leading
        offset += chunk * stride
    else:
        offset = group * stride + chunk * 16
    offset = mode.eq(0).select(group * stride + chunk * leading, offset)
    return swizzled(start + offset + row * chunks * 16, chunks)


def _define(c: Context, type_: str, in_registers: bool, turned: list[int], negated: bool) -> None:
    """A function on A's four registers and then the sums, side by side."""
    b, (registers, left, right, tiles, keeps, line) = c.b, c.arguments
    work, addresses = b.buffer(12 * REGISTER_BYTES), b.buffer(8 * WARP_SIZE)
    matrix, row = c.lane_ids >> 3, c.lane_ids & 7

    def fetch(first: int, count: int, rows: Value, turned: int) -> None:
        """As `ldmatrix` does."""
        addresses.store(rows.resize(64))
        data, lanes = work.at(first * REGISTER_BYTES), (1 << 8 * count) - 1
        flags = Access.SHARED | Access.WGMMA
        c.call_or_fault("load16", addresses, data, lanes, line, flags, addresses)
        for place in (data.at(n * REGISTER_BYTES) for n in range(count * turned)):
            place.store(transposed(place.load(I16.times(64))))

    a, four = work.at(4 * REGISTER_BYTES), I32.times(4 * WARP_SIZE)
    if in_registers:
        a.store(registers.load(four))
    else:
        group = (c.warp["index"] & 3) * 2 + (matrix & 1)
        fetch(4, 4, _row_addresses(left, group, matrix >> 1, row, turned[0]), turned[0])
    if negated:
        a.store(a.load(four) ^ (0x80000000 if type_ == "tf32" else 0x80008000))
    function = tile_function(b.unit, type_, 8 * per_register(type_))
    with b.count(tiles) as tile:
        sums = registers.at((tile + 1) * (4 * REGISTER_BYTES))
        work.store(keeps.ne(0).select(sums.load(four), 0))
        fetch(8, 2, _row_addresses(right, tile, matrix, row, turned[1]), turned[1])
        b.call(function, None, work)
        sums.store(work.load(four))
    b.ret(Status.DONE)
