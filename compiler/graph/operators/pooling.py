"""Pooling over 1 to 3 axes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..buffers import Shape, View
from ..builder import Body, GraphBuilder
from ..centred import matches
from ..expressions import TRUE, Expr, all_of, below, masked, value_of, where, within
from ..indices import Index, Indices, dense_strides, linearize
from ..types import S32

_UNROLLED_TAPS = 32
# With enough results to fill a card, a thread for each beats dividing to find every tap.
_MANY_RESULTS, _UNROLLED_TAPS_OF_MANY = 1 << 18, 128
Tap = Callable[[Indices], tuple[Indices, Expr]]


class Pooling(NamedTuple):
    """`tap` takes a result's indices and a window's, and gives the input's, and if they exist."""

    taps: tuple[int, ...]
    tap: Tap
    divisor: Body  # of an average
    covers: tuple[int, ...]  # along each axis, how many windows an element can lie in
    cover: Tap  # as `tap`, from an element and one of those numbers to a result

    def reduce(self, graph: GraphBuilder, op: str, x: View, shape: Shape, body: Body) -> Body:
        """Over each window, into an array of that shape whose axes lie as those of x do."""
        axes = range(len(shape), len(shape) + len(self.taps))
        unrolled = _UNROLLED_TAPS_OF_MANY if math.prod(shape) >= _MANY_RESULTS else _UNROLLED_TAPS
        combined = graph.reduce(op, (*shape, *self.taps), axes, body, unrolled, [*x.order, *axes])
        return lambda i: combined[(*i[: len(shape)], *[0] * len(self.taps))]


class Sliding(NamedTuple):
    """Windows along one axis."""

    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def covers(self) -> int:
        """How many windows `cover` has to try."""
        return self.taps if self.stride == 1 else (self.taps - 1) * self.dilation // self.stride + 1

    def cover(self, at: Index, number: Index) -> tuple[Index, Index, Expr]:
        """A window that may hold an element, the element's tap in it, and whether that is one."""
        at += self.padding
        if self.stride == 1:
            return at - number * self.dilation, number, TRUE
        offset = at % self.stride + number * self.stride
        tap = offset // self.dilation
        is_tap = below(tap, self.taps) & below(offset % self.dilation, 1)
        return at // self.stride - number, tap, is_tap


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
        return (*i[: -2 * rank], *at), all_of(map(within, at, lengths))

    def covered(out: Index, taps: int, step: int, pad: int, length: int) -> Expr:
        start = value_of(out * step - pad, S32)
        margin = pad * with_padding
        return (start + taps).min(length + margin) - start.max(-margin)

    axes = list(map(Sliding, size, stride, padding, dilation))

    def cover(i: Indices) -> tuple[Indices, Expr]:
        results, _, exist = zip(*map(Sliding.cover, axes, i[-2 * rank :], i[-rank:]), strict=True)
        return (*i[: -2 * rank], *results), all_of(exist)

    return Pooling(
        tuple(size),
        tap,
        lambda i: _product(map(covered, i[-rank:], size, stride, padding, lengths)),
        tuple(axis.covers for axis in axes),
        cover,
    )


def adaptive(x: View, shape: Sequence[int]) -> Pooling:
    rank, lengths = len(shape), x.shape[-len(shape) :]

    def bounds(out: Index, length: int, count: int) -> tuple[Index, Index]:
        return out * length // count, (out * length + length + count - 1) // count

    def taps(lengths: Sequence[int], counts: Sequence[int]) -> tuple[int, ...]:
        pairs = zip(lengths, counts, strict=True)
        return tuple(
            1 if n and not m % n else n // m + 2 * bool(n % m) if m else 0 for n, m in pairs
        )

    def tap(lengths: Sequence[int], counts: Sequence[int], i: Indices) -> tuple[Indices, Expr]:
        spans = list(map(bounds, i[-2 * rank : -rank], lengths, counts))
        at = [start + n for (start, _), n in zip(spans, i[-rank:], strict=True)]
        inside = (below(index, end) for index, (_, end) in zip(at, spans, strict=True))
        return (*i[: -2 * rank], *at), all_of(inside)

    def count(i: Indices) -> Expr:
        return _product(value_of(b - a, S32) for a, b in map(bounds, i[-rank:], lengths, shape))

    # The windows that hold an element are those of a pooling from the results to the input.
    cover = functools.partial(tap, shape, lengths)
    own = functools.partial(tap, lengths, shape)
    return Pooling(taps(lengths, shape), own, count, taps(shape, lengths), cover)


def average(graph: GraphBuilder, x: View, pooling: Pooling, shape: Shape) -> Body:
    def term(i: Indices) -> Expr:
        at, inside = pooling.tap(i)
        return masked(inside, x[at])

    total = pooling.reduce(graph, "add", x, shape, term)
    return lambda i: total(i) / pooling.divisor(i).to(x.type.compute_type)


def gradient(
    graph: GraphBuilder, x: View, pooling: Pooling, shape: Shape, share: Callable[..., Expr]
) -> Body:
    """Each element of x adds up its shares of the results, which have that shape.

    `share` takes the indices of the element, and those of a result whose window holds it.
    """
    rank = len(pooling.taps)

    def term(i: Indices) -> Expr:
        result, is_held = pooling.cover(i)
        exists = all_of([is_held, *map(within, result[-rank:], shape[-rank:])])
        return masked(exists, share(i[:-rank], result))

    return pooling._replace(taps=pooling.covers).reduce(graph, "add", x, x.shape, term)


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

    best = pooling.reduce(graph, "max", x, shape, term)
    first = pooling.reduce(graph, "min", x, shape, position)
    return best, lambda i: where(first(i) < 0, ~first(i), first(i))
