"""Writes the epilogue of the TMA loop, which works on a warpgroup's sums in registers.

It takes them in pieces of 64 rows and up to 64 columns. Either they stay as the MMAs leave them,
and 16-bit results go out through TMA. Or each warp first puts its sums in rows, through shared
memory, so that a thread has four neighbours to load and store at once.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...grammar.kernels.program import ONCHIP, REGISTERS
from ...ptx_kernels.launching import round_up
from ...ptx_kernels.loops import hopper
from ...ptx_kernels.loops.layouts import RegisterLayout, accumulators, in_rows
from ...ptx_kernels.loops.staged import CHUNK, LINE
from ..fusion.regions import Export
from ..fusion.register_epilogues import ACROSS, DOWN
from ..fusion.work import Access, loads
from ..graph.buffers import Buffer, placed_at
from ..graph.expressions import TRUE, Expr, apply, as_index, below, value_of
from ..graph.indices import ZERO, Index, Variable, dense_strides, linearize
from ..graph.terms import replacing, substitution, walk
from ..graph.types import BF16, F16, F32, S32, U8, Type
from ..scheduling.matmuls import TmaMatmul
from ..scheduling.tilings import GROUP, ROWS
from ..scheduling.tma_operands import Tensor, matrices_at
from ..scheduling.vectors import aligned
from .frames import Frame
from .rings import swizzled
from .statements import Statements
from .tile_order import Tile

_WIDEST = 64  # the columns of a piece
_BOX_BYTES = 16 * LINE  # of a warp's part of a piece, in 16 bits
_PADDING = 8  # It keeps the rows that a warp writes at once in different banks.
_MOST_COLUMN_LOADS = 2
_EXCHANGE = 3  # Warpgroup g has the named barrier of this number plus g.
_EXCHANGE_BYTES = 2 * 4 * _WIDEST * 8  # of a warpgroup: twice a row of numbers from each warp


class _Piece(NamedTuple):
    block: int
    left: int
    width: int


class EpilogueWriter:
    def __init__(
        self, frame: Frame, region: TmaMatmul, sums: Buffer, thread: Variable, group: Variable
    ) -> None:
        self._frame, self._sums, self._group = frame, sums, group
        self._tiles, self._space, self._exports = region.tiles, region.tiles.space, region.exports
        self._thread = thread.index % GROUP
        terms = walk(*(export.body for export in self._exports))
        self._reduces_down = any(term.op == DOWN for term in terms)
        self._in_rows = self._reduces_down or self._gains_in_rows()
        self._boxed = [x for x in self._exports if self._leaves_in_boxes(x) and not self._in_rows]
        width = self._space.column.size
        self._width = math.gcd(width, _WIDEST) if self._in_rows else _WIDEST
        self._warps = 4 * self._tiles.consumers
        self._boxes = 1  # through which each warp's results leave

    def _in_matrix(self, term: Any) -> Any:
        """In a matrix's own rows and columns, none of which lies beyond its edge."""
        space, (line, column) = self._space, self._matrix_variables
        places = {space.top: ZERO, space.row: line.index}
        return substitution(places | {space.left: ZERO, space.column: column.index})(term)

    @property
    def _matrix_variables(self) -> tuple[Variable, Variable]:
        return Variable("line", self._tiles.gemm.rows), Variable("k", self._tiles.gemm.columns)

    def _as_matrices(self, access: Access) -> Tensor | None:
        offset = self._in_matrix(access.offset)
        tensor = matrices_at(access.buffer, offset, *self._matrix_variables)
        is_whole = offset.variables.issuperset(self._matrix_variables)
        return tensor if tensor and tensor.along_k and is_whole else None

    def _leaves_in_boxes(self, export: Export) -> bool:
        """Whether it is a 16-bit result whose rows are runs in memory."""
        space, is_narrow = self._space, export.output.type in (F16, BF16)
        is_whole = space.row in export.place.variables and export.place.step(space.column) == 1
        return is_narrow and is_whole and space.column.size >= _WIDEST

    def _by_tma(self, export: Export) -> Tensor | None:
        """TMA clips a box at the matrix's edges, so the result must end there too."""
        if not self._leaves_in_boxes(export) or self._in_matrix(export.guard) is not TRUE:
            return None
        return self._as_matrices(Access(export.output, export.place))

    def _gains_in_rows(self) -> bool:
        """As the MMAs leave them, a thread's narrow elements would move four bytes at a time."""
        space = self._space
        read = [
            access
            for access in loads(*(export.body for export in self._exports))
            if not access.buffer.is_on_chip and space.column in access.offset.variables
        ]
        whole = [x for x in self._exports if {space.row, space.column} <= x.place.variables]
        if self._tiles.tiling.alternates and all(map(self._by_tma, whole)):
            return False  # Ping-pong hides a slow epilogue, and gains more from TMA's stores.
        written = {export: Access(export.output, export.place) for export in whole}
        by_threads = read + [x for export, x in written.items() if not self._by_tma(export)]
        moved = [access for access in by_threads if space.row in access.offset.variables]
        if len(read) <= _MOST_COLUMN_LOADS and all(buffer.type.size > 2 for buffer, _ in moved):
            return False
        lane, rest = Variable("lane", 4), Variable("rest", space.column.size // 4)
        placed = substitution({space.column: rest.index * 4 + lane.index})
        return all(
            buffer.memory.aligned and aligned(buffer.located(placed(offset))[0], lane, ZERO)
            for buffer, offset in (*moved, *written.values())
        )

    # Shared memory

    @property
    def _rows_at_once(self) -> int:
        """That a warp puts in rows."""
        return 8 if self._width == _WIDEST else 16

    @property
    def _warp_bytes(self) -> int:
        if self._in_rows:
            return self._rows_at_once * (self._width + _PADDING) * F32.size
        return self._boxes * _BOX_BYTES if self._boxed else 0

    @property
    def least_bytes(self) -> int:
        exchanged = self._tiles.consumers * _EXCHANGE_BYTES if self._reduces_down else 0
        return self._warps * self._warp_bytes + exchanged

    def place(self, start: int, room: int) -> int:
        """Takes shared memory from `start` on, and more if there is room. Returns its end."""
        self._boxes = 2 if start + 2 * self.least_bytes <= room else 1
        size, type = self._warps * self._warp_bytes, F32 if self._in_rows else U8
        if size:
            self._scratch = self._frame.declare("leaving", type, size // type.size, ONCHIP, start)
        self._start, self._exchange_start = start, start + size
        return round_up(start + self.least_bytes, CHUNK)

    def _exchange(self, type: Type) -> Buffer:
        size = self._tiles.consumers * _EXCHANGE_BYTES // type.size
        name = f"exchanged{type.name}"
        return self._frame.declare(name, type, size, ONCHIP, self._exchange_start)

    # The pieces

    def _layout(self, width: int) -> RegisterLayout:
        return in_rows(width) if self._in_rows else accumulators(width)

    def _variables(self, width: int) -> list[Variable]:
        """For the digits of a register's number in a piece, with the fastest first."""
        names = "I6", "I5", "I4" if width == self._width else "I3", "I7"
        sizes = (digit.size for digit in self._layout(width).registers)
        return [Variable(name, size) for name, size in zip(names, sizes, strict=False)]

    def _number(self, width: int) -> Index:
        variables = self._variables(width)[::-1]
        strides = dense_strides([variable.size for variable in variables])
        return linearize([variable.index for variable in variables], strides)

    def _first_sum(self, piece: _Piece, matmul: int = 0) -> int:
        width = self._space.column.size
        return ((matmul * self._tiles.blocks + piece.block) * width + piece.left) // 2

    def _pieces(self) -> Iterator[_Piece]:
        width = self._space.column.size
        for left in range(0, width, self._width):
            for block in range(self._tiles.blocks):
                yield _Piece(block, left, min(self._width, width - left))

    def _put_in_rows(self, out: Statements, warp: Index) -> None:
        width, rows = self._width, self._rows_at_once
        pitch, lane, rounds = width + _PADDING, self._thread % 32, 16 // rows
        start = warp * (rows * pitch)
        pair, half, eighth = (
            Variable("I6", 2),
            Variable("I5", 2 // rounds),
            Variable("I4", width // 8),
        )
        four, line = Variable("I6", 4), Variable("I5", width // 8 // rounds)
        moved = self._frame.declare("moved", F32, self._sums.storage_size, REGISTERS)
        for first in range(0, moved.storage_size, width // 2):
            for round in range(rounds):
                number = eighth.index * 4 + (half.index + round) * 2 + pair.index
                row, column = accumulators(width).place(lane, number)
                writing = Statements.over(self._frame, eighth, half, pair)
                value = self._sums.load(number + first)
                offset = start + row % rows * pitch + column
                writing.put(self._scratch, offset, value, TRUE, frozenset(writing.tile))
                number = (line.index + round * line.size) * 4 + four.index
                row, column = in_rows(width).place(lane, number)
                reading = Statements.over(self._frame, line, four)
                value = self._scratch.load(start + row % rows * pitch + column)
                reading.put(moved, number + first, value, TRUE, frozenset(reading.tile))
                for part in (writing, reading):
                    out.use(hopper.SyncWarp())
                    out.extend(part)
        self._values = moved

    def _shuffled(self, op: str, value: Expr, width: int, direction: str) -> Expr:
        """Combines the values of the lanes that share a row, or a column."""
        distance = 1
        for digit in self._layout(width).threads[:-1]:
            if digit.across if direction == ACROSS else digit.down:
                for bit in range(digit.size.bit_length() - 1):
                    value = apply(op, value, _from_lane(value, distance << bit))
            distance *= digit.size
        return value

    def _across_warps(self, op: str, value: Expr, column: Index) -> Expr:
        """The two halves of the exchange take turns, so that one barrier is enough."""
        out, array = self._out, self._exchange(value.type)
        pitch = _EXCHANGE_BYTES // 8 // value.type.size
        start = (self._group.index * 2 + self._exchanges % 2) * 4 * pitch + column
        self._exchanges += 1
        is_first_row = below(self._thread % 32, self._width // 4)
        varies = frozenset(self._variables(self._width)[:1])
        out.put(array, start + self._thread // 32 * pitch, value, is_first_row, varies)
        out.use(hopper.Sync(GROUP), self._group.index + _EXCHANGE)
        reading = [
            out.loaded(array, out.element(array, start + n * pitch, TRUE), TRUE) for n in range(4)
        ]
        parts = [out.named(part, value.type) for part in reading]
        return apply(op, apply(op, *parts[:2]), apply(op, *parts[2:]))

    def _reduced(self, term: Expr, piece: _Piece) -> Expr:
        """A reduction's result for a piece's rows, or for its columns."""
        direction, (op, operand) = term.op, term.arguments
        if op == "add" and operand.number is not None:
            count = self._space.column.size if direction == ACROSS else self._space.row.size
            return operand * count
        key = term, piece.block if direction == ACROSS else piece.left
        if key not in self._totals:
            parts = []
            for other in self._pieces():
                if (other.block if direction == ACROSS else other.left) == key[1]:
                    digits = self._layout(other.width).registers
                    own = zip(self._variables(other.width), digits, strict=True)
                    over = {
                        x
                        for x, digit in own
                        if (digit.across if direction == ACROSS else digit.down)
                    }
                    over = frozenset(x for x in over if x.size > 1)
                    parts.append(self._out.folded(op, self._in_piece(operand, other), over))
            total = functools.reduce(functools.partial(apply, op), parts)
            total = self._shuffled(op, total, piece.width, direction)
            if direction == DOWN:
                _, column = self._layout(piece.width).place(self._thread, self._number(piece.width))
                total = self._across_warps(op, total, column)
            self._totals[key] = self._out.named(
                self._out.in_register(self._out.value(total), total.type), total.type
            )
        return self._totals[key]

    def _placing(self, piece: _Piece) -> Any:
        row, column = self._layout(piece.width).place(self._thread, self._number(piece.width))
        own = {self._space.row: row + piece.block * ROWS, self._space.column: column + piece.left}
        return substitution(self._corner | own)

    def _in_piece(self, value: Expr, piece: _Piece) -> Expr:
        """A value of the epilogue's, for a thread's elements of a piece."""
        outermost = walk(value, skips=lambda term: term.op in (ACROSS, DOWN))
        children = (child for term in outermost for child in term.children)
        reductions = dict.fromkeys(x for x in (value, *children) if x.op in (ACROSS, DOWN))
        known: dict[Any, Any] = {term: self._reduced(term, piece) for term in reductions}
        for term in outermost:
            if term.op == "load" and term.arguments[0].is_on_chip:
                first = self._first_sum(piece, term.arguments[1].constant)
                known[term] = self._values.load(self._number(piece.width) + first)
        return self._placing(piece)(replacing(known)(value))

    def _store_box(self, export: Export, piece: _Piece, warp: Index) -> None:
        out, frame, tensor = self._out, self._frame, self._by_tma(export)
        value = self._in_piece(export.body, piece)
        value = (value.arguments[0] if value.op == "cast" else value).to(F32)  # Packing rounds it.
        variables = frozenset(x for x in self._variables(piece.width) if x.size > 1)
        out.put(self._leaving, self._number(piece.width), value, TRUE, variables)
        are_groups = all(map(self._by_tma, self._boxed))  # Then each box has a group of its own.
        out.use(hopper.TmaWait((self._boxes - 1) * are_groups))
        pair = Variable("I6", self._pairs.storage_size)
        packing = Statements.over(frame, pair)
        halves = (self._leaving.load(pair.index * 2 + n) for n in (1, 0))
        word = Expr(f"F2FP.{export.output.type.name}", F32, *halves)
        packing.put(self._pairs, pair.index, word, TRUE, frozenset([pair]))
        out.extend(packing)
        box = (warp * self._boxes + self._stores % self._boxes) * _BOX_BYTES
        self._stores += 1
        lane = self._thread % 32
        for step in range(4):
            offset = swizzled(lane % 16 * LINE + (lane // 16 + 2 * step) * CHUNK)
            out.use(hopper.MoveMatrices("pairs", 4 * step, True), (self._scratch, box + offset))
        out.use(hopper.SyncWarp(for_async=bool(tensor)))
        if tensor:
            top = warp % 4 * 16 + piece.block * ROWS
            name = frame.add_map(tensor.buffer, tensor.tensor_map(16))
            out.use(
                hopper.TmaStore(name), (self._scratch, box), *self._box(tensor, top, piece.left)
            )
        else:
            self._copy_box(export, piece, warp, box)

    def _box(self, tensor: Tensor, top: Index, left: int) -> list[Index]:
        """The coordinates of a box that starts at a place in the warpgroup's part."""
        space, corner = self._space, self._corner
        row = corner[space.top] * space.row.size + top
        column = corner[space.left] * space.column.size + left
        outer = [placed_at(x.coordinate, corner, corner.values()) for x in tensor.axes[:-2]]
        return [column, row, *outer[::-1]]

    def _copy_box(self, export: Export, piece: _Piece, warp: Index, box: Index) -> None:
        """For rows that start anywhere. Neighbouring lanes store neighbouring elements."""
        type, space = export.output.type, self._space
        size = self._scratch.storage_size // type.size
        halves = self._frame.declare(f"left{type.name}", type, size, ONCHIP, self._start)
        row, half = Variable("I5", 16), Variable("I6", 2)
        column = half.index * 32 + self._thread % 32
        top = warp % 4 * 16 + piece.block * ROWS
        own = {space.row: top + row.index, space.column: column + piece.left}
        placing = substitution(self._corner | own)
        value = halves.load((box + swizzled(row.index * LINE + column * type.size)) // type.size)
        copying = Statements.over(self._frame, row, half)
        place, guard = placing(export.place), placing(export.guard)
        copying.put(export.output, place, value, guard, frozenset(copying.tile))
        self._out.extend(copying)

    def _store(self, export: Export, piece: _Piece, direction: str) -> None:
        """Of the threads that hold one result of a reduction, the first stores it."""
        placing = self._placing(piece)
        row, column = self._layout(piece.width).place(self._thread, ZERO)
        guard = (
            placing(export.guard)
            & {ACROSS: below(column, 1), DOWN: below(row, 1), "": TRUE}[direction]
        )
        place, value = placing(export.place), self._in_piece(export.body, piece)
        varies = frozenset(self._out.tile) & place.variables
        self._out.put(export.output, place, value, guard, varies)

    def _direction(self, export: Export) -> str:
        """That of the reductions that it stores, if it does not store each element."""
        variables = export.place.variables
        if self._space.column not in variables:
            return ACROSS
        return "" if self._space.row in variables else DOWN

    def prefetch(self, out: Statements, tile: Tile) -> None:
        """Comes before a tile's MMAs, and brings what its epilogue will load into the L2 cache."""
        space, tiles = self._space, self._tiles
        top = tile.top * tiles.sharing + (0 if tiles.tiling.alternates else self._group.index)
        self._corner = {space.matrix: tile.matrix, space.phase: tile.phase, space.part: tile.part}
        self._corner |= {space.top: top, space.left: tile.left}
        read = loads(*(export.body for export in self._exports))
        for tensor in filter(None, map(self._as_matrices, read)):
            name = self._frame.add_map(tensor.buffer, tensor.tensor_map(space.row.size))
            for left in range(0, space.column.size, LINE // tensor.buffer.type.size):
                box = self._box(tensor, ZERO, left)
                out.use(hopper.Prefetch(name), *box, when=below(self._thread, 1))

    def write(self, out: Statements) -> None:
        frame = self._frame
        # The shuffle tells ptxas that the lanes agree on it.
        warp = Expr("SHFL.IDX", S32, value_of(self._thread // 32), value_of(0))
        warp = self._group.index * 4 + out.held(as_index(warp, 4))
        self._values, self._totals, self._exchanges, self._stores = self._sums, {}, 0, 0
        if self._in_rows:
            self._put_in_rows(out, warp)
        if self._boxed:
            self._leaving = frame.declare("results", F32, _WIDEST // 2, REGISTERS)
            self._pairs = frame.declare("pairs", F32, _WIDEST // 4, REGISTERS)
        pieces = list(self._pieces())
        variables = {x: None for piece in pieces for x in self._variables(piece.width)}
        self._out = Statements.over(
            frame, *sorted(variables, key=lambda x: (x.name != "I7", x.name))
        )
        for piece in pieces:
            for export in self._exports:
                direction = self._direction(export)
                if export in self._boxed and piece.width == _WIDEST:
                    self._store_box(export, piece, warp)
                elif not direction:
                    self._store(export, piece, direction)
            for export in self._exports:
                is_last = {
                    ACROSS: piece.left == pieces[-1].left,
                    DOWN: piece.block == pieces[-1].block,
                }
                if is_last.get(direction := self._direction(export)):
                    self._store(export, piece, direction)
        if self._exchanges % 2:  # The next tile starts with the half that this one ended with.
            self._out.use(hopper.Sync(GROUP), self._group.index + _EXCHANGE)
        if self._stores % self._boxes:  # So it does with the box.
            out.use(hopper.TmaWait(0))
        out.extend(self._out)

    def finish(self, out: Statements) -> None:
        """Shared memory must outlive the stores that read it."""
        if self._boxed:
            out.use(hopper.TmaWait(0))


def _from_lane(value: Expr, distance: int) -> Expr:
    """The value of the lane whose number differs in these bits."""
    if value.type.bits <= 32:
        return Expr("SHFL.BFLY", value.type, value, value_of(distance))
    bits = value.reinterpreted() if value.type.is_float else value
    low, high = (_from_lane(x.to(S32), distance).to(bits.type) for x in (bits, bits >> 32))
    joined = high << 32 | low & 0xFFFFFFFF
    return joined.reinterpreted() if value.type.is_float else joined
