"""Runs a NumPy reference on symbols, with NumPy's own rules for types.

The first axis has one element, which stands for any input. Whatever needs a value, such as `if`
or `np.asarray`, ends the trace.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .terms import (
    Term,
    Unprovable,
    as_bit,
    bit_length,
    count_ones,
    joined,
    less,
    pieces,
    resized,
    shifted_right,
    z3,
)

_WIDE = 66  # holds every integer type, signed
_MAX_ELEMENTS = 1 << 12


def _floor_quotient(a: Term, b: Term, signed: bool) -> Term:
    rounded_up = z3.And(z3.SRem(a, b) != 0, (a < 0) != (b < 0))
    return z3.If(b == 0, b, z3.If(rounded_up, a / b - 1, a / b) if signed else z3.UDiv(a, b))


_ARITHMETIC: dict[str, Callable[..., Term]] = {
    "add": lambda a, b, _: a + b if a.size() > 1 else a | b,
    "subtract": lambda a, b, _: a - b,
    "multiply": lambda a, b, _: a * b,
    "square": lambda a, _: a * a,
    "floor_divide": _floor_quotient,
    "remainder": lambda a, b, signed: z3.If(b == 0, b, a % b if signed else z3.URem(a, b)),
    "negative": lambda a, _: -a,
    "positive": lambda a, _: a,
    "absolute": lambda a, signed: z3.If(a < 0, -a, a) if signed else a,
    "sign": lambda a, signed: z3.If(a == 0, a, a >> a.size() | 1 if signed else a & 0 | 1),
    "minimum": lambda a, b, signed: z3.If(less(a, b, signed), a, b),
    "maximum": lambda a, b, signed: z3.If(less(a, b, signed), b, a),
    "invert": lambda a, _: ~a,
    "bitwise_and": lambda a, b, _: a & b,
    "bitwise_or": lambda a, b, _: a | b,
    "bitwise_xor": lambda a, b, _: a ^ b,
    "left_shift": lambda a, b, _: a << b,
    "right_shift": shifted_right,
    "bitwise_count": lambda a, signed: count_ones(z3.If(a < 0, -a, a) if signed else a),
}
_TESTS: dict[str, Callable[..., Term]] = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "logical_and": lambda a, b: z3.And(a != 0, b != 0),
    "logical_or": lambda a, b: z3.Or(a != 0, b != 0),
    "logical_xor": lambda a, b: z3.Xor(a != 0, b != 0),
    "logical_not": lambda a: a == 0,
}
_REDUCTIONS = {"sum": np.add, "min": np.minimum, "max": np.maximum}
_REDUCTIONS |= {"any": np.logical_or, "all": np.logical_and}


def _bits(dtype: np.dtype) -> int:
    if dtype.kind not in "biu" or not dtype.isnative:
        raise Unprovable(f"it computes in {dtype}")
    return 1 if dtype.kind == "b" else 8 * dtype.itemsize


def _each(apply: Callable[..., Term], *arrays: np.ndarray) -> np.ndarray:
    together = np.broadcast(*arrays)
    if together.size > _MAX_ELEMENTS:
        raise Unprovable(f"it makes more than {_MAX_ELEMENTS:,} values of each input")
    terms = np.empty(together.size, object)
    for index, operands in enumerate(together):
        terms[index] = apply(*operands)
    return terms.reshape(together.shape)


def traced(value: Any, dtype: Any = None) -> "Traced":
    if not isinstance(value, Traced):
        array = np.asarray(value, dtype if type(value) is int else None)
        bits = _bits(array.dtype)
        value = Traced(_each(lambda x: z3.BitVecVal(int(x), bits), array), array.dtype)
    return value if dtype is None else value.astype(dtype)


def _type_of(value: Any) -> Any:
    return (
        value.dtype
        if isinstance(value, Traced)
        else int
        if type(value) is int
        else np.asarray(value).dtype
    )


def _common_type(values: Sequence[Any]) -> np.dtype:
    return np.result_type(*(x if type(x) is int else _type_of(x) for x in values))


def _wide(value: Any) -> np.ndarray:
    if type(value) is int and abs(value) <= 2**64:
        return _each(lambda _: z3.BitVecVal(value, _WIDE), np.zeros(()))
    value = traced(value)
    return _each(lambda x: resized(x, _WIDE, value.dtype.kind == "i"), value.terms)


def _where(condition: Any, yes: Any, no: Any) -> "Traced":
    dtype = _common_type([yes, no])
    operands = (traced(condition, bool), traced(yes, dtype), traced(no, dtype))
    return Traced(_each(lambda c, a, b: z3.If(c == 1, a, b), *(x.terms for x in operands)), dtype)


def _select(conditions: Sequence[Any], choices: Sequence[Any], default: Any = 0) -> "Traced":
    result = traced(default, _common_type([*choices, default]))
    for condition, choice in reversed(list(zip(conditions, choices, strict=True))):
        result = _where(condition, choice, result)
    return result


def _clip(value: Any, low: Any, high: Any) -> Any:
    value = value if low is None else _where(value < low, low, value)
    return value if high is None else _where(value > high, high, value)


def _filled(like: "Traced", value: Any, dtype: Any = None) -> "Traced":
    return traced(np.full(like.shape, value, dtype or like.dtype))


def _gathered(function: Callable[..., Any]) -> Callable[..., "Traced"]:
    def gather(parts: Sequence[Any], *more: Any, **options: Any) -> "Traced":
        dtype = _common_type(parts)
        return Traced(function([traced(x, dtype).terms for x in parts], *more, **options), dtype)

    return gather


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "where": _where,
    "select": _select,
    "clip": _clip,
    "full_like": _filled,
    "zeros_like": lambda like, dtype=None: _filled(like, 0, dtype),
    "ones_like": lambda like, dtype=None: _filled(like, 1, dtype),
    **{x.__name__: _gathered(x) for x in (np.stack, np.concatenate, np.column_stack)},
}


class _Whole:
    """Integers that were converted to float64 without loss. Only their length can be asked for."""

    def __init__(self, of: "Traced") -> None:
        self._of = of

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *_: Any) -> Any:
        if (ufunc, method) != (np.frexp, "__call__"):
            raise Unprovable("it computes in float64")
        sizes = abs(self._of.astype(np.int64))
        return None, Traced(_each(bit_length, sizes.terms), np.dtype(np.int32))


class Traced(NDArrayOperatorsMixin):
    def __init__(self, terms: np.ndarray, dtype: np.dtype) -> None:
        self.terms, self.dtype = terms, dtype
        self.shape, self.ndim, self.size = terms.shape, terms.ndim, terms.size

    def _needs_a_value(self, *_: Any, **__: Any) -> NoReturn:
        raise Unprovable("it looks at a value outside NumPy's elementwise functions")

    __bool__ = __array__ = __index__ = __int__ = __float__ = _needs_a_value

    def __len__(self) -> int:
        return len(self.terms)

    def __getitem__(self, index: Any) -> "Traced":
        if not isinstance(terms := self.terms[index], np.ndarray):
            self._needs_a_value()
        return Traced(terms, self.dtype)

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, Traced) and index.dtype == bool and not np.ndim(value):
            self.terms[...] = _where(index, traced(value, self.dtype), self).terms
        else:
            self.terms[index] = traced(value, self.dtype).terms

    def __getattr__(self, name: str) -> Any:
        if name in ("reshape", "ravel", "flatten", "copy", "transpose", "squeeze"):
            return lambda *x, **y: Traced(getattr(self.terms, name)(*x, **y), self.dtype)
        if name in _REDUCTIONS:
            return lambda axis=None, **x: self._reduced(_REDUCTIONS[name], axis, **x)
        if name == "T":
            return Traced(self.terms.T, self.dtype)
        if name.startswith("_"):
            raise AttributeError(name)
        raise Unprovable(f"there is no rule for NumPy's {name}")

    def clip(self, low: Any = None, high: Any = None) -> Any:
        return _clip(self, low, high)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        dtype, signed = np.dtype(dtype), self.dtype.kind == "i"
        if dtype == np.float64 and self.dtype.itemsize <= 4:
            return _Whole(self)
        if dtype.kind == "b":
            return Traced(_each(lambda x: as_bit(x != 0), self.terms), dtype)
        return Traced(_each(lambda x: resized(x, _bits(dtype), signed), self.terms), dtype)

    def view(self, dtype: Any) -> "Traced":
        dtype, rows = np.dtype(dtype), self.terms.reshape(-1, self.shape[-1])
        if "b" in (dtype.kind, self.dtype.kind) or not np.little_endian:
            raise Unprovable("there is no rule for this view")
        terms = np.empty((len(rows), rows.shape[1] * self.dtype.itemsize // dtype.itemsize), object)
        for row, out in zip(rows, terms, strict=True):
            for at, piece in enumerate(pieces(joined(list(row)), _bits(dtype))):
                out[at] = piece
        return Traced(terms.reshape(*self.shape[:-1], -1), dtype)

    def byteswap(self) -> "Traced":
        return Traced(_each(lambda x: joined(pieces(x, 8)[::-1]), self.terms), self.dtype)

    def _reduced(self, ufunc: np.ufunc, axis: Any = 0, dtype: Any = None) -> "Traced":
        if not isinstance(axis, int) or self.shape[axis] == 1 or self.ndim == 1:
            raise Unprovable("it combines different inputs")
        dtype = ufunc.reduce(np.zeros((1, 1), self.dtype), dtype=dtype).dtype
        parts = [Traced(x, self.dtype).astype(dtype) for x in np.moveaxis(self.terms, axis, 0)]
        return functools.reduce(ufunc, parts)

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Any:
        name = function.__name__
        if name in _FUNCTIONS:
            return _FUNCTIONS[name](*arguments, **options)
        return getattr(arguments[0] if arguments[0] is self else self._needs_a_value(), name)(
            *arguments[1:], **options
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name, out = ufunc.__name__, options.pop("out", [None])[0]
        if method == "reduce" and out is None:
            return self._reduced(ufunc, **options)
        if method != "__call__" or options or name not in _TESTS | _ARITHMETIC:
            raise Unprovable(f"there is no rule for this use of NumPy's {name}")
        if name in _TESTS:
            result = Traced(
                _each(lambda *x: as_bit(_TESTS[name](*x)), *map(_wide, inputs)), np.dtype(bool)
            )
        else:
            *types, dtype = ufunc.resolve_dtypes((*map(_type_of, inputs), None))
            _bits(dtype)
            operands = [traced(x, type_).terms for x, type_ in zip(inputs, types, strict=True)]
            rule, signed = _ARITHMETIC[name], types[0].kind == "i"
            result = Traced(_each(lambda *x: rule(*x, signed), *operands), dtype)
        if isinstance(out, Traced):
            out.terms[...] = result.astype(out.dtype).terms
            return out
        # An array of numbers cannot take symbols, but `a += b` goes on with what this returns.
        return result if out is None else result.astype(out.dtype)


def trace(
    function: Callable[..., Any], inputs: Sequence[Term], dtypes: Sequence[Any]
) -> list[Term]:
    """The function's results, wide enough for any integer type and signed."""
    arrays = [
        Traced(_each(lambda _, x=x: x, np.zeros(1)), np.dtype(y))
        for x, y in zip(inputs, dtypes, strict=True)
    ]
    try:
        returned = function(*arrays)
        parts = returned if isinstance(returned, tuple | list) else [returned]
        return [term for part in parts for term in _wide(part).ravel()]
    except Unprovable:
        raise
    except Exception as error:
        raise Unprovable(f"on symbols it raises {type(error).__name__}: {error}") from None
