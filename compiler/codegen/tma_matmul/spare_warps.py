"""Writes what the three warps beside the producer do: side jobs, or the sums of an operand."""

import functools
from collections.abc import Sequence

from ....grammar.kernels.program import ONCHIP, REGISTERS
from ....ptx_kernels.launching import ceil_div
from ....ptx_kernels.loops import hopper
from ....ptx_kernels.loops.layouts import SharedTile
from ...graph.buffers import Buffer
from ...graph.expressions import below
from ...graph.indices import ZERO, Index, Variable
from ...graph.types import F32
from ...scheduling.loops import WARP, power_above
from ...scheduling.matmuls.regions import SPARE_WARPS, SideJob, TmaMatmul
from ..loops import in_one_warp
from ..rings import Ring, run_once, run_slot, swizzled
from ..staging import cleared
from ..statements import Statements
from .order import Tile

_ROWS = 4  # of k, that a warp sums at a time


def write_side_jobs(
    out: Statements, jobs: Sequence[SideJob], block: Variable, warp: Index, lane: Index
) -> None:
    """The spare warps of all blocks take a job's blocks in turn."""
    warps = block.size * SPARE_WARPS
    for work, schedule in jobs:
        number, thread, body = in_one_warp(out.frame, work, schedule)

        def write(out: Statements) -> None:
            run_once(out, {thread: lane}, lambda out: out.extend(body))  # noqa: B023

        loop = warp * block.size + block.index, ZERO + number.size, ZERO + warps
        run_slot(out, hopper.Range(), number, write, *loop)


class OperandSummer:
    """It reads an operand in the ring, whose lines lie side by side, and sums each along k.

    The tiles that share the operand, and their spare warps, take its rows in turn.
    """

    def __init__(
        self, region: TmaMatmul, ring: Ring, operand: SharedTile, start: int, lane: Index
    ) -> None:
        assert region.sums
        self._partials, self._is_b = region.sums
        self._tiles, self._ring, self._operand, self._start = region.tiles, ring, operand, start
        self._type = region.operands[self._is_b].buffer.type
        self._own = Variable("I6", power_above(operand.lines / WARP))
        lanes = ceil_div(operand.lines, self._own.size)  # Any others repeat the first ones' work.
        self._line = lane % lanes * self._own.size + self._own.index
        self._stores = below(lane, lanes)
        self._sharers = region.tiles.grid[not self._is_b] * SPARE_WARPS

    def _add_rows(self, out: Statements, totals: Buffer, use: Index, group: Variable) -> None:
        frame, ring, type = out.frame, self._ring, self._type
        array = frame.declare("summed", type, ring.stages * ring.size // type.size, ONCHIP)
        row = Variable("I5", _ROWS)
        inner = Statements.over(frame, row, self._own)
        place = swizzled(self._operand.offset(self._line, group.index * _ROWS + row.index))
        term = array.load(ring.at(use, self._start + place)[1] // type.size)
        total = totals.load(self._own.index) + inner.folded("add", term.to(F32), frozenset([row]))
        inner.put(totals, self._own.index, total, varies=frozenset([self._own]))
        out.extend(inner)

    def sum_tile(self, out: Statements, tile: Tile, warp: Index, first: Index, uses: int) -> None:
        """The tile has so many of the ring's uses, from `first` on, and each must be released."""
        frame, ring, sharers = out.frame, self._ring, self._sharers
        own, other = (tile.left, tile.top) if self._is_b else (tile.top, tile.left)
        turn = out.held(other * SPARE_WARPS + warp)
        step, group = Variable("I8", uses), Variable("I4", self._operand.depth // _ROWS)
        totals = frame.declare("totals", F32, self._own.size, REGISTERS)

        def add_step(out: Statements) -> None:
            use = first + step.index
            ring.wait(out, use)

            def add_groups(out: Statements) -> None:
                start = (turn + step.index * (-group.size % sharers)) % sharers
                add = functools.partial(self._add_rows, totals=totals, use=use, group=group)
                run_slot(out, hopper.Range(), group, add, start, ZERO + group.size, ZERO + sharers)

            run_once(out, {}, add_groups, below(step.index, self._tiles.steps))
            ring.release_after_loads(out, use)

        out.extend(cleared(frame, totals))
        run_slot(out, hopper.Range(), step, add_step, ZERO, ZERO + uses, ZERO + 1)
        line, lines = own * self._operand.lines + self._line, self._partials.shape[1]
        place = (tile.part * sharers + turn) * lines + line
        guard = self._stores & below(self._line, self._operand.lines) & below(line, lines)
        inner = Statements.over(frame, self._own)
        inner.put(self._partials, place, totals.load(self._own.index), guard)
        out.extend(inner)
