"""Writes a matmul's kernel in the persistent loop, with its epilogue on the registers."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...grammar.kernels.program import GRID, ONCHIP, REGISTERS, THREAD, Body
from ...ptx_kernels.loops import Persistent
from ..fusion.regions import Export
from ..fusion.work import Access, loads
from ..graph.buffers import indices_of, variables_of
from ..graph.expressions import TRUE, below
from ..graph.indices import ZERO, Index, Variable, delinearize, dense_strides, linearize
from ..graph.padding import times
from ..graph.terms import rewriter, substitution
from ..graph.types import BF16, F16, F32, U8
from ..scheduling.matmuls import TiledMatmul
from ..scheduling.operands import Matrices
from ..scheduling.tilings import Layout
from ..scheduling.vectors import aligned
from ..target import Target
from .frames import Frame, enclosed
from .skipping import exit_if, needed
from .staging import slot
from .statements import Statements

_MOST_COLUMN_LOADS = 2


class _Piece(NamedTuple):
    """For each of some sums of a thread: its place in the tile, and its register."""

    column: Index
    row: Index
    number: Index


def _stored_by_tma(layout: Layout, exports: Sequence[Export]) -> Matrices | None:
    """The one 16-bit result, if TMA can store it."""
    node, *others = exports
    if others or node.output.type not in (F16, BF16):
        return None
    _, column, row = variables_of(node.space)
    batch, columns, rows = layout.problem.shape
    sample, left, top = (span.origin for span in layout.spans)
    pitch = node.place.step(row) or 0
    apart = node.place - linearize((left + column.index, top + row.index), (1, pitch))
    step = apart.terms[0][1] if apart.terms else 0
    ragged = pitch % 8 or step % 8 or columns % 8 or layout.tiling.parts > 1
    # TMA clips at the matmul's own edges, so the result must end there too.
    inside = below(left + column.index, columns) & below(top + row.index, rows)
    is_whole = node.guard is inside and node.output.storage_size >= batch * columns * rows
    if ragged or not is_whole or pitch < columns or apart is not sample * step:
        return None
    matrices = Matrices(node.output, 0, (batch, rows, columns), (step, pitch, 1))
    return matrices if matrices.is_clipped_right else None


def _gains_in_rows(exports: Sequence[Export], by_tma: bool) -> bool:
    """As the matmuls leave them, a thread's narrow elements would move four bytes at a time."""
    _, column, row = variables_of(exports[0].space)
    read = [
        access
        for access in loads(*(node.body for node in exports))
        if not access.buffer.is_on_chip and column in access.offset.variables
    ]
    written = [Access(node.output, node.place) for node in exports]
    by_threads = read if by_tma else read + written
    moved = [access for access in by_threads if row in access.offset.variables]
    if len(read) <= _MOST_COLUMN_LOADS and all(buffer.type.size > 2 for buffer, _ in moved):
        return False
    lane = Variable("lane", 8)
    placed = substitution({column: Variable("rest", column.size // 8).index * 8 + lane.index})
    return all(
        buffer.memory.aligned and aligned(buffer.located(placed(offset))[0], lane, ZERO)
        for buffer, offset in moved + written
    )


def _pieces(loop: Persistent, thread: Variable) -> tuple[Sequence[Variable], list[_Piece]]:
    """A few columns at a time, so that their values do not all need registers at once."""
    warp, lane = delinearize(thread.index % (256 // loop.blocks), (8 // loop.blocks, 32))
    if loop.in_rows:
        own = Variable("I5", 4), Variable("I6", 8)
        column = lane % 8 * 8 + own[1].index
        row = own[0].index * 4 + lane // 8
    else:
        own = Variable("I4", 4), Variable("I5", 2), Variable("I6", 2)
        column = own[0].index * 8 + lane % 4 * 2 + own[2].index
        row = own[1].index * 8 + lane // 4
    width = 64 if loop.in_rows else 32
    strides = dense_strides([variable.size for variable in own])
    number = linearize([variable.index for variable in own], strides)
    return own, [
        _Piece(column + left, warp * 16 + row + 64 * n, number + (n * loop.columns + left) // 2)
        for n in range(loop.blocks)
        for left in range(0, loop.columns, width)
    ]


def _epilogue(frame: Frame, loop: Persistent, thread: Variable, exports: Sequence[Export]) -> Body:
    sums = frame.declare("sum", F32, loop.blocks * loop.columns // 2, REGISTERS)
    own, pieces = _pieces(loop, thread)
    variables = variables_of(exports[0].space)
    out = Statements.over(frame, *own)
    for column, row, number in pieces:

        def from_registers(term: Any, number: Index = number) -> Any:
            is_tile = term.op == "load" and term.arguments[0].is_on_chip
            return sums.load(number) if is_tile else term

        placed = substitution(dict(zip(variables, (ZERO, column, row), strict=True)))
        for node in exports:
            value = rewriter(from_registers)(placed(node.body))
            if loop.leaves_as:
                out.put(sums, number, value, TRUE, frozenset(own))
            else:
                out.put(node.output, placed(node.place), value, placed(node.guard), frozenset(own))
    return tuple(out.outside)


def _needed_shape(frame: Frame, layout: Layout, exports: Sequence[Export]) -> list[Index]:
    """The batch, the columns and the rows. The slowest of them ends where the padding starts."""
    shape = []
    own = zip(layout.spans, indices_of(exports[0].space), layout.problem.shape, strict=True)
    for span, index, size in own:
        counts = {needed(frame, x.output, x.place, span.origin + index) for x in exports}
        count = counts.pop() if len(counts) == 1 else None
        shape.append(count if count and count.high <= size else ZERO + size)
    return shape


def tma_kernel(frame: Frame, region: TiledMatmul, target: Target) -> Body:
    """Each export is a map of the tile, element by element."""
    layout, tiling, exports = region.layout, region.layout.tiling, region.exports
    a, b = region.operands
    assert isinstance(a, Matrices) and isinstance(b, Matrices)
    result = _stored_by_tma(layout, exports)
    # Ping-pong hides a slow epilogue, and gains more from TMA's stores.
    in_rows = not (result and tiling.alternates) and _gains_in_rows(exports, bool(result))
    result = None if in_rows else result
    loop = replace(layout.persistent, a_along_k=a.along_k, b_along_k=b.along_k, in_rows=in_rows)
    loop = replace(loop, leaves_as=result.buffer.type.name.lower()) if result else loop
    frame.write_to(region.outputs)
    stages = frame.declare("stages", U8, loop.shared, ONCHIP)
    thread = Variable("I9", loop.THREADS)
    epilogue = slot(layout.tile_variables, _epilogue(frame, loop, thread, exports))
    most = math.prod(variable.size for variable in layout.tile_variables) // tiling.cluster
    batch, columns, rows = _needed_shape(frame, layout, exports)
    down = (rows + 128 * tiling.cluster - 1) // (128 * tiling.cluster)
    across = (columns + tiling.width - 1) // tiling.width
    tiles = times(times(batch * tiling.parts, down), across)
    depths = layout.problem.channels, layout.step_shape[0] * layout.depth
    sizes = (ZERO + size for size in (rows, columns, *depths, tiles, a.step, b.step))
    main = Statements.over(frame)
    main.use(loop, (stages, ZERO), *sizes, slots=[epilogue])
    for matrices, box_rows in ((a, 64), (b, 64), (result, 16)):
        if matrices:
            frame.add_map(matrices.buffer, matrices.tensor_map(box_rows))
    grid = Variable("I0", tiling.cluster * min(most, target.multiprocessors // tiling.cluster))
    idle = exit_if(frame, below(tiles - 1, grid.index // tiling.cluster))
    return enclosed([(GRID, grid), (THREAD, thread)], (*idle, *main.outside))
