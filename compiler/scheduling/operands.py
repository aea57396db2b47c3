"""The operands of the tensor cores, as a block brings them into shared memory.

One that a block cannot load well as it lies is packed first, by a map of its own.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...ptx_kernels.launching import round_up
from ...ptx_kernels.loops.staged import CHUNK, LINE, plane_bytes
from ...runtime.tensor_maps import TensorMap
from ..fusion.work import Access, bytes_moved, first_step, loads
from ..graph.buffers import Buffer, placed_at
from ..graph.builder import GraphBuilder
from ..graph.expressions import (
    TRUE,
    Expr,
    and_then,
    apply,
    as_index,
    below,
    masked,
    value_of,
    where,
)
from ..graph.indices import ZERO, Index, Variable, delinearize, linearize
from ..graph.nodes import Matmul
from ..graph.problems import PRECISIONS
from ..graph.types import F32, Type
from .tilings import Layout
from .vectors import aligned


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
    batch, filters, *spans = layout.spans
    first, *steps = delinearize(layout.step.index, layout.step_shape)
    first = (layout.part * layout.step_shape[0] + first) * layout.depth
    group = filters.block // (filters.blocks // problem.groups)
    own = list(zip(layout.patches, spans, steps, strict=True))

    def kept(inside: Expr, value: Expr) -> Expr:
        value = zero_unless(inside, value.to(layout.type))
        return apply(rounding, value) if layout.precision == "tf32" else value

    def a(line: Index, k: Index) -> Expr:
        sample, *rest = delinearize(line, layout.patch_shape)
        indices = [batch.origin + sample, group * problem.channels + first + k]
        inside = below(indices[0], problem.batch) & below(first + k, problem.channels)
        for (patch, span, step), phase, place in zip(own, rest[::2], rest[1::2], strict=True):
            index, exists = patch.place(span, step, phase, place)
            indices.append(index)
            inside &= exists
        return kept(inside, placed_at(node.a, problem.a_variables, indices))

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


class Matrices(NamedTuple):
    """An operand that lies in memory as TMA needs it."""

    buffer: Buffer
    offset: int
    shape: tuple[int, int, int]  # batch, rows and k
    strides: tuple[int, int, int]
    step: int = 1  # the matrices from one of the batch to the next

    @property
    def along_k(self) -> bool:
        return self.strides[2] == 1

    @property
    def buffers(self) -> list[Buffer]:
        return [self.buffer]

    @property
    def is_clipped_right(self) -> bool:
        """Whether TMA stops where an array of run-time size ends. Only its slowest axis can."""
        if not (layout := self.buffer.memory.layout):
            return True
        (slowest, _), *others = sorted(zip(self.strides, self.shape, strict=True), key=_slowness)
        reach = self.offset + sum(stride * (size - 1) for stride, size in others)
        steps = [factor for _, factor in layout.length.terms]
        return layout.is_prefix and reach < slowest and slowest > 1 and not steps[0] % slowest

    def tensor_map(self, box_rows: int) -> TensorMap:
        size = self.buffer.type.size
        order = (0, 1, 2) if self.along_k else (0, 2, 1)
        batch, rows, columns = (self.shape[axis] for axis in order)
        first, second = (max(self.strides[axis] * size, 16) for axis in order[:2])
        described = TensorMap(size, (batch, rows, columns), (first, second), box_rows)
        return described._replace(offset=self.offset * size)


def _slowness(axis: tuple[int, int]) -> int:
    stride, size = axis
    return -stride if size > 1 else 0


def _side(node: Matmul, is_b: bool) -> tuple[Expr, Sequence[Variable]]:
    """An operand, and its variables for the batch, the rows and k."""
    if is_b:
        return node.b, node.problem.b_variables[:3]
    sample, k, row = node.problem.a_variables
    return node.a, (sample, row, k)


def as_matrices(node: Matmul, is_b: bool) -> Matrices | None:
    """None if it has to be packed. A float32 B always has, since it comes rounded."""
    value, variables = _side(node, is_b)
    type = PRECISIONS[node.problem.precision]
    if is_b and type is F32 or value.op != "load" or value.type is not type:
        return None
    buffer, offset = value.arguments
    steps = [offset.step(variable) for variable in variables]
    batch, down, along = (step or 0 for step in steps)
    slow = down if along == 1 else along if down == 1 and type.bits == 16 else 0
    crooked = any(step < 0 or step * type.size % 16 for step in (offset.constant, batch, slow))
    if None in steps or offset.is_from_data or not slow or crooked or not buffer.memory.aligned:
        return None
    shape = variables[0].size if batch else 1, variables[1].size, variables[2].size
    matrices = Matrices(buffer, offset.constant, shape, (batch, down, along), int(bool(batch)))
    return matrices if matrices.is_clipped_right else None


def _tf32_part(x: Expr, is_low: Expr) -> Expr:
    """As the macro `split_tf32` does it."""
    is_small = abs(x) < 3.4020056e38
    high = where(is_small, x.reinterpreted() + 0x1000, x.reinterpreted()) & -0x2000
    high = where(abs(x).eq(math.inf), high & ~0x40000000, high).reinterpreted()
    low = (x - high).reinterpreted()
    return where(is_low, where(is_small, low + 0x1000, low).reinterpreted(), high)


def packed_matrices(builder: GraphBuilder, node: Matmul, is_b: bool) -> Matrices:
    value, variables = _side(node, is_b)
    type = PRECISIONS[node.problem.precision]
    planes = 2 if is_b and node.problem.precision == "split" else 1
    batch, rows, k = (variable.size for variable in variables)
    batch = batch if variables[0] in value.variables else 1
    pitch = round_up(k, 16 // type.size)

    def body(indices: Sequence[Index]) -> Expr:
        sample, row, plane, step = indices
        element = masked(below(step, k), placed_at(value, variables, (sample, row, step)).to(type))
        return _tf32_part(element, below(0 - plane, 0)) if is_b and type is F32 else element

    made = builder.map((batch, rows, planes, pitch), body)
    step = planes * rows  # The planes count as matrices, so that their rows lie side by side.
    shape = (batch - 1) * step + planes, rows, k
    return Matrices(made.buffer, 0, shape, (pitch, planes * pitch, 1), step if batch > 1 else 0)
