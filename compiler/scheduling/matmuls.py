"""Makes each matmul a region. Its tiling comes first, since that decides what its epilogue fits."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from ...ptx_kernels.launching import round_up
from ...ptx_kernels.loops.staged import CHUNK
from ..fusion.epilogues.common import Epilogue
from ..fusion.epilogues.in_registers import RegisterEpilogue
from ..fusion.epilogues.in_shared import SharedEpilogue
from ..fusion.grouping import grouped
from ..fusion.inlining import latest_matmuls
from ..fusion.regions import Export, LoopRegion, MatmulRegion
from ..fusion.work import Work, bytes_moved, instruction_count, loads
from ..graph.buffers import Buffer, placed_at
from ..graph.builder import GraphBuilder
from ..graph.graph import Graph
from ..graph.nodes import Loop, Matmul, Node, Reduce
from ..graph.problems import PRECISIONS
from ..target import Target, Targets
from .rule import Rule
from .schedules import Footprint, ScheduledRegion
from .tiling.epilogue_costs import EpilogueCost, EpilogueCosts
from .tiling.estimates import tilings
from .tiling.gemms import Tiles
from .tiling.listing import MatmulFacts, Side, is_stored, registers, resident
from .tiling.operands import Operand, staged_operands
from .tiling.tilings import TMA, Layout, Tiling
from .tiling.tma_operands import operands_of

_EXCHANGE_BYTES = 4096  # of shared memory, through which a reduction's warps combine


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
    tiling: Tiling
    operands: tuple[Any, ...]
    costs: EpilogueCosts

    @functools.cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        operands = [buffer for operand in self.operands for buffer in operand.buffers]
        others = [x for node in self.epilogue for x in node.inputs if not x.is_on_chip]
        return tuple(dict.fromkeys(operands + others))

    @property
    def footprint(self) -> Footprint:
        raise NotImplementedError

    @property
    def matmuls(self) -> int:
        return len(self.operands) - 1

    def scheduled(self) -> ScheduledRegion:
        facts = self.costs.tilings.facts
        stored = sum(buffer.nbytes for buffer in self.outputs)
        return ScheduledRegion(
            origins=self.origins,
            region=self,
            schedule=self.tiling,
            description=self.tiling.describe() + ", two side by side" * (self.matmuls > 1),
            footprint=self.footprint,
            subject=self.costs,
            bytes_moved=facts.a.bytes_read + self.matmuls * facts.b.bytes_read + stored,
            multiplications=self.matmuls * facts.problem.multiplications,
            precision=facts.problem.precision,
        )


class StagedMatmul(TiledMatmul):
    layout: Layout
    works: tuple[Work, ...]  # Its epilogue runs them in turn.

    @property
    def resident(self) -> int:
        facts, target = self.costs.tilings.facts, self.costs.tilings.target
        return int(resident(self.layout, registers(self.layout, facts), target))

    @property
    def footprint(self) -> Footprint:
        needed = int(registers(self.layout, self.costs.tilings.facts))
        shared_bytes = _staged_bytes(self.layout, self.tile, self.works)
        return Footprint(self.layout.threads, needed, shared_bytes)


class TmaMatmul(TiledMatmul):
    """Its operands are A, and a B for each matmul in its tile."""

    tiles: Tiles  # of one matmul

    @property
    def footprint(self) -> Footprint:
        target, threads = self.costs.tilings.target, self.tiles.threads
        at_launch = min(target.registers // threads // 8 * 8, 255)
        return Footprint(threads, at_launch, target.shared_bytes, self.tiling.cluster)


def _side(node: Matmul, is_b: bool) -> Side:
    problem = node.problem
    if is_b:
        value, (_, line, k, *_) = node.b, problem.b_variables
    else:
        value, (_, k, *_, line) = node.unfolded_a, problem.a_variables
    type = PRECISIONS[problem.precision]
    chunks = max(k.size * type.size // CHUNK, 1)
    probe = Operand.of(lambda *at: placed_at(value, (line, k), at), line.size, chunks, type)
    is_ragged = problem.channels * type.size % CHUNK
    given = node.b if is_b else node.a
    return Side(
        elements=math.prod(variable.size for variable in given.variables),
        bytes_read=sum(map(bytes_moved, loads(given))),
        instruction_count=instruction_count(value),
        along_k=probe.lies_along_k,
        is_plain=probe.is_plain and not is_ragged and problem.precision != "tf32",
        suits_tma=False,
    )


def _signature(graph: Graph, matmul: Matmul, followers: Sequence[Node]) -> tuple[Any, ...]:
    """What the costs of its epilogues depend on. A model's equal layers agree on it."""
    numbers = {node: number for number, node in enumerate((matmul, *followers))}

    def described(node: Node) -> tuple[Any, ...]:
        loop = (node.space, node.axes, node.op) if isinstance(node, Loop) else ()
        outputs = (
            (x.type, x.strides, x in graph.results, *map(numbers.get, graph.readers[x]))
            for x in node.outputs
        )
        return type(node), *loop, *outputs, *(origin.name for origin in node.origins)

    return matmul.device, *map(described, numbers)


