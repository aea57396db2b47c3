"""Makes each matmul a region. Its tiling comes first, since that decides what its epilogue fits."""

import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from ....ptx_kernels.loops.staged import CHUNK
from ...fusion.choices import Follower
from ...fusion.epilogues.common import Epilogue
from ...fusion.epilogues.in_registers import RegisterEpilogue
from ...fusion.epilogues.in_shared import SharedEpilogue
from ...fusion.epilogues.operand_sums import OperandSum, operand_sums
from ...fusion.grouping import grouped
from ...fusion.inlining import latest_matmuls
from ...fusion.regions import Export, LoopRegion
from ...fusion.work import Work, bytes_moved, instruction_count, loads
from ...graph.buffers import Buffer, indices_of, placed_at
from ...graph.builder import GraphBuilder
from ...graph.graph import Graph
from ...graph.indices import linearize, with_index
from ...graph.nodes import Loop, Matmul, Node, Reduce
from ...graph.problems import PRECISIONS
from ...target import Target, Targets
from ..rule import Rule
from ..tiling.epilogue_costs import EpilogueCost, EpilogueCosts
from ..tiling.estimates import tilings
from ..tiling.gemms import Tiles
from ..tiling.listing import MatmulFacts, Side, is_stored
from ..tiling.operands import Operand, staged_operands
from ..tiling.tilings import TMA, Layout, Tiling
from ..tiling.tma_operands import operands_of
from .regions import SPARE_WARPS, PartialSums, StagedMatmul, TiledMatmul, TmaMatmul, staged_bytes

_MOST_SUMMED_LINES = 256  # Each lane of a spare warp reads up to 16 bytes of them.
_GAPPED_STORES = 7  # the further time of stores that leave gaps, as a multiple of their usual time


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
        operand_sum: OperandSum | None,
    ) -> None:
        self._operand_sum = operand_sum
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
            space = self._tiles(tiling, len(matmuls)).space_for(node.is_padded)
            tile = builder.buffer(type, (len(matmuls),), is_on_chip=True)
            epilogue, part = RegisterEpilogue(builder, matmuls, tile, space), space.part.index
        else:
            layout = Layout(node.problem, tiling)
            strides = layout.tile_strides(self._filters_last)
            tile = builder.buffer(type, layout.tile_shape, strides, is_on_chip=True)
            spans = layout.spans_for(node.is_padded)
            epilogue, part = SharedEpilogue(builder, node, tile, spans), layout.part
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

    def _leaves_gaps(self, tiling: Tiling) -> bool:
        """With channels first, one phase of a transposed stride stores only parts of sectors."""
        phase_shape = self.costs.tilings.facts.gemm.phase_shape if tiling.unit == TMA else ()
        return math.prod(phase_shape[-1:]) > 1 and not self._filters_last

    def _cost(self, tiling: Tiling) -> EpilogueCost:
        """Of what its epilogue stores, and of reading that again."""
        if tiling in self._known_costs:
            return self._known_costs[tiling]
        epilogue = self._epilogue(tiling, self._followers)
        outside = set(self._followers) - {member.node for member in epilogue.members.values()}
        stored = seconds = later_seconds = 0
        elements = math.prod(self._node.output.shape)
        for buffer in (node.output for node in epilogue.nodes if isinstance(node, Export)):
            once = buffer.nbytes / self._target.bytes_a_second
            again = once + self._target.launch_seconds
            readers = outside.intersection(self._graph.readers[buffer])
            reduces = any(isinstance(reader, Loop) and reader.axes for reader in readers)
            stored += buffer.nbytes
            seconds += once if buffer in epilogue.members else once + again
            if self._leaves_gaps(tiling) and buffer.storage_size >= elements:
                seconds += once * _GAPPED_STORES
            later_seconds += (again if readers else 0) + (once / 2 if reduces else 0)
        loaded = {x for node in epilogue.nodes for x in node.inputs if not x.is_on_chip}
        counts = len(epilogue.absorbed), sum(buffer.nbytes for buffer in loaded)
        cost = EpilogueCost(stored, seconds, later_seconds, *counts)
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
            fits = staged_bytes(layout, epilogue.tile, works) <= self._target.shared_bytes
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

    def _holding_two(self, chosen: Tiling) -> Tiling | None:
        """That tiling, or else the quickest whose tiles can be halved, if that loses little."""
        listed = self.costs.tilings
        multiple = 32 if listed.facts.tma_sides.b_along_k else 128

        def fits(tiling: Tiling) -> bool:
            return tiling.unit == TMA and tiling.parts == 1 and not tiling.width % multiple

        if fits(chosen) or chosen.unit != TMA:
            return chosen if fits(chosen) else None
        size = math.prod(self._node.output.shape) * listed.facts.gemm.element_bytes
        most = listed[chosen] + size / self._target.bytes_a_second
        quick = (tiling for tiling in listed if fits(tiling) and listed[tiling] <= most)
        return min(quick, key=listed.__getitem__, default=None)

    def paired_with(self, earlier: "_Tiler", chosen: Tiling) -> Tiling | None:
        """A tiling that holds both results, if a map joins them, as in a gated MLP."""
        node, other = self._node, earlier._node
        own, theirs = self.costs.tilings.facts, earlier.costs.tilings.facts
        if other.a is not node.a or (own.problem, own.b) != (theirs.problem, theirs.b):
            return None
        results = {x for step in (other, *earlier._followers) for x in step.outputs}
        is_joined = any(results.intersection(x.inputs) for x in self._followers)
        if not is_joined or own.problem.precision == "split" or results & {*node.inputs}:
            return None
        sides = (operands_of(x, own.gemm)[1].as_it_lies() for x in (node, other))
        if len({side.along_k if side else None for side in sides} - {None}) != 1:
            return None
        if not own.b.suits_tma or not (tiling := self._holding_two(chosen)):
            return None
        epilogue = self._epilogue(tiling, earlier._followers + self._followers, other)
        joined = (x for x in epilogue.members.values() if x.node in self._followers)
        return tiling if any(results.intersection(x.node.inputs) for x in joined) else None

    def _with_sums(self, region: TmaMatmul, wanted: OperandSum) -> dict[Node, Node]:
        """Returns what takes the places of the region and of the sum, if its stages can serve."""
        node, tiles = wanted.node, region.tiles
        lines = tiles.tiling.width if wanted.is_b else tiles.rows
        if region.operands[wanted.is_b].along_k or region.matmuls > 1 or lines > _MOST_SUMMED_LINES:
            return {}
        count = tiles.tiling.parts * tiles.grid[not wanted.is_b] * SPARE_WARPS
        partials = self._builder.buffer(node.output.type, (count, node.output.storage_size))
        first = node.axes[0]
        space = with_index(node.kept_shape, first, count)
        body = partials.load(linearize((indices_of(space)[first], wanted.line), partials.strides))
        origins = tuple(dict.fromkeys(region.origins + node.origins))
        return {
            region: dataclasses.replace(
                region, sums=PartialSums(partials, wanted.is_b), origins=origins
            ),
            node: dataclasses.replace(node, space=space, axes=(first,), body=body),
        }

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
        new: dict[Node, Node | None] = {}
        if self._operand_sum and isinstance(region, TmaMatmul):
            summed = self._with_sums(region, self._operand_sum)
            region = summed.pop(region, region)
            new |= summed
        self._builder.nodes.append(region)
        for buffer, member in epilogue.members.items():
            new[member.node] = region if buffer in region.outputs else None
        for node, rest in epilogue.rests.items():
            new[node] = dataclasses.replace(rest, serves=self.costs)
        return new


