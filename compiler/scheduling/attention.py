"""Makes each node of attention a region: which lines each block takes, and how it loads them."""

import functools

from ...ptx_kernels.launching import ceil_div
from ..fusion.regions import AttentionRegion
from ..graph.buffers import Buffer, placed_at
from ..graph.builder import GraphBuilder
from ..graph.expressions import Expr, below
from ..graph.graph import Graph
from ..graph.indices import Index, Variable
from ..graph.nodes import Attention
from ..graph.problems import coordinate
from ..graph.terms import substitution
from ..target import Target, Targets
from .operands import Operand, zero_unless
from .rule import Rule
from .schedules import Footprint, ScheduledRegion
from .sweeps import Sweep, SweepSizes
from .tilings import GROUP

_LEAST_READERS = 4  # of a streamed line, for packing it to pay


def _largest_divisor(number: int, most: int) -> int:
    return max(n for n in range(1, max(min(number, most), 1) + 1) if not number % n)


class AttentionBlocks:
    """The `grid` counts samples, heads, splits, blocks, samples and heads again, and pieces.

    Where blocks differ in length, the longest must start first. That order spans as many heads as
    half of the L2 cache can hold the streamed lines of.
    """

    def __init__(self, node: Attention, sweep: Sweep, target: Target) -> None:
        problem = node.problem
        self.sizes = sizes = SweepSizes(problem, sweep)
        line = sum(problem.depths) + (sum(problem.widths) if problem.exponent else 0)
        cached = target.l2_bytes // 2 // (problem.kv_len * line * sizes.type.size)
        cached = cached if problem.skips_first or problem.skips_last else 0
        heads = _largest_divisor(problem.heads, cached)
        samples = _largest_divisor(problem.batch, cached // problem.heads)
        blocks = ceil_div(problem.q_len, sizes.block_m)
        outer = problem.batch // samples, problem.heads // heads, problem.splits, blocks
        counts = *outer, samples, heads, sizes.pieces
        self.grid = [Variable(f"I{10 + number}", count) for number, count in enumerate(counts)]
        self.step = Variable("I8", ceil_div(problem.kv_len, problem.splits * sweep.lines))
        self.shares_lines = blocks * sizes.pieces >= _LEAST_READERS
        first_sample, first_head, split, block, sample, head, self.piece = (
            variable.index for variable in self.grid
        )
        self.top = (blocks - 1 - block if problem.skips_last else block) * sizes.block_m
        self.left = (split * self.step.size + self.step.index) * sweep.lines
        sample_of, head_of, self.held, self.streamed, split_of = problem.variables
        own = {sample_of: first_sample * samples + sample, head_of: first_head * heads + head}
        self.node = node.rewritten(substitution(own | {split_of: split}))

    def operand(self, value: Expr, size: int, is_held: bool, width: int = 0) -> Operand:
        """With a `width`, it is this block's piece of a summed operand."""
        sizes = self.sizes
        own, start = (self.held, self.top) if is_held else (self.streamed, self.left)
        lines = sizes.block_m if is_held else sizes.sweep.lines

        def element(line: Index, k: Index) -> Expr:
            line += start
            k += self.piece * width
            placed = placed_at(value, (own, coordinate(size)), (line, k)).to(sizes.type)
            return zero_unless(below(line, own.size) & below(k, size), placed)

        if width and not sizes.is_narrow:
            chunks = sizes.chunks(lines)
            return Operand.of(lambda k, line: element(line, k), width, chunks, sizes.type)
        return Operand.of(element, lines, sizes.room(width or size), sizes.type, sizes.swizzled)


class TiledAttention(AttentionRegion):
    blocks: AttentionBlocks
    held: tuple[Operand, ...]  # one for each score
    streamed: tuple[Operand, ...]  # one for each score, and then one for each sum

    @functools.cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        packs = (buffer for operand in self.streamed for buffer in operand.buffers)
        return tuple(sorted({*self.anchor.inputs, *packs}, key=lambda buffer: buffer.id))

    def scheduled(self) -> ScheduledRegion:
        sizes, problem = self.blocks.sizes, self.anchor.problem
        return ScheduledRegion(
            origins=self.origins,
            region=self,
            schedule=sizes.sweep,
            description=sizes.sweep.describe(problem),
            footprint=Footprint(sizes.sweep.groups * GROUP, sizes.registers, sizes.shared_bytes),
            subject=problem,
            bytes_moved=sum(buffer.nbytes for buffer in (*self.anchor.inputs, *self.outputs)),
            multiplications=problem.multiplications,
            precision=problem.precision,
        )


def _tiled(builder: GraphBuilder, node: Attention, sweep: Sweep, target: Target) -> TiledAttention:
    blocks = AttentionBlocks(node, sweep, target)
    held, streamed = [], []
    for (own, other), depth in zip(blocks.node.pairs, node.problem.depths, strict=True):
        held.append(blocks.operand(own, depth, True))
        streamed.append(blocks.operand(other, depth, False))
    summed = zip(blocks.node.summed, node.problem.widths, blocks.sizes.widths, strict=True)
    streamed += [blocks.operand(value, size, False, width) for value, size, width in summed]
    builder.follow(node, node.problem)
    packs = {
        operand: operand.packed(builder)
        for operand in dict.fromkeys(streamed)
        if blocks.shares_lines and not operand.is_plain
    }
    streamed = tuple(packs.get(operand, operand) for operand in streamed)
    return TiledAttention(
        origins=node.origins, anchor=node, blocks=blocks, held=tuple(held), streamed=streamed
    )


def with_tiled_attention(graph: Graph, agent: Rule, targets: Targets) -> Graph:
    builder = GraphBuilder(graph.next_id)
    for node in graph.steps:
        if isinstance(node, Attention):
            target = targets[node.device]
            node = _tiled(builder, node, agent.sweep(node.problem, target), target)
        builder.nodes.append(node)
    return graph.with_steps(builder.nodes)
