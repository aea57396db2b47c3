"""The numbers that a bucket's kernels take, each computed on the host from the call's sizes."""

import functools
from collections.abc import Sequence
from typing import Any

import sympy
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from ....compiler.executable.formulas import Formula, Symbols, evaluator
from ....compiler.graph import indices
from ....compiler.graph.buffers import Buffer
from ....compiler.graph.builder import GraphBuilder
from ....compiler.graph.expressions import Expr, value_of
from ....compiler.graph.indices import ZERO, Index
from ....compiler.graph.types import F64, S64, Type
from .symbolic import CannotPadError, Size, formula_of, is_symbolic

Range = tuple[int, int] | None  # of a symbol. One that sizes no tensor may have any value.


class Arguments:
    """`given` are the symbols' values in the call that is being compiled."""

    def __init__(
        self,
        builder: GraphBuilder,
        symbols: Sequence[sympy.Symbol],
        ranges: Sequence[Range],
        given: Symbols,
    ) -> None:
        self._builder, self._symbols, self._given = builder, symbols, given
        pairs = zip(symbols, ranges, strict=True)
        self._ranges = {symbol: ValueRanges(*ends) for symbol, ends in pairs if ends}
        self._buffers: dict[tuple[Formula, Type], Buffer] = {}
        self._conditions: dict[Formula, None] = {}
        self.room = functools.cache(self._room)
        self.formula = functools.cache(lambda size: formula_of(size, symbols))

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return tuple(formula for formula, _ in self._buffers)

    @property
    def condition(self) -> Formula:
        """The kernels are right only for the sizes for which it holds."""
        return "all", *self._conditions

    def value(self, size: Size) -> Any:
        """In this call."""
        return evaluator(self.formula(size))(self._given)

    def require(self, condition: Size) -> None:
        if not self.value(condition):
            raise CannotPadError(f"it needs {condition}")
        self._conditions[self.formula(condition)] = None

    def _room(self, size: Size) -> int:
        """Its largest value in the bucket."""
        if not is_symbolic(size):
            return size
        if not size.free_symbols <= self._ranges.keys():
            raise CannotPadError(f"{size} has no limit")
        most = bound_sympy(size, self._ranges).upper
        if not isinstance(most, sympy.Integer):
            raise CannotPadError(f"{size} has no limit")
        return int(most)

    def _argument(self, formula: Formula, type: Type) -> Buffer:
        if (formula, type) not in self._buffers:
            self._buffers[formula, type] = self._builder.argument(type)
        return self._buffers[formula, type]

    def _bounded(self, formula: Formula, most: int) -> Index:
        return indices.Size(self._argument(formula, value_of(most).type), most + 1).index

    def index(self, size: Size) -> Index:
        """Of a size that is not negative."""
        if not is_symbolic(size):
            return ZERO + size
        factor, rest = size.as_content_primitive()
        factor, rest = (int(factor), rest) if factor.is_Integer else (1, size)
        self.require(sympy.Ge(rest, 0, evaluate=False))
        return self._bounded(self.formula(rest), max(self.room(rest), 1)) * factor

    def place(self, index: Size, size: Size) -> Index:
        """Where a slice starts along an axis. A negative index counts from the end."""
        if not is_symbolic(index) and (index >= 0 or not is_symbolic(size)):
            return ZERO + slice(index, None).indices(self.room(size))[0]
        end = self.formula(size)
        formula = "max", 0, ("min", end, ("place", self.formula(index), end))
        return self._bounded(formula, self.room(size))

    def number(self, size: Size) -> Expr:
        is_whole = isinstance(self.value(size), int)
        formula = "word" if is_whole else "bits", self.formula(size)
        return self._argument(formula, S64 if is_whole else F64).load(ZERO)

    def position(self, value: Size) -> int:
        """Of an input that holds a number or tuples of them, for the host."""
        position = self._argument(self.formula(value), S64).position
        assert position is not None
        return position
