"""Leaves out the blocks, or the tiles, whose results would all lie in padding."""

import functools
import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from ...grammar.kernels.program import EXIT, Body
from ..graph.buffers import Buffer
from ..graph.expressions import FALSE, TRUE, Expr, below
from ..graph.indices import ZERO, Atom, Gathered, Index, Opaque, Quotient, Remainder, Size, Variable
from ..graph.padding import Padding
from ..graph.terms import walk
from .frames import Frame
from .statements import Statements

Write = tuple[Buffer, Index, Expr]  # with its offset, and whether to store


class _Range(NamedTuple):
    """Of an index over a block's threads. Its ends depend only on the block."""

    least: Index
    most: Index
    holds: Expr = TRUE  # It fails where a remainder wraps around within the block.


def is_runtime_bound(term: Any) -> bool:
    return term.op == "negative" and any(isinstance(x, Size) for x, _ in term.arguments[0].terms)


def _limits(condition: Expr) -> Iterator[Index]:
    """Indices with a size in them, which must all be negative for it to hold."""
    if condition.op == "and":
        for part in condition.arguments:
            yield from _limits(part)
    elif is_runtime_bound(condition):
        yield condition.arguments[0]


def _range_of_atom(atom: Atom, blocks: Collection[Variable]) -> _Range:
    if atom.variables.issubset(blocks) and not any(isinstance(x, Gathered) for x in walk(atom)):
        return _Range(atom.index, atom.index)
    if not isinstance(atom, Opaque | Quotient | Remainder) or atom.variables.isdisjoint(blocks):
        return _Range(ZERO, ZERO + (atom.size - 1))
    least, most, holds = _range(atom.of, blocks)
    if isinstance(atom, Opaque):
        return _Range(Opaque(least, atom.size).index, Opaque(most, atom.size).index, holds)
    if isinstance(atom, Quotient):
        return _Range(least // atom.divisor, most // atom.divisor, holds)
    start = least % atom.divisor
    end = start + (most - least)
    return _Range(start, end, holds & below(end, atom.divisor))


def _range(index: Index, blocks: Collection[Variable]) -> _Range:
    least, most, holds = ZERO + index.constant, ZERO + index.constant, TRUE
    for atom, factor in index.terms:
        own = _range_of_atom(atom, blocks)
        least += (own.least if factor > 0 else own.most) * factor
        most += (own.most if factor > 0 else own.least) * factor
        holds &= own.holds
    return _Range(least, most, holds)


def exit_if(frame: Frame, condition: Expr) -> Body:
    if condition is FALSE:
        return ()
    out = Statements.over(frame)
    holds = out.in_register(out.value(condition), condition.type)
    out.add(frozenset(), out.statement(EXIT, holds))
    return tuple(out.outside)


def exit_if_idle(frame: Frame, blocks: Collection[Variable], writes: Iterable[Write]) -> Body:
    """`blocks` are the coordinates that all threads of a cluster share."""
    is_idle = TRUE
    for buffer, offset, guard in writes:
        if digits := frame.digits_of(buffer):
            guard &= Padding([digits]).holds([offset])
        ranges = (_range(index, blocks) for index in _limits(guard))
        beyond = (x.holds & below(-1 - x.least, 0) for x in ranges if x.least.variables)
        is_idle &= functools.reduce(Expr.__or__, beyond, FALSE)
    return exit_if(frame, is_idle)


def needed(frame: Frame, buffer: Buffer, offset: Index, coordinate: Index) -> Index | None:
    """How many values of a coordinate reach a part of the array that somebody needs, if known."""
    digits = frame.digits_of(buffer)
    steps = [offset.step(variable) for variable in coordinate.variables]
    if not digits or not digits[0].extent.terms or not steps or not all(steps):
        return None
    step = min(step or 0 for step in steps)
    if step < 0 or (offset - coordinate * step).low < 0:
        return None
    return (digits[0].extent * math.prod(digit.room for digit in digits[1:]) + step - 1) // step
