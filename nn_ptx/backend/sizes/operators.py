"""Operators that compute, on padded tensors. Most clear some padding, and then run as they are."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....compiler.graph.expressions import Expr, as_index, masked, value_of, where
from ....compiler.graph.indices import Indices, delinearize, dense_strides, linearize
from ....compiler.graph.types import S64
from ..operations import TYPES, rule_of
from .movement import at_run_time
from .padded import Axis, Padded, Padder, with_more_holes
from .symbolic import CannotPadError, Step, Value, is_symbolic, leaves_of
from .table import composes, pads

Dims = int | Sequence[int] | None


@pads("_to_copy clone copy copy_ fill lift_fresh_copy prims.convert_element_type masked_fill where")
@pads("zeros_like ones_like empty_like full_like rand_like randn_like bernoulli native_dropout")
@pads("floor_divide _assert_tensor_metadata hardswish hardswish_backward hardtanh_backward")
@pads("leaky_relu_backward elu_backward silu_backward mish_backward softplus_backward")
@pads("ptxgym.kept")
def pointwise(pad: Padder, step: Step, *args: Any, **options: Any) -> Any:
    if step.results is None:
        return None
    if any(map(is_symbolic, (*args, *options.values()))) and not rule_of(step.op):
        return NotImplemented
    given = [x for x in (*args, *options.values()) if isinstance(x, Padded)]
    if step.op._schema.is_mutable:  # The tensor that it writes to cannot move.
        given = [given[0], *map(pad.plain, given[1:])]
    fitted = iter(tensors := pad.matched(given))

    def argument(x: Any) -> Any:
        return next(fitted) if isinstance(x, Padded) else at_run_time(pad, x)

    axes = [pad.axis(1)] * len(step.result.shape)
    for x in tensors:
        for dim, axis in enumerate(x.axes, -len(x.axes)):
            axes[dim] = axes[dim] if axis.size == 1 else axis
    args = tuple(map(argument, args))
    results = pad.run(step.op, *args, within=axes, **{x: argument(y) for x, y in options.items()})
    if isinstance(step.results, Value):
        return Padded(results, tuple(axes))
    return [Padded(result, tuple(axes)) for result in results]


def _dims(x: Any, dim: Dims) -> Sequence[int]:
    return [dim] if isinstance(dim, int) else dim or range(len(x.axes))


def _limit(x: Padded, is_highest: bool) -> float:
    return TYPES[x.tensor.dtype].limits[is_highest]


def _reduced(fill: Any, pad: Padder, step: Step, x: Padded, *rest: Any, **options: Any) -> Any:
    """`fill` is a number that changes nothing, or else says which of the type's limits does."""
    dims = _dims(x, rest[0] if rest else options.get("dim"))
    fill = _limit(x, fill == "highest") if isinstance(fill, str) else fill
    result = pad.run(step.op, pad.cleared(x, dims, fill), *rest, **options)
    if result.ndim < len(x.axes):
        combined = {dim % len(x.axes) for dim in dims}
        return Padded(result, tuple(axis for n, axis in enumerate(x.axes) if n not in combined))
    pairs = zip(x.axes, step.result.shape, strict=True)
    return Padded(result, tuple(pad.axis(1) if size == 1 else axis for axis, size in pairs))


_NEUTRAL = {"sum any": 0, "prod all": 1, "amin min.default": "highest"}
_NEUTRAL |= {"amax max.default _softmax _log_softmax": "lowest"}
for _names, _fill in _NEUTRAL.items():
    pads(_names)(functools.partial(_reduced, _fill))


def _ranked(
    pad: Padder, step: Step, x: Padded, dim: int, fill: float, *args: Any, **more: Any
) -> Any:
    """Ties go to the first, and all that exists comes before the padding."""
    x = pad.unified(x, plain=[x.axes[dim].size])
    return pad.as_is(step, pad.cleared(x, [dim], fill), *args, **more)


@pads("argmax argmin max.dim min.dim")
def _extreme(pad: Padder, step: Step, x: Padded, dim: Any = None, keepdim: bool = False) -> Any:
    fill = _limit(x, "min" in step.op.__name__)
    if dim is not None:
        return _ranked(pad, step, x, dim, fill, dim, keepdim)
    flat = pad.plain(pad.reshaped(x, [math.prod(axis.size for axis in x.axes)]))
    position = pad.run(step.op, pad.cleared(flat, [0], fill))
    return pad.reshaped(Padded.whole(position), step.result.shape)


def _last_in_order(x: Padded, descending: bool) -> float:
    return (
        math.nan if x.tensor.is_floating_point() and not descending else _limit(x, not descending)
    )


