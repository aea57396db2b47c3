"""Cuts long rows into parts for different blocks. The parts combine in a fixed order."""

import math
from dataclasses import replace

from ..graph.expressions import Expr, apply, below, identity, masked
from ..graph.indices import Index, Indices, linearize
from ..graph.nodes import MAP, REDUCE, SCAN, Graph, Node, indices_of, variables_of
from ..graph.terms import substitution
from .groups import reading_order, spread

_ALIGNMENT = 16  # of a part's length, so that vectors stay aligned


def _loaded(node: Node, indices: Indices) -> Expr:
    return Expr("load", node.type, node, linearize(indices, node.strides))


def split(graph: Graph, node: Node, parts: int) -> list[Node]:
    """Returns new nodes that come first, and changes the node to finish their work."""
    order, start = reading_order(node), len(graph.nodes)
    kept, reduced = ([x for x in order if (x in node.axes) == y] for y in (False, True))
    columns, rows = (math.prod(node.space[axis] for axis in axes) for axes in (reduced, kept))
    length = -(-columns // (parts * _ALIGNMENT)) * _ALIGNMENT
    parts, neutral = -(-columns // length), identity(node.op, node.type)
    if parts == 1:
        return []
    graph.device, old = node.device, replace(node)
    by_rows = order[-1] in reduced or rows == 1
    space = (rows, parts, length) if by_rows else (parts, rows, length)

    def arranged(row: Index, part: Index, column: Index) -> Indices:
        return (row, part, column) if by_rows else (part, row, column)

    def element(indices: Indices) -> Expr:
        row, part, step = arranged(*indices)
        column = part * length + step
        found = spread(row, old.space, kept) | spread(column, old.space, reduced)
        change = substitution({x: found[n] for n, x in enumerate(variables_of(old.space))})
        return masked(below(column, columns), change(old.body), neutral)

    totals, zero = graph.reduce(node.op, space, [2], element).node, Index((), 0)
    if node.kind == REDUCE:
        node.space = tuple(parts if n == reduced[0] else x for n, x in enumerate(node.shape))
        node.axes = (reduced[0],)
    own = indices_of(node.space)
    steps = [math.prod(node.space[x] for x in kept[n + 1 :]) for n in range(len(kept))]
    row, column = linearize([own[axis] for axis in kept], steps), own[reduced[0]]
    if node.kind == SCAN:
        before = graph.scan(node.op, totals.shape, int(by_rows), lambda i: _loaded(totals, i)).node

        def carried(indices: Indices) -> Expr:
            row, part, _ = arranged(*indices)
            return masked(
                below(0 - part, 0), _loaded(before, arranged(row, part - 1, zero)), neutral
            )

        within = graph.scan(node.op, space, 2, element).node
        indices = arranged(row, column // length, column % length)
        node.body = apply(node.op, carried(indices), _loaded(within, indices))
        node.kind, node.op, node.axes = MAP, "", ()
    else:
        node.body = _loaded(totals, arranged(row, column, zero))
    for new in graph.nodes[start:]:
        new.origins, new.helps = node.origins, node.helps
    return graph.nodes[start:]
