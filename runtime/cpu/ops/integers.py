"""Integer arithmetic."""

from ..compiler.op import Op, handles
from ..compiler.steps import CARRY
from ..ir import F64, I32, Value
from .convert import clamp, limits
from .formats import each_element

SIGNED = ("s16", "s32", "s64")
INTEGERS = (*SIGNED, "u16", "u32", "u64")
_PAIRS = ("s16x2", "u16x2")


def _saturating_sum(a: Value, b: Value) -> Value:
    return clamp(a.resize(64, True) + b.resize(64, True), True, *limits(True, 32)).resize(32)


def _sum(op: Op, a: Value, b: Value, subtract: bool = False) -> Value:
    """Adds with the carries that the instruction asks for.

    As on the GPU, a subtraction adds the complement, so its carry is set when it does not borrow.
    """
    carries_in, carries_out = op.opcode in ("addc", "subc", "madc"), op.has("cc")
    if not (carries_in or carries_out):
        return a - b if subtract else a + b
    b = ~b if subtract else b
    carry = op.read(CARRY, "pred").resize(a.type.bits) if carries_in else int(subtract)
    partial = a + b
    total = partial + carry
    if carries_out:
        op.write(CARRY, partial.lt(a) | total.lt(partial))
    return total


@handles("add", "sub", "addc", "subc")
def add(op: Op) -> None:
    type_ = op.need(*INTEGERS, *(_PAIRS if op.opcode == "add" else ()))
    a, b = op.sources(type_, type_)
    subtract = op.opcode.startswith("sub")
    if type_ in _PAIRS:
        op.result(each_element(type_, lambda x, y: x + y, a, b))
    elif type_ == "s32" and op.opcode in ("add", "sub") and op.has("sat"):
        op.result(_saturating_sum(a, -b.resize(64, True) if subtract else b))
    else:
        op.result(_sum(op, a, b, subtract))


@handles("mul", "mad", "madc", "mul24", "mad24")
def multiply(op: Op) -> None:
    short = op.opcode.endswith("24")
    type_ = op.need(*(("s32", "u32") if short else INTEGERS))
    signed, bits = type_[0] == "s", int(type_[1:])
    part = op.need("lo", "hi", *(() if short or bits == 64 else ("wide",)))
    addend = [f"{type_[0]}{2 * bits}" if part == "wide" else type_] * op.opcode.startswith("mad")
    a, b, *rest = op.sources(type_, type_, *addend)
    if short:
        a, b = ((x << 8).shift_right(8, signed) for x in (a, b))
    if part == "lo":
        product = a * b
    else:
        product = a.resize(2 * bits, signed) * b.resize(2 * bits, signed)
        product = (product >> (16 if short else bits)).resize(bits) if part == "hi" else product
    if rest and (type_, part) == ("s32", "hi") and op.has("sat"):
        op.result(_saturating_sum(product, rest[0]))
    else:
        op.result(_sum(op, product, rest[0]) if rest else product)


@handles("div", "rem")
def divide(op: Op) -> None:
    type_ = op.need(*INTEGERS)
    signed, (a, b) = type_[0] == "s", op.sources(type_, type_)
    # The host traps on a zero divisor, and on the least integer over -1.
    by_minus_one = b.eq(-1) if signed else b.ne(b)
    safe = (b.eq(0) | by_minus_one).select(1, b)
    if a.type.bits < 64 and b.type.lanes + a.type.lanes and b.number is None:
        # Hosts divide vectors of floats but not of integers, and float64 is exact here.
        x, y = (
            v.resize(32, signed).convert("sitofp" if signed else "uitofp", F64) for v in (a, safe)
        )
        quotient = (x / y).convert("fptosi" if signed else "fptoui", I32)
        quotient = quotient.resize(a.type.bits)
    else:
        quotient = a.binary("sdiv" if signed else "udiv", safe)
    quotient = by_minus_one.select(-a, quotient)
    op.result(b.eq(0).select(-1, quotient if op.opcode == "div" else a - quotient * b))


@handles("abs", "neg")
def change_sign(op: Op) -> None:
    (a,) = op.sources(op.need(*SIGNED))
    op.result(a.intrinsic("abs") if op.opcode == "abs" else -a)


@handles("min", "max")
def extreme(op: Op) -> None:
    type_ = op.need(*INTEGERS, *_PAIRS)
    signed = type_[0] == "s"
    rectify = type_ in ("s32", "s16x2") and op.has("relu")

    def element(a: Value, b: Value) -> Value:
        chosen = a.min(b, signed) if op.opcode == "min" else a.max(b, signed)
        return chosen.max(0, signed) if rectify else chosen

    op.result(each_element(type_, element, *op.sources(type_, type_)))


@handles("sad")
def absolute_difference(op: Op) -> None:
    type_ = op.need(*INTEGERS)
    signed, (a, b, c) = type_[0] == "s", op.sources(type_, type_, type_)
    op.result(a.max(b, signed) - a.min(b, signed) + c)


def field(word: Value, index: int, bits: int, signed: bool) -> Value:
    """One of the equal parts of a word, extended to 32 bits."""
    return (word << 32 - bits * (index + 1)).shift_right(32 - bits, signed)


@handles("dp4a", "dp2a")
def dot_product(op: Op) -> None:
    count = int(op.opcode[2])
    first = 2 * (count == 2 and op.need("lo", "hi") == "hi")
    a_signed, b_signed = (op.need("s32", "u32") == "s32" for _ in range(2))
    a, b, total = op.sources("b32", "b32", "b32")
    for index in range(count):
        total += field(a, index, 32 // count, a_signed) * field(b, first + index, 8, b_signed)
    op.result(total)
