"""Moves an epilogue's arrays in boxes: it stores 16-bit results, and prefetches what it loads."""

from collections.abc import Iterable, Mapping
from typing import Any

from ....grammar.kernels.program import ONCHIP, REGISTERS
from ....ptx_kernels.loops import hopper
from ....ptx_kernels.loops.staged import CHUNK, LINE
from ...fusion.regions import Export
from ...fusion.work import Access
from ...graph.buffers import placed_at
from ...graph.expressions import TRUE, below
from ...graph.indices import ZERO, Index, Variable, delinearize, transparent
from ...graph.terms import substitution
from ...graph.types import BF16, F16, F32, U8
from ...scheduling.tiling.gemms import Tiles
from ...scheduling.tiling.tilings import ROWS
from ...scheduling.tiling.tma_operands import Tensor, matrices_at
from ...scheduling.vectors import aligned
from ..rings import swizzled
from ..staging import packed
from ..statements import Statements
from .pieces import WIDEST, Holder, Piece, Pieces

BOX_BYTES = 16 * LINE  # of a warp's part of a piece, in 16 bits


def _matrix_variables(tiles: Tiles) -> tuple[Variable, Variable]:
    return Variable("line", tiles.gemm.rows), Variable("k", tiles.gemm.columns)


def in_matrix(tiles: Tiles, term: Any) -> Any:
    """In a matrix's own rows and columns, none of which lies beyond its edge."""
    space, (line, column) = tiles.space, _matrix_variables(tiles)
    rows = delinearize(line.index, (space.top.size, space.row.size))
    columns = delinearize(column.index, (space.left.size, space.column.size))
    return placed_at(
        transparent(term), (space.top, space.row, space.left, space.column), (*rows, *columns)
    )


def as_matrices(tiles: Tiles, access: Access) -> Tensor | None:
    offset, variables = in_matrix(tiles, access.offset), _matrix_variables(tiles)
    if tiles.space.column.size * access.buffer.type.size % CHUNK:
        return None  # A box must start at a multiple of 16 bytes.
    tensor = matrices_at(access.buffer, offset, *variables)
    return tensor if tensor and tensor.along_k and offset.variables >= {*variables} else None


def _is_turned(tiles: Tiles, export: Export) -> bool:
    """Whether eight of its rows make an aligned vector, as where the channels are first."""
    space, lane = tiles.space, Variable("lane", 8)
    rows = Variable("rest", space.row.size // lane.size).index * lane.size + lane.index
    offset, exists = export.output.located(substitution({space.row: rows})(export.place))
    guard = substitution({space.row: rows})(transparent(export.guard)) & exists
    is_vector = export.output.memory.aligned and aligned(offset, lane, ZERO) is offset
    return is_vector and lane not in guard.variables and space.column in offset.variables


def leaves_in_boxes(tiles: Tiles, export: Export) -> bool:
    """Whether it is a 16-bit result whose rows or columns are runs in memory."""
    space, is_narrow = tiles.space, export.output.type in (F16, BF16)
    if not is_narrow or space.row not in export.place.variables or space.column.size < WIDEST:
        return False
    return export.place.step(space.column) == 1 or _is_turned(tiles, export)


def stored_by_tma(tiles: Tiles, export: Export) -> Tensor | None:
    """TMA clips a box at the matrix's edges, so the result must end there too."""
    if not leaves_in_boxes(tiles, export) or in_matrix(tiles, export.guard) is not TRUE:
        return None
    return as_matrices(tiles, Access(export.output, export.place))


def coordinates(
    tiles: Tiles, corner: Mapping[Variable, Index], tensor: Tensor, top: Index, left: int
) -> list[Index]:
    """Of a box that starts at a place in the warpgroup's part."""
    space = tiles.space
    row = corner[space.top] * space.row.size + top
    column = corner[space.left] * space.column.size + left
    outer = [placed_at(axis.coordinate, corner, corner.values()) for axis in tensor.axes[:-2]]
    return [column, row, *outer[::-1]]


def prefetch(out: Statements, tiles: Tiles, holder: Holder, accesses: Iterable[Access]) -> None:
    """Brings the warpgroup's part of each array that is a matrix into the L2 cache."""
    for tensor in filter(None, (as_matrices(tiles, access) for access in accesses)):
        name = out.frame.add_map(tensor.buffer, tensor.tensor_map(tiles.space.row.size))
        for left in range(0, tiles.space.column.size, LINE // tensor.buffer.type.size):
            box = coordinates(tiles, holder.corner, tensor, ZERO, left)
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
        out.put(results, pieces.register(piece), value, varies=pieces.variables(piece))
        out.extend(packed(out.frame, results, pairs, export.output.type))

    def store(self, export: Export, piece: Piece) -> None:
        out, holder, tensor = self._out, self._holder, stored_by_tma(self._tiles, export)
        boxes = out.frame.declare("leaving", U8, self._size, ONCHIP, self._start)
        box = (holder.warp * self._count + self.uses % self._count) * BOX_BYTES
        self.uses += 1
        self._pack(export, piece)
        out.use(hopper.TmaWait(self._count - 1))
        lane, is_turned = holder.thread % 32, _is_turned(self._tiles, export)
        for step in range(4):
            offset = lane % 16 * LINE + (lane // 16 + 2 * step) * CHUNK
            if is_turned:  # Each column has two chunks.
                offset = ((step * 16 + lane // 16 * 8 + lane % 8) * 2 + lane // 8 % 2) * CHUNK
            move = hopper.MoveMatrices("pairs", 4 * step, stores=True, transposed=is_turned)
            out.use(move, (boxes, box + swizzled(offset)))
        out.use(hopper.SyncWarp(for_async=bool(tensor)))
        top = holder.warp % 4 * 16 + piece.block * ROWS
        if tensor:
            name = out.frame.add_map(tensor.buffer, tensor.tensor_map(16))
            corner = coordinates(self._tiles, holder.corner, tensor, top, piece.left)
            out.use(hopper.TmaStore(name), (boxes, box), *corner)
        else:
            self._copy(export, box, top, piece.left, is_turned)

    def _copy(self, export: Export, box: Index, top: Index, left: int, is_turned: bool) -> None:
        """For what TMA cannot store. Neighbouring lanes store neighbouring elements, or vectors."""
        frame, type = self._out.frame, export.output.type
        halves = frame.declare(f"left{type.name}", type, self._size // 2, ONCHIP, self._start)
        lane = self._holder.thread % 32
        if is_turned:
            outer, inner = Variable("I5", 4), Variable("I6", 8)
            row, column = lane % 2 * 8 + inner.index, outer.index * 16 + lane // 2
            offset = (column * 16 + row) * 2
        else:
            outer, inner = Variable("I5", 16), Variable("I6", 2)
            row, column = outer.index, inner.index * 32 + lane
            offset = row * LINE + column * 2
        placing = self._pieces.placing_at(top + row, column + left)
        value = halves.load((box + swizzled(offset)) // 2)
        copying = Statements.over(frame, outer, inner)
        place, guard = placing(export.place), placing(export.guard)
        copying.put(export.output, place, value, guard)
        self._out.extend(copying)
