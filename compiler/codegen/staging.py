"""Writes the loads that bring an operand into shared memory, as the staged loop reads it."""

import itertools
from collections.abc import Callable

from ...grammar.kernels import Affine, Loop, Statement
from ...grammar.kernels.program import COPY, SLOT, Body
from ...ptx_kernels.launching import ceil_div
from ..graph.buffers import Buffer, placed_at
from ..graph.expressions import TRUE, Expr, below, constant
from ..graph.indices import Index, Variable, delinearize
from ..graph.types import F32, Type
from ..scheduling.tiling.operands import Operand, as_copy, zero_unless
from .frames import Frame
from .statements import Statements


def filled(
    frame: Frame, operand: Operand, target: Buffer, start: Index, thread: Variable, copies: bool
) -> tuple[Body, Body]:
    """The statements that start the loads, and those that store what has come into registers.

    `start` is in bytes. Neighbouring threads take what lies side by side in memory.
    """
    along_k = operand.lies_along_k
    divisors = (count for count in (2, 4, 8) if not operand.chunks % count)
    sharing = max((n for n in divisors if along_k or n * operand.lines <= thread.size), default=1)
    each = thread.size // sharing
    rounds = Variable("I4", ceil_div(operand.lines, each))
    planes = Variable("I5", operand.chunks // sharing)
    lane = Variable("I6", operand.variables[2].size)
    line, chunk = delinearize(thread.index, (each, sharing), None if along_k else (1, each))
    line += rounds.index * each
    chunk += planes.index * sharing
    # The last round may pass the end, and the operand's own indices are simplified for its lines.
    inside = below(line, operand.lines)
    value = placed_at(operand.value, operand.variables, (line, chunk, lane.index))
    place = (start + operand.place(line, chunk)) // operand.type.size
    out = Statements.over(frame, rounds, planes, lane)
    if copies and (copy := as_copy(value, lane, operand.type)):
        source, mask = copy
        ends = out.element(target, place, TRUE), out.element(*source, TRUE)
        statement = out.statement(COPY, *ends, out.value(mask), when=out.condition(inside))
        out.add(frozenset([rounds, planes]), statement)
        return tuple(out.outside), ()
    value = zero_unless(inside, value)
    out.value(value)
    first = len(out.outside) - len(list(itertools.takewhile(_computes, reversed(out.outside))))
    out.put(target, place + lane.index, value, inside)
    return tuple(out.outside[:first]), tuple(out.outside[first:])


def _computes(item: Loop | Statement) -> bool:
    return all(map(_computes, item.body)) if isinstance(item, Loop) else not item.element


def slot(indices: list[Variable], body: Body) -> Loop:
    for index in reversed(indices):
        body = (loop := Loop(SLOT, index.name, Affine((), index.size), body),)
    return loop  # pyright: ignore[reportPossiblyUnboundVariable]


def assigned(frame: Frame, registers: Buffer, value: Callable[[Index], Expr]) -> Body:
    """Sets each register. `value` takes its number."""
    each = Variable("I6", registers.storage_size)
    out = Statements.over(frame, each)
    out.put(registers, each.index, value(each.index))
    return tuple(out.outside)


def cleared(frame: Frame, registers: Buffer, start: float = 0) -> Body:
    return assigned(frame, registers, lambda _: constant(start, registers.type))


def packed(frame: Frame, source: Buffer, target: Buffer, type: Type) -> Body:
    """Rounds floats to 16 bits, two to a register, as the tensor cores and stmatrix take them."""

    def word(pair: Index) -> Expr:
        return Expr(f"F2FP.{type.name}", F32, source.load(pair * 2 + 1), source.load(pair * 2))

    return assigned(frame, target, word)
