"""IEEE arithmetic on every floating-point type."""

from collections.abc import Callable

from ..compiler.op import Op, handles
from ..ir import Value
from .formats import (
    DOUBLE,
    DOUBLE_QUIET,
    FLOAT_TYPES,
    FORMATS,
    HALF_TYPES,
    ROUNDINGS,
    SINGLE,
    canonical,
    each_element,
    flush,
    flush_if_tiny,
    is_nan,
    magnitude,
    narrow,
    propagate_nan,
    relu,
    round_to_odd_sum,
    rounded,
    saturate,
    widen,
)

# Each operation, with its operands in the order in which their NaNs win in float64.
_ARITHMETIC: dict[str, tuple[Callable[..., Value], tuple[int, ...]]] = {
    "add": (lambda a, b: a + b, (1, 0)),
    "sub": (lambda a, b: a - b, (1, 0)),
    "mul": (lambda a, b: a * b, (1, 0)),
    "fma": (lambda a, b, c: a.intrinsic("fma", b, c), (1, 2, 0)),
    "mad": (lambda a, b, c: a.intrinsic("fma", b, c), (1, 2, 0)),
    "div": (lambda a, b: a / b, (0, 1)),
    "rcp": (lambda a: 1.0 / a, (0,)),
    "sqrt": (lambda a: a.intrinsic("sqrt"), (0,)),
}

# Twice the result of each operation that can round up from a subnormal.
_DOUBLED: dict[str, Callable[..., Value]] = {
    "mul": lambda a, b: a * 2.0 * b,
    "fma": lambda a, b, c: (a * 2.0).intrinsic("fma", b, c * 2.0),
    "mad": lambda a, b, c: (a * 2.0).intrinsic("fma", b, c * 2.0),
    "div": lambda a, b: a * 2.0 / b,
    "rcp": lambda a: 2.0 / a,
}


def single_sources(op: Op, count: int, ftz: bool) -> list[Value]:
    """Float32 operands. Arithmetic ignores a NaN's bits, so their correction is left out."""
    values = [op.running.remembered.get(x.text, x) for x in op.sources(*["f32"] * count)]
    return [flush(value, SINGLE) for value in values] if ftz else values


def single_result(op: Op, value: Value, ftz: bool) -> None:
    value = flush(value, SINGLE) if ftz else value
    value.keep_here()
    corrected = canonical(value)
    op.running.remembered[corrected.text] = value
    op.result(corrected)


@handles("add.float", "sub.float", "mul.float", "fma", "mad.float")
def arithmetic(op: Op) -> None:
    """Also serves `div`, `rcp` and `sqrt`, when they are exact."""
    compute, nan_order = _ARITHMETIC[op.opcode]
    plain = op.opcode in ("add", "sub", "mul", "fma")
    type_ = op.need(*(FLOAT_TYPES if plain else ("f32", "f64")))
    modes = ("rn",) if type_ in HALF_TYPES else ROUNDINGS
    rounding = op.pick(*modes) if op.opcode in ("add", "sub", "mul") else op.need(*modes)
    if type_ in HALF_TYPES:
        _half_arithmetic(op, type_, compute, len(nan_order))
    elif type_ == "f64":
        if op.opcode == "rcp":
            op.has("ftz")  # The H100 accepts it, and flushes nothing.
        values = op.sources(*["f64"] * len(nan_order))
        result = rounded(rounding, compute, *values)
        op.result(propagate_nan(result, *(values[index] for index in nan_order)))
    else:
        ftz = op.has("ftz")
        values = single_sources(op, len(nan_order), ftz)
        result = rounded(rounding, compute, *values)
        if ftz and op.opcode in _DOUBLED:
            doubled = rounded(rounding, _DOUBLED[op.opcode], *values)
            result = flush_if_tiny(result, doubled, SINGLE)
        if (plain or op.opcode == "mad") and op.has("sat"):
            result = saturate(result, SINGLE).as_float()
        single_result(op, result, ftz and op.opcode not in _DOUBLED)


