"""Loops that share a kernel, each laid over its grid of rows and columns.

A loop may join if it reads each member only at the element that the same thread has computed.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from ..graph.buffers import Buffer, variables_of
from ..graph.expressions import Expr
from ..graph.indices import Index, Indices, Variable, delinearize, dense_strides, linearize
from ..graph.nodes import Loop, Map, Node, Reduce, Scan, Scatter, Write
from ..graph.terms import rewriter, substitution
from .regions import LoopRegion
from .work import Access, BandReduce, Store, Work, bytes_moved, first_step

# A kernel's parameters hold 512 pointers. A matmul has this many for its operands, and again for
# its epilogue, and a group twice as many.
MOST_ARRAYS = 128
_MOST_BAND_REDUCTIONS = 4  # Each takes a register for every column that a thread has.


def loads_of(node: Node) -> list[Access]:
    return [Access(*load.arguments) for load in node.reads]


def _arrays_read(node: Node) -> set[Buffer]:
    return {access.buffer.memory for access in loads_of(node)}


def _order_of(offset: Index, space: Sequence[int]) -> list[int]:
    """The axes, from the slowest to the fastest."""
    steps = [first_step(offset, variable) for variable in variables_of(space)]
    return sorted(range(len(space)), key=lambda axis: -steps[axis])


def writing_order(node: Loop) -> list[int]:
    return _order_of(node.place, node.space)


def reading_order(node: Loop) -> list[int]:
    largest = max(loads_of(node), key=bytes_moved, default=Access(node.output, node.place))
    return _order_of(largest.offset, node.space)


def spread(number: Index, space: Sequence[int], axes: Sequence[int]) -> dict[int, Index]:
    """Indices for some of the axes, the last of them fastest."""
    return dict(zip(axes, delinearize(number, [space[axis] for axis in axes]), strict=True))


def _in_tiles(number: Index, node: Loop) -> dict[int, Index]:
    """As `spread`. If a map transposes, a warp's elements lie side by side in both arrays."""
    sizes = list(node.space)
    order = writing_order(node)
    written = next((axis for axis in reversed(order) if sizes[axis] > 1), None)
    fastest = (
        _order_of(access.offset, sizes)[-1]
        for access in loads_of(node)
        if sizes and bytes_moved(access) >= math.prod(sizes) * access.buffer.type.size
    )
    read = next((axis for axis in fastest if axis != written and sizes[axis] > 1), None)
    if read is None or written is None:
        return spread(number, sizes, order)
    near = math.gcd(sizes[written], 16)
    across = math.gcd(sizes[written], 64)
    down = math.gcd(sizes[read], 32)
    sizes[written] //= across
    sizes[read] //= down
    tile, outer, line, inner = delinearize(number, (math.prod(sizes), across // near, down, near))
    indices = spread(tile, sizes, order)
    indices[written] = indices[written] * across + outer * near + inner
    indices[read] = indices[read] * down + line
    return indices


def _placing(node: Loop, indices: Indices) -> Callable[[Any], Any]:
    return substitution(dict(zip(variables_of(node.space), indices, strict=True)))


def grid_of(node: Loop) -> tuple[int, int]:
    columns = math.prod(node.space[axis] for axis in node.axes)
    return math.prod(node.space) // columns, columns


class Group:
    """A region that is being built. Its `anchor` is a reduction or a scan if it has one."""

    def __init__(self, anchor: Loop) -> None:
        self.anchor = anchor
        self.row, self.column = map(Variable, ("row", "column"), grid_of(anchor))
        self.members: dict[Loop, Indices] = {}
        self._offsets: dict[Buffer, Index] = {}  # at which each member's thread holds its result
        self._loads: set[Access] = set()
        self._arrays: set[Buffer] = set()
        self._banded: list[BandReduce] = []  # the members that reduce down its columns
        # Ways to count through the grid, or through its rows, by how many points they count.
        self._counts: dict[int, dict[Index, None]] = {}
        self._learn(anchor, self._own_indices(anchor))

    def _own_indices(self, node: Loop) -> Indices:
        if node.axes or isinstance(node, Scatter):
            order = reading_order(node)
            kept = [axis for axis in order if axis not in node.axes]
            reduced = [axis for axis in order if axis in node.axes]
            indices = spread(self.row.index, node.space, kept)
            indices |= spread(self.column.index, node.space, reduced)
        else:
            indices = _in_tiles(self.row.index, node)
        return tuple(indices[axis] for axis in range(len(node.space)))

    def _learn(self, node: Loop, indices: Indices) -> None:
        orders = None, writing_order(node), reading_order(node)
        for shape in (node.space, node.kept_shape):
            own = [index if size > 1 else 0 for index, size in zip(indices, shape, strict=True)]
            counts = self._counts.setdefault(math.prod(shape), {})
            for order in orders:
                counts[linearize(own, dense_strides(shape, order))] = None

    def _suits(self, node: Loop, indices: Indices) -> bool:
        """Whether its axes lie along the columns, and a scan's in their order."""
        for axis, index in enumerate(indices):
            if (self.row if axis in node.axes else self.column) in index.variables:
                return False
        return not isinstance(node, Scan) or indices[node.axes[0]] is self.column.index

    def _crosses(self, node: Loop) -> bool:
        """Whether it reduces down the columns of a group that reduces along the rows."""
        if not isinstance(node, BandReduce) or isinstance(self.anchor, BandReduce):
            return False
        has_room = len(self._banded) < _MOST_BAND_REDUCTIONS
        is_alike = all(member.space == node.space for member in self._banded)
        has_grid = (node.rows, node.space[1]) == (self.row.size, self.column.size)
        return has_room and is_alike and has_grid and bool(self.anchor.axes)

    def _placements(self, node: Loop) -> Iterator[Indices]:
        """Each covers the node's space exactly once."""
        if self._crosses(node):
            band = node.space[2]
            yield self.row.index // band, self.column.index, self.row.index % band
            return
        if node.axes and grid_of(node) != (self.row.size, self.column.size):
            return
        if node is self.anchor or node.axes:
            yield self._own_indices(node)
        if node is self.anchor:
            return
        orders = None, writing_order(node), reading_order(node)
        for strides in dict.fromkeys(dense_strides(node.space, order) for order in orders):
            for count in list(self._counts.get(math.prod(node.space), ())):
                indices = delinearize(count, node.space, strides)
                if not node.axes or self._suits(node, indices):
                    yield indices

    def _has_room(self, node: Loop) -> bool:
        writes = any(isinstance(loop, Write) for loop in (node, *self.members))
        if writes and self.column.size > 1:
            return False
        loops = node, *self.members
        if any(isinstance(x, Scan) for x in loops) and (self._banded or self._crosses(node)):
            return False
        return not self.members or len(self._arrays | _arrays_read(node)) <= 2 * MOST_ARRAYS

    def add(self, node: Loop, must_share: bool = True) -> bool:
        """Unless it cannot join, or would share neither a member's value nor a large load."""
        accesses = loads_of(node)
        largest = max(map(bytes_moved, accesses), default=0)
        placements = self._placements(node) if self._has_room(node) else ()
        if not must_share and not node.axes and node is not self.anchor:
            placements = sorted(
                placements, key=lambda indices: not self._meets_anchor(node, indices)
            )
        for indices in placements:
            placed = _placing(node, indices)
            on_grid = {old: Access(old.buffer, placed(old.offset)) for old in accesses}
            inner = [access for access in on_grid.values() if access.buffer in self._offsets]
            # A scatter's result is known only once all threads have run, and a band's all rows.
            late = {member.output for member in self._banded}
            if any(x.base or x in late or at is not self._offsets[x] for x, at in inner):
                continue
            if isinstance(node, Write) and not self._may_overwrite(node, placed(node.place)):
                continue
            shared = (bytes_moved(old) for old, new in on_grid.items() if new in self._loads)
            if inner or not must_share or any(2 * size >= largest for size in shared):
                self.members[node] = indices
                self._offsets[node.output] = placed(node.place)
                self._loads.update(on_grid.values())
                self._arrays |= _arrays_read(node)
                if isinstance(node, BandReduce) and self._crosses(node):
                    self._banded.append(node)
                else:
                    self._learn(node, indices)
                return True
        return False

    def _meets_anchor(self, node: Loop, indices: Indices) -> bool:
        """Whether the anchor, or a member, reads a large array where the node has it."""
        anchor = _placing(self.anchor, self._own_indices(self.anchor))
        theirs = self._loads.union(
            Access(buffer, anchor(at)) for buffer, at in loads_of(self.anchor)
        )
        placed, points = _placing(node, indices), math.prod(node.space)
        own = [Access(node.output, node.place), *loads_of(node)]
        return any(
            Access(x.buffer, placed(x.offset)) in theirs for x in own if bytes_moved(x) >= points
        )

    def _may_overwrite(self, write: Write, offset: Index) -> bool:
        return all(at is offset for buffer, at in self._loads if buffer is write.output.memory)

    def joined_by(self, node: Loop, must_share: bool = True) -> "Group | None":
        if not node.axes or self.anchor.axes:
            return self if self.add(node, must_share) else None
        # The first reduction brings a new grid.
        group = Group(node)
        fits = all(group.add(member, must_share=False) for member in self.members)
        return group if fits and group.add(node) else None

    def _stores(self, stored: Collection[Buffer], on_grid: bool) -> tuple[Store, ...]:
        """In the variables of the grid, or of each member's own space."""
        values: dict[Buffer, Expr] = {}
        stores = []

        @rewriter
        def inlined(term: Any) -> Any:
            return values.get(term.arguments[0], term) if term.op == "load" else term

        for node, indices in self.members.items():
            placed = _placing(node, indices) if on_grid else substitution({})
            value, offset, guard = map(inlined, map(placed, (node.body, node.place, node.guard)))
            if node in self._banded:
                stores.append(Store(node, offset, value, guard, True, is_for_band=True))
                continue
            if isinstance(node, Reduce | Scan):
                value = Expr(
                    "scan" if isinstance(node, Scan) else "reduce", value.type, node.op, value
                )
            values[node.output] = value
            if node.output in stored or not isinstance(node, Map | Reduce | Scan):
                is_wide = not isinstance(node, Reduce) and math.prod(node.space) > self.row.size
                stores.append(Store(node, offset, value, guard, is_wide))
        return tuple(stores)

    def work(self, stored: Collection[Buffer]) -> Work:
        band = self._banded[0].space[2] if self._banded else 0
        return Work(self.row, self.column, self._stores(stored, on_grid=True), band)

    def region(self, stored: Collection[Buffer]) -> LoopRegion:
        own = Map, self.anchor.space, self.members[self.anchor]
        is_one_map = all((type(node), node.space, at) == own for node, at in self.members.items())
        return LoopRegion(
            origins=tuple(dict.fromkeys(x for node in self.members for x in node.origins)),
            serves=self.anchor.serves,
            anchor=self.anchor,
            loops=tuple(self.members),
            work=self.work(stored),
            unplaced=self._stores(stored, on_grid=False) if is_one_map else (),
        )


def alone(node: Loop) -> Group:
    group = Group(node)
    group.add(node, must_share=False)
    return group
