"""Nodes that share a kernel, each laid over its grid of rows and columns.

A node may join if it reads each member only at the element that the same thread has computed.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ..graph.expressions import Expr
from ..graph.indices import Index, Indices, Variable, delinearize, dense_strides, linearize
from ..graph.nodes import MAP, REDUCE, SCAN, SCATTER, WRITE, Node, variables_of
from ..graph.terms import rewriter, substitution
from .work import Access, Store, Work, bytes_moved, first_step, loads

# A kernel's parameters hold 512 pointers. A matmul has this many for its operands, and again for
# its epilogue, and a group twice as many.
MOST_ARRAYS = 128


def reads(node: Node) -> list[Expr]:
    return [x for x in node.terms if isinstance(x, Expr) and x.op in ("read", "load")]


def sources(node: Node) -> list[Node]:
    read = (x.arguments[0].node if x.op == "read" else x.arguments[0] for x in reads(node))
    return [*read, *(view.node for view in node.views), *filter(None, [node.base])]


def loads_of(node: Node) -> list[Access]:
    return loads(node.body, node.place, node.guard)


def arrays_read(node: Node) -> set[Node]:
    return {x.node.memory for x in loads_of(node)}


def _order_of(offset: Index, space: Sequence[int]) -> list[int]:
    """The axes, from the slowest to the fastest."""
    steps = [first_step(offset, x) for x in variables_of(space)]
    return sorted(range(len(space)), key=lambda axis: -steps[axis])


def reading_order(node: Node) -> list[int]:
    largest = max(loads_of(node), key=bytes_moved, default=Access(node, node.place))
    return _order_of(largest.offset, node.space)


def spread(number: Index, space: Sequence[int], axes: Sequence[int]) -> dict[int, Index]:
    """Indices for some of the axes, the last of them fastest."""
    return dict(zip(axes, delinearize(number, [space[axis] for axis in axes]), strict=True))


def _in_tiles(number: Index, node: Node, order: Sequence[int]) -> dict[int, Index]:
    """As `spread`. If a map transposes, a warp's elements lie side by side in both arrays."""
    sizes = list(node.space)
    written = next((axis for axis in reversed(order) if sizes[axis] > 1), None)
    large = (x for x in loads_of(node) if bytes_moved(x) >= math.prod(sizes) * x.node.type.size)
    fastest = (_order_of(x.offset, sizes)[-1] for x in large if sizes)
    read = next((axis for axis in fastest if axis != written and sizes[axis] > 1), None)
    if read is None or written is None:
        return spread(number, sizes, order)
    near, across, down = (
        math.gcd(sizes[x], y) for x, y in [(written, 16), (written, 64), (read, 32)]
    )
    sizes[written], sizes[read] = sizes[written] // across, sizes[read] // down
    tile, outer, line, inner = delinearize(number, (math.prod(sizes), across // near, down, near))
    found = spread(tile, sizes, order)
    found[written] = found[written] * across + outer * near + inner
    return found | {read: found[read] * down + line}


def _placing(node: Node, indices: Indices) -> Any:
    return substitution(dict(zip(variables_of(node.space), indices, strict=True)))


class Group:
    """Its `anchor` sets the grid: a reduction or a scan if it has one."""

    def __init__(self, anchor: Node) -> None:
        self.anchor = anchor
        columns = math.prod(anchor.space[axis] for axis in anchor.axes)
        self.row = Variable("row", math.prod(anchor.space) // columns)
        self.column = Variable("column", columns)
        self.members: dict[Node, Indices] = {}
        self._offsets: dict[Node, Index] = {}
        self._loads: set[Access] = set()
        self._arrays: set[Node] = set()
        # Ways to count through the grid, or through its rows, by how many points they count.
        self._counts: dict[int, dict[Index, None]] = {}
        self._learn(anchor, self._own_indices(anchor))

    def _own_indices(self, node: Node) -> Indices:
        if node.axes or node.kind == SCATTER:
            order = reading_order(node)
            found = spread(self.row.index, node.space, [x for x in order if x not in node.axes])
            found |= spread(self.column.index, node.space, [x for x in order if x in node.axes])
        else:
            found = _in_tiles(self.row.index, node, _order_of(node.place, node.space))
        return tuple(found[axis] for axis in range(len(node.space)))

    def _learn(self, node: Node, indices: Indices) -> None:
        kept = [1 if axis in node.axes else size for axis, size in enumerate(node.space)]
        for shape in (node.space, kept):
            for order in (None, _order_of(node.place, node.space), reading_order(node)):
                own = [x if size > 1 else 0 for x, size in zip(indices, shape, strict=True)]
                counts = self._counts.setdefault(math.prod(shape), {})
                counts[linearize(own, dense_strides(shape, order))] = None

    def _placements(self, node: Node) -> Iterator[Indices]:
        """Each covers the node's space exactly once."""
        columns = math.prod(node.space[axis] for axis in node.axes)
        grid = (math.prod(node.space) // columns, columns) == (self.row.size, self.column.size)
        if node.axes and not grid:
            return
        if node is self.anchor or node.axes:
            yield self._own_indices(node)
        orders = (None, _order_of(node.place, node.space), reading_order(node))
        for strides in dict.fromkeys(dense_strides(node.space, order) for order in orders):
            for count in list(self._counts.get(math.prod(node.space), ())):
                found = delinearize(count, node.space, strides)
                others = [
                    self.row if axis in node.axes else self.column for axis in range(len(found))
                ]
                mixed = any(y in x.variables for x, y in zip(found, others, strict=True))
                ordered = node.kind != SCAN or found[node.axes[0]] is self.column.index
                if not node.axes or ordered and not mixed:
                    yield found

    def add(self, node: Node, must_share: bool = True) -> bool:
        """Unless it cannot join, or would share neither a member's value nor a large load."""
        if any(x.kind == WRITE for x in (node, *self.members)) and self.column.size > 1:
            return False
        if self.members and len(self._arrays | arrays_read(node)) > 2 * MOST_ARRAYS:
            return False
        found = loads_of(node)
        largest = max(map(bytes_moved, found), default=0)
        for indices in self._placements(node):
            placed = _placing(node, indices)
            mine = [Access(x.node, placed(x.offset)) for x in found]
            inner = [x for x in mine if x.node in self.members]
            if any(x.node.kind == SCATTER or x.offset is not self._offsets[x.node] for x in inner):
                continue
            if node.kind == WRITE and not self._may_overwrite(node, placed(node.place)):
                continue
            shared = (x for x, y in zip(found, mine, strict=True) if y in self._loads)
            if inner or not must_share or any(2 * bytes_moved(x) >= largest for x in shared):
                self.members[node], self._offsets[node] = indices, placed(node.place)
                self._loads.update(mine)
                self._arrays |= arrays_read(node)
                self._learn(node, indices)
                return True
        return False

    def _may_overwrite(self, write: Node, offset: Index) -> bool:
        return all(x.offset is offset for x in self._loads if x.node is write.memory)

    def joined_by(self, node: Node) -> "Group | None":
        if not node.axes or self.anchor.axes:
            return self if self.add(node) else None
        # The first reduction brings a new grid.
        group = Group(node)
        fits = all(group.add(x, must_share=False) for x in self.members) and group.add(node)
        return group if fits else None

    @property
    def order(self) -> list[int]:
        """The anchor's axes, from the slowest to the fastest."""
        return _order_of(self.anchor.place, self.anchor.space)

    @property
    def is_one_map(self) -> bool:
        """Whether all members are maps over the anchor's own indices."""
        own = MAP, self.anchor.space, self.members[self.anchor]
        return all((x.kind, x.space, indices) == own for x, indices in self.members.items())

    def work(self, stored: set[Node]) -> Work:
        return Work(self.row, self.column, self.stores(stored))

    def stores(self, stored: set[Node], on_grid: bool = True) -> tuple[Store, ...]:
        """In the variables of the grid, or of each member's own space."""
        values: dict[Node, Expr] = {}
        inlined = rewriter(
            lambda x: values.get(x.arguments[0], x) if getattr(x, "op", "") == "load" else x
        )
        stores = []
        for node, indices in self.members.items():
            placed = _placing(node, indices) if on_grid else substitution({})
            value, offset, guard = (inlined(placed(x)) for x in (node.body, node.place, node.guard))
            if node.kind in (REDUCE, SCAN):
                value = Expr(node.kind, node.type, node.op, value)
            values[node] = value
            if node in stored or node.kind not in (MAP, REDUCE, SCAN):
                each = node.kind != REDUCE and math.prod(node.space) > self.row.size
                stores.append(Store(node, offset, value, guard, each))
        return tuple(stores)


def alone(node: Node) -> Group:
    group = Group(node)
    group.add(node, must_share=False)
    return group
