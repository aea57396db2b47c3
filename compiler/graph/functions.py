"""Transcendental functions of float32 and float64 expressions, right to a few last bits.

Each reduces its argument and evaluates a polynomial, which is fitted when it is first needed.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import mpmath

from .expressions import Expr, apply, constant, fma, where
from .types import F32, F64, S32, S64

LOG2_E, LN2 = math.log2(math.e), math.log(2)
_mp: Any = mpmath.MPContext()
_mp.dps = 30


class Fit:
    """A function on an interval, as a polynomial of one degree in float32, and one in float64."""

    def __init__(self, function: Callable[[Any], Any], low: float, high: float, *degrees: int):  # noqa: ANN204
        exact = functools.cache(function)
        self._degrees = dict(zip((F32, F64), degrees, strict=False))
        self._fitted = functools.cache(lambda n: _mp.chebyfit(exact, [low, high], n + 1))

    def __call__(self, x: Expr) -> Expr:
        first, *others = map(float, self._fitted(self._degrees[x.type]))
        return functools.reduce(lambda total, c: fma(total, x, c), others, constant(first, x.type))


def _odd(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The p for which the function is x + x**3 * p(x**2)."""
    return lambda s: (function(_mp.sqrt(s)) / _mp.sqrt(s) - 1) / s


def _scaled_erfc(t: Any) -> Any:
    x = 3 * (1 + t) / (1 - t)
    return (1 + 2 * x) * _mp.exp(x * x) * _mp.erfc(x)


_EXPM1 = Fit(lambda x: (_mp.hyp1f1(1, 3, x)) / 2, -0.3466, 0.3466, 4, 10)
_ATANH = Fit(_odd(_mp.atanh), 0, 0.02944, 2, 7)
_LOG1P = Fit(lambda x: (_mp.log1p(x) / x - 1) / x, 0, 1, 8)
_SIN = Fit(_odd(_mp.sin), 0, 0.617, 3, 6)
_COS = Fit(lambda s: (_mp.cos(_mp.sqrt(s)) - 1) / s, 0, 0.617, 3, 7)
_ATAN = Fit(_odd(_mp.atan), 0, 1, 8, 20)
_ERF = Fit(lambda s: _mp.erf(_mp.sqrt(s)) / _mp.sqrt(s) - 1, 0, 1, 6, 12)
_ERFC = Fit(_scaled_erfc, -1, 0.81, 10, 24)
_TANH = Fit(_odd(_mp.tanh), 0, 0.391, 5)
_TAIL_SLOPE = Fit(lambda x: (_mp.log(_mp.ncdf(-x), 2) + 1) / x, 0, 6, 10)
_LOG2_TAIL = Fit(lambda x: _mp.log(_mp.ncdf(-x), 2), 0, 6, 7)


def _split(value: Any, like: Expr) -> tuple[float, float]:
    """A constant as the sum of two floats."""
    high = like.type.fitted(float(value))
    return high, float(value - high)


def copysign(magnitude: Expr | float, sign: Expr) -> Expr:
    return apply("copysign", magnitude, sign)


def rint(x: Expr) -> Expr:
    return apply("rint", x)


def sqrt(x: Expr) -> Expr:
    return apply("sqrt", x)


def is_nan(x: Expr) -> Expr:
    return x.ne(x)


def is_inf(x: Expr) -> Expr:
    return abs(x).eq(math.inf)


def quick_quotient(a: Expr | float, b: Expr) -> Expr:
    """In float32 it may be off by two last bits."""
    return apply("quickdiv" if b.type is F32 else "div", a, b)


def _ordinary_quotient(a: Expr, b: Expr) -> Expr:
    """As `quick_quotient`, for a divisor that is neither tiny nor huge."""
    return a * quick_inverse(b) if b.type is F32 else a / b


