"""Writes a kernel of attention, or of its gradients, for Hopper (Shah and others, 2024).

A block stays on its multiprocessor, and takes one tile of held lines after another. One thread of
its producer asks TMA for the operands, and a warp beside it computes each streamed line's vectors.
The consumers are warpgroups of 64 held lines each.

With one score, a step's weights are computed while the step before is summed. With two there are no
registers for that, and the warpgroups overlap only by running out of step. The twin's sums need all
warpgroups' weights, so they may come one step late.
"""

import functools
from collections.abc import Callable, Sequence

from ...grammar.kernels.program import EXIT, GRID, ONCHIP, REGISTERS, THREAD, Body
from ...ptx_kernels.launching import ceil_div, round_up
from ...ptx_kernels.loops import hopper
from ...ptx_kernels.loops.layouts import SharedTile, wgmma
from ...ptx_kernels.loops.staged import CHUNK, LINE
from ..graph.buffers import Buffer, placed_at
from ..graph.expressions import (
    FALSE,
    TRUE,
    Expr,
    as_index,
    below,
    constant,
    masked,
    value_of,
    where,
)
from ..graph.indices import ZERO, Index, Variable, delinearize
from ..graph.problems import PRECISIONS
from ..graph.types import BOOL, F32, S32, S64, U8
from ..scheduling.tilings import GROUP, ROWS
from ..scheduling.tma_attention import Lines, TmaAttention, as_lines, line_vectors
from ..scheduling.tma_sweeps import BARRIER_BYTES, BOX, WARP_BOX, WARP_ROWS
from ..target import Target
from .attention_steps import Steps
from .frames import Frame, enclosed
from .rings import Address, Ring, run_once, run_slot
from .statements import Statements

Write = Callable[[Statements], None]
_MOST_USES = 1 << 30
_PIECE_BYTES = WARP_ROWS * 8 * 4  # of the twin's sums: a warp's rows of eight columns


def _of_first_lane(value: Expr) -> Expr:
    """It tells ptxas that the lanes agree on a number, which may then go in a uniform register."""
    return Expr("SHFL.IDX", S32, value, constant(0, S32))


