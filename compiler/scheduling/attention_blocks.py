"""Which lines each block of attention takes, whichever loop it runs in."""

import functools
from typing import Any

from ...ptx_kernels.launching import ceil_div, round_up
from ..fusion.regions import AttentionRegion
from ..graph.buffers import placed_at
from ..graph.expressions import Expr, as_index, below, masked, value_of
from ..graph.indices import ZERO, Index, Variable
from ..graph.nodes import Attention
from ..graph.operators.masks import BAND
from ..graph.problems import PRECISIONS
from ..graph.terms import substitution
from ..graph.types import S32
from ..target import Target
from .schedules import Footprint, ScheduledRegion

_MOST_WAVES = 4


def _largest_divisor(number: int, most: int) -> int:
    return max(n for n in range(1, max(min(number, most), 1) + 1) if not number % n)


class AttentionBlocks:
    """The `grid` counts samples, heads, splits, blocks, samples and heads again, and pieces.

    Where blocks differ in length, the longest must start first. That order spans as many heads as
    half of the L2 cache can hold the streamed lines of, and no more than a few waves of blocks.
    """

    def __init__(
        self, node: Attention, block_m: int, lines: int, pieces: int, target: Target
    ) -> None:
        problem = node.problem
        self.block_m, self.lines = block_m, lines
        line = sum(problem.depths) + (sum(problem.widths) if problem.exponent else 0)
        line *= PRECISIONS[problem.precision].size
        cached = target.l2_bytes // 2 // (problem.kv_len * line)
        blocks = ceil_div(problem.q_len, block_m)
        few = _MOST_WAVES * target.multiprocessors // blocks  # heads that run nearly together
        cached = few if problem.batch * problem.heads <= few else min(cached, few)
        cached = cached if problem.skips_first or problem.skips_last else 0
        heads = _largest_divisor(problem.heads, cached)
        samples = _largest_divisor(problem.batch, cached // problem.heads)
        outer = problem.batch // samples, problem.heads // heads, problem.splits, blocks
        counts = *outer, samples, heads, pieces
        self.grid = [Variable(f"I{10 + number}", count) for number, count in enumerate(counts)]
        self.sections = outer[0] * outer[1] * outer[2]  # each with its longest blocks first
        self.readers = blocks * pieces  # of each streamed line
        first_sample, first_head, split, block, sample, head, self.piece = (
            variable.index for variable in self.grid
        )
        self.sample, self.head = first_sample * samples + sample, first_head * heads + head
        self.top = (blocks - 1 - block if problem.skips_last else block) * block_m
        sample_of, head_of, self.held, self.streamed, split_of = problem.variables
        own = {sample_of: self.sample, head_of: self.head, split_of: split}
        self.node = node.rewritten(substitution(own))

        # A mask may list its ragged block before others, which then lie past the last line.
        positions = round_up(problem.kv_len, problem.granule[1] if problem.granule else 1)
        self.step = Variable("I8", ceil_div(positions, problem.splits * lines))
        self._start = split * self.step.size * lines
        self.position = self.left = self._start + self.step.index * lines
        self.listed: dict[Variable, Index] = {}  # Each step must set these before it uses `left`.
        if self.node.order is not None:
            left = placed_at(self.node.order, (self.held, self.streamed), (self.top, self.position))
            number = Variable("I17", (left // lines).high + 1)
            self.listed, self.left = {number: left // lines}, number.index * lines

    def _over_lines(self, op: str, bound: Expr, offsets: tuple[int, ...], neutral: int) -> Expr:
        """Combines a bound at these offsets in each of the block's bands."""
        bounds = []
        for top in (self.top + start for start in range(0, self.block_m, BAND)):
            for offset in offsets:
                at_line = placed_at(bound, [self.held], [top + offset])
                bounds.append(masked(below(top, self.held.size), at_line, neutral) + 0)
        return functools.reduce(getattr(Expr, op), dict.fromkeys(bounds))

    def steps(self) -> tuple[Index, Index]:
        """The first step in which a pair may count, and the one after the last."""
        count, lines = self.step.size, self.lines
        if not self.node.bounds:
            return ZERO, ZERO + count

        def step_at(line: Expr) -> Index:
            own = (line - value_of(self._start, S32)).max(0).min(count * lines)
            return as_index(own, count * lines + 1) // lines

        first = self._over_lines("min", self.node.bounds[0], (0,), self.streamed.size)
        end = self._over_lines("max", self.node.bounds[1], (BAND - 1,), 0)
        return step_at(first), step_at(end + (lines - 1))

    def interior(self) -> tuple[Expr, Expr]:
        """The positions between which the node allows every pair of this block."""
        first, end = self.node.interior
        edges = 0, BAND - 1
        return self._over_lines("max", first, edges, 0), self._over_lines(
            "min", end, edges, 1 << 30
        )


class TiledAttention(AttentionRegion):
    blocks: AttentionBlocks
    sizes: Any  # a `BlockSizes` of its loop

    @property
    def footprint(self) -> Footprint:
        raise NotImplementedError

    def scheduled(self) -> ScheduledRegion:
        problem, sweep = self.anchor.problem, self.sizes.sweep
        return ScheduledRegion(
            origins=self.origins,
            region=self,
            schedule=sweep,
            description=sweep.describe(problem),
            footprint=self.footprint,
            subject=problem,
            bytes_moved=sum(buffer.nbytes for buffer in (*self.anchor.inputs, *self.outputs)),
            multiplications=problem.multiplications,
            precision=problem.precision,
        )
