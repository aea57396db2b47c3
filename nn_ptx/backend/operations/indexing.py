"""Gathers and scatters. Each index from data is checked before it is used."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.node import has_side_effect

from ....compiler.graph.buffers import View
from ....compiler.graph.builder import Body, Update
from ....compiler.graph.expressions import (
    Expr,
    after_checks,
    as_index,
    checked_index,
    constant,
    masked,
    value_of,
    where,
)
from ....compiler.graph.indices import ZERO, Index, Indices, with_index
from ....compiler.graph.nodes import Map
from ....compiler.graph.operators import ordered, segments
from ....compiler.graph.types import BOOL, S32, S64, U8, Type
from .table import RULES, TYPES, Site, UnsupportedError, composes, element, lowers

_OPS = {"sum": "add", "add": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def _along(x: View, indices: Indices, dim: int, index: Expr) -> Indices:
    """A tensor without axes counts as having one, and so may its index."""
    if not x.shape:
        return (checked_index(index, 1),)
    return with_index(indices or (ZERO,), dim, checked_index(index, x.shape[dim]))


def _read(site: Site, x: View, indices: Sequence[Index]) -> Expr:
    """A broadcast axis ignores its index, and so may a map that is computed in place."""
    is_map = isinstance(site.graph.producers.get(x.buffer), Map)
    uses_all = x.shape and min(x.shape) > 1 and all(x.strides) and not is_map
    return x[indices] if uses_all else after_checks(x[indices], indices)


@lowers("gather")
def _gather(site: Site, x: View, dim: int, index: View, **_: Any) -> Body:
    return lambda i: _read(site, x, _along(x, i, dim, index[i]))


@lowers("index_select")
def _index_select(site: Site, x: View, dim: int, index: View) -> Body:
    return lambda i: _read(site, x, _along(x, i, dim, index[[i[dim] if i else 0]]))


@lowers("embedding")
def _embedding(site: Site, table: View, index: View, *_: Any, **__: Any) -> Body:
    return lambda i: _read(site, table, [checked_index(index[i[:-1]], table.shape[0]), i[-1]])


def _advanced(x: View, given: Sequence[View | None]) -> tuple[tuple[int, ...], Callable[..., Any]]:
    """The shape of x[given]. For each of its elements: the place in x, and that in the indices."""
    chosen = {axis: index for axis, index in enumerate(given) if index is not None}
    if any(index.type in (BOOL, U8) for index in chosen.values()):
        raise NotImplementedError("a mask selects a number of elements that depends on its values")
    joint = tuple(torch.broadcast_shapes(*(index.shape for index in chosen.values())))
    start = min(chosen) if max(chosen) - min(chosen) < len(chosen) else 0
    others = [size for axis, size in enumerate(x.shape) if axis not in chosen]

    def place(i: Indices) -> tuple[list[Index], Indices]:
        own = i[start : start + len(joint)]
        rest = iter(i[:start] + i[start + len(joint) :])
        return [
            checked_index(chosen[axis][own], size, wraps=True) if axis in chosen else next(rest)
            for axis, size in enumerate(x.shape)
        ], own

    return (*others[:start], *joint, *others[start:]), place


@lowers("index _unsafe_index")
def _index(site: Site, x: View, indices: Sequence[View | None]) -> Body:
    place = _advanced(x, indices)[1]
    return lambda i: _read(site, x, place(i)[0])


@lowers("_unsafe_masked_index")
def _masked_index(site: Site, x: View, mask: View, indices: Any, fill: float) -> Body:
    indexed = _index(site, x, indices)
    return lambda i: masked(mask[i], indexed(i), fill)


def _is_zero(site: Site, x: View) -> bool:
    maker = site.graph.producers.get(x.buffer)
    return isinstance(maker, Map) and maker.body.number == 0


def _scattered(site: Site, op: str, start: View, space: Sequence[int], update: Update) -> View:
    """Atomics work on whole words, so narrow types are widened meanwhile."""
    type: Type = (S32 if site.type is BOOL else site.type.compute_type) if op else site.type
    op = {"add": "max", "mul": "min"}.get(op, op) if site.type is BOOL else op

    def widened(i: Indices) -> tuple[Sequence[Index], Expr, Expr]:
        place, value, guard = update(i)
        return place, value.to(site.type).to(type), guard

    def scatter(start: View, space: Sequence[int], update: Update) -> View:
        if site.settings.deterministic and all(space):
            if not op:
                return ordered.overwritten(site.graph, start, space, update)
            if op == "add" and type.is_float:
                return ordered.summed(site.graph, start, space, update)
            if op == "mul" and type.is_float:
                raise UnsupportedError("a product of scattered floats depends on their order")
        return site.graph.scatter(op, start, space, update)

    may_be_sparse = op == "add" and all(space) and _is_zero(site, start)
    if may_be_sparse and (rows := segments.sparse_rows(site.shape, space, widened)):
        return site.map(
            segments.summed_rows(site.graph, site.shape, space, widened, rows, scatter), type
        )
    return scatter(site.map(start.__getitem__, type), space, widened)


@lowers("index_put _unsafe_index_put")
def _index_put(site: Site, x: View, indices: Any, values: View, accumulate: bool = False) -> Any:
    given = [index for index in indices if index is not None]
    if len(given) == 1 and given[0].type in (BOOL, U8) and all(n == 1 for n in values.shape):
        axis, mask = indices.index(given[0]), given[0]
        value = values[[0] * len(values.shape)].to(site.type)
        chosen = lambda i: mask[i[axis : axis + len(mask.shape)]].to(BOOL)  # noqa: E731
        return lambda i: where(
            chosen(i), (x[i] + value).to(site.type) if accumulate else value, x[i]
        )
    space, place = _advanced(x, indices)

    def update(i: Indices) -> Any:
        target, own = place(i)
        return target, values[(ZERO,) * len(values.shape) + i], site.exists(own)

    return _scattered(site, "add" if accumulate else "", x, space, update)


@lowers("scatter")
def _scatter(site: Site, x: View, dim: int, index: View, source: Any, reduce: str = "") -> View:
    def update(i: Indices) -> Any:
        return _along(x, i, dim, index[i]), element(source, (ZERO, *i), site.type), site.exists(i)

    if not all(index.shape):
        return site.map(x.__getitem__)
    maker = site.graph.producers.get(x.buffer)
    is_constant = isinstance(maker, Map) and not maker.body.variables
    if is_constant and not reduce and x.shape and index.shape == with_index(x.shape, dim, 1):

        def marked(i: Indices) -> Expr:
            """One element of each line, as in a loss's gradient. As a map it need not be stored."""
            place, value, exists = update(with_index(i, dim, ZERO))
            return where(exists & value_of(place[dim]).eq(value_of(i[dim])), value, x[i])

        return site.map(marked)
    return _scattered(site, _OPS.get(reduce, ""), x, index.shape, update)