def by_reciprocal(a: Expr, b: Expr) -> Expr:
    """The rounded float32 quotient by Markstein's correction, which pays where many share `b`."""
    if b.number is not None and 2.0**-126 <= abs(b.number) <= 2.0**126:
        inverse = constant(1 / b.number, F32)
    else:
        scale = where(abs(b) > 2.0**126, 0.25, where(abs(b) < 2.0**-126, 2.0**24, constant(1, F32)))
        a, b = a * scale, b * scale
        inverse = 1 / b
    first = a * inverse
    better = fma(fma(-b, first, a), inverse, first)
    return where(abs(better) > 0, better, first)  # Zeros keep their sign, and infinities stay.


def _clamped(x: Expr, limit: float) -> Expr:
    return x.max(-limit).min(limit)


def times_power_of_two(x: Expr, exponent: Expr) -> Expr:
    """In two steps, so that the result can be subnormal, or infinite."""
    bias, shift = (127, 23) if x.type is F32 else (1023, 52)
    whole = exponent.to(S32)
    for part in (whole >> 1, whole - (whole >> 1)):
        x = x * ((part + bias).to(S32 if x.type is F32 else S64) << shift).reinterpreted()
    return x


def _small_expm1(r: Expr) -> Expr:
    return fma(r * r, _EXPM1(r), r)


def _in_doublings(x: Expr) -> tuple[Expr, Expr]:
    """The whole k and the small m for which exp(x) = 2**k * (1 + m)."""
    x, (high, low) = _clamped(x, 110 if x.type is F32 else 760), _split(_mp.ln2, x)
    k = rint(x * LOG2_E)
    return k, _small_expm1(fma(k, -low, fma(k, -high, x)))


def exp(x: Expr, flushes: bool = False) -> Expr:
    """In float32 it is cheaper if it `flushes` a subnormal result to zero."""
    if x.type is F64:
        k, m = _in_doublings(x)
        return times_power_of_two(m + 1, k)
    x, (high, low) = _clamped(x, 110), _split(1 / _mp.ln2, x)
    exponent = x * high
    lost = fma(x, low, fma(x, high, -exponent))
    return apply("quickexp2" if flushes else "exp2", exponent) * fma(lost, LN2, 1)


def quick_exp(x: Expr) -> Expr:
    """In float32 its error grows with |x|, to 1e-5, and it flushes a subnormal result."""
    return apply("quickexp2", x * LOG2_E) if x.type is F32 else exp(x)


def exp2(x: Expr) -> Expr:
    if x.type is F32:
        return apply("exp2", x)
    x = _clamped(x, 1100)
    return times_power_of_two(_small_expm1((x - rint(x)) * LN2) + 1, rint(x))


def expm1(x: Expr) -> Expr:
    k, m = _in_doublings(x)
    half = times_power_of_two(constant(0.5, x.type), k)
    near = fma(m, half, half - 0.5) * 2
    return where(x.eq(0), x, where(k > 64, times_power_of_two(m + 1, k), near))


def _exponent_and_log(x: Expr) -> tuple[Expr, Expr]:
    """The whole e and the small l for which log(x) = e * log(2) + l."""
    shift, tiny = (23, x < 2.0**-126) if x.type is F32 else (52, x < 2.0**-1022)
    bits = where(tiny, x * 2.0**shift, x).reinterpreted()
    exponent = (bits - constant(0.5**0.5, x.type).reinterpreted()) >> shift
    f = (bits - (exponent << shift)).reinterpreted() - 1
    s = _ordinary_quotient(f, f + 2)
    small = fma(-s, fma(s * s * -2, _ATANH(s * s), f), f)  # 2 atanh(s), where 2s = f - sf
    special = where(x.eq(0), constant(-math.inf, x.type), where(x < 0, math.nan, x))
    whole = exponent.to(S32).to(x.type)
    return where(tiny, whole - shift, whole), where((x > 0) & (x < math.inf), small, special)


def log(x: Expr) -> Expr:
    (exponent, small) = _exponent_and_log(x)
    (high, low) = _split(_mp.ln2, x)
    return fma(exponent, high, fma(exponent, low, small))


