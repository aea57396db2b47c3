"""A stable sort and a selection along the last axis, made of reductions, gathers and scatters.

In a short run, an element's place is the count of those before it. Runs are then merged in pairs:
each element finds its place by a binary search in the other run.
"""

import math
from dataclasses import replace

from ..buffers import View
from ..builder import GraphBuilder
from ..expressions import TRUE, Expr, as_index, below, constant, masked, value_of, where
from ..indices import Indices
from ..types import S32

_RUN, _FEW_COMPARISONS = 64, 1 << 24


def _key(x: Expr, descending: bool) -> Expr:
    """An integer with the order of PyTorch's sort, in which NaN is largest and -0 equals 0."""
    if x.type.is_float:
        size = abs(x).reinterpreted()
        x = where(x.ne(x), size.type.limits[1], where(x < 0, -size, size))
    x = x.widened if x.type.bits >= 32 else x.to(S32)
    return ~x if descending else x


def keys_of(graph: GraphBuilder, values: View, descending: bool) -> View:
    return graph.map(values.shape, lambda i: _key(values[i], descending))


def _gathered(graph: GraphBuilder, values: View, positions: View) -> View:
    length = values.shape[-1]
    return graph.map(positions.shape, lambda i: values[(*i[:-1], as_index(positions[i], length))])


def argsort(graph: GraphBuilder, keys: View) -> View:
    """Its indices are 32-bit."""
    shape, length = keys.shape, keys.shape[-1]
    run = length if math.prod(shape) * length <= _FEW_COMPARISONS else min(_RUN, length)

    def precedes(indices: Indices) -> Expr:
        *row, own, step = indices
        other = own // run * run + step
        a, b = keys[(*row, other)], keys[(*row, own)]
        return masked(below(other, length), (a < b) | a.eq(b) & below(other, own), False).to(S32)

    def moved(source: View, places: View) -> View:
        def update(i: Indices) -> tuple[Indices, Expr, Expr]:
            return (*i[:-1], as_index(places[i], length)), source[i], TRUE

        return graph.scatter("", graph.empty(shape, source.type), shape, update)

    counts = graph.reduce("add", (*shape, run), [len(shape)], precedes)
    places = graph.map(shape, lambda i: counts[(*i, 0)] + value_of(i[-1] // run * run, S32))
    order = moved(graph.map(shape, lambda i: value_of(i[-1], S32)), places)
    while run < length:
        keys = moved(keys, places)
        places = graph.map(shape, lambda i, keys=keys, run=run: _merged_place(keys, run, i))
        order, run = moved(order, places), 2 * run
    return order


def least(graph: GraphBuilder, keys: View, k: int) -> View:
    """The positions of the k least, in order. They lie in the k stretches with the least minima."""
    *rows, length = keys.shape
    size = math.isqrt(length // max(k, 1))
    if size < 3 or length <= _RUN or math.prod(keys.shape) * length <= _FEW_COMPARISONS:
        return replace(argsort(graph, keys), shape=(*rows, k))
    count, rank = length // size, len(keys.shape)
    minima = graph.reduce(
        "min", (*rows, count, size), [rank], lambda i: keys[(*i[:-2], i[-2] * size + i[-1])]
    )
    chosen = least(graph, graph.map((*rows, count), lambda i: minima[(*i, 0)]), k)

    def candidate(i: Indices) -> Expr:
        """What is left after the last whole stretch is always among them."""
        at, is_chosen = i[-1], below(i[-1], k * size)
        start = masked(is_chosen, chosen[(*i[:-1], at // size)] * size)
        return where(is_chosen, start + value_of(at % size), value_of(at + (count - k) * size))

    candidates = graph.map((*rows, k * size + length % size), candidate)
    return _gathered(graph, candidates, least(graph, _gathered(graph, keys, candidates), k))


def _merged_place(keys: View, run: int, indices: Indices) -> Expr:
    *row, own = indices
    length, key, side = keys.shape[-1], keys[indices], own // run % 2
    pair = own // (2 * run) * (2 * run)
    other = value_of(pair + (1 - side) * run, S32)
    count = constant(0, S32)
    for bit in reversed(range(int(math.log2(run)) + 1)):
        tried = count + (1 << bit)
        at = other + tried - 1
        inside = (tried <= run) & (at < length)
        theirs = masked(inside, keys[(*row, as_index(at, length))])
        count = where(inside & ((theirs < key) | theirs.eq(key) & below(0 - side, 0)), tried, count)
    return value_of(pair + own % run, S32) + count