def _allowed_followers(matmul: Matmul, followers: list[Node], agent: Rule) -> list[Node]:
    def is_allowed(node: Node) -> bool:
        array = node.outputs[0].id if node.outputs else -1
        return agent.absorbs(Follower(matmul.output.id, array, isinstance(node, Reduce)))

    return list(itertools.takewhile(is_allowed, followers)) if agent.fuses() else []


def with_tiled_matmuls(graph: Graph, agent: Rule, targets: Targets) -> Graph:
    followers = defaultdict[Matmul, list[Node]](list)
    sums = operand_sums(graph) if agent.sums_operands() else {}
    sums = {x: each for x, each in sums.items() if targets[x.device].arch == 90}
    waiting_for_sums = frozenset().union(*(each.dependents for each in sums.values()))
    for node, matmul in latest_matmuls(graph).items():
        followers[matmul] += [] if node is matmul or node in waiting_for_sums else [node]
    builder = GraphBuilder(graph.next_id)
    new: dict[Node, Node | None] = {}
    waiting: tuple[_Tiler, Tiling] | None = None  # It may still pair with the next one.
    known_costs: dict[Any, dict[Tiling, EpilogueCost]] = {}
    for matmul, later in followers.items():
        builder.device = matmul.device
        later = _allowed_followers(matmul, later, agent)
        tiler = _Tiler(
            graph, builder, matmul, later, targets[matmul.device], known_costs, sums.get(matmul)
        )
        tiling = agent.tiling(tiler.costs)
        if waiting and (paired := tiler.paired_with(waiting[0], tiling)):
            new |= tiler.replacements(paired, waiting[0])
            waiting = None
            continue
        if waiting:
            new |= waiting[0].replacements(waiting[1], None)
        waiting = tiler, tiling
    if waiting:
        new |= waiting[0].replacements(waiting[1], None)
    steps = filter(None, (new.get(node, node) for node in graph.steps))
    return graph.with_steps([*steps, *builder.nodes]).in_order().pruned() if new else graph
