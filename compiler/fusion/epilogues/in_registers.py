"""Finds the nodes that can run on a matmul's sums in registers, and rewrites them to do so.

Such a node visits each element of the result once, or each of its rows. It may reduce the rows or
the columns. Unless a tile holds whole rows, a warpgroup then leaves a partial result.

Values are written in the indices of the matmul's result. Two more operations stand in them:
`across(op, x)` reduces along a tile's row, and `down(op, x)` along a warpgroup's column.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ...graph.buffers import Buffer, placed_at, variables_of
from ...graph.builder import GraphBuilder
from ...graph.centred import KINDS
from ...graph.expressions import TRUE, Expr, below, identity, masked, where
from ...graph.indices import (
    ZERO,
    Index,
    Indices,
    Quotient,
    Variable,
    delinearize,
    dense_strides,
    linearize,
)
from ...graph.nodes import Loop, Map, Matmul, Node
from ...graph.terms import rewriter, walk
from ..regions import Export
from ..work import loads
from .common import Epilogue, Member
from .spans import UnfitError

ACROSS, DOWN = "across", "down"
# Whether an element counts in a reduction. A row beyond the edge is reduced, but never stored.
_INSIDE = {direction: Expr("inside", TRUE.type, direction) for direction in (ACROSS, DOWN)}


class TileSpace(NamedTuple):
    """The coordinates of what a warpgroup holds, and where that lies in the matmul's result."""

    matrix: Variable
    phase: Variable
    part: Variable  # of k
    top: Variable  # It counts the warpgroups' rows,
    row: Variable
    left: Variable  # and the tiles' columns.
    column: Variable
    indices: Indices
    inside: tuple[Expr, ...]  # whether each of those exists


