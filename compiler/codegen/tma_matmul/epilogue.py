"""Writes the epilogue of the TMA loop, which works on a warpgroup's sums in registers.

Either they stay as the MMAs leave them, and 16-bit results go out in boxes. Or each warp first puts
its sums in rows, through shared memory, so that a thread has four neighbours to load and store.
"""

import math

from ....grammar.kernels.program import ONCHIP, REGISTERS
from ....ptx_kernels.launching import round_up
from ....ptx_kernels.loops import hopper
from ....ptx_kernels.loops.layouts import accumulators, in_rows
from ....ptx_kernels.loops.staged import CHUNK
from ...fusion.epilogues.in_registers import ACROSS, DOWN
from ...fusion.regions import Export
from ...fusion.work import Access, loads
from ...graph.buffers import Buffer
from ...graph.expressions import TRUE, as_index, below, value_of
from ...graph.indices import ZERO, Index, Variable
from ...graph.terms import substitution, walk
from ...graph.types import F32
from ...scheduling.matmuls.regions import TmaMatmul
from ...scheduling.vectors import aligned
from ..rings import Ring, of_first_lane
from ..statements import Statements
from .boxes import BOX_BYTES, Boxes, leaves_in_boxes, prefetch, stored_by_tma
from .inputs import InputReader, RingInputs
from .order import Tile
from .pieces import EXCHANGE_BYTES, WIDEST, Holder, Piece, Pieces

_PADDING = 8  # It keeps the rows that a warp writes at once in different banks.
_MOST_COLUMN_LOADS = 2


