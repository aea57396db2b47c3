"""Makes each matmul a region. Its tiling comes first, since that decides what its epilogue fits."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ...ptx_kernels.launching import round_up
from ...ptx_kernels.loops.staged import CHUNK
from ..fusion.epilogues import Epilogue
from ..fusion.grouping import grouped
from ..fusion.inlining import latest_matmuls
from ..fusion.regions import Export, LoopRegion, MatmulRegion
from ..fusion.work import Work, bytes_moved, instruction_count, loads
from ..graph.buffers import Buffer, placed_at
from ..graph.builder import GraphBuilder
from ..graph.graph import Graph
from ..graph.nodes import Loop, Matmul, Node
from ..graph.problems import PRECISIONS
from ..target import Target, Targets
from .epilogue_costs import EpilogueCost, EpilogueCosts
from .estimates import tilings
from .listing import MatmulFacts, Side, is_stored, registers, resident
from .operands import Matrices, Operand, as_matrices, packed_matrices, staged_operands
from .rule import Rule
from .schedules import Footprint, ScheduledRegion
from .tilings import TMA, Layout, Tiling

_EXCHANGE_BYTES = 4096  # of shared memory, through which a reduction's warps combine
_TMA_REGISTERS = 168  # at its start. The loop then moves them from its producer to its consumers.


def on_chip_starts(tile: Buffer, works: Sequence[Work]) -> tuple[dict[Buffer, int], int]:
    """In bytes, of the tile and of what its epilogue keeps beside it. Also returns their end."""
    starts, end = {}, 0
    for buffer in (tile, *(store.buffer for work in works for store in work.stores)):
        if buffer.is_on_chip:
            starts[buffer] = round_up(end, CHUNK)
            end = starts[buffer] + buffer.nbytes
    return starts, end


def _staged_bytes(layout: Layout, tile: Buffer, works: Sequence[Work]) -> int:
    exchanged = _EXCHANGE_BYTES if any(work.collectives for work in works) else 0
    return max(layout.stages_bytes, on_chip_starts(tile, works)[1]) + exchanged


class TiledMatmul(MatmulRegion):
    layout: Layout
    operands: tuple[Operand | Matrices, ...]
    works: tuple[Work, ...]  # The staged loop's epilogue runs them in turn.
    costs: EpilogueCosts

    @functools.cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        operands = [buffer for operand in self.operands for buffer in operand.buffers]
        others = [x for node in self.epilogue for x in node.inputs if not x.is_on_chip]
        is_tma = self.layout.tiling.unit == TMA
        return tuple(dict.fromkeys(others + operands if is_tma else operands + others))

    @property
    def resident(self) -> int:
        facts, target = self.costs.tilings.facts, self.costs.tilings.target
        return int(resident(self.layout, registers(self.layout, facts), target))

    def scheduled(self) -> ScheduledRegion:
        layout, facts = self.layout, self.costs.tilings.facts
        if layout.tiling.unit == TMA:
            loop = layout.persistent
            footprint = Footprint(loop.THREADS, _TMA_REGISTERS, loop.MOST_SHARED, loop.cluster)
        else:
            shared_bytes = _staged_bytes(layout, self.tile, self.works)
            footprint = Footprint(layout.threads, int(registers(layout, facts)), shared_bytes)
        stored = sum(buffer.nbytes for buffer in self.outputs)
        return ScheduledRegion(
            origins=self.origins,
            region=self,
            schedule=layout.tiling,
            description=layout.tiling.describe(),
            footprint=footprint,
            subject=self.costs,
            bytes_moved=facts.a.bytes_read + facts.b.bytes_read + stored,
            multiplications=layout.problem.multiplications,
            precision=layout.problem.precision,
        )


def _side(node: Matmul, is_b: bool) -> Side:
    problem = node.problem
    if is_b:
        value, (_, line, k, *_) = node.b, problem.b_variables
    else:
        value, (_, k, *_, line) = node.a, problem.a_variables
    type = PRECISIONS[problem.precision]
    chunks = max(k.size * type.size // CHUNK, 1)
    probe = Operand.of(lambda *at: placed_at(value, (line, k), at), line.size, chunks, type)
    is_ragged = problem.channels * type.size % CHUNK
    return Side(
        elements=math.prod(variable.size for variable in value.variables),
        bytes_read=sum(map(bytes_moved, loads(value))),
        instruction_count=instruction_count(value),
        along_k=probe.lies_along_k,
        is_plain=probe.is_plain and not is_ragged and problem.precision != "tf32",
        suits_tma=problem.is_plain_matmul and as_matrices(node, is_b) is not None,
    )


class _Tiler:
    """For one matmul. Its `followers` are the nodes that depend on no later one."""

    def __init__(
        self,
        graph: Graph,
        builder: GraphBuilder,
        node: Matmul,
        followers: list[Node],
        target: Target,
    ) -> None:
        self._graph, self._builder, self._node = graph, builder, node
        self._followers, self._target = followers, target
        self._filters_last = node.output.strides[1] == 1 and node.output.shape[1] > 1
        elements = math.prod(node.output.shape)
        combines = any(
            not isinstance(follower, Loop) or follower.axes or math.prod(follower.space) < elements
            for follower in followers
        )
        self.costs = EpilogueCosts(tilings(self._facts(), target), combines, work_out=self._cost)

    def _facts(self) -> MatmulFacts:
        node = self._node
        few = math.prod(node.output.shape) / 4
        far: set[Buffer] = set()
        bodies = []  # of the maps that are likely to join
        for follower in self._followers:
            is_near = far.isdisjoint(follower.inputs)
            loop = follower if isinstance(follower, Loop) else None
            if is_near and loop and not loop.axes and math.prod(loop.space) > few:
                bodies.append(loop.body)
            else:
                far.update(follower.outputs)
        is_batched = node.problem.b_variables[0] in node.b.variables
        sides = _side(node, False), _side(node, True)
        instructions = min(instruction_count(*bodies), 60)
        return MatmulFacts(node.problem, *sides, is_batched, self._filters_last, instructions)

    def _epilogue(self, layout: Layout, followers: Sequence[Node]) -> Epilogue:
        strides = layout.tile_strides(self._filters_last)
        type = self._node.output.type
        tile = self._builder.buffer(type, layout.tile_shape, strides, is_on_chip=True)
        epilogue = Epilogue(
            self._builder, self._node, tile, layout.spans, layout.tiling.unit == TMA
        )
        if layout.tiling.parts > 1:
            epilogue.in_partial_sums(layout.tiling.parts, layout.part)
            return epilogue
        epilogue.take(followers)
        absorbed = set(epilogue.absorbed)
        for buffer, (_, axes, value) in epilogue.members.items():
            if buffer in self._graph.results or not absorbed.issuperset(
                self._graph.readers[buffer]
            ):
                epilogue.export(buffer, axes, value, buffer.place)
        return epilogue

    def _cost(self, tiling: Tiling) -> EpilogueCost:
        """Of what its epilogue stores, and of reading that again."""
        epilogue = self._epilogue(Layout(self._node.problem, tiling), self._followers)
        outside = set(self._followers) - {member.node for member in epilogue.members.values()}
        stored = seconds = later_seconds = 0
        for buffer in (node.output for node in epilogue.nodes if isinstance(node, Export)):
            once = buffer.nbytes / self._target.bytes_a_second
            again = once + self._target.launch_seconds
            readers = outside.intersection(self._graph.readers[buffer])
            reduces = any(isinstance(reader, Loop) and reader.axes for reader in readers)
            stored += buffer.nbytes
            seconds += once if buffer in epilogue.members else once + again
            later_seconds += (again if readers else 0) + (once / 2 if reduces else 0)
        return EpilogueCost(stored, seconds, later_seconds, len(epilogue.absorbed))

    def _fitting_epilogue(self, layout: Layout) -> tuple[Epilogue, tuple[Work, ...]]:
        """It halves the followers until what the epilogue keeps beside the tile fits."""
        followers = self._followers
        while True:
            epilogue = self._epilogue(layout, followers)
            if layout.tiling.unit == TMA:
                return epilogue, ()
            exports = tuple(node.output.view for node in epilogue.nodes if isinstance(node, Export))
            regions = grouped(Graph(tuple(epilogue.nodes), exports, 0).pruned(), Rule())
            works = tuple(step.work for step in regions.steps if isinstance(step, LoopRegion))
            fits = _staged_bytes(layout, epilogue.tile, works) <= self._target.shared_bytes
            if fits or not followers:
                return epilogue, works
            followers = followers[: len(followers) // 2]

    def _operands(self, layout: Layout) -> Iterator[Operand | Matrices]:
        node, builder, facts = self._node, self._builder, self.costs.tilings.facts
        if layout.tiling.unit == TMA:
            for is_b in (False, True):
                yield as_matrices(node, is_b) or packed_matrices(builder, node, is_b)
        else:
            a, b = staged_operands(layout, node, self._target.arch)
            yield a.packed(builder) if is_stored(layout, facts.a, False) else a
            yield b.packed(builder) if is_stored(layout, facts.b, True) else b

    def replacements(self, tiling: Tiling) -> dict[Node, Node | None]:
        """What becomes of the nodes that it absorbs. The builder gets its region and packs."""
        layout = Layout(self._node.problem, tiling)
        epilogue, works = self._fitting_epilogue(layout)
        self._builder.follow(self._node, self.costs)
        absorbed = epilogue.absorbed
        done = (node for node in (self._node, *self._followers) if node in absorbed)
        region = TiledMatmul(
            origins=tuple(dict.fromkeys(x for node in done for x in node.origins)),
            anchor=self._node,
            tile=epilogue.tile,
            epilogue=tuple(epilogue.nodes),
            layout=layout,
            operands=tuple(self._operands(layout)),
            works=works,
            costs=self.costs,
        )
        self._builder.nodes.append(region)
        new: dict[Node, Node | None] = {}
        for buffer, member in epilogue.members.items():
            new[member.node] = region if buffer in region.outputs else None
        for node, rest in epilogue.rests.items():
            new[node] = dataclasses.replace(rest, serves=self.costs)
        return new


def with_tiled_matmuls(graph: Graph, agent: Rule, targets: Targets) -> Graph:
    followers = defaultdict[Matmul, list[Node]](list)
    for node, matmul in latest_matmuls(graph).items():
        followers[matmul] += [] if node is matmul else [node]
    builder = GraphBuilder(graph.next_id)
    new: dict[Node, Node | None] = {}
    for matmul, later in followers.items():
        builder.device = matmul.device
        tiler = _Tiler(
            graph, builder, matmul, later if agent.fuses() else [], targets[matmul.device]
        )
        new |= tiler.replacements(agent.tiling(tiler.costs))
    steps = filter(None, (new.get(node, node) for node in graph.steps))
    return graph.with_steps([*steps, *builder.nodes]).in_order().pruned() if new else graph
