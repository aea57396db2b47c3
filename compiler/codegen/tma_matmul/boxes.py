"""Moves an epilogue's arrays in boxes: it stores 16-bit results, and prefetches what it loads."""

from collections.abc import Iterable
from typing import Any

from ....grammar.kernels.program import ONCHIP, REGISTERS
from ....ptx_kernels.loops import hopper
from ....ptx_kernels.loops.staged import CHUNK, LINE
from ...fusion.regions import Export
from ...fusion.work import Access
from ...graph.buffers import placed_at
from ...graph.expressions import TRUE, Expr, below
from ...graph.indices import ZERO, Index, Variable
from ...graph.terms import substitution
from ...graph.types import BF16, F16, F32, U8
from ...scheduling.tiling.gemms import Tiles
from ...scheduling.tiling.tilings import ROWS
from ...scheduling.tiling.tma_operands import Tensor, matrices_at
from ..rings import swizzled
from ..statements import Statements
from .pieces import WIDEST, Holder, Piece, Pieces

BOX_BYTES = 16 * LINE  # of a warp's part of a piece, in 16 bits


def _matrix_variables(tiles: Tiles) -> tuple[Variable, Variable]:
    return Variable("line", tiles.gemm.rows), Variable("k", tiles.gemm.columns)


def _in_matrix(tiles: Tiles, term: Any) -> Any:
    """In a matrix's own rows and columns, none of which lies beyond its edge."""
    space, (line, column) = tiles.space, _matrix_variables(tiles)
    places = {space.top: ZERO, space.row: line.index, space.left: ZERO, space.column: column.index}
    return substitution(places)(term)


def _as_matrices(tiles: Tiles, access: Access) -> Tensor | None:
    offset, variables = _in_matrix(tiles, access.offset), _matrix_variables(tiles)
    tensor = matrices_at(access.buffer, offset, *variables)
    return tensor if tensor and tensor.along_k and offset.variables >= {*variables} else None


def leaves_in_boxes(tiles: Tiles, export: Export) -> bool:
    """Whether it is a 16-bit result whose rows are runs in memory."""
    space, is_narrow = tiles.space, export.output.type in (F16, BF16)
    is_whole = space.row in export.place.variables and export.place.step(space.column) == 1
    return is_narrow and is_whole and space.column.size >= WIDEST


def stored_by_tma(tiles: Tiles, export: Export) -> Tensor | None:
    """TMA clips a box at the matrix's edges, so the result must end there too."""
    if not leaves_in_boxes(tiles, export) or _in_matrix(tiles, export.guard) is not TRUE:
        return None
    return _as_matrices(tiles, Access(export.output, export.place))


def _coordinates(
    tiles: Tiles, holder: Holder, tensor: Tensor, top: Index, left: int
) -> list[Index]:
    """Of a box that starts at a place in the warpgroup's part."""
    space, corner = tiles.space, holder.corner
    row = corner[space.top] * space.row.size + top
    column = corner[space.left] * space.column.size + left
    outer = [placed_at(axis.coordinate, corner, corner.values()) for axis in tensor.axes[:-2]]
    return [column, row, *outer[::-1]]


def prefetch(out: Statements, tiles: Tiles, holder: Holder, accesses: Iterable[Access]) -> None:
    """Brings the warpgroup's part of each array that is a matrix into the L2 cache."""
    for tensor in filter(None, (_as_matrices(tiles, access) for access in accesses)):
        name = out.frame.add_map(tensor.buffer, tensor.tensor_map(tiles.space.row.size))
        for left in range(0, tiles.space.column.size, LINE // tensor.buffer.type.size):
            box = _coordinates(tiles, holder, tensor, ZERO, left)
            out.use(hopper.Prefetch(name), *box, when=below(holder.thread, 1))


class Boxes:
    """Each warp has `count` boxes in shared memory, from `start` on, and uses them in turn."""

    def __init__(
        self, pieces: Pieces, tiles: Tiles, holder: Holder, start: int, count: int
    ) -> None:
        self._pieces, self._out, self._tiles, self._holder = pieces, pieces.out, tiles, holder
        self._start, self._count, self.uses = start, count, 0
        self._size = 4 * tiles.consumers * count * BOX_BYTES

    def _pack(self, export: Export, piece: Piece) -> None:
        """Leaves the results in the registers "pairs"."""
        out, pieces = self._out, self._pieces
        results = out.frame.declare("results", F32, WIDEST // 2, REGISTERS)
        pairs = out.frame.declare("pairs", F32, WIDEST // 4, REGISTERS)
        value = pieces.value(export.body, piece)
        value = (value.arguments[0] if value.op == "cast" else value).to(F32)  # Packing rounds it.
        out.put(results, pieces.register(piece), value, TRUE, pieces.variables(piece))
        pair = Variable("I6", pairs.storage_size)
        packing = Statements.over(out.frame, pair)
        halves = (results.load(pair.index * 2 + half) for half in (1, 0))
        word = Expr(f"F2FP.{export.output.type.name}", F32, *halves)
        packing.put(pairs, pair.index, word, TRUE, frozenset([pair]))
        out.extend(packing)

    def store(self, export: Export, piece: Piece) -> None:
        out, holder, tensor = self._out, self._holder, stored_by_tma(self._tiles, export)
        boxes = out.frame.declare("leaving", U8, self._size, ONCHIP, self._start)
        box = (holder.warp * self._count + self.uses % self._count) * BOX_BYTES
        self.uses += 1
        self._pack(export, piece)
        out.use(hopper.TmaWait(self._count - 1))
        lane = holder.thread % 32
        for step in range(4):
            offset = swizzled(lane % 16 * LINE + (lane // 16 + 2 * step) * CHUNK)
            out.use(hopper.MoveMatrices("pairs", 4 * step, stores=True), (boxes, box + offset))
        out.use(hopper.SyncWarp(for_async=bool(tensor)))
        top = holder.warp % 4 * 16 + piece.block * ROWS
        if tensor:
            name = out.frame.add_map(tensor.buffer, tensor.tensor_map(16))
            corner = _coordinates(self._tiles, holder, tensor, top, piece.left)
            out.use(hopper.TmaStore(name), (boxes, box), *corner)
        else:
            self._copy(export, box, top, piece.left)

    def _copy(self, export: Export, box: Index, top: Index, left: int) -> None:
        """For rows that start anywhere. Neighbouring lanes store neighbouring elements."""
        frame, type, space = self._out.frame, export.output.type, self._tiles.space
        halves = frame.declare(f"left{type.name}", type, self._size // 2, ONCHIP, self._start)
        row, half = Variable("I5", 16), Variable("I6", 2)
        column = half.index * 32 + self._holder.thread % 32
        own = {space.row: top + row.index, space.column: column + left}
        placing = substitution({**self._holder.corner, **own})
        value = halves.load((box + swizzled(row.index * LINE + column * 2)) // 2)
        copying = Statements.over(frame, row, half)
        place, guard = placing(export.place), placing(export.guard)
        copying.put(export.output, place, value, guard, frozenset(copying.tile))
        self._out.extend(copying)
