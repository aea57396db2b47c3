"""Writes a kernel of attention, or of its gradients, for Hopper (Shah and others, 2024).

A producer feeds warpgroups of 64 held lines each. With one score, a step's weights are computed
while the step before is summed. With two there are no registers for that, and the warpgroups
overlap only by running out of step. The twin's sums need all warpgroups' weights, so they may come
one step late.
"""

import functools
from collections.abc import Callable

from ....grammar.kernels.program import GRID, REGISTERS, THREAD, Body
from ....ptx_kernels.launching import ceil_div, round_up
from ....ptx_kernels.loops import hopper
from ....ptx_kernels.loops.layouts import SharedTile, wgmma
from ....ptx_kernels.loops.staged import CHUNK, LINE
from ...graph.buffers import Buffer
from ...graph.expressions import (
    FALSE,
    as_index,
    below,
    value_of,
)
from ...graph.indices import ZERO, Index, Variable
from ...graph.types import F32, S32
from ...scheduling.tiling.tilings import ROWS
from ...scheduling.tma_attention import TmaAttention, as_lines
from ...scheduling.tma_sweeps import BOX, WARP_BOX, WARP_ROWS
from ...target import Target
from ..frames import Frame, enclosed
from ..rings import MOST_USES, Address, of_first_lane, run_once, run_slot, swizzled
from ..staging import packed
from ..statements import Statements
from .steps import Steps
from .tma_loop import TmaLoop, Write
from .tma_producer import Producer

_PIECE_BYTES = WARP_ROWS * 8 * 4  # of the twin's sums: a warp's rows of eight columns


