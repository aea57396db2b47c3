"""Tensors with room to spare along the axes whose sizes vary, and how their elements move."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
from torch import Tensor
from torch.fx.node import map_aggregate

from ....compiler.graph import padding
from ....compiler.graph.buffers import View
from ....compiler.graph.builder import Body
from ....compiler.graph.expressions import TRUE, Expr, below, masked
from ....compiler.graph.indices import Indices, delinearize, dense_strides, with_index
from ....compiler.graph.padding import Padding, RuntimeLayout
from ..operations import TYPES
from ..tracing.tracer import Tracer
from .arguments import Arguments
from .symbolic import (
    CannotPadError,
    Size,
    Step,
    Value,
    exact_quotient,
    is_symbolic,
    leaves_of,
    plainest,
)


class Digit(NamedTuple):
    extent: Size
    room: int

    @property
    def is_full(self) -> bool:
        return self.extent == self.room


class Axis(NamedTuple):
    """It has several digits if a reshape merged it, and then its padding lies between them."""

    size: Size
    digits: tuple[Digit, ...]

    @property
    def room(self) -> int:
        return math.prod(digit.room for digit in self.digits)

    @property
    def is_full(self) -> bool:
        return all(digit.is_full for digit in self.digits)


@dataclasses.dataclass(frozen=True)
class Padded:
    tensor: Tensor  # a fake one, of the axes' rooms
    axes: tuple[Axis, ...]
    is_clean: bool = False  # whether its padding is zero

    @classmethod
    def whole(cls, tensor: Tensor) -> "Padded":
        return cls(tensor, tuple(Axis(size, (Digit(size, size),)) for size in tensor.shape))

    def varies_along(self, dims: Iterable[int]) -> bool:
        return bool(self.axes) and not all(self.axes[dim].is_full for dim in dims)


def merged(digits: Iterable[Digit]) -> list[Digit]:
    """A digit without padding joins the one before it."""
    result: list[Digit] = []
    for digit in digits:
        if result and digit.is_full:
            result[-1] = Digit(result[-1].extent * digit.extent, result[-1].room * digit.room)
        elif digit.extent != 1:
            result.append(digit)
    return result


def with_more_holes(first: Axis, second: Axis) -> Axis:
    """Holes win, since an index skips them by multiplying, and finds them only by dividing."""
    return second if len(second.digits) > len(first.digits) else first


def _regrouped(axes: Sequence[Axis], sizes: Sequence[Size]) -> tuple[Axis, ...] | None:
    """The same digits as axes of other sizes, if no element has to move for that."""
    digits = merged(digit for axis in axes for digit in axis.digits)
    result = []
    for size in reversed(sizes):
        own, left = [], size
        while left != 1 and digits:
            extent, room = digit = digits.pop()
            if (rest := exact_quotient(left, extent)) is not None:
                own.append(digit)
                left = rest
            elif (
                not is_symbolic(left) and not room % left and (rest := exact_quotient(extent, left))
            ):
                digits.append(Digit(rest, room // left))
                own.append(Digit(left, left))
                left = 1
            else:
                return None
        if left != 1:
            return None
        result.append(Axis(size, tuple(merged(reversed(own))) or (Digit(1, 1),)))
    return None if digits else tuple(reversed(result))


class Padder:
    """Builds the compiler's graph from padded tensors, through a tracer."""

    def __init__(self, tracer: Tracer, arguments: Arguments) -> None:
        self.tracer, self.arguments = tracer, arguments
        self.unflattened: Mapping[Size, Sequence[Size]] = {}  # as the graph has it

    def axis(self, size: Size) -> Axis:
        """With all its padding at its end."""
        if is_symbolic(size):
            self.arguments.require(sympy.Gt(size, 0, evaluate=False))
        return Axis(size, (Digit(size, self.arguments.room(size)),))

    def splittable(self, axis: Axis) -> Axis:
        """With the holes that let the graph's views split it without moving an element."""
        parts = self.unflattened.get(axis.size, [axis.size])
        digits = merged(self.axis(size).digits[0] for size in parts)
        return with_more_holes(axis, Axis(axis.size, tuple(digits)))

    def digit(self, digit: Digit) -> padding.Digit:
        return padding.Digit(digit.room, self.arguments.index(digit.extent))

    def padding(self, axes: Iterable[Axis]) -> Padding:
        return Padding([list(map(self.digit, axis.digits)) for axis in axes])

    def view(self, x: Padded) -> View:
        return self.tracer.view(x.tensor)

    def mapped(
        self, axes: Sequence[Axis], like: Tensor | Value, body: Body, is_clean: bool = False
    ) -> Padded:
        """With the type and the device of `like`, and its order of axes if it has as many."""
        shape = [axis.room for axis in axes]
        is_alike = isinstance(like, Tensor) and like.ndim == len(shape) and all(like.stride())
        order = self.tracer.view(like).order if is_alike else None  # pyright: ignore[reportArgumentType]
        self.tracer.builder.device = str(like.device)
        type = TYPES[like.dtype]
        made = self.tracer.builder.map(
            shape, lambda i: body(i).to(type), dense_strides(shape, order)
        )
        return Padded(self.tracer.tensor(made.buffer, like.dtype), tuple(axes), is_clean)

    def read(self, x: Padded, indices: Indices, dims: Iterable[int], other: Any = 0) -> Expr:
        """An element, or `other` if it lies outside along one of these axes without holes."""
        inside = TRUE
        for dim in dims:
            size = self.arguments.index(x.axes[dim].size)
            inside &= below(-1 - indices[dim], 0) & below(indices[dim], size)
        value = self.view(x)[indices]
        return masked(inside, value.to(other.type) if isinstance(other, Expr) else value, other)

    def cleared(self, x: Padded, dims: Iterable[int] | None = None, fill: float = 0) -> Padded:
        """With a number in the padding of some axes, or of all."""
        everything = range(len(x.axes))
        dims = [dim for dim in (everything if dims is None else dims) if x.varies_along([dim])]
        if not dims or x.is_clean and fill == 0:
            return x
        own, view = self.padding(x.axes[dim] for dim in dims), self.view(x)

        def body(i: Indices) -> Expr:
            return masked(own.holds([i[dim] for dim in dims]), view[i], fill)

        return self.mapped(x.axes, x.tensor, body)

    def fitted(self, x: Padded, axes: Sequence[Axis]) -> Padded:
        """The same elements, with other padding."""
        pairs = enumerate(zip(x.axes, axes, strict=True))
        dims = [dim for dim, (old, new) in pairs if old.digits != new.digits]
        if not dims:
            return Padded(x.tensor, tuple(axes), x.is_clean)

        def body(i: Indices) -> Expr:
            inside = TRUE
            for dim in dims:
                old, new = self.padding([x.axes[dim]]), self.padding([axes[dim]])
                inside &= new.holds([i[dim]])
                i = with_index(i, dim, *old.indices(new.position([i[dim]])))
            return masked(inside, self.view(x)[i])

        return self.mapped(axes, x.tensor, body, x.is_clean)

    def plain(self, x: Padded, dims: Iterable[int] | None = None) -> Padded:
        """Without holes along some axes, or along all."""
        axes = list(x.axes)
        for dim in range(len(axes)) if dims is None or not axes else dims:
            axes[dim] = self.axis(axes[dim].size)
        return self.fitted(x, axes)

    def reshaped(self, x: Padded, sizes: Sequence[Size]) -> Padded:
        if (axes := _regrouped(x.axes, sizes)) is not None:
            with self.tracer:
                return Padded(x.tensor.reshape([axis.room for axis in axes]), axes, x.is_clean)
        axes = tuple(map(self.axis, sizes))
        new, view = self.padding(axes), self.view(x)
        flat = Axis(0, tuple(merged(digit for axis in x.axes for digit in axis.digits)))

        def body(i: Indices) -> Expr:
            (offset,) = self.padding([flat]).indices(new.position(i))
            return masked(new.holds(i), view[delinearize(offset, view.shape)])

        return self.mapped(axes, x.tensor, body, is_clean=True)

    def broadcast_like(self, x: Padded, axes: Sequence[Axis]) -> Padded:
        """Padded like the last of these axes, except where its size is 1."""
        pairs = zip(x.axes, axes[len(axes) - len(x.axes) :], strict=True)
        return self.fitted(x, [own if own.size == 1 else axis for own, axis in pairs])

    def matched(self, tensors: Sequence[Padded], skipped: int | None = None) -> list[Padded]:
        """Alike along the axes that broadcasting pairs, but for one."""
        chosen: dict[int, Axis] = {}
        for x in tensors:
            for dim, axis in enumerate(x.axes, -len(x.axes)):
                if axis.size != 1:
                    chosen[dim] = with_more_holes(chosen.get(dim, axis), axis)

        def axes_of(x: Padded) -> list[Axis]:
            own = enumerate(x.axes, -len(x.axes))
            return [axis if axis.size == 1 or dim == skipped else chosen[dim] for dim, axis in own]

        return [self.fitted(x, axes_of(x)) for x in tensors]

    def unified(self, tree: Any, plain: Iterable[Size] = ()) -> Any:
        """Its tensors are alike along axes of one size. The `plain` sizes have no holes."""
        chosen: dict[Size, Axis] = {}
        for x in (x for x in leaves_of(tree) if isinstance(x, Padded)):
            for axis in x.axes:
                chosen[axis.size] = with_more_holes(chosen.get(axis.size, axis), axis)
        # Two sizes may be equal for a reason that only Dynamo's guards know.
        values = list(map(self.arguments.value, chosen))
        twins = [
            size for size, value in zip(chosen, values, strict=True) if values.count(value) > 1
        ]
        chosen |= {size: self.axis(size) for size in (*plain, *twins)}

        def fitted(x: Any) -> Any:
            is_tensor = isinstance(x, Padded)
            return self.fitted(x, [chosen[axis.size] for axis in x.axes]) if is_tensor else x

        return map_aggregate(tree, fitted)

    def run(self, op: Any, *args: Any, within: Iterable[Axis] = (), **kwargs: Any) -> Any:
        """On the padded tensors, as if they were whole. The rule sees the axes `within`."""

        def given(x: Any) -> Any:
            if is_symbolic(x):
                raise CannotPadError(f"it needs the value of {x}")
            return x.tensor if isinstance(x, Padded) else x

        args, kwargs = map_aggregate((args, kwargs), given)  # pyright: ignore
        self.tracer.padding = self.padding(within) if within else None
        try:
            return self.tracer.__torch_dispatch__(op, (), args, dict(kwargs))
        finally:
            self.tracer.padding = None

    def labelled(self, step: Step, tensors: Any, like: Any) -> Any:
        """A step's results. Each axis is like the one of its size in the tensors `like`."""
        known = {
            axis.size: axis for x in leaves_of(like) if isinstance(x, Padded) for axis in x.axes
        }

        def label(tensor: Any, value: Any) -> Any:
            if not isinstance(value, Value) or tensor is None:
                return tensor
            axes = []
            for size, room in zip(value.shape, tensor.shape, strict=True):
                axis = known.get(size)
                if axis and axis.room != room and axis.digits[1:]:
                    raise CannotPadError("two of its axes have one size, and different padding")
                axes.append(
                    axis if axis and axis.room == room else Axis(size, (Digit(size, room),))
                )
            x = Padded(tensor, tuple(axes))
            return self.plain(x, [dim for dim, axis in enumerate(axes) if not axis.digits[1:]])

        if isinstance(step.results, Value):
            return label(tensors, step.results)
        return tensors and list(map(label, tensors, step.results))

    def as_is(self, step: Step, *args: Any, within: Iterable[Axis] = (), **kwargs: Any) -> Any:
        """For a step in which no element that exists depends on the padding."""
        tensors = self.run(step.op, *args, within=within, **kwargs)
        return self.labelled(step, tensors, (args, kwargs))

    def layout(self, value: Value, axes: Sequence[Axis]) -> dict[str, Any]:
        """The fields of a buffer for a tensor that the caller sees."""
        steps = list(map(self.arguments.value, value.strides))
        order = sorted(range(len(axes)), key=lambda dim: -steps[dim])
        moving = [dim for dim in order if value.strides[dim] != 0 and value.shape[dim] != 1]
        shape = [axis.room for axis in axes]
        if not any(is_symbolic(value.shape[dim] * value.strides[dim]) for dim in moving):
            return {"shape": shape, "strides": tuple(steps)}
        parts: list[tuple[Digit, Size]] = []  # the fastest first
        for dim in reversed(moving):
            stride = value.strides[dim]
            for digit in reversed(axes[dim].digits):
                if parts and parts[-1][0].is_full and stride == parts[-1][1] * parts[-1][0].room:
                    parts[-1] = merged([digit, parts[-1][0]])[0], parts[-1][1]
                else:
                    parts.append((digit, stride))
                stride *= digit.extent
        reach = sum((value.shape[dim] - 1) * value.strides[dim] for dim in moving)
        layout = RuntimeLayout(
            digits=tuple(self.digit(digit) for digit, _ in reversed(parts)),
            strides=tuple(self.arguments.index(stride) for _, stride in reversed(parts)),
            length=self.arguments.index(plainest(sympy.expand(reach + 1))),
            source=self.arguments.position((value.shape, value.strides, 0)),
        )
        rooms = [room if dim in moving else 1 for dim, room in enumerate(shape)]
        strides = zip(dense_strides(rooms, order), value.strides, strict=True)
        padded = tuple(0 if real == 0 else stride for stride, real in strides)
        return {"shape": shape, "strides": padded, "layout": layout}
