"""Expressions for one element. Their operations are those that the kernel language has."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from .indices import Gathered, Index
from .terms import Term, changed, walk
from .types import BOOL, F32, F64, S32, S64, Number, Type

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_EXACT = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg}
_EXACT |= {name: getattr(operator, name) for name in COMPARISONS}
_PRINTED_HEIGHT = 12  # Shared parts print again and again.
_ON_BOOL = {"add": "or", "max": "or", "mul": "and", "min": "and", "ne": "xor"}


def _method(name: str, swapped: bool = False) -> Callable[[Expr, Expr | Number], Expr]:
    return lambda a, b: apply(name, b, a) if swapped else apply(name, a, b)


class Expr(Term):
    """An operation, the type of its result, and its arguments. These are not arithmetic:

    - `constant(text)`, and `index(i)`: an index's value. `negative(i)` is whether it is below 0.
    - `read(view, indices)`, which fusion makes a `load(buffer, offset)` or replaces.
    - `masked(condition, value, other)`: the value's loads and checks happen only where it holds.
    - `checked(value, condition)`: the value, or an error.
    - `after(value, check)`: the value, once a check has passed whose result it may not need.
    - `centred(kind, centre, *values)`: a term of one of the reductions in centred.py.
    - `narrow(value)`: a cast that is known to need no rounding.
    - `reduce(operation, value)` and `scan(operation, value)`, along a kernel's columns.
    """

    op: str
    type: Type
    arguments: tuple[Any, ...]
    number: Any = None  # a constant's value

    def settle(self, *parts: Any) -> None:
        self.op, self.type, self.arguments = parts[0], parts[1], parts[2:]
        if self.op == "constant":
            self.number = self.type.fitted((float if self.type.is_float else int)(parts[2]))

    def rebuilt(self, change: Callable[[Any], Any]) -> Expr:
        return _simplest(self.op, self.type, *changed(self.arguments, change))

    def to(self, type: Type) -> Expr:
        """Converted as PyTorch does it."""
        if type is self.type:
            return self
        if type is BOOL:
            return self.ne(0)
        if self.type is BOOL:
            return where(self, constant(1, type), 0)
        if self.number is not None:
            return constant(self.number, type)
        if self.op == "index" and not type.is_float and _holds(type, self.arguments[0]):
            return Expr("index", type, *self.arguments)
        if self.op == "cast" and self.arguments[0].type is type and self.type is type.compute_type:
            return self.arguments[0]  # It was only widened.
        if self.op in ("abs", "neg", "min", "max") and all(_fits(x, type) for x in self.arguments):
            return Expr("narrow", type, self)
        if self.type.compute_type is not type.compute_type and type is not type.compute_type:
            return Expr("cast", type.compute_type, self).to(type)
        return Expr("cast", type, self)

    @property
    def widened(self) -> Expr:
        return self.to(self.type.compute_type)

    def reinterpreted(self) -> Expr:
        """A float's bits, or the float that has these bits."""
        return Expr("bits", {F32: S32, S32: F32, F64: S64, S64: F64}[self.type.compute_type], self)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __abs__(self) -> Expr:
        return apply("abs", self) if self.type.is_signed else self

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no value until its kernel runs")

    __add__, __radd__ = _method("add"), _method("add", True)
    __sub__, __rsub__ = _method("sub"), _method("sub", True)
    __mul__, __rmul__ = _method("mul"), _method("mul", True)
    __truediv__, __rtruediv__ = _method("div"), _method("div", True)
    __and__, __or__, __xor__ = _method("and"), _method("or"), _method("xor")
    __lshift__, __rshift__ = _method("shl"), _method("shr")
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")
    eq, ne, min, max = _method("eq"), _method("ne"), _method("min"), _method("max")

    def __repr__(self) -> str:
        if self.op in ("constant", "index"):
            return str(self.arguments[0])
        if self.op in ("read", "load"):
            source, at = self.arguments
            return f"{source}{list(at) if self.op == 'read' else [at]}"
        if self.height > _PRINTED_HEIGHT:
            return f"{self.op}(…)"
        name = self.type.name.lower() if self.op == "cast" else self.op
        return f"{name}({', '.join(map(str, self.arguments))})"


def _fits(x: Expr, type: Type) -> bool:
    """Whether a float32 is known to be one of a narrower float type's values."""
    if not (type.is_float and x.type is type.compute_type):
        return False
    if x.number is not None:
        return type.fitted(x.number) == x.number
    return x.op == "cast" and x.arguments[0].type is type


def _holds(type: Type, index: Index) -> bool:
    return type.limits[0] <= index.low and index.high <= type.limits[1]


def constant(value: Number, type: Type) -> Expr:
    value = type.fitted(value)
    return Expr("constant", type, repr(value if type.is_float else int(value)))


