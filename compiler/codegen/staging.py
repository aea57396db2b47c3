"""Brings operands into shared memory, laid out as the staged loop reads them."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ...grammar.kernels import Affine, Loop, Statement
from ...grammar.kernels.program import COPY, SLOT, Body
from ...ptx_kernels.launching import ceil_div
from ...ptx_kernels.loops.staged import CHUNK, LINE, plane_bytes
from ..fusion.work import Access, bytes_moved, first_step, loads
from ..graph.expressions import TRUE, Expr, apply, as_index, below, masked, value_of
from ..graph.indices import ZERO, Index, Variable, dense_strides, linearize
from ..graph.nodes import Graph, Node, variables_of
from ..graph.terms import substitution
from ..graph.types import Type
from ..scheduling.vectors import aligned
from .frames import Frame
from .statements import NO_STEP, Statements


class Operand(NamedTuple):
    """`value` takes a line and an element of k, and is zero beyond the operand's edges."""

    value: Callable[[Index, Index], Expr]
    lines: int
    chunks: int
    type: Type
    swizzled: bool = False  # Then it lies in boxes, each with eight chunks of every line.
    is_padded: bool = True  # whether its planes start in different banks

    @property
    def width(self) -> int:
        return CHUNK // self.type.size

    @property
    def plane(self) -> int:
        return plane_bytes(self.lines, self.is_padded and not self.swizzled)

    def start(self, line: int, chunk: int) -> int:
        """In bytes, of the first of eight lines."""
        if not self.swizzled:
            return chunk * self.plane + line * CHUNK
        return (chunk // 8 * self.lines + line) * LINE + chunk % 8 * CHUNK

    def place(self, line: Index, chunk: Index) -> Index:
        """In bytes."""
        if not self.swizzled:
            return chunk * self.plane + line * CHUNK
        within = as_index(value_of(chunk % 8) ^ value_of(line % 8), 8)
        return (chunk // 8 * self.lines + line) * LINE + within * CHUNK

    @property
    def size(self) -> int:
        return self.chunks * self.plane

    @property
    def probe(self) -> tuple[Expr, Variable, Variable, Variable]:
        """The value, in variables for the line, the chunk, and the element in that."""
        line, chunk = Variable("line", self.lines), Variable("chunk", self.chunks)
        lane = Variable("lane", self.width)
        return self.value(line.index, chunk.index * self.width + lane.index), line, chunk, lane

    @property
    def is_plain(self) -> bool:
        """Whether its chunks can be copied as they are."""
        value, _, _, lane = self.probe
        return _copied(value, lane, self.type) is not None

    @property
    def lies_along_k(self) -> bool:
        value, line, chunk, _ = self.probe
        largest = max(loads(value), key=bytes_moved, default=None)
        if largest is None:
            return False
        return first_step(largest.offset, chunk) < first_step(largest.offset, line)

    def stored(self, graph: Graph) -> "Operand":
        """The same, from a new map that lays it out just as the blocks will read it."""
        value, line, chunk, lane = self.probe
        outer = sorted(value.variables - {line, chunk, lane}, key=lambda x: x.name)
        direction = -1 if self.swizzled else 1
        order = [*outer, *(chunk, line)[::direction], lane]
        shape = [x.size for x in order]
        own = substitution({x: y.index for x, y in zip(order, variables_of(shape), strict=True)})
        node = graph.map(shape, lambda _: own(value).to(self.type)).node

        def loaded(line: Index, k: Index) -> Expr:
            indices = [
                *(x.index for x in outer),
                *(k // self.width, line)[::direction],
                k % self.width,
            ]
            return Expr("load", self.type, node, linearize(indices, dense_strides(shape)))

        return self._replace(value=loaded)


def zero_unless(inside: Expr, value: Expr) -> Expr:
    if value.op.startswith("F2F."):  # Rounding keeps a zero, which the load then gives by itself.
        return apply(value.op, zero_unless(inside, *value.arguments))
    if value.op == "masked" and value.arguments[2].number == 0:
        inside, value = inside & value.arguments[0], value.arguments[1]
    return masked(inside, value)


def _copied(value: Expr, lane: Variable, type: Type) -> tuple[Access, Expr] | None:
    mask = TRUE
    if value.op == "masked" and repr(value.arguments[2].number) == "0.0":
        mask, value, _ = value.arguments
    if value.op != "load" or value.type is not type or lane in mask.variables:
        return None
    node, offset = value.arguments
    if not node.memory.aligned or offset.is_from_data or aligned(offset, lane, ZERO) is None:
        return None
    return Access(node, substitution({lane: ZERO})(offset)), mask


def filled(
    frame: Frame, operand: Operand, target: Node, start: Index, thread: Variable, copies: bool
) -> tuple[Body, Body]:
    """The statements that start the loads, and those that store what has come into registers.

    `start` is in bytes. Neighbouring threads take what lies side by side in memory.
    """
    along_k, threads = operand.lies_along_k, thread.size
    sharing = max(x for x in (1, 2, 4, 8) if not operand.chunks % x and (
        along_k or x == 1 or x * operand.lines <= threads
    ))  # fmt: skip
    each = threads // sharing
    rounds = Variable("I4", ceil_div(operand.lines, each))
    planes, lane = Variable("I5", operand.chunks // sharing), Variable("I6", operand.width)
    own = divmod_of(thread.index, sharing) if along_k else divmod_of(thread.index, each)[::-1]
    line, chunk = rounds.index * each + own[0], planes.index * sharing + own[1]
    inside = below(line, operand.lines)
    # The last round may pass the end, and the operand's own indices are simplified for its lines.
    value, *variables = operand.probe
    value = substitution(dict(zip(variables, (line, chunk, lane.index), strict=True)))(value)
    place = (start + operand.place(line, chunk)) // operand.type.size
    out = Statements(frame, NO_STEP, (rounds, planes, lane), ())
    if copies and (found := _copied(value, lane, operand.type)):
        (node, offset), mask = found
        ends = out.element(target, place, TRUE), out.element(node, offset, TRUE)
        copy = out.statement(COPY, *ends, out.value(mask), when=out.condition(inside))
        out.add(frozenset([rounds, planes]), copy)
        return tuple(out.outside), ()
    value = zero_unless(inside, value)
    out.value(value)
    first = len(out.outside) - len(list(itertools.takewhile(_computes, reversed(out.outside))))
    out.put(target, place + lane.index, value, inside, frozenset([rounds, planes, lane]))
    return tuple(out.outside[:first]), tuple(out.outside[first:])


def divmod_of(number: Index, divisor: int) -> tuple[Index, Index]:
    return number // divisor, number % divisor


def _computes(item: Loop | Statement) -> bool:
    return all(map(_computes, item.body)) if isinstance(item, Loop) else not item.element


def slot(indices: list[Variable], body: Body) -> Loop:
    loop = Loop(SLOT, indices[-1].name, Affine((), indices[-1].size), body)
    for x in reversed(indices[:-1]):
        loop = replace(loop, index=x.name, extent=Affine((), x.size), body=(loop,))
    return loop
