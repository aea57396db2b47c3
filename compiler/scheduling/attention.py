"""Makes each node of attention a region, in TMA's loop or in the staged one."""

import functools
import math

from ..graph.buffers import Buffer, placed_at
from ..graph.builder import GraphBuilder
from ..graph.expressions import Expr, below
from ..graph.graph import Graph
from ..graph.indices import Index
from ..graph.nodes import Attention
from ..graph.problems import coordinate
from ..target import Target, Targets
from .attention_blocks import AttentionBlocks, TiledAttention
from .rule import Rule
from .schedules import Footprint
from .sweeps import Sweep, SweepSizes
from .tiling.operands import Operand, zero_unless
from .tiling.tilings import GROUP, ROWS
from .tma_attention import add_tma_region, copied_bytes, facts_of
from .tma_sweeps import TmaOptions, TmaSweep, tma_sweeps

_LEAST_READERS = 4  # of a streamed line, for packing it to pay
_STAGED_FACTOR, _TMA_SECONDS = 1.3, 7e-7  # The staged loop is so much slower, and starts sooner.


class StagedAttention(TiledAttention):
    sizes: SweepSizes
    held: tuple[Operand, ...]  # one for each score
    streamed: tuple[Operand, ...]  # one for each score, and then one for each sum

    @functools.cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        packs = (buffer for operand in self.streamed for buffer in operand.buffers)
        return tuple(sorted({*self.anchor.inputs, *packs}, key=lambda buffer: buffer.id))

    @property
    def footprint(self) -> Footprint:
        sizes = self.sizes
        return Footprint(sizes.sweep.groups * GROUP, sizes.registers, sizes.shared_bytes)


def _operand(
    blocks: AttentionBlocks,
    sizes: SweepSizes,
    value: Expr,
    size: int,
    is_held: bool,
    width: int = 0,
) -> Operand:
    """With a `width`, it is this block's piece of a summed operand."""
    own, start = (blocks.held, blocks.top) if is_held else (blocks.streamed, blocks.left)
    lines = blocks.block_m if is_held else blocks.lines

    def element(line: Index, k: Index) -> Expr:
        line += start
        k += blocks.piece * width
        placed = placed_at(value, (own, coordinate(size)), (line, k)).to(sizes.type)
        return zero_unless(below(line, own.size) & below(k, size), placed)

    if width and not sizes.is_narrow:
        chunks = sizes.chunks(lines)
        return Operand.of(lambda k, line: element(line, k), width, chunks, sizes.type)
    return Operand.of(element, lines, sizes.room(width or size), sizes.type, sizes.swizzled)


def _add_staged_region(
    builder: GraphBuilder, node: Attention, sweep: Sweep, target: Target
) -> None:
    sizes = SweepSizes(node.problem, sweep)
    blocks = AttentionBlocks(node, sizes.block_m, sweep.lines, sizes.pieces, target)
    operand = functools.partial(_operand, blocks, sizes)
    held, streamed = [], []
    for (own, other), depth in zip(blocks.node.pairs, node.problem.depths, strict=True):
        held.append(operand(own, depth, True))
        streamed.append(operand(other, depth, False))
    summed = zip(blocks.node.summed, node.problem.widths, sizes.widths, strict=True)
    streamed += [operand(value, size, False, width) for value, size, width in summed]
    packs = {
        operand: operand.packed(builder)
        for operand in dict.fromkeys(streamed)
        if blocks.readers >= _LEAST_READERS and not operand.is_plain
    }
    streamed = tuple(packs.get(operand, operand) for operand in streamed)
    fields = {"blocks": blocks, "sizes": sizes, "held": tuple(held), "streamed": streamed}
    builder.nodes.append(StagedAttention(origins=node.origins, anchor=node, **fields))


def _options(node: Attention, twin: Attention | None, target: Target) -> TmaOptions:
    facts, problem = facts_of(node), node.problem
    if not (alone := tma_sweeps(facts, target, takes_twin=False)):
        return TmaOptions(problem, {None: 0})
    moving = sum(x.nbytes for x in (*node.inputs, *node.outputs)) / target.bytes_a_second

    def seconds(arithmetic: float, further_bytes: int = 0) -> float:
        """The further bytes are those of a kernel before or after."""
        further = further_bytes / target.bytes_a_second + target.launch_seconds
        return math.hypot(arithmetic, moving) + (further if further_bytes else 0)

    copies = 2 * copied_bytes(node)
    # In decoding both loops only wait for memory.
    factor = 1 if problem.exponent and problem.q_len <= ROWS // 2 else _STAGED_FACTOR
    options: dict[TmaSweep | None, float] = {None: seconds(factor * min(alone.values()))}
    options |= {sweep: seconds(own, copies) + _TMA_SECONDS for sweep, own in alone.items()}
    apart = min(_options(twin, None, target).seconds.values()) if twin else 0
    if twin:
        options = {sweep: own + apart for sweep, own in options.items()}
        # Its float32 sums are cleared, added to, and then read.
        sums = 14 * problem.batch * problem.heads * problem.kv_len * problem.depths[0]
        for sweep, own in tma_sweeps(facts, target, takes_twin=True).items():
            options[sweep] = seconds(own, copies + sums) + _TMA_SECONDS + target.launch_seconds
    return TmaOptions(problem, options, apart)


def with_tiled_attention(graph: Graph, agent: Rule, targets: Targets) -> Graph:
    nodes = [node for node in graph.steps if isinstance(node, Attention)]
    chosen: dict[Attention, TmaSweep | None] = {}
    taken_in = set()
    for node in sorted(nodes, key=lambda node: not node.twin):
        if node not in taken_in:
            twin = graph.producers.get(node.twin) if node.twin else None
            assert twin is None or isinstance(twin, Attention)
            options = _options(node, twin, target := targets[node.device])
            sweep = agent.tma_sweep(options, target) if len(options.seconds) > 1 else None
            chosen[node] = sweep
            taken_in |= {twin} if sweep and sweep.takes_twin else set()
    builder = GraphBuilder(graph.next_id)
    for node in graph.steps:
        if not isinstance(node, Attention):
            builder.nodes.append(node)
        elif node not in taken_in:
            target = targets[node.device]
            builder.follow(node, node.problem)
            if sweep := chosen[node]:
                add_tma_region(builder, node, sweep, target)
            else:
                _add_staged_region(builder, node, agent.sweep(node.problem, target), target)
    tiled = graph.with_steps(builder.nodes)
    return tiled.in_order().pruned() if taken_in else tiled
