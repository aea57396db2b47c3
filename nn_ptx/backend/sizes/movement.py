"""Views, and the operators that make or rearrange elements, on padded tensors."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from ....compiler.graph.expressions import Expr, below, constant, masked, value_of, within
from ....compiler.graph.indices import Indices, with_index
from ....compiler.graph.types import S64
from ..operations import TYPES, RuntimeNumber
from .padded import Padded, Padder
from .symbolic import CannotPadError, Size, Step, is_symbolic
from .table import pads

aten = torch.ops.aten
_MOST_PARTS = 64  # of a concatenation whose parts vary in size


@pads("view.default _unsafe_view _reshape_alias squeeze unsqueeze alias detach")
def _reshape(pad: Padder, step: Step, x: Padded, *_: Any) -> Padded:
    return pad.reshaped(x, step.result.shape)


@pads("permute")
def _permute(pad: Padder, _: Step, x: Padded, order: Sequence[int]) -> Padded:
    axes = tuple(x.axes[dim] for dim in order)
    return Padded(pad.run(aten.permute.default, x, order), axes, x.is_clean)


@pads("t transpose")
def _transpose(pad: Padder, step: Step, x: Padded, first: int = 0, second: int = -1) -> Padded:
    order = list(range(len(x.axes)))
    order[first], order[second] = order[second], order[first]
    return _permute(pad, step, x, order)


@pads("expand")
def _expand(pad: Padder, step: Step, x: Padded, *_: Any, **__: Any) -> Padded:
    axes = list(map(pad.axis, step.result.shape))
    for dim, axis in enumerate(x.axes, -len(x.axes)):
        axes[dim] = axes[dim] if axis.size == 1 else axis
    tensor = pad.run(aten.expand.default, x, [axis.room for axis in axes])
    return Padded(tensor, tuple(axes), x.is_clean and tensor.numel() == x.tensor.numel())


def _window(pad: Padder, x: Padded, dim: int, start: Size, size: Size, stride: Size = 1) -> Padded:
    if size == x.axes[dim].size and stride == 1:
        return x
    if is_symbolic(stride):
        raise CannotPadError("its step varies")
    x = pad.plain(x, [dim])
    axes = with_index(x.axes, dim, pad.axis(size))
    first = pad.arguments.place(start, x.axes[dim].size)
    end = first.constant + (axes[dim].room - 1) * stride + 1
    if not first.terms and end <= x.axes[dim].room:
        return Padded(pad.run(aten.slice.Tensor, x, dim, first.constant, end, stride), axes)

    def body(i: Indices) -> Expr:
        return pad.read(x, with_index(i, dim, first + i[dim] * stride), [dim])

    return pad.mapped(axes, x.tensor, body)


@pads("slice")
def _slice(
    pad: Padder, at: Step, x: Padded, dim: int = 0, start: Size = None, _: Size = 0, step: Size = 1
) -> Padded:
    return _window(pad, x, dim, 0 if start is None else start, at.result.shape[dim], step)


@pads("select")
def _select(pad: Padder, step: Step, x: Padded, dim: int, index: Size) -> Padded:
    return pad.reshaped(_window(pad, x, dim, index, 1), step.result.shape)


@pads("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(pad: Padder, step: Step, x: Padded, _: Any, dim: int = 0) -> list[Padded]:
    sizes = [result.shape[dim] for result in step.results]
    starts = itertools.accumulate(sizes, initial=0)
    return [_window(pad, x, dim, *stretch) for stretch in zip(starts, sizes, strict=False)]


@pads("unbind")
def _unbind(pad: Padder, step: Step, x: Padded, dim: int = 0) -> list[Padded]:
    return [_select(pad, step, x, dim, index) for index in range(len(step.results))]


@pads("diagonal unfold")
def _by_position(pad: Padder, step: Step, x: Padded, *rest: Any, **options: Any) -> Padded:
    return pad.as_is(step, pad.plain(x), *rest, **options)


@pads("cat")
def _cat(pad: Padder, step: Step, parts: Sequence[Padded], dim: int = 0) -> Padded:
    dim = dim % len(step.result.shape) - len(step.result.shape)
    parts = pad.matched([part for part in parts if part.tensor.numel()], skipped=dim)
    axes = with_index(parts[0].axes, dim, pad.axis(step.result.shape[dim]))
    if not any(part.varies_along([dim]) for part in parts):
        tensor = pad.run(aten.cat.default, parts, dim)
        return Padded(pad.run(aten._to_copy.default, tensor, dtype=step.result.dtype), axes)
    if len(parts) > _MOST_PARTS:
        raise CannotPadError("it has too many parts")
    parts = [pad.plain(part, [dim]) for part in parts]
    starts = list(itertools.accumulate((part.axes[dim].size for part in parts), initial=0))

    def body(i: Indices) -> Expr:
        value = constant(0, TYPES[step.result.dtype])
        for part, start in zip(parts, starts, strict=False):
            own = with_index(i, dim, i[dim] - pad.arguments.index(start))
            value = pad.read(part, own, [dim], value)
        return value

    return pad.mapped(axes, step.result, body)


@pads("constant_pad_nd")
def _pad(pad: Padder, step: Step, x: Padded, widths: Sequence[Size], value: Any = 0) -> Padded:
    if is_symbolic(value):
        raise CannotPadError("its value varies")
    ends = enumerate(zip(widths[::2], widths[1::2], strict=True))
    shifts = {-1 - n: before for n, (before, after) in ends if (before, after) != (0, 0)}
    x = pad.plain(x, shifts)
    axes = list(x.axes)
    for dim in shifts:
        axes[dim] = pad.axis(step.result.shape[dim])

    def body(i: Indices) -> Expr:
        for dim, shift in shifts.items():
            i = with_index(i, dim, i[dim] - pad.arguments.index(shift))
        return pad.read(x, i, shifts, value)

    return pad.mapped(axes, x.tensor, body)


@pads("flip")
def _flip(pad: Padder, _: Step, x: Padded, dims: Sequence[int]) -> Padded:
    x = pad.plain(x, dims)

    def body(i: Indices) -> Expr:
        for dim in dims:
            i = with_index(i, dim, pad.arguments.index(x.axes[dim].size) - 1 - i[dim])
        return pad.read(x, i, dims)

    return pad.mapped(x.axes, x.tensor, body)


@pads("slice_scatter")
def _slice_scatter(
    pad: Padder,
    _: Step,
    x: Padded,
    part: Padded,
    dim: int = 0,
    start: Size = None,
    end: Size = None,
    step: Size = 1,
) -> Padded:
    if is_symbolic(step):
        raise CannotPadError("its step varies")
    dim = dim % len(x.axes) - len(x.axes)
    x, part = (pad.plain(y, [dim]) for y in pad.matched([x, part], skipped=dim))
    first = pad.arguments.place(0 if start is None else start, x.axes[dim].size)
    reach = pad.arguments.index(part.axes[dim].size) * step

    def body(i: Indices) -> Expr:
        at = i[dim] - first
        inside = within(at, part.axes[dim].room * step) & below(at, reach) & below(at % step, 1)
        new = pad.view(part)[with_index(i, dim, at // step)].to(pad.view(x).type)
        return masked(inside, new, masked(~inside, pad.view(x)[i]))

    return pad.mapped(x.axes, x.tensor, body)


@pads("prims.iota")
def _iota(pad: Padder, at: Step, _: Size, start: Size, step: Size, **__: Any) -> Padded:
    first, stride = (pad.arguments.number(x) if is_symbolic(x) else x for x in (start, step))
    axes = list(map(pad.axis, at.result.shape))
    return pad.mapped(axes, at.result, lambda i: value_of(i[0], S64) * stride + first)


def at_run_time(pad: Padder, x: Any) -> Any:
    """An operator's argument. A number that varies gets a stand-in of its type."""
    if not is_symbolic(x):
        return x
    return RuntimeNumber.of(pad.arguments.value(x), pad.arguments.number(x))


@pads("zeros ones empty full scalar_tensor rand randn new_zeros new_ones new_empty new_full")
@pads("randint.default randint.low")
def _made(pad: Padder, step: Step, *args: Any, **options: Any) -> Padded:
    axes = tuple(map(pad.axis, step.result.shape))
    rooms = [axis.room for axis in axes]
    if "randint" not in step.op.__name__:
        args = tuple(at_run_time(pad, x) for x in args)
    args = tuple(rooms if isinstance(x, list | tuple) else x for x in args)
    return Padded(pad.run(step.op, *args, within=axes, **options), axes)


@pads("empty_strided new_empty_strided empty_permuted")
def _empty(pad: Padder, step: Step, *_: Any, **__: Any) -> Padded:
    axes = tuple(map(pad.axis, step.result.shape))
    options = {"dtype": step.result.dtype, "device": step.result.device}
    return Padded(pad.run(aten.empty.memory_format, [axis.room for axis in axes], **options), axes)