@pads("sort")
def _sort(pad: Padder, step: Step, x: Padded, *rest: Any, **options: Any) -> Any:
    named = {"dim": -1, "descending": False} | dict(zip(("dim", "descending"), rest, strict=False))
    dim, descending = ((named | options)[name] for name in ("dim", "descending"))
    return _ranked(pad, step, x, dim, _last_in_order(x, descending), *rest, **options)


@pads("topk")
def _topk(
    pad: Padder, step: Step, x: Padded, k: int, dim: int = -1, largest: bool = True, *rest: Any
) -> Any:
    return _ranked(pad, step, x, dim, _last_in_order(x, largest), k, dim, largest, *rest)


@pads("cumsum cumprod cummax cummin")
def _scan(pad: Padder, step: Step, x: Padded, dim: int, **options: Any) -> Any:
    return pad.as_is(step, pad.unified(x, plain=[x.axes[dim].size]), dim, **options)


def _independent(pad: Padder, step: Step, *args: Any, **options: Any) -> Any:
    args, options = pad.unified((args, options))
    return pad.as_is(step, *args, **options)


pads("_native_batch_norm_legit_no_training")(_independent)


@pads("mean var.correction var_mean.correction")
def _moments(pad: Padder, step: Step, x: Padded, *rest: Any, **options: Any) -> Any:
    if x.varies_along(_dims(x, rest[0] if rest else options.get("dim"))):
        return NotImplemented
    return _independent(pad, step, x, *rest, **options)


def _count(x: Tensor, dim: Sequence[int] | None) -> Any:
    return math.prod(x.shape[axis] for axis in dim or range(x.ndim))


@composes("mean")
def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    wide = torch.promote_types(dtype or x.dtype, torch.float32)
    return (x.sum(dim, keepdim, dtype=wide) / _count(x, dim)).to(dtype or x.dtype)


