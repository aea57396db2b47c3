"""`cvt`: conversions between all integer and floating-point types."""

from ....grammar.ptx.syntax import TYPE_BITS
from ..compiler.op import Op, handles
from ..ir import F32, F64, Value, integer
from . import eight_bits
from .formats import (
    BF16,
    DOUBLE,
    FORMATS,
    ROUNDINGS,
    SINGLE,
    TF32,
    Format,
    canonical,
    flush,
    flush_if_tiny,
    is_nan,
    join_halves,
    magnitude,
    narrow,
    propagate_nan,
    relu,
    round_to_odd_sum,
    rounded,
    saturate,
    widen,
)

_INTEGERS = tuple(f"{kind}{bits}" for kind in "us" for bits in (8, 16, 32, 64))
_SCALARS = (*_INTEGERS, "f16", "bf16", "f32", "f64")
_TO_INTEGER = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


def limits(signed: bool, bits: int) -> tuple[int, int]:
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if signed else (0, (1 << bits) - 1)


def clamp(x: Value, signed: bool, low: int, high: int) -> Value:
    least, greatest = limits(signed, x.type.bits)
    x = x.max(low, signed) if low > least else x
    return x.min(high, signed) if high < greatest else x


@handles("cvt")
def convert(op: Op) -> None:
    if op.has("pack"):
        _pack(op)
        return
    if set(op.modifiers) & set(eight_bits.PAIRS):
        eight_bits.convert(op)
        return
    target, source = op.need(*_SCALARS, "f16x2", "bf16x2", "tf32"), op.need(*_SCALARS)
    op.expect(3 if target.endswith("x2") else 2)
    values = [op.read(operand, source, wider=True) for operand in op.operands[1:]]
    ftz = "f32" in (target, source) and op.has("ftz")
    if ftz and source == "f32" and target != "f16":  # The H100 does not flush on the way to f16.
        values = [flush(value, SINGLE) for value in values]
    if source in _INTEGERS and target in _INTEGERS:
        (x,), signed, bits = values, source[0] == "s", TYPE_BITS[target]
        x = clamp(x, signed, *limits(target[0] == "s", bits)) if op.has("sat") else x
        result = x.resize(bits, signed)
    elif target in _INTEGERS:
        op.has("sat")  # It always saturates.
        result = _to_integer(widen(values[0], FORMATS[source]), target, op.need(*_TO_INTEGER))
    elif target == "tf32":
        result = _to_tf32(op, source, values[0])
    else:
        result = _to_float(op, target, source, values, ftz)
    op.write(op.operands[0], result, extend=target)


def _to_integer(x: Value, target: str, rounding: str) -> Value:
    signed, bits = target[0] == "s", TYPE_BITS[target]
    low, high = limits(signed, bits)
    whole = x.intrinsic(_TO_INTEGER[rounding])
    inside = whole.ge(float(low)) & whole.lt(float(high + 1))
    opcode = "fptosi" if signed or bits < 32 else "fptoui"
    result = inside.select(whole, 0.0).convert(opcode, integer(max(bits, 32))).resize(bits)
    result = inside.select(result, whole.gt(0.0).select(result.like(high), low))
    return x.is_nan().select(1 << bits - 1 if 64 in (bits, x.type.bits) else 0, result)


def _from_integer(x: Value, signed: bool, format_: Format, rounding: str) -> Value:
    if x.type.bits < 64:
        x = x.resize(32, signed)
        if format_ == SINGLE and rounding == "rn":
            return x.convert("sitofp" if signed else "uitofp", F32)
        exact = x.convert("sitofp" if signed else "uitofp", F64)
    else:
        high = (x >> 32).resize(32).convert("sitofp" if signed else "uitofp", F64) * 2.0**32
        low = x.resize(32).convert("uitofp", F64)
        if format_ == DOUBLE:
            return rounded(rounding, lambda a, b: a + b, high, low)
        exact = round_to_odd_sum(high, low)
    return exact if format_ == DOUBLE else _round(exact, format_, rounding)


def _round(x: Value, format_: Format, rounding: str) -> Value:
    if format_.bits == 16:
        return narrow(x, format_, rounding)
    return rounded(rounding, lambda wide: wide.resize(format_.bits), x)


def _between_floats(x: Value, source: Format, target: Format, rounding: str, ftz: bool) -> Value:
    """Whether a NaN keeps its bits is as the H100 has it."""
    if source == target and source.bits > 16 and not (rounding or ftz):
        return x
    wide = widen(x, source)
    wide = canonical(wide) if ftz and source != DOUBLE else wide
    if rounding in _TO_INTEGER:
        wide, rounding = wide.intrinsic(_TO_INTEGER[rounding]), "rn"
    result = _round(wide, target, rounding or "rn")
    if source != DOUBLE:
        return canonical(result) if target == SINGLE and source != BF16 else result
    if target == DOUBLE:
        return propagate_nan(result, x)
    if target == SINGLE:
        return flush_if_tiny(result, _round(x * 2.0, SINGLE, rounding), SINGLE) if ftz else result
    payload = (x.as_int() >> DOUBLE.mantissa - target.mantissa).resize(16) & target.nan
    sign = (x.as_int() >> 48).resize(16) & target.sign
    return x.is_nan().select(sign | payload | target.smallest_normal >> 1, result)


def _to_float(op: Op, target: str, source: str, values: list[Value], ftz: bool) -> Value:
    format_ = FORMATS[target]
    if source == target:
        rounding = op.pick(*_TO_INTEGER)
    elif source in _INTEGERS or format_.bits < TYPE_BITS[source]:
        rounding = op.need(*ROUNDINGS)
    else:
        rounding = op.pick(*ROUNDINGS)
    sat = op.has("sat")
    rectify, finite = (format_.bits == 16 and op.has(word) for word in ("relu", "satfinite"))
    results = []
    for x in values:
        if source in _INTEGERS:
            result = _from_integer(x, source[0] == "s", format_, rounding)
        else:
            result = _between_floats(x, FORMATS[source], format_, rounding, ftz)
        result = flush(result, SINGLE) if ftz and target == "f32" else result
        result = saturate(result, format_) if sat else result
        result = relu(result, format_) if rectify else result
        results.append(_keep_finite(result, format_) if finite else result)
    return join_halves(results[1], results[0]) if len(results) == 2 else results[0]


def _keep_finite(bits: Value, format_: Format) -> Value:
    return (bits & format_.nan).eq(format_.infinity).select(bits - 1, bits)


def _to_tf32(op: Op, source: str, x: Value) -> Value:
    if source != "f32":
        raise op.error("only .f32 converts to .tf32")
    rounding = op.need("rna", "rn", "rz")
    bits = narrow(x, TF32, rounding)
    bits = (_keep_finite(bits, TF32) if op.has("satfinite") else bits) << 13
    if rounding == "rna":  # The GPU adds half a unit to finite values and cuts off the rest.
        return magnitude(x).gt(SINGLE.infinity).select(x.as_int() & -1 << 13, bits)
    return is_nan(x, SINGLE).select(bits, bits.max(0, signed=True)) if op.has("relu") else bits


def _pack(op: Op) -> None:
    op.need("sat")
    target = op.need(*(f"{kind}{bits}" for kind in "us" for bits in (2, 4, 8, 16)))
    op.need("s32")
    bits = int(target[1:])
    a, b, *rest = op.sources("s32", "s32", *([op.need("b32")] if bits < 16 else []))
    a, b = (clamp(x, True, *limits(target[0] == "s", bits)) & (1 << bits) - 1 for x in (a, b))
    packed = a << bits | b
    op.result(packed | rest[0] << 2 * bits if rest else packed)
