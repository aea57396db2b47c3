"""Cuts long rows into parts for different blocks. The parts combine in a fixed order."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import TypeVar

from ..graph.buffers import Buffer, Shape, View, indices_of, variables_of
from ..graph.builder import Body, GraphBuilder
from ..graph.centred import KINDS, Squares, centred
from ..graph.expressions import Expr, apply, below, constant, identity, masked, value_of
from ..graph.graph import Graph
from ..graph.indices import ZERO, Index, Indices, dense_strides, linearize, with_index
from ..graph.nodes import Loop, Map, Node, Reduce
from ..graph.terms import substitution
from .grouping import widest_uses
from .groups import alone, grid_of, loads_of, reading_order, spread
from .work import BandReduce, Work, bytes_moved

_ALIGNMENT = 16  # of a part's length, so that vectors stay aligned
_MOST_BAND_COLUMNS = 8192  # that a block keeps in registers
_Size = TypeVar("_Size", int, Index)


def _loaded(view: View, indices: Indices) -> Expr:
    return view.buffer.load(linearize(indices, view.strides))


def _lies_by_rows(node: Loop) -> bool:
    return reading_order(node)[-1] in node.axes or math.prod(node.kept_shape) == 1


def _part_length(node: Loop, parts: int) -> int:
    """Equal parts, if they are not much longer, need no mask and can share a map's kernel."""
    columns = grid_of(node)[1]
    step = _ALIGNMENT if _lies_by_rows(node) else 1
    for count in range(parts, parts // 2, -1):
        if not columns % (count * step):
            return columns // count
    return -(-columns // (parts * _ALIGNMENT)) * _ALIGNMENT


class _Split:
    """A node's rows, in parts of some length."""

    def __init__(self, builder: GraphBuilder, node: Loop, length: int) -> None:
        self._builder, self._node, self._length = builder, node, length
        order = reading_order(node)
        self._kept = [axis for axis in order if axis not in node.axes]
        self._reduced = [axis for axis in order if axis in node.axes]
        rows, self._columns = grid_of(node)
        self._parts = -(-self._columns // length)
        self._by_rows = _lies_by_rows(node)
        self._space = self._arranged(rows, self._parts, length)
        builder.follow(node, node.serves)

    def _arranged(self, row: _Size, part: _Size, column: _Size) -> tuple[_Size, ...]:
        return (row, part, column) if self._by_rows else (part, row, column)

    def _in_part(self, value: Expr, indices: Indices) -> tuple[Expr, Expr]:
        """Whether a point of the parts exists, and one of the node's expressions there."""
        row, part, step = self._arranged(*indices)
        column, space = part * self._length + step, self._node.space
        at = spread(row, space, self._kept) | spread(column, space, self._reduced)
        placed = substitution({old: at[axis] for axis, old in enumerate(variables_of(space))})
        return below(column, self._columns), placed(value)

    def _elements(self, value: Expr) -> Body:
        neutral = identity(self._node.op, value.type)
        return lambda i: masked(*self._in_part(value, i), neutral)

    def _totals(self, body: Body) -> View:
        return self._builder.shared(self._builder.reduce(self._node.op, self._space, [2], body))

    def _row_and_column(self, space: Shape) -> tuple[Index, Index]:
        own, sizes = indices_of(space), [space[axis] for axis in self._kept]
        row = linearize([own[axis] for axis in self._kept], dense_strides(sizes))
        return row, own[self._reduced[0]]

    def _combine(self, term: Body) -> None:
        """Adds the node that combines the parts. `term` takes the indices of a part's total."""
        space = with_index(self._node.kept_shape, self._reduced[0], self._parts)
        body = term(self._arranged(*self._row_and_column(space), ZERO))
        last = dataclasses.replace(self._node, space=space, axes=(self._reduced[0],), body=body)
        self._builder.nodes.append(last)

    def reduction(self, exact: Collection[Expr]) -> None:
        """`exact` are the centres whose variances allow for the rounding of a mean."""
        body = self._node.body
        if body.op == "centred" and isinstance(KINDS[body.arguments[0]], Squares):
            self._about_own_means(*body.arguments, is_exact=body.arguments[1] in exact)
        else:
            totals = self._totals(self._elements(body))
            self._combine(lambda i: _loaded(totals, i))

    def _about_own_means(self, kind: str, centre: Expr, value: Expr, is_exact: bool) -> None:
        """Then a part need not wait for the row's mean, and is read once for both."""
        sums = self._totals(self._elements(value))

        def count(i: Indices) -> Expr:
            left = self._columns - self._arranged(*i)[1] * self._length
            is_whole = left.low >= self._length
            whole = value_of(self._length)
            return (whole if is_whole else value_of(left).min(self._length)).to(value.type)

        def mean(i: Indices) -> Expr:
            return _loaded(sums, (*i[:2], ZERO)) / count(i)

        def term(kind: str, i: Indices) -> Expr:
            exists, own = self._in_part(value, i)
            return masked(exists, centred(kind, mean(i), own))

        squares = self._totals(functools.partial(term, "square"))
        distances = self._totals(functools.partial(term, "distance")) if is_exact else None

        def share(i: Indices) -> Expr:
            missed = _loaded(distances, i) if distances else constant(0, value.type)
            state = count(i), _loaded(sums, i), mean(i), missed, _loaded(squares, i)
            return KINDS[kind].share(state, centre)

        self._combine(share)

    def in_bands(self) -> None:
        node, builder = self._node, self._builder
        body = self._elements(node.body)(indices_of(self._space))
        totals = builder.buffer(body.type, with_index(self._space, 2, 1))
        fields = {"space": self._space, "body": body, "place": totals.place, "op": node.op}
        builder.add(BandReduce, output=totals, axes=(2,), rows=self._columns, **fields)
        self._combine(lambda i: _loaded(totals.view, i))

    def scan(self) -> None:
        node, builder, length = self._node, self._builder, self._length
        element = self._elements(node.body)
        totals = self._totals(element)
        row, column = self._row_and_column(node.space)
        before = builder.scan(
            node.op, totals.shape, int(self._by_rows), lambda i: _loaded(totals, i)
        )
        within = builder.scan(node.op, self._space, 2, element)
        part = column // length
        earlier = _loaded(before, self._arranged(row, part - 1, ZERO))
        carried = masked(below(0 - part, 0), earlier, identity(node.op, node.output.type))
        body = apply(node.op, carried, _loaded(within, self._arranged(row, part, column % length)))
        builder.add(Map, output=node.output, space=node.space, body=body, place=node.place)


def _crossings(graph: Graph) -> dict[Node, Node]:
    """Each reduction down some columns, with one along their rows whose kernel has its data."""
    along = defaultdict[tuple[Buffer, tuple[int, int]], list[Node]](list)  # by array and grid
    sources: dict[Buffer, dict[tuple[int, int], Node]] = {}  # that each array follows, by grid
    down: list[Reduce] = []
    for node in graph.steps:
        if not isinstance(node, Map | Reduce) or not all(node.space):
            continue
        sources[node.output] = {}
        for buffer in node.inputs if isinstance(node, Map) else ():
            sources[node.output] |= sources.get(buffer, {})
        if isinstance(node, Reduce) and _lies_by_rows(node):
            sources[node.output] = {grid_of(node): node}
            for buffer in _large_inputs(node):
                along[buffer, grid_of(node)].append(node)
        elif isinstance(node, Reduce) and node.body.op != "centred":
            down.append(node)
    crossings: dict[Node, Node] = {}
    for node in down:
        columns, rows = grid_of(node)
        for buffer in _large_inputs(node) if columns <= _MOST_BAND_COLUMNS else ():
            partners = [
                sources.get(buffer, {}).get((rows, columns)),
                *along[buffer, (rows, columns)],
            ]
            if partner := next(filter(None, partners), None):
                crossings.setdefault(node, partner)
    return crossings


def _large_inputs(node: Loop) -> list[Buffer]:
    return [x.buffer for x in loads_of(node) if bytes_moved(x) >= math.prod(node.space)]


def _after_partners(graph: Graph, partners: dict[Node, Node]) -> Graph:
    """A node can join only a kernel that is already there."""
    position = {node: float(at) for at, node in enumerate(graph.steps)}
    for node in graph.steps:
        sources = filter(None, map(graph.producers.get, node.inputs))
        if isinstance(node, Map | Reduce):  # What follows from it moves along.
            position[node] = max([position[node], *map(position.__getitem__, sources)])
        if node in partners:
            position[node] = max(position[node], position[partners[node]] + 0.5)
    return graph.with_steps(sorted(graph.steps, key=position.__getitem__)).in_order()


def with_rows_split(
    graph: Graph,
    parts_for: Callable[[Loop, Work, bool], int],
    band_for: Callable[[Loop, int, int], int],
) -> Graph:
    """`parts_for` also takes whether the results go into a map over the whole rows.

    Reductions over equal rows are cut alike, so that they can share a kernel.
    """
    crossings = _crossings(graph)
    graph = _after_partners(graph, crossings) if crossings else graph
    widest = widest_uses(graph)
    builder = GraphBuilder(graph.next_id)
    terms = (node.body for node in graph.steps if isinstance(node, Reduce))
    exact = {x.arguments[1] for x in terms if x.op == "centred" and x.arguments[0] == "distance"}
    bands: dict[tuple[int, int], int] = {}
    lengths: dict[object, int] = {}
    for node in graph.steps:
        if not isinstance(node, Loop) or not node.axes or not all(node.space):
            builder.nodes.append(node)
            continue
        grid = grid_of(node)
        if node in crossings:
            if grid not in bands:
                bands[grid] = band_for(node, *reversed(grid))
            if 0 < bands[grid] < grid[1]:
                _Split(builder, node, bands[grid]).in_bands()
                continue
        is_spread = widest[node.output] >= math.prod(node.space)
        parts = parts_for(node, alone(node).work(node.outputs), is_spread)
        key = type(node), grid, _lies_by_rows(node), node.device
        length = lengths.setdefault(key, _part_length(node, parts)) if parts > 1 else grid[1]
        if length >= grid[1]:
            builder.nodes.append(node)
        elif isinstance(node, Reduce):
            _Split(builder, node, length).reduction(exact)
        else:
            _Split(builder, node, length).scan()
    return graph.with_steps(builder.nodes).pruned()
