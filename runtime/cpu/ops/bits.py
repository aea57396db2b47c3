"""Logic, shifts, bit fields and permutes."""

from ....grammar.ptx.syntax import Number
from ..compiler.op import Op, handles
from ..ir import Value
from .integers import INTEGERS

BIT_TYPES = ("b16", "b32", "b64")
_WORDS = ("u32", "s32", "u64", "s64")
# For each mode of `prmt`, the ordinary selector that each value of its two control bits stands for.
_PERMUTE_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def _shift_left(x: Value, count: Value) -> Value:
    bits = x.type.bits
    return count.ge(bits).select(0, x << (count & bits - 1).resize(bits))


def _shift_right(x: Value, count: Value, signed: bool) -> Value:
    bits = x.type.bits
    shifted = x.shift_right(count.min(bits - 1).resize(bits), signed)
    return shifted if signed else count.ge(bits).select(0, shifted)


def _low_ones(model: Value, count: Value) -> Value:
    return ~_shift_left(model.like(-1), count)


@handles("and", "or", "xor")
def logic(op: Op) -> None:
    type_ = op.need("pred", *BIT_TYPES)
    a, b = op.sources(type_, type_)
    op.result(a.binary(op.opcode, b))


@handles("not", "cnot")
def invert(op: Op) -> None:
    (a,) = op.sources(op.need("pred", *BIT_TYPES))
    op.result(~a if op.opcode == "not" else a.eq(0).resize(a.type.bits))


@handles("lop3")
def lookup(op: Op) -> None:
    combine = op.pick("and", "or")
    a, b, c, _, *predicate = op.sources(*[op.need("b32")] * 4, *["pred"] * bool(combine))
    table = op.operands[4]
    if not isinstance(table, Number) or not 0 <= table.value < 256:
        raise op.error("its table must be a constant from 0 to 255")

    def expand(table: int, inputs: list[Value]) -> Value:
        half = 1 << len(inputs) >> 1
        if not half:
            return a.like(-(table & 1))
        ones, zeros = expand(table >> half, inputs[1:]), expand(table, inputs[1:])
        return zeros ^ inputs[0] & (ones ^ zeros)

    result = expand(int(table.value), [a, b, c])
    op.result(result, result.ne(0).binary(combine, predicate[0]) if combine else None)


@handles("shl", "shr")
def shift(op: Op) -> None:
    type_ = op.need(*BIT_TYPES, *(INTEGERS if op.opcode == "shr" else ()))
    a, count = op.sources(type_, "u32")
    left = op.opcode == "shl"
    op.result(_shift_left(a, count) if left else _shift_right(a, count, type_[0] == "s"))


@handles("shf")
def funnel_shift(op: Op) -> None:
    left, wraps = op.need("l", "r") == "l", op.need("wrap", "clamp") == "wrap"
    low, high, count = op.sources(*[op.need("b32")] * 3)
    result = high.intrinsic("fshl" if left else "fshr", low, count)
    op.result(result if wraps else count.ge(32).select(low if left else high, result))


@handles("popc", "clz", "brev")
def count(op: Op) -> None:
    (a,) = op.sources(op.need("b32", "b64"))
    result = a.intrinsic({"popc": "ctpop", "clz": "ctlz", "brev": "bitreverse"}[op.opcode])
    op.result(result if op.opcode == "brev" else result.resize(32))


@handles("bfind")
def find_highest(op: Op) -> None:
    type_ = op.need(*_WORDS)
    (a,) = op.sources(type_)
    top = a.type.bits - 1
    a = a ^ a.shift_right(top, signed=True) if type_[0] == "s" else a
    zeros = a.intrinsic("ctlz").resize(32)
    op.result(a.eq(0).select(-1, zeros if op.has("shiftamt") else top - zeros))


@handles("fns")
def find_nth(op: Op) -> None:
    mask, base, offset = op.sources(op.need("b32"), "u32", "s32")
    down = offset.lt(0, signed=True)
    ahead = down.select(mask.intrinsic("bitreverse"), mask)
    ahead &= mask.like(-1) << (down.select(31 - base, base) & 31)
    wanted, position = offset.intrinsic("abs"), mask.like(0)
    for step in (16, 8, 4, 2, 1):
        too_few = (ahead & (1 << position + step) - 1).intrinsic("ctpop").lt(wanted)
        position = too_few.select(position + step, position)
    found = ahead.intrinsic("ctpop").lt(wanted).select(-1, down.select(31 - position, position))
    here = (mask >> (base & 31) & 1).ne(0).select(base, -1)
    op.result(base.gt(31).select(-1, offset.eq(0).select(here, found)))


def _field_bounds(width: int, *values: Value) -> list[Value]:
    # The ISA keeps the low byte of each. On the H100 the 64-bit forms use the whole word.
    return [value & 0xFF if width == 32 else value for value in values]


@handles("bfe")
def extract(op: Op) -> None:
    type_ = op.need(*_WORDS)
    a, *bounds = op.sources(type_, "u32", "u32")
    position, length = _field_bounds(a.type.bits, *bounds)
    signed, kept = type_[0] == "s", _low_ones(a, length)
    shifted = _shift_right(a, position, signed)
    if signed:
        negative = (_shift_right(shifted, length - 1, True) & 1).ne(0) & length.ne(0)
        op.result(negative.select(shifted | ~kept, shifted & kept))
    else:
        op.result(shifted & kept)


@handles("bfi")
def insert(op: Op) -> None:
    type_ = op.need("b32", "b64")
    a, b, *bounds = op.sources(type_, type_, "u32", "u32")
    position, length = _field_bounds(a.type.bits, *bounds)
    hole = _shift_left(_low_ones(a, length), position)
    op.result(b & ~hole | _shift_left(a, position) & hole)


@handles("bmsk")
def make_mask(op: Op) -> None:
    wraps = op.need("wrap", "clamp") == "wrap"
    position, length = (x & 31 if wraps else x for x in op.sources(*[op.need("b32")] * 2))
    op.result(_shift_left(_low_ones(length, length), position))


@handles("szext")
def extend(op: Op) -> None:
    wraps, type_ = op.need("wrap", "clamp") == "wrap", op.need("u32", "s32")
    a, length = op.sources(type_, "u32")
    spare = 32 - (length & 31 if wraps else length.min(32))
    op.result(_shift_right(_shift_left(a, spare), spare, type_[0] == "s"))


@handles("prmt")
def permute(op: Op) -> None:
    a, b, selector = op.sources(*[op.need("b32")] * 3)
    if mode := op.pick(*_PERMUTE_MODES):
        control, selector = selector & 3, selector.like(0)
        for value, ordinary in enumerate(_PERMUTE_MODES[mode]):
            selector = control.eq(value).select(ordinary, selector)
    result = a.like(0)
    for index in range(4):
        nibble = selector >> 4 * index
        byte = (nibble & 4).eq(0).select(a, b) << 24 - ((nibble & 3) << 3)
        byte = (nibble & 8).eq(0).select(byte, byte.shift_right(31, signed=True))
        result |= byte >> 24 << 8 * index
    op.result(result)
