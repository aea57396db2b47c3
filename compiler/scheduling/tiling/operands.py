"""The operands of the staged loop, as a block brings them into shared memory.

One that a block cannot load well as it lies is packed first, by a map of its own.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ....ptx_kernels.loops.staged import CHUNK, LINE, plane_bytes
from ...fusion.work import Access, bytes_moved, first_step, loads
from ...graph.buffers import Buffer, placed_at
from ...graph.builder import GraphBuilder
from ...graph.expressions import (
    TRUE,
    Expr,
    and_then,
    apply,
    as_index,
    below,
    masked,
    value_of,
)
from ...graph.indices import ZERO, Index, Variable, delinearize, linearize
from ...graph.nodes import Matmul
from ...graph.padding import row_of_tile
from ...graph.types import Type
from ..vectors import aligned
from .tilings import Layout


def _variables(lines: int, chunks: int, type: Type) -> tuple[Variable, ...]:
    return tuple(map(Variable, ("line", "chunk", "lane"), (lines, chunks, CHUNK // type.size)))


class Operand(NamedTuple):
    """For one step of the staged loop. `value` is zero beyond the operand's edges."""

    value: Expr  # in its `variables`
    lines: int
    chunks: int
    type: Type
    swizzled: bool = False  # Then it lies in boxes, each with eight chunks of every line.
    is_padded: bool = True  # whether its planes start in different banks

    @classmethod
    def of(cls, element: Callable[[Index, Index], Expr], *fields: Any) -> "Operand":
        """`element` takes a line and an element of k."""
        line, chunk, lane = _variables(*fields[:3])
        return cls(element(line.index, chunk.index * lane.size + lane.index), *fields)

    @property
    def variables(self) -> tuple[Variable, ...]:
        """For the line, the chunk, and the element in that."""
        return _variables(self.lines, self.chunks, self.type)

    @property
    def plane(self) -> int:
        return plane_bytes(self.lines, self.is_padded and not self.swizzled)

    def start(self, line: int, chunk: int) -> int:
        """In bytes, of the first of eight lines."""
        if not self.swizzled:
            return chunk * self.plane + line * CHUNK
        return (chunk // 8 * self.lines + line) * LINE + chunk % 8 * CHUNK

    def place(self, line: Index, chunk: Index) -> Index:
        """Where a chunk lies, in bytes."""
        if not self.swizzled:
            return chunk * self.plane + line * CHUNK
        within = as_index(value_of(chunk % 8) ^ value_of(line % 8), 8)
        return (chunk // 8 * self.lines + line) * LINE + within * CHUNK

    @property
    def size(self) -> int:
        return self.chunks * self.plane

    @property
    def is_plain(self) -> bool:
        """Whether its chunks can be copied as they are."""
        return as_copy(self.value, self.variables[2], self.type) is not None

    @property
    def lies_along_k(self) -> bool:
        line, chunk, _ = self.variables
        largest = max(loads(self.value), key=bytes_moved, default=None)
        if largest is None:
            return False
        return first_step(largest.offset, chunk) < first_step(largest.offset, line)

    @property
    def buffers(self) -> list[Buffer]:
        return [access.buffer for access in loads(self.value)]

    def packed(self, builder: GraphBuilder) -> "Operand":
        """The same, from a new map that lays it out just as the blocks will read it."""
        line, chunk, lane = self.variables
        outer = sorted(self.value.variables - {line, chunk, lane}, key=str)
        order = [*outer, line, chunk, lane] if self.swizzled else [*outer, chunk, line, lane]
        shape = [variable.size for variable in order]
        made = builder.map(shape, lambda i: placed_at(self.value, order, i).to(self.type))
        offset = linearize([variable.index for variable in order], made.strides)
        return self._replace(value=made.buffer.load(offset))


def zero_unless(inside: Expr, value: Expr) -> Expr:
    if value.op.startswith("F2F."):  # Rounding keeps a zero, which the load then gives by itself.
        return apply(value.op, zero_unless(inside, *value.arguments))
    if value.op == "masked" and value.arguments[2].number == 0:
        inside, value = and_then(inside, value.arguments[0]), value.arguments[1]
    return masked(inside, value)


def as_copy(value: Expr, lane: Variable, type: Type) -> tuple[Access, Expr] | None:
    """Where a chunk starts and whether it exists, if `cp.async` can fetch it."""
    mask = TRUE
    if value.op == "masked" and repr(value.arguments[2].number) == "0.0":
        mask, value, _ = value.arguments
    if value.op != "load" or value.type is not type or value.arguments[1].is_from_data:
        return None
    buffer = value.arguments[0]
    offset, exists = buffer.located(value.arguments[1])
    mask &= exists
    if lane in mask.variables or not buffer.memory.aligned or aligned(offset, lane, ZERO) is None:
        return None
    return Access(buffer, placed_at(offset, [lane], [ZERO])), mask


def staged_operands(layout: Layout, node: Matmul, arch: int) -> tuple[Operand, Operand]:
    rounding = "F2F.TF32.RN" if arch >= 90 else "F2F.TF32"  # Only the first is one instruction.
    problem, tiling = layout.problem, layout.tiling
    batch, filters, *spans = layout.spans_for(node.is_padded)
    first, *steps = delinearize(layout.step.index, layout.step_shape)
    first = (layout.part * layout.step_shape[0] + first) * layout.depth
    group = filters.block // (filters.blocks // problem.groups)
    own = list(zip(layout.patches, spans, steps, strict=True))
    matrix = node.unfolded_a

    def kept(inside: Expr, value: Expr) -> Expr:
        value = zero_unless(inside, value.to(layout.type))
        return apply(rounding, value) if layout.precision == "tf32" else value

    def a(line: Index, k: Index) -> Expr:
        sample, *rest = delinearize(line, layout.patch_shape)
        indices = [
            row_of_tile(batch.origin + sample, batch.is_padded),
            group * problem.channels + first + k,
        ]
        inside = below(indices[0], problem.batch) & below(first + k, problem.channels)
        for (patch, span, step), phase, place in zip(own, rest[::2], rest[1::2], strict=True):
            index, exists = patch.place(span, step, phase, place)
            indices.append(index)
            inside &= exists
        return kept(inside, placed_at(matrix, problem.a_variables, indices))

    def b(line: Index, k: Index) -> Expr:
        number = line // tiling.width
        column = line % tiling.width
        indices = [batch.origin, filters.origin + column, first + k]
        inside = below(column, filters.size) & below(indices[1], problem.shape[1])
        inside &= below(first + k, problem.channels) & below(number, math.prod(layout.tap_shape))
        taps = delinearize(number % math.prod(layout.tap_shape), layout.tap_shape)
        for (patch, span, step), tap in zip(own, taps, strict=True):
            index, exists = patch.tap(span, step, tap)
            indices.append(index)
            inside &= exists
        return kept(inside, placed_at(node.b, problem.b_variables, indices))

    form = layout.type, layout.swizzled
    return (
        Operand.of(a, layout.a_lines, max(tiling.chunks, 2), *form),
        Operand.of(b, layout.b_lines, tiling.chunks, *form, not layout.shares_b),
    )
