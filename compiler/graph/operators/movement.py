"""Padding and concatenation."""

from collections.abc import Sequence

from ..buffers import View
from ..builder import Body, GraphBuilder
from ..expressions import Expr, all_of, below, masked, within
from ..indices import Index, Indices, with_index
from ..types import Type

_MOST_PARTS = 32  # that one map chooses among. A longer concatenation is a tree of such maps.


def padded(x: View, indices: Sequence[Index], fill: Expr | float = 0) -> Expr:
    return masked(all_of(map(within, indices, x.shape)), x[indices], fill)


def concatenated(graph: GraphBuilder, parts: Sequence[View], axis: int, type: Type) -> Body:
    def chosen(i: Indices, parts: Sequence[View], at: Index) -> Expr:
        if len(parts) == 1:
            return parts[0][with_index(i, axis, at)].to(type)
        half = len(parts) // 2
        size = sum(part.shape[axis] for part in parts[:half])
        later = masked(below(size - 1 - at, 0), chosen(i, parts[half:], at - size))
        return masked(below(at, size), chosen(i, parts[:half], at), later)

    def as_one(parts: Sequence[View]) -> View:
        shape = with_index(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return graph.map(shape, lambda i: chosen(i, parts, i[axis]))

    parts = [part for part in parts if all(part.shape)]
    while len(parts) > _MOST_PARTS:
        parts = [as_one(parts[n : n + _MOST_PARTS]) for n in range(0, len(parts), _MOST_PARTS)]
    return lambda i: chosen(i, parts, i[axis])