def _half_arithmetic(op: Op, type_: str, compute: Callable[..., Value], count: int) -> None:
    format_ = FORMATS[type_]
    ftz, sat = (type_[0] == "f" and op.has(word) for word in ("ftz", "sat"))
    rectify = count == 3 and op.has("relu")

    def element(*operands: Value) -> Value:
        values = [widen(flush(x, format_) if ftz else x, format_) for x in operands]
        if count == 3:
            a, b, c = (value.resize(64) for value in values)
            wide = round_to_odd_sum(a * b, c)
        else:  # Float32 has over twice the digits, so rounding twice changes nothing.
            wide = compute(*values)
        result = narrow(wide, format_)
        result = flush_if_tiny(result, narrow(wide * 2.0, format_), format_) if ftz else result
        return saturate(result, format_) if sat else relu(result, format_) if rectify else result

    op.result(each_element(type_, element, *op.sources(*[type_] * count)))


@handles("abs.float", "neg.float")
def change_sign(op: Op) -> None:
    type_ = op.need(*FLOAT_TYPES)
    format_, ftz = FORMATS[type_], type_ != "f64" and op.has("ftz")

    def element(x: Value) -> Value:
        x = flush(x, format_) if ftz else x
        changed = magnitude(x) if op.opcode == "abs" else x ^ format_.sign
        return is_nan(x, format_).select(
            x | DOUBLE_QUIET if format_ == DOUBLE else format_.nan, changed
        )

    op.result(each_element(type_, element, op.sources(type_)[0].as_int()))


@handles("min.float", "max.float")
def extreme(op: Op) -> None:
    type_ = op.need(*FLOAT_TYPES)
    format_ = FORMATS[type_]
    ftz, keep_nan, xorsign = (type_ != "f64" and op.has(x) for x in ("ftz", "NaN", "xorsign"))
    if xorsign:
        op.need("abs")

    def element(a: Value, b: Value) -> Value:
        a, b = (flush(x, format_) if ftz else x for x in (a, b))
        sign = (a ^ b) & format_.sign
        a, b = (magnitude(x) if xorsign else x for x in (a, b))
        # Flipping a negative number's other bits sorts floats as integers, with -0 below 0.
        x, y = (v ^ v.shift_right(format_.bits - 1, True) >> 1 for v in (a, b))
        first = x.lt(y, signed=True) if op.opcode == "min" else x.gt(y, signed=True)
        a_nan, b_nan = is_nan(a, format_), is_nan(b, format_)
        chosen = (b_nan | first & ~a_nan).select(a, b)
        nan = b | DOUBLE_QUIET if format_ == DOUBLE else format_.nan
        lost = a_nan | b_nan if keep_nan else a_nan & b_nan
        return lost.select(nan, chosen | sign if xorsign else chosen)

    op.result(each_element(type_, element, *(x.as_int() for x in op.sources(type_, type_))))


@handles("copysign")
def copysign(op: Op) -> None:
    type_ = op.need("f32", "f64")
    sign, size = op.sources(type_, type_)
    op.result(sign.as_int() & FORMATS[type_].sign | magnitude(size))


@handles("testp")
def classify(op: Op) -> None:
    type_ = op.need("f32", "f64")
    format_, size = FORMATS[type_], magnitude(op.sources(type_)[0])
    subnormal = size.ne(0) & size.lt(format_.smallest_normal)
    tests = {
        "finite": size.lt(format_.infinity),
        "infinite": size.eq(format_.infinity),
        "number": size.le(format_.infinity),
        "notanumber": size.gt(format_.infinity),
        "normal": size.lt(format_.infinity) & ~subnormal,  # The ISA counts zero as normal.
        "subnormal": subnormal,
    }
    op.result(tests[op.need(*tests)])