def _all(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(Expr.__and__, dict.fromkeys(conditions), TRUE)


def _variables_in(indices: Iterable[Index]) -> frozenset[Variable]:
    return frozenset().union(*(index.variables for index in indices))


def _divisor(coordinate: Variable, indices: Sequence[Index]) -> int:
    """By which the coordinate gives the one index."""
    divisors = (x.divisor for x in walk(*indices) if isinstance(x, Quotient))
    divisor = next(divisors, 1)
    if list(indices) != [coordinate.index // divisor]:
        raise UnfitError
    return divisor


def _is_dense(sizes: Sequence[int], steps: Sequence[int], count: int) -> bool:
    """Whether the multiples of the steps reach each number below the count once."""
    reach = 1
    for step, size in sorted((x, y) for x, y in zip(steps, sizes, strict=True) if y > 1):
        if step != reach:
            return False
        reach *= size
    return reach == count


class RegisterEpilogue(Epilogue):
    """For the TMA loop. A member's `axes` are its own indices.

    Several matmuls of one shape may lie side by side in a tile. Element n of `tile` is the nth's.
    """

    def __init__(
        self, builder: GraphBuilder, matmuls: Sequence[Matmul], tile: Buffer, space: TileSpace
    ) -> None:
        super().__init__(builder, matmuls[-1], tile)
        self._space = space
        sizes = enumerate(self.matmul.output.shape)
        self._variables = [Variable(f"m{axis}", size) for axis, size in sizes]
        own = tuple(variable.index for variable in self._variables)
        for number, matmul in enumerate(matmuls):
            self.members[matmul.output] = Member(matmul, own, tile.load(ZERO + number))

    def _indices(self, node: Loop, value: Expr) -> Indices:
        """Those at which the node reads the block's own element of its largest member."""
        read = (access for access in loads(value) if access.buffer in self.members)
        member, offset = max(read, key=lambda access: math.prod(access.buffer.shape))
        strides = dense_strides(member.shape, member.view.order)
        number = linearize(delinearize(offset, member.shape, member.strides), strides)
        steps = [number.step(variable) or 0 for variable in variables_of(node.space)]
        if not _is_dense(node.space, steps, math.prod(member.shape)):
            raise UnfitError
        if math.prod(node.space) != math.prod(member.shape):
            raise UnfitError
        return delinearize(linearize(self.members[member].axes, strides), node.space, steps)

    def _in_block(self, node: Loop, value: Expr, indices: Indices) -> Expr:
        @rewriter
        def resolved(term: Any) -> Any:
            if term.op != "load" or term.arguments[0] not in self.members:
                return term
            buffer, offset = term.arguments
            if offset is not linearize(self.members[buffer].axes, buffer.strides):
                raise UnfitError
            return self.members[buffer].value

        return resolved(placed_at(value, variables_of(node.space), indices))

    def _inside(self, variables: Iterable[Variable]) -> Expr:
        wanted = set(variables)
        axes = zip(self._variables, self._space.inside, strict=True)
        # An axis of one element has no variable, so nothing that is read moves with it.
        return _all(inside for variable, inside in axes if variable in wanted)

    def _in_tile(self, term: Any) -> Any:
        """In the tile's coordinates. A load is left out where its element does not exist."""

        @rewriter
        def guarded(term: Any) -> Any:
            if term.op == "load" and term.arguments[0] is not self.tile:
                return masked(self._inside(term.variables), term)
            if term.op == "inside":
                return self._space.inside[1] if term is _INSIDE[ACROSS] else self._guard()
            return term

        return placed_at(guarded(term), self._variables, self._space.indices)

    def _export(self, target: Buffer, value: Expr, place: Index, guard: Expr) -> None:
        space = self._space.row.size, self._space.column.size
        fields = {"body": self._in_tile(value), "place": self._in_tile(place), "guard": guard}
        self.nodes.append(Export(output=target, space=space, **fields))

    def _guard(self, direction: str = "") -> Expr:
        """For storing each element, or the reductions in one direction."""
        first, of_column, *others = self._space.inside
        of_row = _all([first, *others])
        return {ACROSS: of_row, DOWN: of_column}.get(direction, of_row & of_column)

    def store(self, member: Member, target: Buffer, place: Index) -> None:
        place = placed_at(place, variables_of(member.node.outputs[0].shape), member.axes)
        is_of_rows = math.prod(member.node.outputs[0].shape) < math.prod(self.matmul.output.shape)
        self._export(target, member.value, place, self._guard(ACROSS if is_of_rows else ""))

    def _direction(self, node: Loop, kept: Indices) -> str:
        """Each axis of the matmul's result must be kept whole, or reduced whole."""
        space, variables = self._space, _variables_in(kept)
        if math.prod(variable.size for variable in variables) != math.prod(node.kept_shape):
            raise UnfitError
        if math.prod(node.space) != math.prod(self.matmul.output.shape) or self.matmul.unfolding:
            raise UnfitError
        axes = zip(self._variables, space.indices, strict=True)
        of_rows = {x for x, index in axes if space.row in index.variables and x.size > 1}
        if variables.isdisjoint(of_rows):
            return DOWN
        if of_rows <= variables and self._variables[1] not in variables:
            return ACROSS
        raise UnfitError

    def _sharers(self, kept: Indices, direction: str) -> list[Index]:
        """The coordinates that tell apart the partial results for one element."""
        space, in_tile = self._space, list(map(self._in_tile, kept))
        axes = zip(self._variables, space.indices, strict=True)
        reduced = _variables_in(index for axis, index in axes if axis not in _variables_in(kept))
        coordinates = [space.matrix, space.phase, space.top, space.left]
        coordinates += [space.column] if direction == DOWN else []
        sharers = []
        for coordinate in (x for x in coordinates if x.size > 1):
            users = [index for index in in_tile if coordinate in index.variables]
            if not users:
                sharers.append(coordinate.index)
            elif coordinate in reduced:  # It counts, say, the samples and each one's tiles.
                sharers.append(coordinate.index % _divisor(coordinate, users))
        if direction == ACROSS and space.top in _variables_in(sharers):
            raise UnfitError  # A warpgroup beyond the last row would leave no partial result.
        return sharers

    def _leave_partials(
        self, node: Loop, kept: Indices, direction: str, values: Sequence[Expr]
    ) -> tuple[list[Expr], Loop]:
        """Also returns their loads, for the node that combines them."""
        sharers = self._sharers(kept, direction)
        sizes = [sharer.high + 1 for sharer in sharers]
        number = linearize(sharers, dense_strides(sizes))
        guard = TRUE if self._space.column.index in sharers else self._guard(direction)
        if direction == DOWN and self._variables[1].size == 1 and guard is not TRUE:
            raise UnfitError
        if direction == DOWN:  # The last tile may reach beyond the last sample.
            pairs = zip(map(self._in_tile, kept), node.kept_shape, strict=True)
            guard &= _all(below(x, size) for x, size in pairs if self._space.top in x.variables)
        read, rest = [], node
        for value in values:
            partials, rest = self._partials(node, math.prod(sizes), False, value)
            place = self._partial_place(node, partials, number)
            self._export(partials, value, placed_at(place, variables_of(node.space), kept), guard)
            read.append(rest.body)
        return read, rest

    def _leave_rest(self, node: Loop, rest: Loop, body: Expr) -> None:
        rest = dataclasses.replace(rest, body=body)
        if rest.space == rest.kept_shape:
            fields = {name: getattr(rest, name) for name in ("origins", "output", "space", "place")}
            rest = Map(body=body, **fields)
        self.rests[node] = rest

    def _take_centred(self, node: Loop, late: set[Buffer], may_be_partial: bool) -> None:
        """Each warpgroup works about a centre of its own, and leaves the state that it ends in."""
        values = self._centred_values(node, late)
        kind, centre = KINDS[node.body.arguments[0]], node.body.arguments[1]
        indices = self._indices(node, values[0])
        kept = tuple(ZERO if axis in node.axes else x for axis, x in enumerate(indices))
        direction = self._direction(node, kept)
        if direction == ACROSS and not may_be_partial:
            raise UnfitError

        def local(op: str, x: Expr) -> Expr:
            return Expr(direction, x.type, op, x)

        values = [self._in_block(node, value, indices) for value in values]
        state = kind.step(kind.start(*values), _INSIDE[direction], local, *values)
        marks = [Expr("state", x.type, number) for number, x in enumerate(state)]
        share = kind.share(marks, centre)
        wanted = [mark for mark in marks if mark in walk(share)]
        values = [state[mark.arguments[0]] for mark in wanted]
        read, rest = self._leave_partials(node, kept, direction, values)
        loaded = dict(zip(wanted, read, strict=True))
        self._leave_rest(node, rest, rewriter(lambda term: loaded.get(term, term))(share))

    def _take(self, node: Loop, late: set[Buffer], may_be_partial: bool) -> None:
        if late:
            self._take_centred(node, late, may_be_partial)
            return
        indices = self._indices(node, node.body)
        value = self._in_block(node, node.body, indices)
        if not node.axes:
            self.members[node.output] = Member(node, indices, value)
            return
        kept = tuple(ZERO if axis in node.axes else x for axis, x in enumerate(indices))
        direction = self._direction(node, kept)
        term = where(_INSIDE[direction], value, identity(node.op, value.type))
        total = Expr(direction, value.type, node.op, term)
        if direction == ACROSS and not self._sharers(kept, direction):
            self.members[node.output] = Member(node, kept, total)
        elif direction == ACROSS and not may_be_partial:
            raise UnfitError
        else:
            read, rest = self._leave_partials(node, kept, direction, [total])
            self._leave_rest(node, rest, *read)

    def _unsplittable(self, followers: Sequence[Node]) -> set[Buffer]:
        """A map over whole rows has a kernel anyway, which can reduce them at no cost."""
        elements = math.prod(self.matmul.output.shape)
        needed: set[Buffer] = set()
        for node in reversed(followers):
            is_spread = isinstance(node, Map) and math.prod(node.space) >= elements
            if is_spread or not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
        return needed
