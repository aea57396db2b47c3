"""Runs a NumPy reference on symbols, with NumPy's own rules for types.

Each element of the first axis stands for any input. Whatever has no exact rule here ends the trace,
as does whatever needs a value, such as `if` or `np.asarray`.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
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
from .watching import Watch, outdated

_WIDE = 66  # holds every integer type, signed
_MAX_ELEMENTS = 1 << 13
_COMBINES = "a result depends on other inputs than its own, or on their number"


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
        raise Unprovable(f"it makes more than {_MAX_ELEMENTS // 2:,} values of each input")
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
    if isinstance(value, Traced):
        return value.dtype
    return int if type(value) is int else np.asarray(value).dtype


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
    value = value.copy() if low is None else _where(value < low, low, value)
    return value if high is None else _where(value > high, high, value)


def _filled(like: "Traced", value: Any, dtype: Any = None) -> "Traced":
    return traced(np.full(like.shape, value, like.dtype if dtype is None else dtype))


def _gathered(function: Callable[..., Any]) -> Callable[..., "Traced"]:
    def gather(parts: Sequence[Any], axis: int | None = 0) -> "Traced":
        dtype = np.result_type(*map(_type_of, parts))
        terms = [traced(x, dtype).terms for x in parts]
        return Traced(function(terms) if axis == 0 else function(terms, axis), dtype)

    return gather


def _method(name: str) -> Callable[..., Any]:
    return lambda array, *more, **options: getattr(array, name)(*more, **options)


_MOVES = ("reshape", "ravel", "flatten", "copy", "transpose", "squeeze")
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: _where,
    np.select: _select,
    np.clip: _clip,
    np.full_like: _filled,
    np.zeros_like: lambda like, dtype=None: _filled(like, 0, dtype),
    np.ones_like: lambda like, dtype=None: _filled(like, 1, dtype),
    **{x: _gathered(x) for x in (np.stack, np.concatenate, np.column_stack)},
    **{getattr(np, x): _method(x) for x in (*_MOVES, *_REDUCTIONS, "astype") if hasattr(np, x)},
}


class _Opaque(NDArrayOperatorsMixin):
    """An array of which nothing may be asked. Its subclasses open what they model."""

    _CAUSE = "it computes in float64"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Unprovable(self._CAUSE)

    __bool__ = __array__ = __index__ = __int__ = __float__ = __complex__ = _refuse
    __repr__ = __format__ = __reduce_ex__ = __contains__ = __setattr__ = _refuse
    __array_ufunc__: Callable[..., Any] = _refuse
    __array_function__: Callable[..., Any] = _refuse

    @property
    def __class__(self) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        """So `isinstance` says what it would of the array."""
        return np.ndarray

    def __getattr__(self, name: str) -> Any:
        raise Unprovable(f"there is no rule for NumPy's {name}")


class _Whole(_Opaque):
    """Integers that were converted to float64 without loss. Only their length can be asked for."""

    def __init__(self, of: "Traced") -> None:
        vars(self)["_sizes"] = abs(of.astype(np.int64))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *_: Any, **options: Any) -> Any:
        if (ufunc, method, options) != (np.frexp, "__call__", {}):
            self._refuse()
        return _Opaque(), Traced(_each(bit_length, self._sizes.terms), np.dtype(np.int32))


class Traced(_Opaque):
    """A view shares its `terms`, and its `doubts` about what else the real memory belongs to."""

    _CAUSE = "it looks at a value outside NumPy's elementwise functions"

    def __init__(self, terms: np.ndarray, dtype: np.dtype, doubts: list[str] | None = None) -> None:
        if not isinstance(terms, np.ndarray):
            self._refuse()
        vars(self).update(terms=terms, dtype=dtype, doubts=[] if doubts is None else doubts)
        vars(self).update(shape=terms.shape, ndim=terms.ndim, size=terms.size)

    def __len__(self) -> int:
        return len(self.terms)

    def __iter__(self) -> Iterator["Traced"]:
        return (self[at] for at in range(len(self)))

    def __getitem__(self, index: Any) -> "Traced":
        return Traced(self.terms[index], self.dtype, self.doubts)

    def __setitem__(self, index: Any, value: Any) -> None:
        if self.doubts:
            raise Unprovable(f"it writes to an array that may share memory after {self.doubts[0]}")
        value = traced(value, self.dtype)
        if isinstance(index, Traced) and (index.dtype, index.shape) == (bool, self.shape):
            index, value = ..., self._refuse() if value.ndim else _where(index, value, self)
        self.terms[index] = value.terms if value.ndim else value.terms[None]

    def __getattr__(self, name: str) -> Any:
        if name in _MOVES:
            return functools.partial(self._moved, name)
        if name in _REDUCTIONS:
            return lambda axis=None, **x: self._reduced(_REDUCTIONS[name], axis, **x)
        return self._moved("transpose") if name == "T" else super().__getattr__(name)

    def __copy__(self, *_: Any) -> "Traced":
        return self.copy()

    __deepcopy__ = __copy__

    def _moved(self, name: str, *arguments: Any) -> "Traced":
        if any(isinstance(x, str) for x in arguments):
            raise Unprovable("there is no rule for an order in memory")
        terms = getattr(self.terms, name)(*arguments)
        if name in ("copy", "flatten"):
            return Traced(terms, self.dtype)
        # Whether these copy depends on the order in memory, which NumPy's functions choose.
        self.doubts.extend([name] * (name in ("reshape", "ravel") and self.ndim > 1))
        return Traced(terms, self.dtype, self.doubts)

    def clip(self, low: Any = None, high: Any = None) -> Any:
        return _clip(self, low, high)

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        dtype, signed = np.dtype(dtype), self.dtype.kind == "i"
        if dtype == self.dtype and not copy:
            return self
        if dtype == np.float64 and self.dtype.itemsize <= 4:
            return _Whole(self)
        if dtype.kind == "b":
            return Traced(_each(lambda x: as_bit(x != 0), self.terms), dtype)
        return Traced(_each(lambda x: resized(x, _bits(dtype), signed), self.terms), dtype)

    def view(self, dtype: Any = None) -> "Traced":
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        if _bits(dtype) == _bits(self.dtype):
            return Traced(self.terms.view(), dtype, self.doubts)
        if "b" in (dtype.kind, self.dtype.kind) or not np.little_endian:
            raise Unprovable("there is no rule for this view")
        rows = self.terms.reshape(-1, max(1, dtype.itemsize // self.dtype.itemsize))
        parts = [piece for row in rows for piece in pieces(joined(list(row)), _bits(dtype))]
        terms = _each(parts.__getitem__, np.arange(len(parts)))
        self.doubts.append("a view of another width")
        return Traced(terms.reshape(*self.shape[:-1], -1), dtype, self.doubts)

    def byteswap(self) -> "Traced":
        return Traced(_each(lambda x: joined(pieces(x, 8)[::-1]), self.terms), self.dtype)

    def _reduced(self, ufunc: np.ufunc, axis: Any = 0, dtype: Any = None) -> "Traced":
        if not isinstance(axis, int) or self.ndim == 1:
            raise Unprovable(_COMBINES)
        dtype = ufunc.reduce(np.zeros((1, 1), self.dtype), dtype=dtype).dtype
        parts = [Traced(x, self.dtype).astype(dtype) for x in np.moveaxis(self.terms, axis, 0)]
        return functools.reduce(ufunc, parts)

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Any:
        if function not in _FUNCTIONS:
            raise Unprovable(f"there is no rule for NumPy's {function.__name__}")
        return _FUNCTIONS[function](*arguments, **options)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name, out = ufunc.__name__, options.pop("out", [None])[0]
        known = name in _TESTS | _ARITHMETIC and ufunc is getattr(np, name)
        if known and method == "reduce" and out is None:
            return self._reduced(ufunc, **options)
        if not known or method != "__call__" or options:
            raise Unprovable(f"there is no rule for this use of NumPy's {name}")
        if set(np.geterr().values()) != {"ignore"}:
            raise Unprovable("it asks NumPy to report errors in arithmetic")
        if name in _TESTS:
            terms = _each(lambda *x: as_bit(_TESTS[name](*x)), *map(_wide, inputs))
            result = Traced(terms, np.dtype(bool))
        else:
            *types, dtype = ufunc.resolve_dtypes((*map(_type_of, inputs), None))
            operands = [traced(x, type_).terms for x, type_ in zip(inputs, types, strict=True)]
            rule, signed, bits = _ARITHMETIC[name], types[0].kind == "i", _bits(dtype)
            result = Traced(_each(lambda *x: resized(rule(*x, signed), bits), *operands), dtype)
        if out is None:
            return result
        if not isinstance(out, Traced):
            outdated(out)
            out = traced(out)
        out[...] = result
        return out


def _results(function: Callable[..., Any], rows: Sequence[Sequence[Term]], dtypes: Any) -> Any:
    """For each row of inputs, its results."""
    columns = zip(zip(*rows, strict=True), dtypes, strict=True)
    arrays = [Traced(_each(x.__getitem__, np.arange(len(x))), np.dtype(y)) for x, y in columns]

    def run() -> np.ndarray:
        returned = function(*arrays)
        parts = returned if isinstance(returned, tuple | list) else [returned]
        return np.vstack([_wide(part) for part in parts])

    if (results := Watch().run(run)).shape[1:] != (len(rows),):
        raise Unprovable(_COMBINES)
    return results.T.tolist()


def trace(
    function: Callable[..., Any], inputs: Sequence[Term], dtypes: Sequence[Any]
) -> list[Term]:
    """The function's results, wide enough for any integer type and signed."""
    others = [z3.FreshConst(x.sort()) for x in inputs]
    first, second = (_results(function, [row], dtypes)[0] for row in (others, inputs))
    together = [term for row in _results(function, [others, inputs], dtypes) for term in row]
    if [x.get_id() for x in together] != [x.get_id() for x in first + second]:
        raise Unprovable(_COMBINES)
    return second