def log2(x: Expr) -> Expr:
    exponent, small = _exponent_and_log(x)
    return fma(small, LOG2_E, exponent)


def log10(x: Expr) -> Expr:
    if x.type is F32:  # So that a power of ten gives a whole number.
        return log10(x.to(F64)).to(F32)
    (exponent, small) = _exponent_and_log(x)
    (high, low) = _split(_mp.log10(2), x)
    return fma(exponent, high, fma(small, math.log10(math.e), exponent * low))


def log1p(x: Expr) -> Expr:
    u = x + 1
    lost = where((u > 0) & (u < 2.0**60), _ordinary_quotient(x - (u - 1), u), 0)
    return where(x.eq(0), x, log(u) + lost)


def softplus(x: Expr) -> Expr:
    """log(1 + exp(x)). The logarithm's argument is at most 2, so it needs no reduction."""
    small = exp(-abs(x))
    rest = fma(small * small, _LOG1P(small), small) if x.type is F32 else log1p(small)
    return where(x > 0, x + rest, rest)


def power(x: Expr, y: Expr) -> Expr:
    if x.type is F32:
        size = exp(y.to(F64) * log(abs(x).to(F64))).to(F32)
    else:
        size = _double_power(abs(x), y)
    whole = rint(y).eq(y)
    is_odd = whole & rint(y * 0.5).ne(y * 0.5)
    size = where(y.eq(0) | abs(x).eq(1) & (~is_nan(y) | (x > 0)), 1, size)
    return where((x < 0) & ~whole & ~is_inf(x), math.nan, where(is_odd, copysign(size, x), size))


def _double_power(x: Expr, y: Expr) -> Expr:
    """The logarithm is kept as two floats, since y magnifies its error."""
    (exponent, small) = _exponent_and_log(x)
    (high, low) = _split(_mp.ln2, x)
    m = times_power_of_two(x, -exponent)
    missed = ((m - 1 - small) - small * small * _EXPM1(small)) / m
    total = fma(exponent, high, small)
    rest = (fma(exponent, high, -total) + small) + fma(exponent, low, missed)
    product = y * total
    rough = exp(product)
    ordinary = (rough > 0) & (rough < math.inf)
    return where(ordinary, fma(rough, fma(y, rest, fma(y, total, -product)), rough), rough)


def quick_inverse(x: Expr) -> Expr:
    """In float32 it may be off by a last bit, and it flushes what is subnormal."""
    return apply("quickrcp", x) if x.type is F32 else 1 / x


def sigmoid(x: Expr) -> Expr:
    return quick_inverse(exp(-x, flushes=True) + 1)


def quick_sigmoid(x: Expr) -> Expr:
    return quick_inverse(quick_exp(-x) + 1)


def tanh(x: Expr) -> Expr:
    if x.type is F32:
        far = fma(quick_inverse(apply("quickexp2", abs(x) * (2 * LOG2_E)) + 1), -2, 1)
        return where(abs(x) < 0.625, x * fma(x * x, _TANH(x * x), 1), copysign(far, x))
    grown = expm1(abs(x).min(20) * 2)
    return copysign(where(abs(x) > 19, 1, grown / (grown + 2)), x)


def quick_tanh(x: Expr) -> Expr:
    """In float32, right to a few parts in 100,000."""
    far = fma(quick_inverse(quick_exp(x * 2) + 1), -2, 1)
    return where(abs(x) < 0.1, x * fma(x * x, -1 / 3, 1), far)


def _half_exp(x: Expr) -> Expr:
    """It is finite a little longer than exp is."""
    k, m = _in_doublings(x)
    return times_power_of_two(m + 1, k - 1)


def sinh(x: Expr) -> Expr:
    grown = expm1(abs(x))
    return copysign(where(abs(x) > 20, _half_exp(abs(x)), (grown + grown / (grown + 1)) * 0.5), x)


