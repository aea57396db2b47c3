"""Cuts long rows into parts for different blocks. The parts combine in a fixed order."""

import dataclasses
import math
from collections.abc import Callable

from ..graph.buffers import View, indices_of, variables_of
from ..graph.builder import GraphBuilder
from ..graph.expressions import Expr, apply, below, identity, masked
from ..graph.graph import Graph
from ..graph.indices import ZERO, Index, Indices, dense_strides, linearize, with_index
from ..graph.nodes import Loop, Map, Reduce
from ..graph.terms import substitution
from .grouping import widest_uses
from .groups import alone, reading_order, spread
from .work import Work

_ALIGNMENT = 16  # of a part's length, so that vectors stay aligned


def _loaded(view: View, indices: Indices) -> Expr:
    return view.buffer.load(linearize(indices, view.strides))


def _split(builder: GraphBuilder, node: Loop, parts: int) -> None:
    """Adds nodes that work on the parts, and then one that combines those."""
    order = reading_order(node)
    kept = [axis for axis in order if axis not in node.axes]
    reduced = [axis for axis in order if axis in node.axes]
    rows = math.prod(node.kept_shape)
    columns = math.prod(node.space) // rows
    length = -(-columns // (parts * _ALIGNMENT)) * _ALIGNMENT
    parts = -(-columns // length)
    if parts == 1:
        builder.nodes.append(node)
        return
    neutral = identity(node.op, node.output.type)
    by_rows = order[-1] in reduced or rows == 1
    space = (rows, parts, length) if by_rows else (parts, rows, length)

    def arranged(row: Index, part: Index, column: Index) -> Indices:
        return (row, part, column) if by_rows else (part, row, column)

    def element(indices: Indices) -> Expr:
        row, part, step = arranged(*indices)
        column = part * length + step
        at = spread(row, node.space, kept) | spread(column, node.space, reduced)
        placed = substitution({old: at[axis] for axis, old in enumerate(variables_of(node.space))})
        return masked(below(column, columns), placed(node.body), neutral)

    builder.follow(node, node.serves)
    totals = builder.reduce(node.op, space, [2], element)
    is_reduction = isinstance(node, Reduce)
    last_space = with_index(node.kept_shape, reduced[0], parts) if is_reduction else node.space
    own = indices_of(last_space)
    row = linearize([own[axis] for axis in kept], dense_strides([node.space[n] for n in kept]))
    column = own[reduced[0]]
    if is_reduction:
        body = _loaded(totals, arranged(row, column, ZERO))
        last = dataclasses.replace(node, space=last_space, axes=(reduced[0],), body=body)
        builder.nodes.append(last)
        return
    before = builder.scan(node.op, totals.shape, int(by_rows), lambda i: _loaded(totals, i))
    within = builder.scan(node.op, space, 2, element)
    part = column // length
    carried = masked(below(0 - part, 0), _loaded(before, arranged(row, part - 1, ZERO)), neutral)
    body = apply(node.op, carried, _loaded(within, arranged(row, part, column % length)))
    builder.add(Map, output=node.output, space=node.space, body=body, place=node.place)


def with_rows_split(graph: Graph, parts_for: Callable[[Loop, Work, bool], int]) -> Graph:
    """`parts_for` also takes whether the results go into a map over the whole rows."""
    widest = widest_uses(graph)
    builder = GraphBuilder(graph.next_id)
    for node in graph.steps:
        if isinstance(node, Loop) and node.axes and all(node.space):
            is_spread = widest[node.output] >= math.prod(node.space)
            _split(builder, node, parts_for(node, alone(node).work(node.outputs), is_spread))
        else:
            builder.nodes.append(node)
    return graph.with_steps(builder.nodes)