RULES["scatter_add"] = functools.partial(_scatter, reduce="add")


@lowers("scatter_reduce")
def _scatter_reduce(
    site: Site, x: View, dim: int, index: View, source: View, reduce: str, include_self: bool = True
) -> Any:
    op, start = _OPS.get(reduce, "add"), x
    if not include_self:
        low, high = site.type.limits
        start = _scatter(site, x, dim, index, {"add": 0, "mul": 1, "max": low, "min": high}[op])
    total = _scatter(site, start, dim, index, source, "sum" if reduce == "mean" else reduce)
    if reduce != "mean":
        return total
    first = site.map(lambda _: constant(int(include_self), S32), S32)
    one = constant(1, S32)
    counts = site.graph.scatter(
        "add", first, index.shape, lambda i: (_along(x, i, dim, index[i]), one, site.exists(i))
    )

    def mean(i: Indices) -> Expr:
        value = total[i].to(site.type).widened
        count = counts[i].max(1).to(site.type.compute_type)
        if site.type.is_float:
            return value / count
        return where(value < 0, value - count + 1, value) / count

    return mean


def _spread(index: torch.Tensor, dim: int, like: torch.Tensor) -> torch.Tensor:
    shape = [-1 if axis == dim % like.ndim else 1 for axis in range(like.ndim)]
    return index.reshape(shape).expand(like.shape).long()


@composes("index_add")
def _index_add(x: torch.Tensor, dim: int, index: Any, source: Any, alpha: Any = 1) -> torch.Tensor:
    return x.scatter_add(dim, _spread(index, dim, source), source if alpha == 1 else source * alpha)


@composes("index_copy")
def _index_copy(x: torch.Tensor, dim: int, index: Any, source: Any) -> torch.Tensor:
    return x.scatter(dim, _spread(index, dim, source), source)


@composes("index_reduce")
def _index_reduce(
    x: torch.Tensor, dim: int, index: Any, source: Any, *how: Any, **more: Any
) -> Any:
    return x.scatter_reduce(dim, _spread(index, dim, source), source, *how, **more)


@composes("masked_scatter")
def _masked_scatter(x: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    counts = mask.flatten().cumsum(0).view(x.shape) - 1
    taken = torch.ops.aten._unsafe_masked_index(source.flatten(), mask, [counts], 0)
    return torch.where(mask, taken, x)


@lowers("searchsorted.Tensor")
def _searchsorted(
    site: Site,
    edges: View,
    x: View,
    right: bool = False,
    side: Any = None,
    sorter: Any = None,
    **_: Any,
) -> Body:
    length, right = edges.shape[-1], right or side == "right"
    type = TYPES[torch.promote_types(*(y.dtype for y in site.given[:2]))]

    def body(i: Indices) -> Expr:
        count = constant(0, S64)
        value = x[i].to(type)
        row = i[: len(edges.shape) - 1]
        for bit in reversed(range(length.bit_length())):
            tried = count + (1 << bit)
            at = as_index(tried - 1, length)
            at = checked_index(sorter[(*row, at)], length) if sorter else at
            edge = masked(tried <= length, edges[(*row, at)]).to(type)
            count = where(
                (tried <= length) & ~(edge > value if right else edge >= value), tried, count
            )
        return count

    return body


@composes("bucketize.Tensor")
def _bucketize(x: torch.Tensor, edges: torch.Tensor, **options: Any) -> torch.Tensor:
    return torch.searchsorted(edges, x, **options)


@composes("put")
def _put(x: torch.Tensor, index: Any, source: Any, accumulate: bool = False) -> torch.Tensor:
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).view(x.shape)


# FX knows only the form with a message, and would drop this one as unused.
has_side_effect(torch.ops.aten._assert_async.default)


@lowers("_assert_async")
def _assertion(site: Site, holds: View, *_: Any) -> None:
    """As an index that is in range only if it holds. A call keeps the kernel from being dropped."""
    check = site.graph.map(
        holds.shape, lambda i: value_of(checked_index(holds[i].eq(0).to(S32), 1))
    )
    site.call("unchanged", check.shape, check.type, check)
