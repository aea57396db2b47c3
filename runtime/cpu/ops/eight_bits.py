"""`cvt` to and from pairs of 8-bit floats. E4M3 has no infinity, and one NaN of each sign."""

from ..compiler.op import Op
from ..ir import F32, Value
from .formats import F16, SINGLE, Format, halves, join_halves, magnitude, narrow, relu, widen

E4M3, E5M2 = Format(8, 3), Format(8, 2)
PAIRS = {"e4m3x2": E4M3, "e5m2x2": E5M2}
_LARGEST = {E4M3: 448.0, E5M2: 57344.0}
_NAN = 0x7F


def convert(op: Op) -> None:
    op.need("rn")
    target = op.need("f16x2", *PAIRS)
    rectify = op.has("relu")
    if target == "f16x2":
        format_, (pair,) = PAIRS[op.need(*PAIRS)], op.sources("b16")
        parts = [_decoded(x, format_) for x in (pair & 0xFF, pair >> 8)]
        op.result(join_halves(*(relu(x, F16) if rectify else x for x in parts)))
        return
    op.need("satfinite")
    if op.need("f32", "f16x2") == "f32":
        values = op.sources("f32", "f32")[::-1]
    else:
        values = [widen(x, F16) for x in halves(op.sources("b32")[0])]
    low, high = (_encoded(x, PAIRS[target], rectify) for x in values)
    op.result((low | high << 8).resize(16))


def _decoded(byte: Value, format_: Format) -> Value:
    """The half that it equals."""
    size = byte & 0x7F
    if format_ == E5M2:
        return size.gt(E5M2.infinity).select(F16.nan, byte << 8)
    subnormal = narrow(size.resize(32).convert("sitofp", F32) * 2.0**-9, F16)
    normal = (size << 7) + (F16.bias - E4M3.bias << F16.mantissa)
    half = size.lt(E4M3.smallest_normal).select(subnormal, normal) | (byte & 0x80) << 8
    return size.eq(_NAN).select(F16.nan, half)


def _encoded(x: Value, format_: Format, rectify: bool) -> Value:
    size = magnitude(x).as_float()
    size = size.gt(_LARGEST[format_]).select(_LARGEST[format_], size)
    # With one more bit of exponent, E4M3's top binade is no infinity. Scaling keeps its bias.
    wider = Format(9, format_.mantissa)
    byte = narrow(size * 2.0 ** (format_.bias - wider.bias), wider)
    negative = x.as_int() >> SINGLE.bits - 1
    byte = negative.eq(1).select(0, byte) if rectify else byte | negative << 7
    return x.is_nan().select(_NAN, byte)
