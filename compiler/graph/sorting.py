"""A stable sort along the last axis, made of reductions, gathers and scatters.

In a short run, an element's place is the count of those before it. Runs are then merged in pairs:
each element finds its place by a binary search in the other run.
"""

import math

from .expressions import TRUE, Expr, as_index, below, constant, masked, value_of, where
from .indices import Index, Indices
from .nodes import Graph, View
from .types import S32

RUN = 256


def _key(x: Expr, descending: bool) -> Expr:
    """An integer with the order of PyTorch's sort, in which NaN is largest and -0 equals 0."""
    if x.type.is_float:
        size = abs(x).reinterpreted()
        x = where(x.ne(x), size.type.limits[1], where(x < 0, -size, size))
    x = x.widened if x.type.bits >= 32 else x.to(S32)
    return ~x if descending else x


def argsort(graph: Graph, values: View, descending: bool) -> View:
    """Its indices are 32-bit."""
    shape, length = values.shape, values.shape[-1]
    run = min(RUN, length)

    def key(row: Indices, at: Index) -> Expr:
        return _key(values[(*row, at)], descending)

    def precedes(indices: Indices) -> Expr:
        *row, own, step = indices
        other = own // run * run + step
        a, b = key(tuple(row), other), key(tuple(row), own)
        return masked(below(other, length), (a < b) | a.eq(b) & below(other, own), False).to(S32)

    def moved(source: View, places: View) -> View:
        def update(i: Indices) -> tuple[Indices, Expr, Expr]:
            return (*i[:-1], as_index(places[i], length)), source[i], TRUE

        start = graph.map(shape, lambda _: constant(0, source.type))
        return graph.scatter("", start, shape, update)

    counts = graph.reduce("add", (*shape, run), [len(shape)], precedes)
    places = graph.map(shape, lambda i: counts[(*i, 0)] + value_of(i[-1] // run * run, S32))
    order = moved(graph.map(shape, lambda i: value_of(i[-1], S32)), places)
    keys = graph.map(shape, lambda i: key(i[:-1], i[-1]))
    while run < length:
        keys = moved(keys, places)
        places = graph.map(shape, lambda i, keys=keys, run=run: _merged_place(keys, run, i))
        order, run = moved(order, places), 2 * run
    return order


def _merged_place(keys: View, run: int, indices: Indices) -> Expr:
    *row, own = indices
    length, key, side = keys.shape[-1], keys[indices], own // run % 2
    pair = own // (2 * run) * (2 * run)
    other, count = value_of(pair + (1 - side) * run, S32), constant(0, S32)
    for bit in reversed(range(int(math.log2(run)) + 1)):
        tried = count + (1 << bit)
        at = other + tried - 1
        inside = (tried <= run) & (at < length)
        found = masked(inside, keys[(*row, as_index(at, length))])
        count = where(inside & ((found < key) | found.eq(key) & below(0 - side, 0)), tried, count)
    return value_of(pair + own % run, S32) + count