def cosh(x: Expr) -> Expr:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def asinh(x: Expr) -> Expr:
    a = abs(x)
    near = log1p(a + a * a / (sqrt(fma(a, a, 1)) + 1))
    return copysign(where(a > 2.0**28, log(a) + LN2, near), x)


def acosh(x: Expr) -> Expr:
    near = log1p((x - 1) + sqrt((x - 1) * (x + 1)))
    return where(x > 2.0**28, log(x) + LN2, where(x < 1, math.nan, near))


def atanh(x: Expr) -> Expr:
    return copysign(log1p(2 * abs(x) / (1 - abs(x))) * 0.5, x)


@functools.cache
def _turns_for(exponent: int) -> tuple[float, float]:
    """2/π, less what adds only whole turns when it multiplies a multiple of 2**exponent."""
    with _mp.workprec(1300):
        value = _mp.fmod(2 / _mp.pi, _mp.ldexp(4, -exponent))
        return float(value), float(value - float(value))


def _quarter_turns(x: Expr, bits: int, largest: int) -> tuple[Expr, Expr]:
    """Of a float64 with so many significant bits: their number, and a rest from -1/2 to 1/2."""
    high, low = (constant(part, F64) for part in _turns_for(0))
    for start in range(48, largest, 48 - bits):
        larger = abs(x) >= 2.0**start
        parts = _turns_for(start - bits + 1)
        high, low = where(larger, parts[0], high), where(larger, parts[1], low)
    whole = rint(x * high)
    return whole.to(S64).to(S32), fma(x, low, fma(x, high, -whole))


def _sine_and_cosine(x: Expr) -> tuple[Expr, Expr]:
    if x.type is F32:
        count, rest = _quarter_turns(x.to(F64), 24, 128)
    else:
        head = where(abs(x) < 2.0**48, x, (x.reinterpreted() & -(1 << 26)).reinterpreted())
        (first, a), (second, b) = (_quarter_turns(part, 27, 1024) for part in (head, x - head))
        count = first + second + rint(a + b).to(S32)
        rest = (a + b) - rint(a + b)
    angle = where(abs(x) < 0.78, x, (rest * (math.pi / 2)).to(x.type))
    square = angle * angle
    sine = angle * fma(square, _SIN(square), 1)
    cosine = fma(square, _COS(square), 1)

    def turned(count: Expr) -> Expr:
        value = where((count & 1).eq(0), sine, cosine)
        return where((count & 2).eq(0), value, -value)

    return turned(count), turned(count + 1)


def sin(x: Expr) -> Expr:
    return _sine_and_cosine(x)[0]


def cos(x: Expr) -> Expr:
    return _sine_and_cosine(x)[1]


def tan(x: Expr) -> Expr:
    return sin(x) / cos(x)


def atan2(y: Expr, x: Expr) -> Expr:
    least = abs(x).min(abs(y))
    most = abs(x).max(abs(y))
    ratio = where(most.eq(0), 0, where(is_inf(least), 1, least / most))
    angle = fma(ratio * ratio * ratio, _ATAN(ratio * ratio), ratio)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return copysign(where(x.reinterpreted() < 0, math.pi - angle, angle), y)


def atan(x: Expr) -> Expr:
    return atan2(x, constant(1, x.type))


def asin(x: Expr) -> Expr:
    return atan2(x, sqrt((1 - x) * (1 + x)))


def acos(x: Expr) -> Expr:
    return atan2(sqrt((1 - x) * (1 + x)), x)


def hypot(x: Expr, y: Expr) -> Expr:
    if x.type is F32:
        return hypot(x.to(F64), y.to(F64)).to(F32)
    most = abs(x).max(abs(y))
    scale = where(most > 2.0**500, 2.0**-600, where(most < 2.0**-500, 2.0**600, constant(1, F64)))
    a, b = x * scale, y * scale
    return where(is_inf(x) | is_inf(y), math.inf, sqrt(fma(a, a, b * b)) / scale)


