"""The shared memory of attention's kernels on Hopper, and their loops over tiles and steps.

A block stays on its multiprocessor, and takes one tile of held lines after another.
"""

import functools
from collections.abc import Callable

from ....grammar.kernels.program import EXIT, ONCHIP, REGISTERS
from ....ptx_kernels.launching import ceil_div
from ....ptx_kernels.loops import hopper
from ....ptx_kernels.loops.staged import LINE
from ...graph.buffers import placed_at
from ...graph.expressions import (
    FALSE,
    Expr,
    as_index,
    below,
    constant,
    value_of,
    where,
)
from ...graph.indices import ZERO, Index, Variable, delinearize
from ...graph.types import BOOL, F32, S32, S64, U8
from ...scheduling.tma_attention import TmaAttention, line_vectors
from ...scheduling.tma_sweeps import BARRIER_BYTES, WARP_BOX
from ...target import Target
from ..frames import Frame
from ..rings import MOST_USES, Address, Ring, of_first_lane, run_once, run_slot
from ..statements import Statements

Write = Callable[[Statements], None]


class TmaLoop:
    """Its methods write what the producer and the consumers do alike."""

    def __init__(self, frame: Frame, region: TmaAttention, target: Target) -> None:
        self.frame, self.region, self.blocks = frame, region, region.blocks
        self.sizes = sizes = region.sizes
        self.problem, self.sweep = sizes.problem, sizes.sweep
        self.thread = Variable("I9", sizes.threads)
        self.block = Variable("I0", min(sizes.tiles, target.multiprocessors * self.sweep.resident))
        rounds = sizes.tiles + 1 if region.counter else ceil_div(sizes.tiles, self.block.size)
        self.round = Variable("I20", rounds)
        self.use = Variable("I21", MOST_USES)  # counts a block's steps, over all its tiles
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
        if size := sizes.leaving_boxes * WARP_BOX * self.warps:
            self.leaving = frame.declare("leaving", F32, size // 4, ONCHIP, taken(size))
        self.vector_terms = line_vectors(self.region.anchor)
        if size := sizes.vector_bytes:
            self.vectors = frame.declare("vectors", F32, size // 4, ONCHIP, taken(size))
        if self.region.counter:
            start = sizes.shared_bytes - 16
            self.tickets = Ring(frame, "tickets", 2, 4, start, start - 32)
            self.numbers = frame.declare("numbers", S32, 2, ONCHIP, start)

    @property
    def warps(self) -> int:
        """Of the consumers."""
        return 4 * self.sweep.groups

    def at_head(self, term: Expr | Index) -> Expr:
        """For the present tile."""
        sample, head, *_, split = self.problem.variables
        own = self.blocks.sample, self.blocks.head, self.blocks.grid[2].index
        return placed_at(term, (sample, head, split), own)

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
            number = out.named(out.value(of_first_lane(self.numbers.load(place))), S32)
            self.tickets.release(out, now)
            return as_index(number, tiles + self.block.size)
        ticket = Variable("I22", tiles)

        def tell(out: Statements, number: Index) -> None:
            out.put(self.numbers, place, value_of(number, S32))

        def draw(out: Statements) -> None:
            counter = self.frame.name_of(self.region.counter)  # pyright: ignore[reportArgumentType]
            last = [ZERO + tiles - 1] if self.frame.is_padded else []
            drawing = hopper.Ticket(counter, 0 if last else tiles)
            number = ticket.index + self.block.size
            run_slot(out, drawing, ticket, lambda out: tell(out, number), *last)

        self.tickets.wait_until_empty(out, now)
        run_once(out, {}, lambda out: tell(out, self.block.index), below(now, 1))
        run_once(out, {}, draw, below(0 - now, 0))
        out.use(hopper.Expect(), self.tickets.full(now), ZERO)
        return as_index(self.numbers.load(place), tiles + self.block.size)

    def each_tile(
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

        out.put(self._uses, ZERO, constant(0, S32))
        run_slot(
            out, hopper.Range(), self.round, each_round, ZERO, ZERO + self.round.size, ZERO + 1
        )
        leave(out)

    def with_uses(self, out: Statements, write: Write, step: Index | None = None) -> None:
        """In `write`, the variable `use` counts the steps so far. It may be for one more step."""
        own = Statements.over(self.frame)
        uses = self._uses.load(ZERO)
        values = {self.use: as_index(uses, MOST_USES)}
        if step is not None:
            listed = self.blocks.listed.items()
            values |= {name: placed_at(x, [self.blocks.step], [step]) for name, x in listed}
            values |= {} if step is self.blocks.step.index else {self.blocks.step: step}
        run_once(own, values, write)
        if step is not None:
            own.put(self._uses, ZERO, uses + 1)
        out.extend(own.outside)

    def each_step(self, out: Statements, first: Index, end: Index, write: Write) -> None:
        step = self.blocks.step
        if (end - first).high > 0:
            each = functools.partial(self.with_uses, write=write, step=step.index)
            run_slot(out, hopper.Range(), step, each, first, end, ZERO + 1)

    def vector_places(self) -> dict[Expr, Address]:
        lines, count = self.sweep.lines, len(self.vector_terms)
        stage = self.use.index % self.sweep.stages
        return {
            self.at_head(term): (self.vectors, (stage * count + number) * lines)
            for number, term in enumerate(self.vector_terms)
        }

    def start(self, out: Statements) -> None:
        """All threads set up the mbarriers."""
        self.held.init(out, self.warps)
        self.streamed.init(out, self.warps, producers=2 if self.vector_terms else 1)
        if self.summed is not self.streamed:
            self.summed.init(out, self.warps)
        if self.sweep.takes_twin:
            out.use(hopper.Init(1, self.warps), (self.slopes_written, ZERO))
        if self.region.counter:
            self.tickets.init(out, self.warps + bool(self.vector_terms))
        out.use(hopper.Start())