TRUE, FALSE = constant(True, BOOL), constant(False, BOOL)


def _alike(*values: Expr | Number) -> list[Expr]:
    """Numbers take the type of the first expression."""
    type = next(x.type for x in values if isinstance(x, Expr))
    return [x if isinstance(x, Expr) else constant(x, type) for x in values]


def apply(op: str, *values: Expr | Number) -> Expr:
    """The result has the type of the registers: the caller rounds it, or wraps it around."""
    arguments = _alike(*(x.widened if isinstance(x, Expr) else x for x in values))
    type = arguments[0].type
    if any(argument.type is not type for argument in arguments):
        raise TypeError(f"{op} of {' and '.join(argument.type.name for argument in arguments)}")
    if type is BOOL and op not in ("and", "or", "xor", "not"):
        if op not in _ON_BOOL:
            return apply(op, *(argument.to(S32) for argument in arguments)).to(BOOL)
        op = _ON_BOOL[op]
    return _simplest(op, BOOL if op in COMPARISONS else type, *arguments)


def fma(a: Expr | Number, b: Expr | Number, c: Expr | Number) -> Expr:
    return apply("fma", a, b, c)


def where(condition: Expr, a: Expr | Number, b: Expr | Number) -> Expr:
    a, b = _alike(a, b)
    a, b = (a, b) if a.type is b.type else (a.widened, b.widened)
    return _simplest("where", a.type, condition, a, b)


def masked(condition: Expr, value: Expr, other: Expr | Number = 0) -> Expr:
    return _simplest("masked", value.type, condition, *_alike(value, other))


def all_of(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(Expr.__and__, conditions, TRUE)


def and_then(first: Expr, second: Expr) -> Expr:
    """Both conditions. The second one's loads and checks happen only where the first holds."""
    reads = any(term.op in ("read", "load", "checked") for term in walk(second))
    return masked(first, second, False) if reads else first & second


def value_of(index: Index | int, type: Type | None = None) -> Expr:
    """By default in the narrowest registers that hold it."""
    index = Index((), index) if isinstance(index, int) else index
    value = _simplest("index", S32 if _holds(S32, index) else S64, index)
    return value.to(type or value.type)


def below(index: Index, limit: Index | int) -> Expr:
    return _simplest("negative", BOOL, index - limit)


def within(index: Index, size: int) -> Expr:
    return below(-1 - index, 0) & below(index, size)


def as_index(value: Expr, size: int) -> Index:
    """Of a value that is known to lie from 0 to `size - 1`."""
    return Gathered(value, size).index


def checked_index(value: Expr, size: int, wraps: bool = False) -> Index:
    """An index from data. One that is out of range stops the kernel with an error."""
    value = value.to(S64 if size >= 1 << 30 else value.type.compute_type)
    if wraps:
        value = where(value < 0, value + size, value)
    checked = Expr("checked", value.type, value, (value >= 0) & (value < size))
    return as_index(checked, max(size, 2))  # An atom of size 1 would vanish, and its check too.


def after_checks(value: Expr, indices: Iterable[Index]) -> Expr:
    """Keeps the indices' checks, which would vanish with an index that the value ignores."""
    for atom in (x for index in indices for x, _ in index.terms if isinstance(x, Gathered)):
        value = Expr("after", value.type, value, atom.value)
    return value


def identity(op: str, type: Type) -> Expr:
    """The value that a reduction starts from."""
    low, high = type.limits
    return constant({"add": 0, "mul": 1, "max": low, "min": high}[op], type)


def _simplest(op: str, type: Type, *arguments: Any) -> Expr:
    first = arguments[0]
    if op == "index" and not first.terms:
        return constant(first.constant, type)
    if op == "negative":
        if first.high < 0 or first.low >= 0:
            return TRUE if first.high < 0 else FALSE
        if factored := first.common_factor():  # So that it holds for all of a vector, or for none.
            return _simplest(op, type, factored[1])
    if op in ("where", "masked") and (first.number is not None or arguments[1] is arguments[2]):
        return arguments[1 if first is TRUE else 2]
    if op in ("and", "or") and type is BOOL:
        for a, b in (arguments, arguments[::-1]):
            if a.number is not None or a is b:
                return b if a.number == (op == "and") else a
    if op in _EXACT and all(argument.number is not None for argument in arguments):
        return constant(_EXACT[op](*(argument.number for argument in arguments)), type)
    if op in ("mul", "div") and arguments[1].number == 1:
        return first
    if op == "div" and type.is_float and _has_exact_inverse(arguments[1].number):
        return first * (1 / arguments[1].number)
    return Expr(op, type, *arguments)


def _has_exact_inverse(x: float | None) -> bool:
    return x is not None and abs(math.frexp(x)[0]) == 0.5 and 2.0**-126 <= abs(x) <= 2.0**126