class EpilogueWriter:
    def __init__(self, region: TmaMatmul, sums: Buffer, stage_bytes: int, room: int) -> None:
        """`room` is the shared memory for its own use and the ring's stages."""
        self._tiles, self._space, self._exports = region.tiles, region.tiles.space, region.exports
        self._sums = sums
        bodies = [export.body for export in self._exports]
        self._loads = [access for access in loads(*bodies) if not access.buffer.is_on_chip]
        self._reduces_down = any(term.op == DOWN for term in walk(*bodies))
        self._boxes, self._start = 1, 0
        # In ping-pong, the stages that an epilogue held would stop the other warpgroup.
        self._plan(
            RingInputs(self._tiles, () if region.tiling.alternates else self._loads, stage_bytes)
        )
        if self.inputs.stages >= (room - self.shared_bytes) // stage_bytes:
            self._plan(RingInputs(self._tiles, (), stage_bytes))

    def _plan(self, inputs: RingInputs) -> None:
        self.inputs = inputs
        self._in_rows = self._reduces_down or self._gains_in_rows()
        boxed = (export for export in self._exports if leaves_in_boxes(self._tiles, export))
        self._boxed = [] if self._in_rows else list(boxed)
        self._width = math.gcd(self._space.column.size, WIDEST) if self._in_rows else WIDEST

    def _direction(self, export: Export) -> str:
        """That of the reductions that it stores, if it does not store each element."""
        variables = export.place.variables
        if self._space.column not in variables:
            return ACROSS
        return "" if self._space.row in variables else DOWN

    def _gains_in_rows(self) -> bool:
        """As the MMAs leave them, a thread's narrow elements would move four bytes at a time."""
        space, tiles = self._space, self._tiles
        read = [access for access in self._loads if space.column in access.offset.variables]
        read = [access for access in read if access not in self.inputs.tensors]
        written = {x: Access(x.output, x.place) for x in self._exports if not self._direction(x)}
        by_threads = [x for export, x in written.items() if not stored_by_tma(tiles, export)]
        if tiles.tiling.alternates and not by_threads:
            return False  # Ping-pong hides a slow epilogue, and gains more from TMA's stores.
        moved = [access for access in read + by_threads if space.row in access.offset.variables]
        if len(read) <= _MOST_COLUMN_LOADS and all(buffer.type.size > 2 for buffer, _ in moved):
            return False
        lane, rest = Variable("lane", 4), Variable("rest", space.column.size // 4)
        placed = substitution({space.column: rest.index * 4 + lane.index})
        return all(
            buffer.memory.aligned and aligned(buffer.located(placed(offset))[0], lane, ZERO)
            for buffer, offset in (*moved, *written.values())
        )

    @property
    def _rows_at_once(self) -> int:
        """That a warp puts in rows."""
        return 8 if self._width == WIDEST else 16

    @property
    def _warps_bytes(self) -> int:
        each = self._boxes * BOX_BYTES if self._boxed else 0
        if self._in_rows:
            each = self._rows_at_once * (self._width + _PADDING) * F32.size
        return 4 * self._tiles.consumers * each

    @property
    def shared_bytes(self) -> int:
        exchanged = self._tiles.consumers * EXCHANGE_BYTES if self._reduces_down else 0
        return round_up(self._warps_bytes + exchanged, CHUNK)

    def place(self, start: int, room: int) -> int:
        """Takes shared memory from `start` on, and more if there is room. Returns its end."""
        is_all_tma = all(stored_by_tma(self._tiles, export) for export in self._boxed)
        self._boxes = 2 if is_all_tma and start + 2 * self.shared_bytes <= room else 1
        self._start = start
        return start + self.shared_bytes

    def corner(self, tile: Tile, group: Index) -> dict[Variable, Index]:
        """Of a warpgroup's part of the tile."""
        space, tiles = self._space, self._tiles
        top = tile.top * tiles.sharing + (0 if tiles.tiling.alternates else group)
        corner = {space.matrix: tile.matrix, space.phase: tile.phase, space.part: tile.part}
        return corner | {space.top: top, space.left: tile.left}

    def begin(self, out: Statements, tile: Tile, thread: Index, group: Index) -> Holder:
        """Comes before a tile's MMAs. `thread` counts within its warpgroup."""
        corner = self.corner(tile, group)
        warp = of_first_lane(value_of(thread // 32))
        holder = Holder(thread, group, group * 4 + out.held(as_index(warp, 4)), corner)
        direct = [access for access in self._loads if access not in self.inputs.tensors]
        prefetch(out, self._tiles, holder, direct)
        return holder

    def _put_in_rows(self, out: Statements, holder: Holder) -> Buffer:
        frame, width, rows = out.frame, self._width, self._rows_at_once
        pitch, lane, rounds = width + _PADDING, holder.thread % 32, 16 // rows
        scratch = frame.declare("leaving", F32, self._warps_bytes // F32.size, ONCHIP, self._start)
        moved = frame.declare("moved", F32, self._sums.storage_size, REGISTERS)
        eighth, half = Variable("I4", width // 8), Variable("I5", 2 // rounds)
        pair, four = Variable("I6", 2), Variable("I6", 4)
        line = Variable("I5", width // 8 // rounds)

        def offset(row: Index, column: Index) -> Index:
            return (holder.warp * rows + row % rows) * pitch + column

        for first in range(0, moved.storage_size, width // 2):
            for round in range(rounds):
                writing = Statements.over(frame, eighth, half, pair)
                number = eighth.index * 4 + (half.index + round) * 2 + pair.index
                place = offset(*accumulators(width).place(lane, number))
                value = self._sums.load(number + first)
                writing.put(scratch, place, value)
                reading = Statements.over(frame, line, four)
                number = (line.index + round * line.size) * 4 + four.index
                value = scratch.load(offset(*in_rows(width).place(lane, number)))
                reading.put(moved, number + first, value)
                for statements in (writing, reading):
                    out.use(hopper.SyncWarp())
                    out.extend(statements)
        return moved

    def _store(self, pieces: Pieces, export: Export, piece: Piece) -> None:
        """Of the threads that hold one result of a reduction, the first stores it."""
        placing, (row, column) = pieces.placing(piece), pieces.place(piece, ZERO)
        is_first = {ACROSS: below(column, 1), DOWN: below(row, 1), "": TRUE}
        guard = placing(export.guard) & is_first[self._direction(export)]
        place, value = placing(export.place), pieces.value(export.body, piece)
        pieces.out.put(
            export.output, place, value, guard, pieces.variables(piece) & place.variables
        )

    def write(self, out: Statements, holder: Holder, ring: Ring, use: Index) -> None:
        """Its `inputs` are in the ring from this use on."""
        sums, layout = self._sums, accumulators
        if self._in_rows:
            sums, layout = self._put_in_rows(out, holder), in_rows
        exchange = self._start + self._warps_bytes
        given = InputReader(self.inputs, ring, use, holder)
        pieces = Pieces(out.frame, self._tiles, holder, sums, layout, self._width, exchange, given)
        boxes, last = Boxes(pieces, self._tiles, holder, self._start, self._boxes), pieces.all[-1]
        for piece in pieces.all:
            is_due = {"": True, ACROSS: piece.left == last.left, DOWN: piece.block == last.block}
            for export in sorted(self._exports, key=self._direction):
                if export in self._boxed and piece.width == WIDEST:
                    boxes.store(export, piece)
                elif is_due[self._direction(export)]:
                    self._store(pieces, export, piece)
        if boxes.uses % self._boxes:  # A tile starts with the box that the one before ended with.
            out.use(hopper.TmaWait(0))
        out.extend(pieces.finish())

    def finish(self, out: Statements) -> None:
        """Shared memory must outlive the stores that read it."""
        if self._boxed:
            out.use(hopper.TmaWait(0))
