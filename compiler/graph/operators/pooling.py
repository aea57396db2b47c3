"""Pooling over 1 to 3 axes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..buffers import Shape, View
from ..builder import Body, GraphBuilder
from ..centred import matches
from ..expressions import Expr, below, masked, value_of, where, within
from ..indices import Index, Indices, dense_strides, linearize
from ..types import S32

_UNROLLED_TAPS = 32


class Pooling(NamedTuple):
    """`tap` takes a result's indices and a window's, and gives the input's, and if they exist."""

    taps: tuple[int, ...]
    tap: Callable[[Indices], tuple[Indices, Expr]]
    divisor: Body  # of an average

    def reduce(self, graph: GraphBuilder, op: str, shape: Sequence[int], body: Body) -> Body:
        axes = range(len(shape), len(shape) + len(self.taps))
        combined = graph.reduce(op, (*shape, *self.taps), axes, body, _UNROLLED_TAPS)
        return lambda i: combined[(*i[: len(shape)], *[0] * len(self.taps))]


def each_axis(values: Any, rank: int) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return values * rank if len(values) == 1 else values


def _product(factors: Any) -> Expr:
    return functools.reduce(Expr.__mul__, factors)


def sliding(
    x: View, rank: int, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1,
    with_padding: bool = False,
) -> Pooling:  # fmt: skip
    size, stride, padding, dilation = (
        each_axis(y, rank) for y in (size, stride or size, padding, dilation)
    )
    lengths = x.shape[-rank:]

    def tap(i: Indices) -> tuple[Indices, Expr]:
        parts = zip(i[-2 * rank : -rank], i[-rank:], stride, dilation, padding, strict=True)
        at = [out * step + n * gap - pad for out, n, step, gap, pad in parts]
        return (*i[: -2 * rank], *at), functools.reduce(Expr.__and__, map(within, at, lengths))

    def covered(out: Index, taps: int, step: int, pad: int, length: int) -> Expr:
        start = value_of(out * step - pad, S32)
        margin = pad * with_padding
        return (start + taps).min(length + margin) - start.max(-margin)

    return Pooling(
        tuple(size),
        tap,
        lambda i: _product(map(covered, i[-rank:], size, stride, padding, lengths)),
    )


def adaptive(x: View, shape: Sequence[int]) -> Pooling:
    rank, lengths = len(shape), x.shape[-len(shape) :]

    def bounds(out: Index, length: int, count: int) -> tuple[Index, Index]:
        return out * length // count, (out * length + length + count - 1) // count

    def tap(i: Indices) -> tuple[Indices, Expr]:
        spans = list(map(bounds, i[-2 * rank : -rank], lengths, shape))
        at = [start + n for (start, _), n in zip(spans, i[-rank:], strict=True)]
        inside = (below(index, end) for index, (_, end) in zip(at, spans, strict=True))
        return (*i[: -2 * rank], *at), functools.reduce(Expr.__and__, inside)

    def count(i: Indices) -> Expr:
        return _product(value_of(b - a, S32) for a, b in map(bounds, i[-rank:], lengths, shape))

    taps = (n // m + 2 * bool(n % m) if m else 0 for n, m in zip(lengths, shape, strict=True))
    return Pooling(tuple(taps), tap, count)


def average(graph: GraphBuilder, x: View, pooling: Pooling, shape: Shape) -> Body:
    def term(i: Indices) -> Expr:
        at, inside = pooling.tap(i)
        return masked(inside, x[at])

    total = pooling.reduce(graph, "add", shape, term)
    return lambda i: total(i) / pooling.divisor(i).to(x.type.compute_type)


def maximum(graph: GraphBuilder, x: View, pooling: Pooling, shape: Shape) -> tuple[Body, Body]:
    """Each window's largest element, and its position."""
    rank = len(pooling.taps)

    def term(i: Indices) -> Expr:
        at, inside = pooling.tap(i)
        return masked(inside, x[at], x.type.limits[0])

    def position(i: Indices) -> Expr:
        """That of a maximum, or its complement for a NaN, so that the least is the one wanted."""
        (at, inside), value = pooling.tap(i), term(i)
        own = value_of(linearize(at[-rank:], dense_strides(x.shape[-rank:])))
        return where(
            inside & matches(value, best(i)), where(value.ne(value), ~own, own), own.type.limits[1]
        )

    best = pooling.reduce(graph, "max", shape, term)
    first = pooling.reduce(graph, "min", shape, position)
    return best, lambda i: where(first(i) < 0, ~first(i), first(i))
