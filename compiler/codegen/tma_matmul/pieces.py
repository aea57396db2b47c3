"""A warpgroup's part of a tile, in pieces of 64 rows and up to 64 columns, and its reductions."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ....grammar.kernels.program import ONCHIP
from ....ptx_kernels.loops import hopper
from ....ptx_kernels.loops.layouts import Digit, RegisterLayout
from ...fusion.epilogues.in_registers import ACROSS, DOWN
from ...graph.buffers import Buffer
from ...graph.centred import KINDS
from ...graph.expressions import TRUE, Expr, apply, below, value_of
from ...graph.indices import Index, Variable, number_of, opaque
from ...graph.padding import ROW_GRANULE
from ...graph.terms import replacing, substitution, walk
from ...graph.types import S32
from ...scheduling.tiling.gemms import Tiles
from ...scheduling.tiling.tilings import GROUP, ROWS
from ..frames import Frame
from ..statements import Statements

WIDEST = 64  # the columns of a piece
EXCHANGE_BYTES = 2 * 4 * WIDEST * 8  # of a warpgroup: twice a row of numbers from each warp
_EXCHANGE = 3  # Warpgroup g has the named barrier of this number plus g.


class Piece(NamedTuple):
    block: int
    left: int
    width: int


class Holder(NamedTuple):
    """Who holds a part of a tile, and where that part lies."""

    thread: Index  # in the warpgroup
    group: Index
    warp: Index  # in the block
    corner: Mapping[Variable, Index]  # the coordinates of the `TileSpace` that all threads share


def _moves(digit: Digit, direction: str) -> bool:
    return bool(digit.across if direction == ACROSS else digit.down)


def _from_lane(value: Expr, distance: int) -> Expr:
    """The value of the lane whose number differs in these bits."""
    if value.type.bits <= 32:
        return Expr("SHFL.BFLY", value.type, value, value_of(distance))
    bits = value.reinterpreted() if value.type.is_float else value
    low, high = (_from_lane(x.to(S32), distance).to(bits.type) for x in (bits, bits >> 32))
    joined = high << 32 | low & 0xFFFFFFFF
    return joined.reinterpreted() if value.type.is_float else joined


class Pieces:
    """`sums` lie in the `layout` of each piece's width. Statements go to `out`."""

    def __init__(
        self,
        frame: Frame,
        tiles: Tiles,
        holder: Holder,
        sums: Buffer,
        layout: Callable[[int], RegisterLayout],
        width: int,
        exchange_start: int,
        given: Callable[["Pieces", Any, Piece], Expr | None],
    ) -> None:
        self._tiles, self._space, self._holder = tiles, tiles.space, holder
        self._sums, self._layout, self._width = sums, layout, width
        self._exchange_start, self._exchanges = exchange_start, 0
        self._given = given  # It has some of the epilogue's loads in registers.
        self._totals: dict[tuple[Expr, int], Expr] = {}
        columns = self._space.column.size
        self.all = [
            Piece(block, left, min(width, columns - left))
            for left in range(0, columns, width)
            for block in range(tiles.blocks)
        ]
        variables = {variable for piece in self.all for variable in self.variables(piece)}
        self.out = Statements.over(frame, *sorted(variables, key=str))

    def _digits(self, piece: Piece) -> dict[Variable, Digit]:
        """Of a register's number, with the fastest first."""
        names = "I6", "I5", "I4" if piece.width == self._width else "I3"
        digits = zip(names, self._layout(piece.width).registers, strict=False)
        return {Variable(name, digit.size): digit for name, digit in digits if digit.size > 1}

    def variables(self, piece: Piece) -> frozenset[Variable]:
        return frozenset(self._digits(piece))

    def register(self, piece: Piece) -> Index:
        return number_of(*reversed(self._digits(piece)))

    def place(self, piece: Piece, register: Index) -> tuple[Index, Index]:
        """A row and a column within the piece."""
        return self._layout(piece.width).place(self._holder.thread, register)

    def placing(self, piece: Piece) -> Callable[[Any], Any]:
        """It puts a term of the epilogue's at a thread's elements of the piece."""
        row, column = self.place(piece, self.register(piece))
        return self.placing_at(row + piece.block * ROWS, column + piece.left)

    def placing_at(self, row: Index, column: Index) -> Callable[[Any], Any]:
        """It puts a term at a place in the warpgroup's part of the tile."""
        space, corner = self._space, self._holder.corner
        own = {**corner, space.row: row, space.column: column}
        plainly = substitution(own)
        if not self.out.frame.is_padded:
            return plainly
        # A row's digits are joined again first, so that no division sees the tile's size.
        line = Variable("line", space.top.size * space.row.size)
        joined = substitution(
            {space.top: line.index // space.row.size, space.row: line.index % space.row.size}
        )
        at = opaque(corner[space.top] * space.row.size + row, line.size, ROW_GRANULE)
        opaquely = substitution({**own, line: at})
        return lambda term: opaquely(joined(term)) if space.row in term.variables else plainly(term)

    def value(self, value: Expr, piece: Piece) -> Expr:
        """As `placing`. It also finds the sums in their registers, and computes the reductions."""
        outermost = walk(value, skips=lambda term: term.op in (ACROSS, DOWN))
        reached = value, *(child for term in outermost for child in term.children)
        known: dict[Any, Any] = {}
        for term in reached:
            if term.op in (ACROSS, DOWN):
                known[term] = self._reduced(term, piece)
            elif term.op == "load" and term.arguments[0].is_on_chip:
                block = term.arguments[1].constant * self._tiles.blocks + piece.block
                first = (block * self._space.column.size + piece.left) // 2
                known[term] = self._sums.load(self.register(piece) + first)
            elif (given := self._given(self, term, piece)) is not None:
                known[term] = given
        return self.placing(piece)(replacing(known)(value))

    def _reduced(self, term: Expr, piece: Piece) -> Expr:
        """A reduction's result for a piece's rows, or for its columns."""
        direction, (op, operand) = term.op, term.arguments
        if operand.op == "centred":  # Then a square and its sum become one FMA.
            operand = KINDS[operand.arguments[0]].term(*operand.arguments[1:])
        if op == "add" and operand.number is not None:
            return operand * (self._space.column if direction == ACROSS else self._space.row).size

        def line(piece: Piece) -> int:
            return piece.block if direction == ACROSS else piece.left

        if (key := (term, line(piece))) not in self._totals:
            parts = []
            for other in filter(lambda other: line(other) == line(piece), self.all):
                over = (x for x, digit in self._digits(other).items() if _moves(digit, direction))
                parts.append(self.out.folded(op, self.value(operand, other), frozenset(over)))
            total = functools.reduce(functools.partial(apply, op), parts)
            total = self._across_lanes(op, total, piece, direction)
            total = self._across_warps(op, total, piece) if direction == DOWN else total
            register = self.out.in_register(self.out.value(total), total.type)
            self._totals[key] = self.out.named(register, total.type)
        return self._totals[key]

    def _across_lanes(self, op: str, value: Expr, piece: Piece, direction: str) -> Expr:
        distance = 1
        for digit in self._layout(piece.width).threads[:-1]:
            for bit in range(digit.size.bit_length() - 1) if _moves(digit, direction) else ():
                value = apply(op, value, _from_lane(value, distance << bit))
            distance *= digit.size
        return value

    def _across_warps(self, op: str, value: Expr, piece: Piece) -> Expr:
        """The two halves of the exchange take turns, so that one barrier is enough."""
        out, type, (thread, group, *_) = self.out, value.type, self._holder
        size = self._tiles.consumers * EXCHANGE_BYTES // type.size
        array = out.frame.declare(f"exchanged{type.name}", type, size, ONCHIP, self._exchange_start)
        pitch = EXCHANGE_BYTES // 8 // type.size
        _, column = self.place(piece, self.register(piece))
        start = (group * 2 + self._exchanges % 2) * 4 * pitch + column
        self._exchanges += 1
        is_first_row = below(thread % 32, piece.width // 4)
        varies = self.variables(piece) & column.variables
        out.put(array, start + thread // 32 * pitch, value, is_first_row, varies)
        out.use(hopper.Sync(GROUP), group + _EXCHANGE)
        elements = (out.element(array, start + warp * pitch, TRUE) for warp in range(4))
        parts = [out.named(out.loaded(array, element, TRUE), type) for element in elements]
        return apply(op, apply(op, *parts[:2]), apply(op, *parts[2:]))

    def finish(self) -> Statements:
        if self._exchanges % 2:  # The next tile starts with the half that this one ended with.
            self.out.use(hopper.Sync(GROUP), self._holder.group + _EXCHANGE)
        return self.out
