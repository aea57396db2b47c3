"""Writes a matmul's kernel in the persistent loop, with its epilogue on the registers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...grammar.kernels import Kernel
from ...grammar.kernels.program import GRID, ONCHIP, REGISTERS, THREAD, Body
from ...ptx_kernels.launching import ceil_div, round_up
from ...ptx_kernels.loops import Persistent
from ...runtime.tensor_maps import TensorMap
from ..fusion.work import Access, loads
from ..graph.expressions import TRUE, Expr, below, masked
from ..graph.indices import ZERO, Index, Variable, delinearize, dense_strides, linearize
from ..graph.nodes import Graph, Node, variables_of
from ..graph.operators.matmul import PRECISIONS, Contraction, at, split_part
from ..graph.terms import rewriter, substitution
from ..graph.types import F32, U8, Type
from ..scheduling.tilings import Layout, Span
from ..scheduling.vectors import aligned
from .frames import Frame, enclosed
from .staging import slot
from .statements import NO_STEP, Statements

Mapped = tuple[Node, TensorMap]
_MOST_COLUMN_LOADS = 2


class _Piece(NamedTuple):
    """For each of some sums of a thread: its place in the tile, and its register."""

    column: Index
    row: Index
    number: Index


class Matrices(NamedTuple):
    """An operand that lies in memory as TMA needs it."""

    node: Node
    offset: int
    shape: tuple[int, int, int]  # batch, rows and k
    strides: tuple[int, int, int]
    step: int = 1  # the matrices from one of the batch to the next

    @property
    def along_k(self) -> bool:
        return self.strides[2] == 1

    def mapped(self, box_rows: int) -> Mapped:
        size, order = self.node.type.size, (0, 1, 2) if self.along_k else (0, 2, 1)
        batch, rows, columns = (self.shape[axis] for axis in order)
        first, second = (max(self.strides[axis] * size, 16) for axis in order[:2])
        described = TensorMap(size, (batch, rows, columns), (first, second), box_rows)
        return self.node.memory, described._replace(offset=self.offset * size)


def matrices_of(value: Expr, variables: Sequence[Variable], type: Type) -> Matrices | None:
    """`variables` count the batch, the rows and k."""
    if value.op != "load" or value.type is not type or not value.arguments[0].memory.aligned:
        return None
    node, offset = value.arguments
    steps = [offset.step(x) for x in variables]
    batch, down, along = (x or 0 for x in steps)
    slow = down if along == 1 else along if down == 1 and type.bits == 16 else 0
    crooked = any(x < 0 or x * type.size % 16 for x in (offset.constant, batch, slow))
    if None in steps or offset.is_from_data or not slow or crooked:
        return None
    shape = variables[0].size if batch else 1, variables[1].size, variables[2].size
    return Matrices(node, offset.constant, shape, (batch, down, along), int(bool(batch)))


def side(node: Node, number: int) -> tuple[Expr, list[Variable]]:
    """An operand of a matmul, and its variables for the batch, the rows and k."""
    problem: Contraction = node.detail
    variables = problem.b_variables[:3] if number else [problem.a_variables[n] for n in (0, 2, 1)]
    return node.body.arguments[number], list(variables)


def as_it_lies(node: Node, number: int) -> Matrices | None:
    """None if it has to be stored first. A float32 B always has, since it comes rounded."""
    type = PRECISIONS[node.detail.precision]
    return None if number and type is F32 else matrices_of(*side(node, number), type)


def stored(graph: Graph, node: Node, number: int) -> Matrices:
    (value, variables), precision = side(node, number), node.detail.precision
    type, planes = PRECISIONS[precision], 1 + (number == 1 and precision == "split")
    batch = variables[0].size if variables[0] in value.variables else 1
    rows, k = variables[1].size, variables[2].size
    pitch = round_up(k, 16 // type.size)

    def body(i: Sequence[Index]) -> Expr:
        x = masked(below(i[3], k), at(value, variables, (i[0], i[1], i[3])).to(type))
        return split_part(x, below(0 - i[2], 0)) if number and type is F32 else x

    made = graph.map((batch, rows, planes, pitch), body).node
    step = planes * rows  # The planes count as matrices, so that their rows lie side by side.
    shape = (batch - 1) * step + planes, rows, k
    return Matrices(made, 0, shape, (pitch, planes * pitch, 1), step * (batch > 1))


def spans_of(layout: Layout) -> tuple[list[Span], Index]:
    """Of one warp's results, and its part of k. The loop's slot gives the variables."""
    problem, tiling = layout.problem, layout.tiling
    matrix, top, left = _slot_variables(layout)
    sample, part = delinearize(matrix.index, (problem.batch, tiling.parts))
    sizes = (sample, problem.batch, 1), (left.index, left.size, tiling.width)
    return [*(Span(*x) for x in sizes), Span(top.index, top.size, 128)], part


def _slot_variables(layout: Layout) -> list[Variable]:
    (batch, columns, rows), tiling = layout.problem.shape, layout.tiling
    counts = ceil_div(rows, 128 * tiling.cluster) * tiling.cluster, ceil_div(columns, tiling.width)
    return [Variable(f"I{11 + n}", x) for n, x in enumerate((batch * tiling.parts, *counts))]


def _leaving(layout: Layout, exports: Sequence[Node]) -> Matrices | None:
    """The one 16-bit result, if TMA can store it."""
    node, spans = exports[0], spans_of(layout)[0]
    if exports[1:] or not node.base or not node.type.is_float or node.type.bits != 16:
        return None
    _, column, row = variables_of(node.space)
    batch, columns, rows = layout.problem.shape
    pitch, (sample, left, top) = node.place.step(row) or 0, (x.origin for x in spans)
    apart = node.place - linearize((left + column.index, top + row.index), (1, pitch))
    step = apart.terms[0][1] if apart.terms else 0
    ragged = pitch % 8 or step % 8 or columns % 8 or layout.tiling.parts > 1
    # TMA clips at the matmul's own edges, so the result must end there too.
    inside = below(left + column.index, columns) & below(top + row.index, rows)
    is_whole = node.guard is inside and node.base.storage_size >= batch * columns * rows
    if ragged or not is_whole or pitch < columns or apart is not sample * step:
        return None
    return Matrices(node.base, 0, (batch, rows, columns), (step, pitch, 1))


def _gains_in_rows(tile: Node, exports: Sequence[Node], leaves: bool) -> bool:
    """As the matmuls leave them, a thread's narrow elements would move four bytes at a time."""
    _, column, row = variables_of(exports[0].space)
    lane, rest = Variable("lane", 8), Variable("rest", column.size // 8)
    placed = substitution({column: rest.index * 8 + lane.index})
    read = [x for x in loads(*(y.body for y in exports)) if x.node is not tile]
    read = [x for x in read if column in x.offset.variables]
    written = [Access(x, x.place) for x in exports]
    moved = [x for x in read + written * (not leaves) if row in x.offset.variables]
    if len(read) <= _MOST_COLUMN_LOADS and all(x.node.type.size > 2 for x in moved):
        return False
    return all(
        x.node.memory.aligned and aligned(placed(x.offset), lane, ZERO) for x in moved + written
    )


def _pieces(loop: Persistent, thread: Variable) -> tuple[Sequence[Variable], list[_Piece]]:
    """A few columns at a time, so that their values do not all need registers at once."""
    warp, lane = delinearize(thread.index % (256 // loop.blocks), (8 // loop.blocks, 32))
    if loop.in_rows:
        own, width = (Variable("I5", 4), Variable("I6", 8)), 64
        column, row = lane % 8 * 8 + own[1].index, own[0].index * 4 + lane // 8
    else:
        own, width = (Variable("I4", 4), Variable("I5", 2), Variable("I6", 2)), 32
        column, row = own[0].index * 8 + lane % 4 * 2 + own[2].index, own[1].index * 8 + lane // 4
    number = linearize([x.index for x in own], dense_strides([x.size for x in own]))
    return own, [
        _Piece(column + left, warp * 16 + row + 64 * n, number + (n * loop.columns + left) // 2)
        for n in range(loop.blocks)
        for left in range(0, loop.columns, width)
    ]


def _epilogue(
    frame: Frame, loop: Persistent, thread: Variable, tile: Node, exports: Sequence[Node]
) -> Body:
    sums = frame.declare("sum", F32, loop.blocks * loop.columns // 2, REGISTERS)
    (own, pieces), variables = _pieces(loop, thread), variables_of(exports[0].space)
    out = Statements(frame, NO_STEP, own, ())
    for column, row, number in pieces:

        def from_registers(term: Any, number: Index = number) -> Any:
            is_tile = getattr(term, "op", "") == "load" and term.arguments[0] is tile
            return Expr("load", F32, sums, number) if is_tile else term

        placed = substitution(dict(zip(variables, (ZERO, column, row), strict=True)))
        for node in exports:
            value = rewriter(from_registers)(placed(node.body))
            if loop.leaves_as:
                out.put(sums, number, value, TRUE, frozenset(own))
            else:
                out.put(node, placed(node.place), value, placed(node.guard), frozenset(own))
    return tuple(out.outside)


def streamed_kernel(
    layout: Layout, pair: Sequence[Matrices], tile: Node, exports: Sequence[Node], blocks: int
) -> tuple[Kernel, list[Node], list[Mapped]]:
    """Each export is a map of the tile, element by element. At most `blocks` run at once."""
    problem, tiling, frame = layout.problem, layout.tiling, Frame()
    result, (a, b) = _leaving(layout, exports), pair
    # Warpgroups that alternate hide a slow epilogue, and gain more from TMA's stores.
    in_rows = not (result and tiling.alternates) and _gains_in_rows(tile, exports, bool(result))
    result = None if in_rows else result
    loop = replace(layout.persistent, a_along_k=a.along_k, b_along_k=b.along_k, in_rows=in_rows)
    loop = replace(loop, leaves_as=exports[0].type.name.lower() * bool(result))
    frame.write_to(exports)
    stages = frame.declare("stages", U8, loop.shared, ONCHIP)
    thread, indices = Variable("I9", loop.THREADS), _slot_variables(layout)
    epilogue = slot(indices, _epilogue(frame, loop, thread, tile, exports))
    columns, rows = problem.shape[1:]
    tiles = indices[0].size * indices[1].size * indices[2].size // tiling.cluster
    sizes = (
        rows,
        columns,
        problem.channels,
        layout.step_shape[0] * layout.depth,
        tiles,
        a.step,
        b.step,
    )
    main = Statements(frame, NO_STEP, (NO_STEP,), ())
    main.use(loop, (stages, ZERO), *(ZERO + x for x in sizes), slots=[epilogue])
    maps = [x.mapped(64) for x in pair] + ([result.mapped(16)] if result else [])
    for node, _ in maps:
        frame.name_of(node)
    grid = Variable("I0", tiling.cluster * min(tiles, blocks // tiling.cluster))
    return *frame.kernel(enclosed([(GRID, grid), (THREAD, thread)], (*main.outside,))), maps