class _Tiler:
    """For one matmul. Its `followers` are the nodes that depend on no later one.

    A graph's tilers share `known_costs`.
    """

    def __init__(
        self,
        graph: Graph,
        builder: GraphBuilder,
        node: Matmul,
        followers: list[Node],
        target: Target,
        known_costs: dict[Any, dict[Tiling, EpilogueCost]],
    ) -> None:
        self._graph, self._builder, self._node = graph, builder, node
        self._followers, self._target = followers, target
        self._filters_last = node.output.strides[1] == 1 and node.output.shape[1] > 1
        elements = math.prod(node.output.shape)
        combines = any(
            not isinstance(follower, Loop) or follower.axes or math.prod(follower.space) < elements
            for follower in followers
        )
        facts = self._facts()
        self._known_costs = known_costs.setdefault((facts, _signature(graph, node, followers)), {})
        self.costs = EpilogueCosts(tilings(facts, target), combines, work_out=self._cost)

    def _facts(self) -> MatmulFacts:
        node = self._node
        few = math.prod(node.output.shape) / 4
        far: set[Buffer] = set()
        bodies, reductions = [], 0  # of the maps that are likely to join
        near = {node.output}
        for follower in self._followers:
            is_near = far.isdisjoint(follower.inputs)
            loop = follower if isinstance(follower, Loop) else None
            if is_near and loop and not loop.axes and math.prod(loop.space) > few:
                bodies.append(loop.body)
                near.add(loop.output)
            else:
                reductions += isinstance(loop, Reduce) and not near.isdisjoint(loop.inputs)
                far.update(follower.outputs)
        is_batched = node.problem.b_variables[0] in node.b.variables
        a, b = _side(node, False), _side(node, True)
        flags = is_batched, self._filters_last, min(instruction_count(*bodies), 60)
        facts = MatmulFacts(node.problem, a, b, *flags, node.unfolding, reductions)
        left, right = (x.as_it_lies() is not None for x in operands_of(node, facts.gemm))
        return facts._replace(a=a._replace(suits_tma=left), b=b._replace(suits_tma=right))

    def _epilogue(
        self, tiling: Tiling, followers: Sequence[Node], partner: Matmul | None = None
    ) -> Epilogue:
        builder, node, type = self._builder, self._node, self._node.output.type
        if tiling.unit == TMA:
            matmuls = [partner, node] if partner else [node]
            space = self._tiles(tiling, len(matmuls)).space
            tile = builder.buffer(type, (len(matmuls),), is_on_chip=True)
            epilogue, part = RegisterEpilogue(builder, matmuls, tile, space), space.part.index
        else:
            layout = Layout(node.problem, tiling)
            strides = layout.tile_strides(self._filters_last)
            tile = builder.buffer(type, layout.tile_shape, strides, is_on_chip=True)
            epilogue, part = SharedEpilogue(builder, node, tile, layout.spans), layout.part
        if tiling.parts > 1:
            epilogue.in_partial_sums(tiling.parts, part)
            return epilogue
        epilogue.take(followers)
        absorbed = set(epilogue.absorbed)
        for buffer, member in epilogue.members.items():
            is_read_later = not absorbed.issuperset(self._graph.readers[buffer])
            if buffer in self._graph.results or is_read_later:
                epilogue.store(member, buffer, buffer.place)
        return epilogue

    def _tiles(self, tiling: Tiling, matmuls: int) -> Tiles:
        """Of each of the matmuls that share a tile."""
        return Tiles(self.costs.tilings.facts.gemm, tiling._replace(width=tiling.width // matmuls))

    def _cost(self, tiling: Tiling) -> EpilogueCost:
        """Of what its epilogue stores, and of reading that again."""
        if tiling in self._known_costs:
            return self._known_costs[tiling]
        epilogue = self._epilogue(tiling, self._followers)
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
        cost = EpilogueCost(stored, seconds, later_seconds, len(epilogue.absorbed))
        self._known_costs[tiling] = cost
        return cost

    def _fitting_epilogue(self, layout: Layout) -> tuple[Epilogue, tuple[Work, ...]]:
        """It halves the followers until what the epilogue keeps beside the tile fits."""
        followers = self._followers
        while True:
            epilogue = self._epilogue(layout.tiling, followers)
            exports = tuple(node.output.view for node in epilogue.nodes if isinstance(node, Export))
            regions = grouped(Graph(tuple(epilogue.nodes), exports, 0).pruned(), Rule())
            works = tuple(step.work for step in regions.steps if isinstance(step, LoopRegion))
            fits = _staged_bytes(layout, epilogue.tile, works) <= self._target.shared_bytes
            if fits or not followers:
                return epilogue, works
            followers = followers[: len(followers) // 2]

    def _staged(self, tiling: Tiling) -> tuple[Epilogue, Callable[..., TiledMatmul]]:
        layout, facts = Layout(self._node.problem, tiling), self.costs.tilings.facts
        epilogue, works = self._fitting_epilogue(layout)
        a, b = staged_operands(layout, self._node, self._target.arch)
        a = a.packed(self._builder) if is_stored(layout, facts.a, False) else a
        b = b.packed(self._builder) if is_stored(layout, facts.b, True) else b
        return epilogue, functools.partial(
            StagedMatmul, layout=layout, operands=(a, b), works=works
        )

    def _by_tma(
        self, tiling: Tiling, partner: "_Tiler | None"
    ) -> tuple[Epilogue, Callable[..., TiledMatmul]]:
        tiles = self._tiles(tiling, 2 if partner else 1)
        a, *right = operands_of(self._node, tiles.gemm)
        if partner:
            right.insert(0, operands_of(partner._node, tiles.gemm)[1])
            self._followers = partner._followers + self._followers
        epilogue = self._epilogue(tiling, self._followers, partner and partner._node)
        operands = tuple(x.as_it_lies() or x.packed(self._builder) for x in (a, *right))
        return epilogue, functools.partial(TmaMatmul, tiles=tiles, operands=operands)

    def pairs_with(self, earlier: "_Tiler", tiling: Tiling) -> bool:
        """Whether a map joins the two results, as in a gated MLP, and a tile can hold both."""
        node, other = self._node, earlier._node
        own, theirs = self.costs.tilings.facts, earlier.costs.tilings.facts
        if other.a is not node.a or (own.problem, own.b) != (theirs.problem, theirs.b):
            return False
        multiple = 32 if own.tma_sides.b_along_k else 128
        fits = tiling.unit == TMA and tiling.parts == 1 and not tiling.width % multiple
        results = {x for step in (other, *earlier._followers) for x in step.outputs}
        if not fits or own.problem.precision == "split" or results & {*node.inputs}:
            return False
        sides = (operands_of(x, own.gemm)[1].as_it_lies() for x in (node, other))
        if len({side.along_k if side else None for side in sides} - {None}) != 1:
            return False
        epilogue = self._epilogue(tiling, earlier._followers + self._followers, other)
        joined = (x for x in epilogue.members.values() if x.node in self._followers)
        return own.b.suits_tma and any(results.intersection(x.node.inputs) for x in joined)

    def replacements(self, tiling: Tiling, partner: "_Tiler | None") -> dict[Node, Node | None]:
        """What becomes of the nodes that it absorbs. The builder gets its region and packs."""
        self._builder.follow(self._node, self.costs)
        if tiling.unit == TMA:
            epilogue, region_of = self._by_tma(tiling, partner)
        else:
            epilogue, region_of = self._staged(tiling)
        absorbed = set(epilogue.absorbed)
        matmuls = [partner._node, self._node] if partner else [self._node]
        done = (node for node in (*matmuls, *self._followers) if node in absorbed)
        region = region_of(
            origins=tuple(dict.fromkeys(x for node in done for x in node.origins)),
            anchor=self._node,
            tile=epilogue.tile,
            epilogue=tuple(epilogue.nodes),
            tiling=tiling,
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
    waiting: tuple[_Tiler, Tiling] | None = None  # It may still pair with the next one.
    known_costs: dict[Any, dict[Tiling, EpilogueCost]] = {}
    for matmul, later in followers.items():
        builder.device = matmul.device
        later = later if agent.fuses() else []
        tiler = _Tiler(graph, builder, matmul, later, targets[matmul.device], known_costs)
        tiling = agent.tiling(tiler.costs)
        if waiting and tiler.pairs_with(waiting[0], tiling):
            new |= tiler.replacements(tiling, waiting[0])
            waiting = None
            continue
        if waiting:
            new |= waiting[0].replacements(waiting[1], None)
        waiting = tiler, tiling
    if waiting:
        new |= waiting[0].replacements(waiting[1], None)
    steps = filter(None, (new.get(node, node) for node in graph.steps))
    return graph.with_steps([*steps, *builder.nodes]).in_order().pruned() if new else graph
