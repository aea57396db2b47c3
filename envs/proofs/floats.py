"""What the exactly rounded float instructions compute, in z3's theory of IEEE arithmetic.

Operands and results are bits. The tests run every rule against the CPU device.
"""

from collections.abc import Callable
from typing import Any

from .terms import Term, as_bit, joined, pieces, resized, z3

_SORTS = {"f32": (8, 24), "f16": (5, 11), "bf16": (8, 8)}
_MODES = {"rn": z3.RNE, "rz": z3.RTZ, "rm": z3.RTN, "rp": z3.RTP}
_ARITHMETIC: dict[str, Callable[..., Term]] = {
    "add": z3.fpAdd,
    "sub": z3.fpSub,
    "mul": z3.fpMul,
    "fma": z3.fpFMA,
    "div": z3.fpDiv,
    "sqrt": z3.fpSqrt,
    "rcp": lambda mode, a: z3.fpDiv(mode, z3.FPVal(1, a.sort()), a),
    "neg": lambda _, a: z3.fpNeg(a),
    "abs": lambda _, a: z3.fpAbs(a),
    "min": lambda _, a, b: _extreme(a, b, z3.Or(z3.fpLT(a, b), _below_zero(a, b))),
    "max": lambda _, a, b: _extreme(a, b, z3.Or(z3.fpGT(a, b), _below_zero(b, a))),
}
_RELATIONS = {"eq": z3.fpEQ, "lt": z3.fpLT, "le": z3.fpLEQ, "gt": z3.fpGT, "ge": z3.fpGEQ}
_RELATIONS["ne"] = lambda a, b: z3.Or(z3.fpLT(a, b), z3.fpGT(a, b))
_INTEGERS = {f"{kind}{bits}" for kind in "us" for bits in (8, 16, 32)}


def _below_zero(a: Term, b: Term) -> Term:
    """-0 counts as less than 0."""
    return z3.And(z3.fpIsNegative(a), z3.fpIsPositive(b))


def _extreme(a: Term, b: Term, first: Term) -> Term:
    return z3.If(z3.Or(z3.fpIsNaN(b), first), a, b)


def _sort(type_: str) -> Any:
    return z3.FPSort(*_SORTS[type_])


def _number(bits: Term, type_: str) -> Term:
    return z3.fpBVToFP(bits, _sort(type_))


def _bits(number: Term, modifiers: list[str]) -> Term:
    """NaN is the GPU's own."""
    width, zero = number.ebits() + number.sbits(), z3.fpPlusZero(number.sort())
    if "sat" in modifiers:
        one = z3.FPVal(1, number.sort())
        number = z3.If(z3.fpGT(number, one), one, z3.If(z3.fpGT(number, zero), number, zero))
    if "relu" in modifiers:
        number = z3.If(z3.fpIsNegative(number), zero, number)
    return z3.If(
        z3.fpIsNaN(number), z3.BitVecVal((1 << width - 1) - 1, width), z3.fpToIEEEBV(number)
    )


def _compared(relation: str, a: Term, b: Term) -> Term:
    unordered = z3.Or(z3.fpIsNaN(a), z3.fpIsNaN(b))
    if relation in ("nan", "num"):
        return unordered if relation == "nan" else z3.Not(unordered)
    holds = _RELATIONS[relation[:2]](a, b)
    return z3.Or(holds, unordered) if relation[2:] else holds


def _to_integer(number: Term, mode: Term, target: str) -> Term:
    bits, signed = int(target[1:]), target[0] == "s"
    low, high = -(1 << bits - 1) * signed, 1 << bits - signed
    whole = z3.fpRoundToIntegral(mode, z3.fpToFP(mode, number, z3.Float32()))
    inside = (z3.fpToSBV if signed else z3.fpToUBV)(mode, whole, z3.BitVecSort(bits))
    below = z3.fpLEQ(whole, z3.FPVal(low, whole.sort()))
    above = z3.fpGEQ(whole, z3.FPVal(high, whole.sort()))
    clamped = z3.If(
        below, z3.BitVecVal(low, bits), z3.If(above, z3.BitVecVal(high - 1, bits), inside)
    )
    return z3.If(z3.fpIsNaN(number), z3.BitVecVal(0, bits), clamped)


def _converted(bits: Term, mode: Term, modifiers: list[str], target: str, source: str) -> Term:
    if source in _INTEGERS:
        convert = z3.fpSignedToFP if source[0] == "s" else z3.fpUnsignedToFP
        return _bits(convert(mode, resized(bits, 32, source[0] == "s"), _sort(target)), modifiers)
    number = _number(bits, source)
    if target in _INTEGERS:
        return _to_integer(number, mode, target)
    if (target, source) == ("f32", "bf16") and not set(modifiers[:-2]) - set(_MODES):
        return resized(bits, 32) << 16
    if any(x.endswith("i") for x in modifiers):
        number = z3.fpRoundToIntegral(mode, number)
    return _bits(z3.fpToFP(mode, number, _sort(target)), modifiers)


def float_result(opcode: str, modifiers: list[str], sources: list[Term]) -> Term | None:
    """None if there is no rule for it."""
    elements = [x.removesuffix("x2") for x in modifiers]
    types = [x for x in elements if x in _SORTS or x in _INTEGERS]
    roundings = [x for x in modifiers if x.removesuffix("i") in _MODES]
    others = set(elements) - {*types, *roundings, "sat", "relu"}
    mode = _MODES[roundings[0][:2] if roundings else "rn"]()
    if opcode == "setp" and len(modifiers) == 2 and types:
        return as_bit(_compared(modifiers[0], *(_number(x, types[0]) for x in sources)))
    if others or not set(types) & set(_SORTS):
        return None
    if opcode == "copysign":
        return sources[0] & 1 << 31 | sources[1] & (1 << 31) - 1
    if opcode == "cvt" and (len(modifiers) > 2 or types[0] != types[1]):
        return joined([_converted(x, mode, modifiers, *types) for x in sources[::-1]])
    if opcode not in _ARITHMETIC:
        return None
    operands = zip(*(pieces(x, sum(_SORTS[types[0]])) for x in sources), strict=True)
    results = (_ARITHMETIC[opcode](mode, *(_number(x, types[0]) for x in xs)) for xs in operands)
    return joined([_bits(x, modifiers) for x in results])
