"""Leaves out the blocks, or the tiles, whose results would all lie in padding."""

import functools
import math
from collections.abc import Collection, Iterable, Iterator

from ...grammar.kernels.program import EXIT, Body
from ..graph.buffers import Buffer
from ..graph.expressions import FALSE, TRUE, Expr, below
from ..graph.indices import Gathered, Index, Quotient, Size, Variable, weighted
from ..graph.padding import Padding
from ..graph.terms import walk
from .frames import Frame
from .statements import Statements

Write = tuple[Buffer, Index, Expr]  # with its offset, and whether to store


def _limits(condition: Expr) -> Iterator[Index]:
    """Indices with a size in them, which must all be negative for it to hold."""
    if condition.op == "and":
        for part in condition.arguments:
            yield from _limits(part)
    elif condition.op == "negative":
        (index,) = condition.arguments
        if any(isinstance(atom, Size) for atom, _ in index.terms):
            yield index


def _least_in_block(index: Index, blocks: Collection[Variable]) -> Index:
    terms, least = [], index.constant
    for atom, factor in index.terms:
        if atom.variables.issubset(blocks) and not any(isinstance(x, Gathered) for x in walk(atom)):
            terms.append((atom, factor))
        elif factor > 0 and isinstance(atom, Quotient):
            terms.append((_least_in_block(atom.of, blocks) // atom.divisor, factor))
        elif factor < 0:
            least += factor * (atom.size - 1)
    return weighted(terms, least)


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
        least = (_least_in_block(index, blocks) for index in _limits(guard))
        beyond = (below(-1 - index, 0) for index in least if index.variables)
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
