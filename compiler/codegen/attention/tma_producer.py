"""The producer of attention's kernels on Hopper.

One thread asks TMA for the operands, and a warp beside it computes each streamed line's vectors.
"""

import functools
from collections.abc import Sequence

from ....ptx_kernels.launching import ceil_div
from ....ptx_kernels.loops import hopper
from ....ptx_kernels.loops.staged import LINE
from ...graph.buffers import placed_at
from ...graph.expressions import (
    below,
    masked,
    value_of,
)
from ...graph.indices import ZERO, Index, Variable
from ...scheduling.tiling.tilings import GROUP
from ...scheduling.tma_attention import Lines
from ...scheduling.tma_sweeps import BOX
from ..rings import Ring, run_once
from ..statements import Statements
from .tma_loop import TmaLoop


class Producer:
    def __init__(self, loop: TmaLoop) -> None:
        self.loop, self.frame, self.region = loop, loop.frame, loop.region
        self.blocks, self.sizes = loop.blocks, loop.sizes
        self.problem, self.sweep = loop.problem, loop.sweep

    def _load(
        self,
        out: Statements,
        ring: Ring,
        use: Index,
        operands: Sequence[tuple[Lines, int]],  # each with its boxes
        line: Index,
        left: Sequence[Index] = (ZERO, ZERO),
    ) -> None:
        rows = self.sizes.block_m if ring is self.loop.held else self.sweep.lines
        ring.acquire(out, use, ring.size)
        start = 0
        for (lines, boxes), first in zip(operands, left, strict=False):
            copy = hopper.TmaLoad(self.frame.add_map(lines.buffer, lines.tensor_map(rows)))
            for box in range(boxes):
                at = map(self.loop.at_head, lines.coordinates(line, first + box * BOX))
                out.use(copy, ring.at(use, start), ring.full(use), *at)  # pyright: ignore[reportArgumentType]
                start += rows * LINE

    def _load_tile(self, out: Statements, first: Index, end: Index) -> None:
        region, sizes, blocks, use = self.region, self.sizes, self.blocks, self.loop.use.index

        def step(out: Statements) -> None:
            streamed = [*zip(region.streamed, sizes.depth_boxes, strict=True)]
            self._load(out, self.loop.streamed, use, streamed, blocks.left)
            if summed := [*zip(region.summed, sizes.width_boxes, strict=True)]:
                pieces = [blocks.piece * width for width in sizes.widths]
                self._load(out, self.loop.summed, use, summed, blocks.left, pieces)

        # The first step's stage is free before the held lines' is.
        self.loop.with_uses(out, step, first)
        held = [*zip(region.held, sizes.depth_boxes, strict=True)]
        self._load(out, self.loop.held, self.loop.round.index, held, blocks.top)
        self.loop.each_step(out, first + 1, end, step)

    def _fill_vectors(self, out: Statements) -> None:
        blocks, lines = self.blocks, self.sweep.lines
        rounds = Variable("I4", ceil_div(lines, 32))
        own = Statements.over(self.frame, rounds, Variable("I6", 1))
        column = rounds.index * 32 + self.loop.thread.index % 32
        line = blocks.left + column
        places = self.loop.vector_places()
        values = [placed_at(term, [blocks.streamed], [line]) for term in places]
        values = [masked(below(line, self.problem.kv_len), value) for value in values]
        for value in values:  # The loads need not wait for the stage.
            own.value(value)
        self.loop.streamed.wait_until_empty(own, self.loop.use.index)
        for (array, start), value in zip(places.values(), values, strict=True):
            own.put(array, start + column, value, below(column, lines))
        self.loop.streamed.commit(own, self.loop.use.index)
        out.extend(own.outside)

    def produce(self, out: Statements) -> None:
        loading = functools.partial(self.loop.each_tile, write=self._load_tile, draws=True)
        fill_tile = functools.partial(self.loop.each_step, write=self._fill_vectors)
        filling = functools.partial(self.loop.each_tile, write=fill_tile)
        if not self.loop.vector_terms:
            loading(out)
            return
        own = value_of(self.loop.thread.index % GROUP)
        run_once(out, {}, loading, own.eq(0))
        run_once(out, {}, filling, (own >> 5).eq(1))
