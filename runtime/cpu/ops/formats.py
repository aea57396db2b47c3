"""Floating-point formats: rounding, flushing, saturation and NaN, as the GPU does them.

The 16-bit formats are handled with integer arithmetic, so they need nothing from the host.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..ir import F32, Value

HALF_TYPES = ("f16", "f16x2", "bf16", "bf16x2")
FLOAT_TYPES = ("f32", "f64", *HALF_TYPES)
ROUNDINGS = ("rn", "rz", "rm", "rp")
_HOST_MODES = {"rz": 0, "rn": 1, "rp": 2, "rm": 3}


class Format(NamedTuple):
    bits: int
    mantissa: int

    @property
    def sign(self) -> int:
        return 1 << self.bits - 1

    @property
    def smallest_normal(self) -> int:
        return 1 << self.mantissa

    @property
    def infinity(self) -> int:
        return self.sign - self.smallest_normal

    @property
    def bias(self) -> int:
        return self.infinity >> self.mantissa + 1

    @property
    def one(self) -> int:
        return self.bias << self.mantissa

    @property
    def nan(self) -> int:
        """The NaN that the GPU makes in all formats but float64."""
        return self.sign - 1


F16, BF16, TF32 = Format(16, 10), Format(16, 7), Format(19, 10)
SINGLE, DOUBLE = Format(32, 23), Format(64, 52)
FORMATS = {"f16": F16, "f16x2": F16, "bf16": BF16, "bf16x2": BF16, "f32": SINGLE, "f64": DOUBLE}
DOUBLE_QUIET, DOUBLE_NAN = 1 << 51, 0xFFF8 << 48


def magnitude(x: Value) -> Value:
    return x.as_int() & (1 << x.type.bits - 1) - 1


def is_negative(x: Value) -> Value:
    return x.as_int().lt(0, signed=True)


def is_nan(x: Value, format_: Format) -> Value:
    return magnitude(x).gt(format_.infinity)


def flush(x: Value, format_: Format) -> Value:
    """Subnormals become zero, and keep their sign."""
    bits = x.as_int()
    flushed = (bits & format_.infinity).eq(0).select(bits & format_.sign, bits)
    return flushed.as_float() if x.type.kind == "f" else flushed


def flush_if_tiny(x: Value, doubled: Value, format_: Format) -> Value:
    """Flushes a result that is subnormal when rounded to full precision, as `doubled` shows."""
    bits = x.as_int()
    tiny = magnitude(x).lt(format_.smallest_normal)
    tiny |= magnitude(doubled).lt(2 * format_.smallest_normal)
    flushed = tiny.select(bits & format_.sign, bits)
    return flushed.as_float() if x.type.kind == "f" else flushed


def saturate(x: Value, format_: Format) -> Value:
    """Clamps to [0, 1]. NaN and -0 become 0."""
    bits = x.as_int()
    return bits.gt(format_.infinity).select(0, bits.min(format_.one))


def relu(bits: Value, format_: Format) -> Value:
    return is_nan(bits, format_).select(format_.nan, bits.max(0, signed=True))


def canonical(x: Value) -> Value:
    """Gives a float32 the GPU's NaN."""
    # LLVM takes one NaN to be as good as another, if it can see that it is one.
    return x.is_nan().select(x.b.hidden(SINGLE.nan).as_float(), x)


def propagate_nan(result: Value, *operands: Value, quiet: bool = True) -> Value:
    """A float64 result is the first operand that is NaN, made quiet."""
    nan = result.b.constant(result.as_int().type.times(0), DOUBLE_NAN)
    for operand in reversed(operands):
        nan = operand.is_nan().select(operand.as_int() | DOUBLE_QUIET * quiet, nan)
    return result.is_nan().select(nan.as_float(), result)


def widen(bits: Value, format_: Format) -> Value:
    """The float32 or float64 that a value of any format equals."""
    if format_.bits > 16:
        return bits.as_float()
    wide = bits.resize(32)
    if format_ == BF16:
        return (wide << 16).as_float()
    size = wide & F16.nan
    rebias = size.ge(F16.infinity).select(224 << 23, 112 << 23)
    subnormal = (size.convert("sitofp", F32) * 2.0**-24).as_int()
    size = size.lt(F16.smallest_normal).select(subnormal, (size << 13) + rebias)
    return (size | (wide & F16.sign) << 16).as_float()


def narrow(x: Value, target: Format, rounding: str = "rn") -> Value:
    """Rounds a float32 or float64 to a smaller format, and returns its bits."""
    source = SINGLE if x.type.bits == 32 else DOUBLE
    size, negative = magnitude(x), is_negative(x)
    rebias, dropped = source.bias - target.bias, source.mantissa - target.mantissa
    shift, kept = size.like(dropped), size
    if rebias:
        exponent = (size >> source.mantissa).max(1).min(rebias + 1)
        kept = size - (exponent - 1 << source.mantissa)
        shift = (rebias + 1 + dropped - exponent).min(source.mantissa + 2)
    away = {"rm": negative, "rp": ~negative}.get(rounding)
    if away is not None:
        kept += away.select((1 << shift) - 1, 0)
    elif rounding == "rn":
        kept += (1 << shift - 1) - 1 + (kept >> shift & 1)
    elif rounding == "rna":
        kept += 1 << shift - 1
    overflows = size.eq(source.infinity) if rounding not in ("rn", "rna") else size.eq(size)
    overflows = overflows if away is None else overflows | away
    rounded = (kept >> shift).min(overflows.resize(source.bits) + (target.infinity - 1))
    signed = rounded | negative.resize(source.bits) << target.bits - 1
    return x.is_nan().select(target.nan, signed).resize(16 if target.bits == 16 else 32)


def round_to_odd_sum(a: Value, b: Value) -> Value:
    """a + b in float64, with a last bit that remembers any loss, so it can be rounded again."""
    total = a + b
    part = total - a
    loss = (a - (total - part)) + (b - part)
    inexact = loss.compare("one", 0.0)
    too_large = inexact & (is_negative(loss) ^ is_negative(total))
    return (total.as_int() - too_large.resize(64) | inexact.resize(64)).as_float()


def rounded(rounding: str, compute: Callable[..., Value], *operands: Value) -> Value:
    """Computes under one of the host's rounding modes."""
    if rounding in ("", "rn"):
        return compute(*operands)
    b = operands[0].b

    def pinned(value: Value) -> Value:
        # LLVM moves arithmetic freely, but keeps volatile accesses between the changes of mode.
        home = b.variable(value.type).pointer
        home.store(value, volatile=True)
        return home.load(value.type, volatile=True)

    b.call("llvm.set.rounding", None, _HOST_MODES[rounding])
    result = pinned(compute(*map(pinned, operands)))
    b.call("llvm.set.rounding", None, _HOST_MODES["rn"])
    return result


def halves(word: Value) -> list[Value]:
    return [word.resize(16), (word >> 16).resize(16)]


def join_halves(low: Value, high: Value) -> Value:
    return low.resize(32) | high.resize(32) << 16


def each_element(type_: str, compute: Callable[..., Value], *operands: Value) -> Value:
    """Applies `compute` once, or to each half of a packed pair."""
    if not type_.endswith("x2"):
        return compute(*operands)
    low, high = (compute(*parts) for parts in zip(*map(halves, operands), strict=True))
    return join_halves(low, high)