class _Writer:
    def __init__(self, frame: Frame, region: TmaAttention, target: Target) -> None:
        self.frame, self.region, self.blocks = frame, region, region.blocks
        self.sizes = sizes = region.sizes
        self.problem, self.sweep = sizes.problem, sizes.sweep
        self.thread = Variable("I9", sizes.threads)
        self.group = Variable("I18", self.sweep.groups)
        self.warp = Variable("I19", 4)  # within the warpgroup
        self.block = Variable("I0", min(sizes.tiles, target.multiprocessors * self.sweep.resident))
        rounds = sizes.tiles + 1 if region.counter else ceil_div(sizes.tiles, self.block.size)
        self.round = Variable("I20", rounds)
        self.use = Variable("I21", _MOST_USES)  # counts a block's steps, over all its tiles
        self.steps = Steps(frame, self.blocks, sizes.widths, self.group.index, sizes.threads)
        self.shares = self.steps.registers("share", [self.sweep.lines // 4] * len(sizes.widths))
        self._uses = frame.declare("uses", S32, 1, REGISTERS)
        self._lay_out_shared_memory()

    def _lay_out_shared_memory(self) -> None:
        sizes, frame, stages = self.sizes, self.frame, self.sweep.stages
        end, barriers = 0, sizes.shared_bytes - BARRIER_BYTES

        def taken(size: int) -> int:
            nonlocal end
            end += size
            return end - size

        def ring(name: str, count: int, size: int) -> Ring:
            nonlocal barriers
            barriers += 16 * count
            return Ring(frame, name, count, size, taken(count * size), barriers - 16 * count)

        box = self.sweep.lines * LINE
        self.held = ring("held", sizes.held_stages, sizes.held_bytes)
        self.streamed = self.summed = ring("streamed", stages, sum(sizes.depth_boxes) * box)
        if sizes.sums_others:
            self.summed = ring("summed", stages, sum(sizes.width_boxes) * box)
        if size := sizes.slope_stages * sizes.slope_bytes:
            self.slopes = frame.declare("slopes", U8, size, ONCHIP, taken(size))
            self.slopes_written = frame.declare("written", S64, 1, ONCHIP, barriers)
        if size := sizes.leaving_boxes * WARP_BOX * self._warps:
            self.leaving = frame.declare("leaving", F32, size // 4, ONCHIP, taken(size))
        self.vector_terms = line_vectors(self.region.anchor)
        if size := sizes.vector_bytes:
            self.vectors = frame.declare("vectors", F32, size // 4, ONCHIP, taken(size))
        if self.region.counter:
            start = sizes.shared_bytes - 16
            self.tickets = Ring(frame, "tickets", 2, 4, start, start - 32)
            self.numbers = frame.declare("numbers", S32, 2, ONCHIP, start)

    @property
    def _warps(self) -> int:
        """Of the consumers."""
        return 4 * self.sweep.groups

    def _at_head(self, term: Expr | Index) -> Expr:
        """For the present tile."""
        sample, head, *_, split = self.problem.variables
        own = self.blocks.sample, self.blocks.head, self.blocks.grid[2].index
        return placed_at(term, (sample, head, split), own)

    # The loops, which producer and consumers go through alike

    def _dealt_number(self) -> Index:
        """The tile of this round, if all have their places beforehand."""
        own, blocks = self.block.index, self.block.size
        if self.problem.skips_first or self.problem.skips_last:
            # Tiles get shorter, so every second round goes backwards.
            backwards = value_of(self.round.index % 2).ne(0)
            own = as_index(where(backwards, value_of(blocks - 1 - own), value_of(own)), blocks)
        return self.round.index * blocks + own

    def _drawn_number(self, out: Statements, draws: bool) -> Index:
        """The producer `draws` each tile after its first from a counter, and tells the others."""
        assert self.region.counter
        now, tiles = self.round.index, self.sizes.tiles
        place = now % self.tickets.stages
        if not draws:
            self.tickets.wait(out, now)
            number = out.named(out.value(_of_first_lane(self.numbers.load(place))), S32)
            self.tickets.release(out, now)
            return as_index(number, tiles + self.block.size)
        ticket = Variable("I22", tiles)

        def tell(out: Statements, number: Index) -> None:
            out.put(self.numbers, place, value_of(number, S32), TRUE, frozenset())

        def draw(out: Statements) -> None:
            drawing = hopper.Ticket(self.frame.name_of(self.region.counter), tiles)  # pyright: ignore[reportArgumentType]
            run_slot(out, drawing, ticket, lambda out: tell(out, ticket.index + self.block.size))

        self.tickets.wait_until_empty(out, now)
        run_once(out, {}, lambda out: tell(out, self.block.index), below(now, 1))
        run_once(out, {}, draw, below(0 - now, 0))
        out.use(hopper.Expect(), self.tickets.full(now), ZERO)
        return as_index(self.numbers.load(place), tiles + self.block.size)

    def _each_tile(
        self,
        out: Statements,
        write: Callable[[Statements, Index, Index], None],
        leave: Write = lambda _: None,
        draws: bool = False,
    ) -> None:
        """`write` also takes the first step and the end. Every tile has at least one step."""
        grid, most, tiles = self.blocks.grid, self.blocks.step.size, self.sizes.tiles

        def tile(out: Statements) -> None:
            first, end = self.blocks.steps()
            if self.blocks.node.bounds:
                first = as_index(value_of(first).min(most - 1), most)
                end = as_index(value_of(end).max(value_of(first) + 1), most + 1)
            write(out, first, end)

        def each_round(out: Statements) -> None:
            number = self._drawn_number(out, draws) if self.region.counter else self._dealt_number()
            is_done = below(tiles - 1 - number, 0)
            run_once(out, {}, leave, is_done)
            if is_done is not FALSE:
                out.add(frozenset(), out.statement(EXIT, out.in_register(out.value(is_done), BOOL)))
            place = delinearize(as_index(value_of(number), tiles), [x.size for x in grid])
            run_once(out, dict(zip(grid, place, strict=True)), tile)

        out.put(self._uses, ZERO, constant(0, S32), TRUE, frozenset())
        run_slot(
            out, hopper.Range(), self.round, each_round, ZERO, ZERO + self.round.size, ZERO + 1
        )
        leave(out)

    def _with_uses(self, out: Statements, write: Write, step: Index | None = None) -> None:
        """In `write`, the variable `use` counts the steps so far. It may be for one more step."""
        own = Statements.over(self.frame)
        uses = self._uses.load(ZERO)
        values = {self.use: as_index(uses, _MOST_USES)}
        if step is not None:
            listed = self.blocks.listed.items()
            values |= {name: placed_at(x, [self.blocks.step], [step]) for name, x in listed}
            values |= {} if step is self.blocks.step.index else {self.blocks.step: step}
        run_once(own, values, write)
        if step is not None:
            own.put(self._uses, ZERO, uses + 1, TRUE, frozenset())
        out.extend(own.outside)

    def _each_step(self, out: Statements, first: Index, end: Index, write: Write) -> None:
        step = self.blocks.step
        if (end - first).high > 0:
            each = functools.partial(self._with_uses, write=write, step=step.index)
            run_slot(out, hopper.Range(), step, each, first, end, ZERO + 1)

    # The producer

    def _load(
        self,
        out: Statements,
        ring: Ring,
        use: Index,
        operands: Sequence[tuple[Lines, int]],  # each with its boxes
        line: Index,
        left: Sequence[Index] = (ZERO, ZERO),
    ) -> None:
        rows = self.sizes.block_m if ring is self.held else self.sweep.lines
        ring.acquire(out, use, ring.size)
        start = 0
        for (lines, boxes), first in zip(operands, left, strict=False):
            copy = hopper.TmaLoad(self.frame.add_map(lines.buffer, lines.tensor_map(rows)))
            for box in range(boxes):
                at = map(self._at_head, lines.coordinates(line, first + box * BOX))
                out.use(copy, ring.at(use, start), ring.full(use), *at)  # pyright: ignore[reportArgumentType]
                start += rows * LINE

    def _load_tile(self, out: Statements, first: Index, end: Index) -> None:
        region, sizes, blocks, use = self.region, self.sizes, self.blocks, self.use.index

        def step(out: Statements) -> None:
            streamed = [*zip(region.streamed, sizes.depth_boxes, strict=True)]
            self._load(out, self.streamed, use, streamed, blocks.left)
            if summed := [*zip(region.summed, sizes.width_boxes, strict=True)]:
                pieces = [blocks.piece * width for width in sizes.widths]
                self._load(out, self.summed, use, summed, blocks.left, pieces)

        # The first step's stage is free before the held lines' is.
        self._with_uses(out, step, first)
        held = [*zip(region.held, sizes.depth_boxes, strict=True)]
        self._load(out, self.held, self.round.index, held, blocks.top)
        self._each_step(out, first + 1, end, step)

    def _vector_places(self) -> dict[Expr, Address]:
        lines, count = self.sweep.lines, len(self.vector_terms)
        stage = self.use.index % self.sweep.stages
        return {
            self._at_head(term): (self.vectors, (stage * count + number) * lines)
            for number, term in enumerate(self.vector_terms)
        }

    def _fill_vectors(self, out: Statements) -> None:
        blocks, lines = self.blocks, self.sweep.lines
        rounds = Variable("I4", ceil_div(lines, 32))
        own = Statements.over(self.frame, rounds, Variable("I6", 1))
        column = rounds.index * 32 + self.thread.index % 32
        line = blocks.left + column
        places = self._vector_places()
        values = [placed_at(term, [blocks.streamed], [line]) for term in places]
        values = [masked(below(line, self.problem.kv_len), value) for value in values]
        for value in values:  # The loads need not wait for the stage.
            own.value(value)
        self.streamed.wait_until_empty(own, self.use.index)
        for (array, start), value in zip(places.values(), values, strict=True):
            own.put(array, start + column, value, below(column, lines), frozenset(own.tile))
        self.streamed.commit(own, self.use.index)
        out.extend(own.outside)

    def _produce(self, out: Statements) -> None:
        def loading(out: Statements) -> None:
            self._each_tile(out, self._load_tile, draws=True)

        def filling(out: Statements) -> None:
            self._each_tile(out, functools.partial(self._each_step, write=self._fill_vectors))

        if not self.vector_terms:
            loading(out)
            return
        own = value_of(self.thread.index % GROUP)
        run_once(out, {}, loading, own.eq(0))
        run_once(out, {}, filling, (own >> 5).eq(1))

    # The consumers

    def _multiply(
        self, out: Statements, sums: Buffer, a: tuple, b: tuple[SharedTile, Address], fresh: bool
    ) -> None:
        """`a` is a tile with its address, or the name of registers with nothing."""
        settings = {"sums": self.frame.name_of(sums), "fresh": fresh, "is_uniform": True}
        out.use(wgmma(a[0], b[0], **settings), a[1], b[1])

    def _start_scores(self, out: Statements) -> None:
        type, block_m, lines = self.problem.precision, self.sizes.block_m, self.sweep.lines
        self.streamed.wait(out, self.use.index)
        for number, scores in enumerate(self.steps.scores):
            depth = round_up(self.problem.depths[number], 16)
            boxes = sum(self.sizes.depth_boxes[:number])
            held = self.held.at(
                self.round.index, (boxes * block_m + self.group.index * ROWS) * LINE
            )
            streamed = self.streamed.at(self.use.index, boxes * lines * LINE)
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
        summed = tile, self.summed.at(use, box * lines * LINE)
        self._multiply(out, self.steps.sums[number], shares, summed, fresh=False)

    def _weigh(self, out: Statements, *pending: int) -> None:
        """Each score is ready once no more than its `pending` groups of wgmma run."""
        out.extend(self.steps.weighed(pending, self._vector_places(), self.sweep.takes_twin))

    def _pack(self, out: Statements) -> None:
        type = PRECISIONS[self.problem.precision]
        out.extend(self.steps.packed(self.steps.weights, self.shares, type))

    def _with_one_score(self, out: Statements, first: Index, end: Index) -> None:
        use = self.use.index
        earlier = as_index(value_of(use) - 1, _MOST_USES)

        def weigh(out: Statements, pending: int) -> None:
            if self.vector_terms or self.sizes.facts.pair_loads:
                self._weigh(out, pending)
                self.streamed.release(out, use)
            else:
                out.use(hopper.MmaWait(pending))
                self.streamed.release(out, use)
                self._weigh(out)

        def start_earlier_sums(out: Statements) -> None:
            out.extend(self.steps.rescaled())
            self.summed.wait(out, earlier)
            self._start_sums(out, 0, earlier)

        def end_earlier_sums(out: Statements) -> None:
            out.use(hopper.MmaWait(0))
            self.summed.release(out, earlier)

        def first_step(out: Statements) -> None:
            self._start_scores(out)
            weigh(out, 0)
            self._pack(out)

        def later_step(out: Statements) -> None:
            self._start_scores(out)
            start_earlier_sums(out)
            weigh(out, 1)
            # ptxas would move the next wait ahead of the weights, but it moves nothing across a
            # loop. This one ends at once.
            self.held.wait(out, self.round.index)
            end_earlier_sums(out)
            self._pack(out)

        def last_sums(out: Statements) -> None:
            self.held.release(out, self.round.index)
            start_earlier_sums(out)
            end_earlier_sums(out)

        self._with_uses(out, first_step, first)
        self._each_step(out, first + 1, end, later_step)
        self._with_uses(out, last_sums)

    def _with_two_scores(self, out: Statements, first: Index, end: Index) -> None:
        use, sums = self.use.index, range(len(self.steps.sums))
        takes_twin = self.sweep.takes_twin
        lags = self.sweep.lags
        twin_line = self.frame.declare("twinline", S32, 1, REGISTERS) if lags else None

        def step(out: Statements, is_first: bool = False) -> None:
            self._start_scores(out)
            self._weigh(out, 1, 0)
            self._pack(out)
            if self.summed is not self.streamed:
                self.streamed.release(out, use)
                self.summed.wait(out, use)
            later = list(reversed(sums))
            if takes_twin:
                if len(later) > 1:
                    self._start_sums(out, later.pop(0), use)
                self._share_slopes(out, lags)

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
                out.put(twin_line, ZERO, line, TRUE, frozenset())
            out.use(hopper.MmaWait(0))
            self.summed.release(out, use)

        def last_twin(out: Statements) -> None:
            assert twin_line
            out.use(hopper.Wait(), (self.slopes_written, ZERO), (use + 1) % 2)
            self._add_to_twin(out, *self._lagging(twin_line), lambda _: None, 0)

        if lags:
            self._with_uses(out, functools.partial(step, is_first=True), first)
        self._each_step(out, first + int(lags), end, step)
        if lags:
            self._with_uses(out, last_twin)
        self.held.release(out, self.round.index)

    def _lagging(self, twin_line: Buffer) -> tuple[Index, Index]:
        """The use and the first streamed line of the step before."""
        count = (self.blocks.left // self.sweep.lines).high + 1
        line = as_index(twin_line.load(ZERO), count) * self.sweep.lines
        return as_index(value_of(self.use.index) - 1, _MOST_USES), line

    def _store_matrices(
        self, out: Statements, registers: Buffer, columns: range, box: Callable[[int], Address]
    ) -> None:
        """Puts some columns of a warp's packed registers into swizzled boxes of 16 rows."""
        lane = self.thread.index % 32
        for column in columns[::16]:
            chunk = value_of(lane // 16 + column % BOX // 8) ^ value_of(lane % 8)
            array, start = box((column - columns.start) // BOX)
            address = array, start + lane % 16 * LINE + as_index(chunk, 8) * CHUNK
            out.use(hopper.MoveMatrices(self.frame.name_of(registers), column // 4, True), address)

    def _share_slopes(self, out: Statements, lags: bool) -> None:
        """One mbarrier counts the warps that have written a step's first weights."""
        sizes, use, written = self.sizes, self.use.index, (self.slopes_written, ZERO)
        start = use % sizes.slope_stages * sizes.slope_bytes
        start += (self.group.index * 4 + self.warp.index) * WARP_BOX
        if lags:  # It also shows that nobody still reads the stage of three steps ago.
            out.use(hopper.Wait(), written, (use + 1) % 2)

        def box(number: int) -> Address:
            return self.slopes, start + number * sizes.block_m * LINE

        self._store_matrices(out, self.shares[0], range(self.sweep.lines), box)
        out.use(hopper.SyncWarp(for_async=True))
        out.use(hopper.Arrive(), written)
        if not lags:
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
        for start in range(0, sizes.twin_parts, self.sweep.groups):
            part = self.group.index + start
            down, box = part // across, self.blocks.piece * across + part % across
            slopes = self.slopes, use % sizes.slope_stages * sizes.slope_bytes + down * box_bytes
            held = self.held.at(self.round.index, box * box_bytes)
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
        value, varies = self._twin_registers.load(tile.number), frozenset(tile.out.tile)
        tile.out.put(self.leaving, self._own_boxes // 4 + place, value, TRUE, varies)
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
            if count and when.number is not False:
                adding = hopper.TmaAdd(self.frame.name_of(sums), count * _PIECE_BYTES, _PIECE_BYTES)
                out.use(adding, (self.leaving, self._own_boxes), piece, when=when)

    def _store(self, out: Statements, number: int) -> None:
        """Through the warp's own boxes, so that the next tile need not wait for the stores."""
        node, blocks, width = self.blocks.node, self.blocks, self.sizes.widths[number]
        size, boxes = self.problem.widths[number], self.sizes.leaving_boxes
        lines = as_lines(node.results[number], node.places[number], blocks.held, size)
        if not lines or not boxes or size % 8:
            out.extend(self.steps.stored(number))
            return
        words = self.frame.declare(f"{'ab'[number]}words", F32, width // 4, REGISTERS)
        out.extend(self.steps.packed([self.steps.sums[number]], [words], lines.buffer.type))
        copy = hopper.TmaStore(self.frame.add_map(lines.buffer, lines.tensor_map(WARP_ROWS)))
        line = blocks.top + self.group.index * ROWS + self.warp.index * WARP_ROWS

        def box(number: int) -> Address:
            return self.leaving, self._own_boxes + number * WARP_BOX

        for left in range(0, width, boxes * BOX):
            columns = range(left, min(left + boxes * BOX, width))
            out.use(hopper.TmaWait(0))
            self._store_matrices(out, words, columns, box)
            out.use(hopper.SyncWarp(for_async=True))
            for own, column in enumerate(columns[::BOX]):
                out.use(copy, box(own), *lines.coordinates(line, blocks.piece * width + column))

    def _consume_tile(self, out: Statements, first: Index, end: Index) -> None:
        out.extend(self.steps.started())
        self.held.wait(out, self.round.index)
        if len(self.steps.scores) == 1:
            self._with_one_score(out, first, end)
        else:
            self._with_two_scores(out, first, end)
        out.extend(self.steps.scaled())
        for number in range(len(self.steps.sums)):
            self._store(out, number)
        out.extend(self.steps.statistics_stored())  # A fence before TMA would wait for these.

    def _consume(self, out: Statements) -> None:
        def leave(out: Statements) -> None:
            if self.sizes.leaving_boxes:  # They must outlive TMA's reads.
                out.use(hopper.TmaWait(0))

        warp = _of_first_lane(value_of(self.thread.index // 32 % 4))
        each_tile = functools.partial(self._each_tile, write=self._consume_tile, leave=leave)
        run_once(out, {self.warp: as_index(warp, 4)}, each_tile)

    def body(self) -> Body:
        sweep, out = self.sweep, Statements.over(self.frame)
        self.frame.write_to(self.region.outputs)
        self.held.init(out, self._warps)
        self.streamed.init(out, self._warps, producers=2 if self.vector_terms else 1)
        if self.summed is not self.streamed:
            self.summed.init(out, self._warps)
        if sweep.takes_twin:
            out.use(hopper.Init(1, self._warps), (self.slopes_written, ZERO))
        if self.region.counter:
            self.tickets.init(out, self._warps + bool(self.vector_terms))
        out.use(hopper.Start())
        consumer, producer = self.sizes.role_registers
        role = hopper.Role(sweep.groups, 1, producer, False, not self.vector_terms, sweep.resident)
        run_slot(out, role, Variable("I18", 1), self._produce)
        role = hopper.Role(0, sweep.groups, consumer, resident=sweep.resident)
        run_slot(out, role, self.group, self._consume)
        return enclosed([(GRID, self.block), (THREAD, self.thread)], tuple(out.outside))


def tma_attention_kernel(frame: Frame, region: TmaAttention, target: Target) -> Body:
    return _Writer(frame, region, target).body()