def _tail(x: Expr) -> Expr:
    """erfc(|x|)."""
    a = abs(x).min(28)
    square = a * a
    scaled = _ERFC(quick_quotient(a - 3, a + 3)) / fma(a, 2, 1)
    return exp(-square) * fma(scaled, fma(-a, a, square), scaled)


def erf(x: Expr) -> Expr:
    return where(abs(x) < 1, fma(x, _ERF(x * x), x), copysign(1 - _tail(x), x))


def erfc(x: Expr) -> Expr:
    return where(abs(x) < 0.5, 1 - erf(x), where(x < 0, 2 - _tail(x), _tail(x)))


def normal_share(x: Expr) -> Expr:
    """Of the normal distribution, below x. In float32 its error is absolute, as is PyTorch's."""
    if x.type is F64:
        return erfc(x * -(0.5**0.5)) * 0.5
    return _from_tail(x, fma(_TAIL_SLOPE(abs(x)), abs(x), -1))


def quick_normal_share(x: Expr) -> Expr:
    """In float32, right to a few parts in 100,000, and zero below 1e-9."""
    return _from_tail(x, _LOG2_TAIL(abs(x)))


def _from_tail(x: Expr, log2_tail: Expr) -> Expr:
    tail = where(abs(x) > 6, 0, apply("quickexp2", log2_tail))
    return where(x < 0, tail, 1 - tail)


def erfinv(x: Expr) -> Expr:
    """Halley's method, from Winitzki's approximation."""
    if x.type is F32:
        return erfinv(x.to(F64)).to(F32)
    a = abs(x)
    w = log1p(-a) + log1p(a)
    t = fma(w, 0.5, 2 / (math.pi * 0.147))
    y = where(a < 1e-3, a, sqrt(sqrt(t * t - w / 0.147) - t))
    for _ in range(3):
        step = where(a < 0.5, erf(y) - a, (1 - a) - _tail(y)) * exp(y * y) * (math.pi**0.5 / 2)
        y = y - step / fma(y, step, 1)
    return copysign(where(a.eq(1), math.inf, y), x)


def _stirling(x: Expr, derivative: bool) -> Expr:
    """log Γ of a positive float64, or its derivative, by way of x + 10 if x is small."""
    small = x < 10
    z = where(small, x + 10, x)
    steps = [x + n for n in range(10)]
    series, square = constant(0, F64), 1 / (z * z)
    for n in range(16, 0, -2):
        series = fma(series, square, float(_mp.bernoulli(n)) / (n if derivative else n * (n - 1)))
    if derivative:
        passed = functools.reduce(Expr.__add__, (1 / step for step in steps))
        return log(z) - 0.5 / z - series * square - where(small, passed, 0)
    passed = where(small, log(functools.reduce(Expr.__mul__, steps)), 0)
    return fma(z - 0.5, log(z) - 1, (math.log(2 * math.pi) - 1) / 2) + series / z - passed


def lgamma(x: Expr) -> Expr:
    if x.type is F32:
        return lgamma(x.to(F64)).to(F32)
    plain = _stirling(where(x < 0, 1 - x, x), False)
    rest = abs(x - rint(x)) * math.pi
    mirrored = math.log(math.pi) - log(rest * fma(rest * rest / 4, _SIN(rest * rest / 4), 1))
    mirrored = mirrored - log(fma(rest * rest / 4, _COS(rest * rest / 4), 1)) - plain
    result = where(x < 0, mirrored, where(x.eq(1) | x.eq(2), 0, plain))
    return where(is_inf(x) | (x < 0) & rest.eq(0), math.inf, result)


def digamma(x: Expr) -> Expr:
    if x.type is F32:
        return digamma(x.to(F64)).to(F32)
    plain = _stirling(where(x < 0, 1 - x, x), True)
    rest = x - rint(x)
    mirrored = where(rest.eq(0), math.nan, plain - math.pi / tan(rest * math.pi))
    return where(x < 0, mirrored, where(x.eq(0), -1 / x, plain))