class _Consumers:
    def __init__(self, loop: TmaLoop) -> None:
        self.loop, self.frame, self.region = loop, loop.frame, loop.region
        self.blocks, self.sizes = loop.blocks, loop.sizes
        self.problem, self.sweep = loop.problem, loop.sweep
        self.group = Variable("I18", self.sweep.groups)
        self.warp = Variable("I19", 4)  # within the warpgroup
        widths, threads = self.sizes.widths, self.sizes.threads
        self.steps = Steps(self.frame, self.blocks, widths, self.group.index, threads)
        self.shares = self.steps.registers("share", [self.sweep.lines // 4] * len(widths))

    def _multiply(
        self, out: Statements, sums: Buffer, a: tuple, b: tuple[SharedTile, Address], fresh: bool
    ) -> None:
        """`a` is a tile with its address, or the name of registers with nothing."""
        settings = {"sums": self.frame.name_of(sums), "fresh": fresh, "is_uniform": True}
        out.use(wgmma(a[0], b[0], **settings), a[1], b[1])

    def _start_scores(self, out: Statements) -> None:
        type, block_m, lines = self.problem.precision, self.sizes.block_m, self.sweep.lines
        self.loop.streamed.wait(out, self.loop.use.index)
        for number, scores in enumerate(self.steps.scores):
            depth = round_up(self.problem.depths[number], 16)
            boxes = sum(self.sizes.depth_boxes[:number])
            held = self.loop.held.at(
                self.loop.round.index, (boxes * block_m + self.group.index * ROWS) * LINE
            )
            streamed = self.loop.streamed.at(self.loop.use.index, boxes * lines * LINE)
            a, b = SharedTile(type, block_m, depth), SharedTile(type, lines, depth)
            self._multiply(out, scores, (a, held), (b, streamed), fresh=True)

    def _start_sums(self, out: Statements, number: int, use: Index) -> None:
        sizes, lines, width = self.sizes, self.sweep.lines, self.sizes.widths[number]
        if sizes.sums_others:
            box = ZERO + sum(sizes.width_boxes[:number])
        else:
            box = self.blocks.piece * (width // BOX) + sum(sizes.depth_boxes[:number])
        tile = SharedTile(self.problem.precision, width, lines, along_k=False)
        shares = self.frame.name_of(self.shares[number]), ZERO
        summed = tile, self.loop.summed.at(use, box * lines * LINE)
        self._multiply(out, self.steps.sums[number], shares, summed, fresh=False)

    def _weigh(self, out: Statements, *pending: int) -> None:
        """Each score is ready once no more than its `pending` groups of wgmma run."""
        out.extend(self.steps.weighed(pending, self.loop.vector_places(), self.sweep.takes_twin))

    def _with_one_score(self, out: Statements, first: Index, end: Index) -> None:
        use = self.loop.use.index
        earlier = as_index(value_of(use) - 1, MOST_USES)

        def weigh(out: Statements, pending: int) -> None:
            if self.loop.vector_terms or self.sizes.facts.pair_loads:
                self._weigh(out, pending)
                self.loop.streamed.release(out, use)
            else:
                out.use(hopper.MmaWait(pending))
                self.loop.streamed.release(out, use)
                self._weigh(out)

        def start_earlier_sums(out: Statements) -> None:
            out.extend(self.steps.rescaled())
            self.loop.summed.wait(out, earlier)
            self._start_sums(out, 0, earlier)

        def end_earlier_sums(out: Statements) -> None:
            out.use(hopper.MmaWait(0))
            self.loop.summed.release(out, earlier)

        def first_step(out: Statements) -> None:
            self._start_scores(out)
            weigh(out, 0)
            out.extend(self.steps.packed_weights(self.shares))

        def later_step(out: Statements) -> None:
            self._start_scores(out)
            start_earlier_sums(out)
            weigh(out, 1)
            # ptxas would move the next wait ahead of the weights, but it moves nothing across a
            # loop. This one ends at once.
            self.loop.held.wait(out, self.loop.round.index)
            end_earlier_sums(out)
            out.extend(self.steps.packed_weights(self.shares))

        def last_sums(out: Statements) -> None:
            self.loop.held.release(out, self.loop.round.index)
            start_earlier_sums(out)
            end_earlier_sums(out)

        self.loop.with_uses(out, first_step, first)
        self.loop.each_step(out, first + 1, end, later_step)
        self.loop.with_uses(out, last_sums)

    def _with_two_scores(self, out: Statements, first: Index, end: Index) -> None:
        use, sums = self.loop.use.index, range(len(self.steps.sums))
        takes_twin = self.sweep.takes_twin
        lags = self.sweep.lags
        twin_line = self.frame.declare("twinline", S32, 1, REGISTERS) if lags else None

        def step(out: Statements, is_first: bool = False) -> None:
            self._start_scores(out)
            self._weigh(out, 1, 0)
            out.extend(self.steps.packed_weights(self.shares))
            if self.loop.summed is not self.loop.streamed:
                self.loop.streamed.release(out, use)
                self.loop.summed.wait(out, use)
            later = list(reversed(sums))
            if takes_twin:
                if len(later) > 1:
                    self._start_sums(out, later.pop(0), use)
                self._share_slopes(out)

            def start_sums(out: Statements) -> None:
                for number in later:
                    self._start_sums(out, number, use)

            if twin_line and not is_first:
                self._add_to_twin(out, *self._lagging(twin_line), start_sums, len(later))
            elif takes_twin and not lags:
                self._add_to_twin(out, use, self.blocks.left, start_sums, len(later))
            else:
                start_sums(out)
            if twin_line:
                line = value_of(self.blocks.left // self.sweep.lines, S32)
                out.put(twin_line, ZERO, line)
            out.use(hopper.MmaWait(0))
            self.loop.summed.release(out, use)

        def last_twin(out: Statements) -> None:
            assert twin_line
            out.use(hopper.Wait(), (self.loop.slopes_written, ZERO), (use + 1) % 2)
            self._add_to_twin(out, *self._lagging(twin_line), lambda _: None, 0)

        if lags:
            self.loop.with_uses(out, functools.partial(step, is_first=True), first)
        self.loop.each_step(out, first + int(lags), end, step)
        if lags:
            self.loop.with_uses(out, last_twin)
        self.loop.held.release(out, self.loop.round.index)

    def _lagging(self, twin_line: Buffer) -> tuple[Index, Index]:
        """The use and the first streamed line of the step before."""
        count = (self.blocks.left // self.sweep.lines).high + 1
        line = as_index(twin_line.load(ZERO), count) * self.sweep.lines
        return as_index(value_of(self.loop.use.index) - 1, MOST_USES), line

    def _store_matrices(
        self, out: Statements, registers: Buffer, columns: range, box: Callable[[int], Address]
    ) -> None:
        """Puts some columns of a warp's packed registers into swizzled boxes of 16 rows."""
        lane = self.loop.thread.index % 32
        name = self.frame.name_of(registers)
        for column in columns[::16]:
            array, start = box((column - columns.start) // BOX)
            start += swizzled(lane % 16 * LINE + lane // 16 * CHUNK + column % BOX * 2)
            out.use(hopper.MoveMatrices(name, column // 4, True), (array, start))

    def _share_slopes(self, out: Statements) -> None:
        """One mbarrier counts the warps that have written a step's first weights."""
        sizes, use, written = self.sizes, self.loop.use.index, (self.loop.slopes_written, ZERO)
        start = use % sizes.slope_stages * sizes.slope_bytes
        start += (self.group.index * 4 + self.warp.index) * WARP_BOX
        if self.sweep.lags:  # It also shows that nobody still reads the stage of three steps ago.
            out.use(hopper.Wait(), written, (use + 1) % 2)

        def box(number: int) -> Address:
            return self.loop.slopes, start + number * sizes.block_m * LINE

        self._store_matrices(out, self.shares[0], range(self.sweep.lines), box)
        out.use(hopper.SyncWarp(for_async=True))
        out.use(hopper.Arrive(), written)
        if not self.sweep.lags:
            out.use(hopper.Wait(), written, use % 2)

    @property
    def _own_boxes(self) -> Index:
        """The offset of the warp's own, in bytes."""
        return (self.group.index * 4 + self.warp.index) * self.sizes.leaving_boxes * WARP_BOX

    @functools.cached_property
    def _twin_registers(self) -> Buffer:
        return self.frame.declare("twinsum", F32, self.sizes.twin_width // 2, REGISTERS)

    def _add_to_twin(
        self, out: Statements, use: Index, left: Index, meanwhile: Write, groups: int
    ) -> None:
        """The warpgroups share out its parts. `meanwhile` starts so many groups of wgmma."""
        sizes, type = self.sizes, self.problem.precision
        box_bytes, across = sizes.block_m * LINE, ceil_div(sizes.widths[0], BOX)
        a = SharedTile(type, ROWS, sizes.block_m, along_k=False)
        b = SharedTile(type, sizes.twin_width, sizes.block_m, along_k=False)
        stage = use % sizes.slope_stages * sizes.slope_bytes
        for start in range(0, sizes.twin_parts, self.sweep.groups):
            part = self.group.index + start
            down, box = part // across, self.blocks.piece * across + part % across
            slopes = self.loop.slopes, stage + down * box_bytes
            held = self.loop.held.at(self.loop.round.index, box * box_bytes)
            self._multiply(out, self._twin_registers, (a, slopes), (b, held), fresh=True)
            if not start:
                meanwhile(out)
            out.use(hopper.MmaWait(0 if start else groups))
            self._send_to_twin(out, left + down * ROWS + self.warp.index * WARP_ROWS, box)

    def _send_to_twin(self, out: Statements, line: Index, box: Index) -> None:
        sums, width = self.region.twin_sums, self.sizes.twin_width
        assert sums
        out.use(hopper.TmaWait(0))
        tile = self.steps.tile(width)
        place = tile.column // 8 * (WARP_ROWS * 8) + tile.row % WARP_ROWS * 8 + tile.column % 8
        value = self._twin_registers.load(tile.number)
        tile.out.put(self.loop.leaving, self._own_boxes // 4 + place, value)
        out.extend(self.steps.in_quads(tile.out))
        out.use(hopper.SyncWarp(for_async=True))
        _, heads, rows, columns, *_ = sums.shape
        matrix = self.blocks.sample * heads + self.blocks.head
        piece = (matrix * rows + line // WARP_ROWS) * columns + box * (BOX // 8)
        whole, rest = divmod(columns, BOX // 8)
        is_whole = below(box, whole)
        for count, when in (
            (BOX // 8, is_whole),
            (rest, below(whole - 1 - box, 0) & below(box, whole + 1)),
        ):
            when &= below(line, rows * WARP_ROWS)
            if count and when is not FALSE:
                adding = hopper.TmaAdd(self.frame.name_of(sums), count * _PIECE_BYTES, _PIECE_BYTES)
                out.use(adding, (self.loop.leaving, self._own_boxes), piece, when=when)

    def _store(self, out: Statements, number: int) -> None:
        """Through the warp's own boxes, so that the next tile need not wait for the stores."""
        node, blocks, width = self.blocks.node, self.blocks, self.sizes.widths[number]
        size, boxes = self.problem.widths[number], self.sizes.leaving_boxes
        lines = as_lines(node.results[number], node.places[number], blocks.held, size)
        if not lines or not boxes or size % 8:
            out.extend(self.steps.stored(number))
            return
        words = self.frame.declare(f"{'ab'[number]}words", F32, width // 4, REGISTERS)
        out.extend(packed(self.frame, self.steps.sums[number], words, lines.buffer.type))
        copy = hopper.TmaStore(self.frame.add_map(lines.buffer, lines.tensor_map(WARP_ROWS)))
        line = blocks.top + self.group.index * ROWS + self.warp.index * WARP_ROWS

        def box(number: int) -> Address:
            return self.loop.leaving, self._own_boxes + number * WARP_BOX

        for left in range(0, width, boxes * BOX):
            columns = range(left, min(left + boxes * BOX, width))
            out.use(hopper.TmaWait(0))
            self._store_matrices(out, words, columns, box)
            out.use(hopper.SyncWarp(for_async=True))
            for own, column in enumerate(columns[::BOX]):
                out.use(copy, box(own), *lines.coordinates(line, blocks.piece * width + column))

    def _consume_tile(self, out: Statements, first: Index, end: Index) -> None:
        out.extend(self.steps.started())
        self.loop.held.wait(out, self.loop.round.index)
        if len(self.steps.scores) == 1:
            self._with_one_score(out, first, end)
        else:
            self._with_two_scores(out, first, end)
        out.extend(self.steps.scaled())
        for number in range(len(self.steps.sums)):
            self._store(out, number)
        out.extend(self.steps.statistics_stored())  # A fence before TMA would wait for these.

    def consume(self, out: Statements) -> None:
        def leave(out: Statements) -> None:
            if self.sizes.leaving_boxes:  # They must outlive TMA's reads.
                out.use(hopper.TmaWait(0))

        warp = of_first_lane(value_of(self.loop.thread.index // 32 % 4))
        each_tile = functools.partial(self.loop.each_tile, write=self._consume_tile, leave=leave)
        run_once(out, {self.warp: as_index(warp, 4)}, each_tile)


def tma_attention_kernel(frame: Frame, region: TmaAttention, target: Target) -> Body:
    frame.write_to(region.outputs)
    loop, out = TmaLoop(frame, region, target), Statements.over(frame)
    groups, resident = loop.sweep.groups, loop.sweep.resident
    of_consumer, of_producer = region.sizes.role_registers
    loop.start(out)
    is_alone = not loop.vector_terms
    role = hopper.Role(groups, 1, of_producer, grows=False, alone=is_alone, resident=resident)
    run_slot(out, role, Variable("I18", 1), Producer(loop).produce)
    consumers = _Consumers(loop)
    role = hopper.Role(0, groups, of_consumer, resident=resident)
    run_slot(out, role, consumers.group, consumers.consume)
    return enclosed([(GRID, loop.block), (THREAD, loop.thread)], tuple(out.outside))
