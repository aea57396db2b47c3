"""The `.approx` instructions.

They are computed in float64 from their series, which needs no maths library and gives the same
bits on every host. The results are closer to the true values than the GPU's, not equal to them.
"""

import math
from collections.abc import Callable, Sequence

from ..compiler.op import Op, handles
from ..ir import F64, Value
from .floats import arithmetic, single_result, single_sources
from .formats import (
    DOUBLE,
    FORMATS,
    HALF_TYPES,
    each_element,
    flush,
    magnitude,
    narrow,
    propagate_nan,
    widen,
)

_ROUNDER = 1.5 * 2.0**52  # Adding it leaves the nearest integer in the low bits.


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _exp2(x: Value) -> Value:
    x = x.gt(300.0).select(300.0, x.lt(-300.0).select(-300.0, x))
    shifted = x + _ROUNDER
    series = [math.log(2) ** k / math.factorial(k) for k in range(9)]
    scale = (shifted.as_int() + DOUBLE.bias << DOUBLE.mantissa).as_float()
    return _polynomial(x - (shifted - _ROUNDER), series) * scale


def _log2(x: Value) -> Value:
    # x = m * 2**e with m between sqrt(1/2) and sqrt(2).
    exponent = (x.as_int() - 0x3FE6A09E667F3BCD).shift_right(DOUBLE.mantissa, signed=True)
    m = (x.as_int() - (exponent << DOUBLE.mantissa)).as_float()
    z = (m - 1.0) / (m + 1.0)
    series = [2 / math.log(2) / (2 * k + 1) for k in range(6)]
    result = exponent.resize(32).convert("sitofp", F64) + z * _polynomial(z * z, series)
    result = x.eq(0.0).select(-math.inf, x.eq(math.inf).select(x, result))
    return x.ge(0.0).select(result, math.nan)


def _sine(x: Value, quarter_turns: int) -> Value:
    turns = x * (0.5 / math.pi)
    turns = turns + 0.25 if quarter_turns else turns
    angle = (turns - turns.intrinsic("rint")) * (2 * math.pi)
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(11)]
    return x.eq(0.0).select(1.0 if quarter_turns else x, angle * _polynomial(angle * angle, series))


def _tanh(x: Value) -> Value:
    growth = _exp2(x * (2 / math.log(2)))
    near_zero = x * _polynomial(x * x, [1, -1 / 3, 2 / 15])
    return magnitude(x).as_float().lt(2.0**-5).select(near_zero, (growth - 1.0) / (growth + 1.0))


_FUNCTIONS: dict[str, tuple[Callable[[Value], Value], tuple[str, ...]]] = {
    "ex2": (_exp2, ("f32", *HALF_TYPES)),
    "tanh": (_tanh, ("f32", *HALF_TYPES)),
    "lg2": (_log2, ("f32",)),
    "sin": (lambda x: _sine(x, 0), ("f32",)),
    "cos": (lambda x: _sine(x, 1), ("f32",)),
    "rcp": (lambda x: 1.0 / x, ("f32", "f64")),
    "sqrt": (lambda x: x.intrinsic("sqrt"), ("f32",)),
    "rsqrt": (lambda x: 1.0 / x.intrinsic("sqrt"), ("f32", "f64")),
}


@handles(*_FUNCTIONS)
def function(op: Op) -> None:
    if op.opcode in ("rcp", "sqrt") and "approx" not in op.modifiers:
        arithmetic(op)
        return
    op.need("approx")
    compute, types = _FUNCTIONS[op.opcode]
    type_, ftz = op.need(*types), op.opcode != "tanh" and op.has("ftz")
    format_ = FORMATS[type_]

    def flushed(x: Value) -> Value:
        return flush(x, format_) if ftz else x

    def half(x: Value) -> Value:
        """The GPU cuts a float32 short, and does not round it."""
        wide = widen(flushed(x), format_).resize(64)
        result = compute(wide)
        if op.opcode == "tanh":
            result = wide.ge(8.0).select(1.0, wide.le(-8.0).select(-1.0, result))
        result = result.ge(2.0 ** (format_.bias + 1)).select(math.inf, result)
        return flushed(narrow(result.resize(32), format_, "rz"))

    if type_ == "f32":
        # The GPU's sine and cosine always flush.
        (x,) = single_sources(op, 1, ftz or op.opcode in ("sin", "cos"))
        wide = op.opcode not in ("rcp", "sqrt")
        single_result(op, compute(x.resize(64) if wide else x).resize(32), ftz)
    elif type_ != "f64":
        op.result(each_element(type_, half, *op.sources(type_)))
    elif ftz:  # These read and write only the upper word.
        x = flushed((op.sources("f64")[0].as_int() & -1 << 32).as_float())
        result = flushed(compute(x))
        op.result(result.is_nan().select(0x7FFFFFFF << 32, result.as_int() & -1 << 32))
    else:
        (x,) = op.sources("f64")
        op.result(propagate_nan(compute(x), x))


@handles("div.float")
def divide(op: Op) -> None:
    kind = op.pick("approx", "full")
    if not kind:
        arithmetic(op)
        return
    op.need("f32")
    ftz = op.has("ftz")
    a, b = single_sources(op, 2, ftz)
    quotient = a / b
    if kind == "approx":  # The reciprocal of so large a divisor is flushed to zero.
        vanished = a * (b.as_int() & -1 << 31).as_float()
        quotient = magnitude(b).as_float().gt(2.0**126).select(vanished, quotient)
    single_result(op, quotient, ftz)