@composes("var_mean.correction")
def _var_mean(x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    """The sum of the distances corrects for the mean's rounding."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    centre = _mean(wide, dim, keepdim=True)
    distances, count = wide - centre, _count(x, dim)
    missed = distances.sum(dim, keepdim)
    squares = (distances * distances).sum(dim, keepdim) - missed * missed / count
    divisor = torch.sym_max(count - (1 if correction is None else correction), 0)
    return (squares.clamp(min=0) / divisor).to(x.dtype), centre.view(missed.shape).to(x.dtype)


composes("var.correction")(lambda *args, **options: _var_mean(*args, **options)[0])


def _last_axes(count: Any, pad: Padder, step: Step, *args: Any, **options: Any) -> Any:
    """An operator that mixes elements only along so many last axes of its first tensor."""
    x = args[0]
    if x.varies_along(range(len(x.axes))[-count(*args) :]):
        return NotImplemented
    return _independent(pad, step, *args, **options)


pads("native_layer_norm")(functools.partial(_last_axes, lambda _, shape, *rest: len(shape)))
for _rank in (2, 3):
    _names = "_adaptive_avg_pool{0}d adaptive_max_pool{0}d".format(_rank)  # noqa: UP032
    pads(_names)(functools.partial(_last_axes, lambda *_, rank=_rank: rank))


@pads("native_group_norm")
def _group_norm(
    pad: Padder, step: Step, x: Padded, weight: Any, bias: Any, _: Any, *rest: Any
) -> Any:
    if x.varies_along(range(1, len(x.axes))):
        return NotImplemented
    return pad.as_is(step, x, weight, bias, x.axes[0].room, *rest)


@pads("mm bmm addmm baddbmm ptxgym.exact_bmm")
def _matmul(pad: Padder, step: Step, *args: Any, **options: Any) -> Padded:
    """Both operands are cleared along k, since zero times NaN is NaN."""
    *added, a, b = args
    *batch, k = map(with_more_holes, (*a.axes[:-2], a.axes[-1]), b.axes[:-1])
    batch = list(map(pad.splittable, batch))  # Moving the operands costs less than moving scores.
    a, b = pad.fitted(a, (*batch, a.axes[-2], k)), pad.fitted(b, (*batch, k, b.axes[-1]))
    axes = *a.axes[:-1], b.axes[-1]
    added = [pad.broadcast_like(x, axes) for x in added]
    return Padded(
        pad.run(step.op, *added, pad.cleared(a, [-1]), pad.cleared(b, [-2]), **options), axes
    )


def fixed(*sizes: Any) -> None:
    if varying := [size for size in sizes if is_symbolic(size)]:
        raise CannotPadError("one of its sizes must be a constant", *varying)


def _spatial(x: Padded) -> range:
    return range(2, len(x.axes))


@pads("convolution")
def _convolution(pad: Padder, step: Step, x: Padded, weight: Padded, *rest: Any) -> Padded:
    fixed(*step.args[1].shape, x.axes[1].size)
    x = pad.unified(x, plain=[x.axes[dim].size for dim in _spatial(x)])
    return pad.as_is(step, pad.cleared(x, _spatial(x)), weight, *rest)


@pads("convolution_backward")
def _convolution_gradients(pad: Padder, step: Step, gradient: Padded, x: Padded, *rest: Any) -> Any:
    fixed(*step.args[2].shape, x.axes[1].size)
    sizes = [axis.size for y in (gradient, x) for axis in y.axes[2:]]
    return pad.as_is(step, *map(pad.cleared, pad.unified((gradient, x), plain=sizes)), *rest)


def _rank_of(step: Step) -> int:
    return 3 if "3d" in step.op.__name__ else 2


@pads("avg_pool2d avg_pool3d avg_pool2d_backward avg_pool3d_backward")
def _average(pad: Padder, step: Step, *args: Any) -> Padded:
    tensors = [pad.plain(x) for x in args if isinstance(x, Padded)]
    settings = args[len(tensors) :]
    defaults = (0, 0, 0, False, True)[len(settings) :]
    _, _, padding, ceil_mode, counts_padding, *_ = *settings, *defaults
    dims = range(-_rank_of(step), 0)
    if ceil_mode or not counts_padding and any(leaves_of(padding)):
        fixed(*(tensors[-1].axes[dim].size for dim in dims))
    first = pad.cleared(tensors[0], dims)
    return pad.as_is(step, first, *tensors[1:], *settings)


@pads("max_pool2d_with_indices max_pool3d_with_indices")
def _maximum(pad: Padder, step: Step, x: Padded, *settings: Any) -> Any:
    x, rank = pad.plain(x), _rank_of(step)
    best, padded = pad.as_is(step, pad.cleared(x, range(-rank, 0), _limit(x, False)), *settings)
    rooms = x.tensor.shape[-rank:]

    def position(i: Indices) -> Expr:
        place = delinearize(as_index(pad.view(padded)[i], math.prod(rooms)), rooms)
        return value_of(pad.padding(x.axes[-rank:]).position(place), S64)

    is_moved = x.varies_along(range(1 - rank, 0))
    return best, pad.mapped(padded.axes, padded.tensor, position) if is_moved else padded


@pads("max_pool2d_with_indices_backward max_pool3d_with_indices_backward")
def _maximum_gradient(pad: Padder, step: Step, gradient: Padded, x: Padded, *rest: Any) -> Padded:
    gradient, x, real = map(pad.plain, (gradient, x, rest[-1]))
    plane = x.axes[-_rank_of(step) :]
    rooms = [axis.room for axis in plane]

    def position(i: Indices) -> Expr:
        place = pad.padding(plane).indices(as_index(pad.view(real)[i], math.prod(rooms)))
        return value_of(linearize(place, dense_strides(rooms)), S64)

    padded = pad.cleared(pad.mapped(real.axes, real.tensor, position))
    return pad.as_is(step, gradient, x, *rest[:-1], padded, within=gradient.axes)


@pads("ptxgym.softmax_statistics")
def _softmax_statistics(pad: Padder, step: Step, x: Padded) -> Any:
    results = pad.run(step.op, pad.cleared(x, [-1], -math.inf))
    return [Padded(result, (*x.axes[:-1], pad.axis(1))) for result in results]


@pads("ptxgym.probabilities")
def _probabilities(pad: Padder, step: Step, x: Padded, *rest: Any) -> Padded:
    """The logits are those of the statistics, or else fusion would not see a softmax."""
    return pointwise(pad, step, pad.cleared(x, [-1], -math.inf), *rest)


@pads("ptxgym.seed")
def _seed(pad: Padder, step: Step, like: Padded, name: str) -> Padded:
    return Padded.whole(pad.run(step.op, like, name))


@pads("ptxgym.attention")
def _attention(pad: Padder, step: Step, *args: Any) -> Any:
    (queries, keys, values), mask = alike_heads(pad, args[:3], args[3], bool(args[7:]))
    given = queries, keys, pad.cleared(values, [2]), mask, *args[4:]
    return pad.as_is(step, *given, within=(queries.axes[2], keys.axes[2]))


@pads("ptxgym.attention_backward")
def _attention_gradients(
    pad: Padder, step: Step, gradient: Padded, heads: Any, results: Any, mask: Any, *rest: Any
) -> Any:
    heads, mask = alike_heads(pad, heads, mask, rest[3] is not None)
    learns_mask = rest[-1]  # Its gradient may be a sum over the samples and the heads too.
    dims, mask = (None, pad.cleared(mask)) if learns_mask else ([2], mask)
    of_queries = (pad.fitted(x, (*heads[0].axes[:3], x.axes[3])) for x in (gradient, *results))
    gradient, *results = (pad.cleared(x, dims) for x in of_queries)
    given = gradient, [pad.cleared(x, dims) for x in heads], results, mask, *rest
    return pad.as_is(step, *given, within=(heads[0].axes[2], heads[1].axes[2]))


def alike_heads(pad: Padder, heads: Sequence[Padded], mask: Padded | None, drops: bool) -> Any:
    """The queries, keys and values, and the mask, padded alike along the axes that they share."""
    queries, keys, values = heads
    fixed(*(x.axes[3].size for x in heads))
    if queries.axes[1].size != keys.axes[1].size:
        fixed(queries.axes[1].size, keys.axes[1].size)
    plain = [x.axes[2].size for x in heads]
    if drops:  # Both passes must number the samples and the heads alike.
        plain += [axis.size for axis in queries.axes[:2]]
    queries, keys = pad.unified((queries, keys), plain)
    if keys.axes[0].size != 1:  # Otherwise the samples share them.
        keys = pad.fitted(keys, (queries.axes[0], *keys.axes[1:]))
    values = pad.fitted(values, (*keys.axes[:3], values.axes[3]))
    if mask:
        mask = pad.broadcast_like(mask, (*queries.axes[:3], keys.axes[2]))
    return (queries, keys, values), mask


def _as_indices(pad: Padder, index: Padded, axis: Axis, wraps: bool = False) -> Padded:
    """Its padding is 0, and an index outside the axis lies outside its room too."""
    if axis.is_full:
        return pad.cleared(index)
    size = value_of(pad.arguments.index(axis.size), S64)

    def body(i: Indices) -> Expr:
        value = pad.view(index)[i].to(S64)
        value = where(value < 0, value + size, value) if wraps else value
        value = where((value >= 0) & (value < size), value, axis.room)
        return masked(pad.padding(index.axes).holds(i), value)

    return pad.mapped(index.axes, index.tensor, body)


@pads("searchsorted.Tensor")
def _searchsorted(pad: Padder, step: Step, edges: Padded, *rest: Any, **options: Any) -> Padded:
    fixed(*step.sizes if options.get("sorter") else [edges.axes[-1].size])
    return _independent(pad, step, edges, *rest, **options)


@pads("embedding")
def _embedding(pad: Padder, step: Step, table: Padded, index: Padded, *_: Any, **__: Any) -> Padded:
    table, index = pad.unified((table, index), plain=[table.axes[0].size])
    return pad.as_is(step, table, _as_indices(pad, index, table.axes[0]))


@pads("gather index_select scatter scatter_add scatter_reduce")
def _along(pad: Padder, step: Step, x: Padded, dim: int, *rest: Any, **options: Any) -> Padded:
    tensors = [y for y in (x, *rest) if isinstance(y, Padded)]
    if not all(y.axes for y in tensors):
        fixed(*step.sizes)
    plain = {x.axes[dim].size}
    if "index_select" not in step.op.__name__:  # The index may be smaller along any axis.
        for own, axes in enumerate(zip(*(y.axes for y in tensors), strict=True)):
            sizes = {axis.size for axis in axes[own == dim % len(x.axes) :]}
            plain |= sizes if len(sizes) > 1 else set()
    x, index, *others = pad.unified((x, *rest), plain)
    index = _as_indices(pad, index, x.axes[dim])
    return pad.as_is(step, x, dim, index, *others, within=index.axes, **options)


@pads("index _unsafe_index index_put _unsafe_index_put")
def _advanced(pad: Padder, step: Step, x: Padded, indices: Sequence[Any], *rest: Any) -> Padded:
    x, rest = pad.plain(x), tuple(pad.plain(y) if isinstance(y, Padded) else y for y in rest)
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    given = [pad.plain(indices[dim]) for dim in dims]
    if any(index.tensor.dtype in (torch.bool, torch.uint8) for index in given):
        if not rest or rest[0].tensor.numel() > 1 or given[1:]:
            fixed(*step.sizes)
        return pad.as_is(step, x, [index and given[0] for index in indices], *rest)
    indices, joint = list(indices), {}
    for dim, index in zip(dims, pad.matched(given), strict=True):
        indices[dim] = _as_indices(pad, index, x.axes[dim], wraps=True)
        for own, axis in enumerate(index.axes, -len(index.axes)):
            joint[own] = joint.get(own, axis) if axis.size == 1 else axis
    return pad.as_is(step, x, indices, *rest, within=[joint[own] for own in sorted(joint)])
