"""Arrays as TMA loads and stores them. An operand that it cannot load is packed first."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ....ptx_kernels.launching import round_up
from ....ptx_kernels.loops.staged import CHUNK
from ....runtime.tensor_maps import MOST_AXES, TensorMap
from ...fusion.work import bytes_moved, first_step, loads
from ...graph.buffers import Buffer, View, placed_at
from ...graph.builder import GraphBuilder
from ...graph.expressions import Expr, below, masked, where
from ...graph.indices import Index, Indices, Variable, delinearize, linearize
from ...graph.nodes import Matmul
from ...graph.problems import PRECISIONS
from ...graph.types import F32, Type
from .gemms import Gemm

PLANE = Variable("plane", 2)  # Exact float32 takes the high and the low part of each number.


class Axis(NamedTuple):
    coordinate: Index
    stride: int

    @property
    def size(self) -> int:
        return self.coordinate.high + 1


class Tensor(NamedTuple):
    """Its axes end with those of a box's rows and columns, or for im2col with an image's."""

    buffer: Buffer
    offset: int
    axes: tuple[Axis, ...]
    along_k: bool = True

    @property
    def buffers(self) -> list[Buffer]:
        return [self.buffer]

    @property
    def suits_tma(self) -> bool:
        *outer, last = self.axes
        steps = self.offset, *(axis.stride for axis in outer)
        is_aligned = not any(step < 0 or step * self.buffer.type.size % CHUNK for step in steps)
        has_strides = last.stride == 1 and all(axis.stride or axis.size == 1 for axis in outer)
        fits = len(self.axes) <= MOST_AXES and self.buffer.memory.aligned
        return is_aligned and has_strides and fits and self._is_clipped_right

    @property
    def slowest(self) -> Axis:
        return max(self.axes, key=lambda axis: axis.stride * (axis.size > 1))

    @property
    def _is_clipped_right(self) -> bool:
        """Whether TMA stops where an array of run-time size ends. Only its slowest axis can."""
        if not (layout := self.buffer.memory.layout):
            return True
        slowest = self.slowest
        reach = sum(axis.stride * (axis.size - 1) for axis in self.axes if axis is not slowest)
        steps = [factor for _, factor in layout.length.terms]
        is_outer = self.offset + reach < slowest.stride and slowest.stride > 1
        return layout.is_prefix and is_outer and not steps[0] % slowest.stride

    def tensor_map(self, box_rows: int) -> TensorMap:
        size = self.buffer.type.size
        strides = tuple(max(axis.stride * size, CHUNK) for axis in self.axes[:-1])
        shape = tuple(axis.size for axis in self.axes)
        return TensorMap(size, shape, strides, box_rows, self.offset * size)


def _steps(offset: Index, variables: Sequence[Variable]) -> list[int] | None:
    steps = [offset.step(variable) for variable in variables]
    return None if None in steps or offset.is_from_data else [step or 0 for step in steps]


def matrices_at(buffer: Buffer, offset: Index, line: Variable, k: Variable) -> Tensor | None:
    """The offset's other variables count the matrices."""
    outer = sorted(offset.variables - {line, k}, key=str)
    if not (steps := _steps(offset, [*outer, line, k])):
        return None
    *others, down, along = map(Axis, (x.index for x in (*outer, line, k)), steps)
    axes: list[Axis] = []
    for axis in sorted(others, key=lambda axis: -axis.stride):
        if axes and axes[-1].stride == axis.stride * axis.size:
            axis = Axis(axes.pop().coordinate * axis.size + axis.coordinate, axis.stride)
        axes.append(axis)
    along_k = along.stride == 1 or down.stride != 1 and k.size == 1
    rows, columns = (down, along._replace(stride=along.stride or 1)) if along_k else (along, down)
    tensor = Tensor(buffer, offset.constant, (*axes, rows, columns), along_k)
    is_whole = along.stride or k.size == 1
    return tensor if is_whole and tensor.suits_tma else None


class Operand(NamedTuple):
    """A side of a `Gemm`. Its value is in its `variables`, of which the last two span a matrix."""

    value: Expr
    variables: tuple[Variable, ...]
    type: Type
    may_turn: bool  # whether k need not be its fastest axis
    is_split: bool = False

    def as_it_lies(self) -> Tensor | None:
        if self.value.op != "load" or self.value.type is not self.type or self.is_split:
            return None
        tensor = matrices_at(*self.value.arguments, *self.variables[-2:])
        return tensor if tensor and (tensor.along_k or self.may_turn) else None

    @property
    def lies_along_k(self) -> bool:
        largest = max(loads(self.value), key=bytes_moved, default=None)
        line, k = self.variables[-2:]
        return not largest or first_step(largest.offset, k) <= first_step(largest.offset, line)

    def packed(self, builder: GraphBuilder) -> Tensor:
        """It is transposed only if it has to be."""
        *outer, line, k = self.variables
        along_k = self.lies_along_k or not self.may_turn
        slow, fast = (line, k) if along_k else (k, line)
        value = self.value.to(self.type)
        order = [*(variable for variable in outer if variable in value.variables), slow]
        if self.is_split:
            value = where(below(PLANE.index, 1), *tf32_parts(value))
            order.append(PLANE)
        order.append(fast)
        made = builder.shared(padded_copy(builder, value, order, CHUNK // self.type.size))
        offset = linearize([x.index for x in order], made.strides)
        tensor = matrices_at(made.buffer, offset, line, k)
        assert tensor
        return tensor


def padded_copy(graph: GraphBuilder, value: Expr, order: Sequence[Variable], multiple: int) -> View:
    """A new map, whose last axis is padded with zeros to a multiple."""
    *outer, last = (variable.size for variable in order)

    def body(indices: Indices) -> Expr:
        return masked(below(indices[-1], last), placed_at(value, order, indices))

    return graph.map((*outer, round_up(last, multiple)), body)


class Image(NamedTuple):
    """A convolution's input, for im2col. Its variables are a sample, places and a channel."""

    value: Expr
    variables: tuple[Variable, ...]
    type: Type
    groups: int
    multiple: int  # A group's channels must be one, or a step would multiply the next group's.

    def as_it_lies(self) -> Tensor | None:
        is_even = not self.variables[-1].size // self.groups % self.multiple
        if self.value.op != "load" or self.value.type is not self.type or not is_even:
            return None
        buffer, offset = self.value.arguments
        if not (steps := _steps(offset, self.variables)):
            return None
        axes = tuple(map(Axis, (variable.index for variable in self.variables), steps))
        tensor = Tensor(buffer, offset.constant, axes)
        varies_in_samples = not buffer.memory.layout or tensor.slowest is axes[0]
        return tensor if tensor.suits_tma and varies_in_samples else None

    def packed(self, builder: GraphBuilder) -> Tensor:
        *outer, channel = self.variables
        group, own = Variable("group", self.groups), Variable("own", channel.size // self.groups)
        value = placed_at(self.value, [channel], [group.index * own.size + own.index]).to(self.type)
        multiple = max(self.multiple, CHUNK // self.type.size)
        made = builder.shared(padded_copy(builder, value, [*outer, group, own], multiple))
        channels = Variable("channel", self.groups * round_up(own.size, multiple))
        axes = map(Axis, (x.index for x in (*outer, channels)), (*made.strides[:-2], 1))
        return Tensor(made.buffer, 0, tuple(axes))


def tf32_parts(x: Expr) -> tuple[Expr, Expr]:
    """The high and the low part, as the macro `split_tf32` makes them."""
    is_small = abs(x) < 3.4020056e38
    high = where(is_small, x.reinterpreted() + 0x1000, x.reinterpreted()) & -0x2000
    high = where(abs(x).eq(math.inf), high & ~0x40000000, high).reinterpreted()
    low = (x - high).reinterpreted()
    return high, where(is_small, low + 0x1000, low).reinterpreted()


class Coordinates(NamedTuple):
    """The variables in which a `Gemm`'s plain operands are written."""

    sample: Variable
    group: Variable
    taps: tuple[Variable, ...]
    row: Variable
    column: Variable
    k: Variable

    @classmethod
    def of(cls, gemm: Gemm) -> "Coordinates":
        windows = enumerate(gemm.problem.windows)
        return cls(
            Variable("sample", gemm.samples),
            Variable("group", gemm.problem.groups),
            tuple(Variable(f"tap{axis}", window.taps) for axis, window in windows),
            Variable("row", gemm.rows),
            Variable("column", gemm.columns),
            Variable("k", gemm.k),
        )


def operands_of(node: Matmul, gemm: Gemm) -> tuple[Operand | Image, Operand]:
    problem, type = node.problem, PRECISIONS[node.problem.precision]
    sample, group, taps, row, column, k = Coordinates.of(gemm)
    indices = sample.index, group.index * column.size + column.index, k.index
    value = placed_at(node.b, problem.b_variables, (*indices, *(tap.index for tap in taps)))
    variables = sample, group, *taps, column, k
    b = Operand(value, variables, type, type is not F32, problem.precision == "split")
    if gemm.walks:
        first, channel, *places = node.a_variables
        groups = (gemm.unfolding or problem).groups
        multiple = gemm.depth if groups > 1 and gemm.is_convolution else 1
        return Image(node.a, (first, *places, channel), type, groups, multiple), b
    first, *places = delinearize(row.index, gemm.row_shape)
    indices = sample.index + first, group.index * k.size + k.index, *places
    value = placed_at(node.a, problem.a_variables, indices)
    return Operand(value, (sample, group, row, k), type, True), b
