"""Makes each matmul one kernel with its loads and its epilogue."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from ..codegen import tma_matmul as streaming
from ..codegen.kernels import Launch
from ..codegen.staged_matmul import operands, staged_kernel
from ..codegen.staging import Operand
from ..fusion.epilogues import Epilogue, epilogue_of
from ..fusion.grouping import grouped, stored_by
from ..fusion.groups import Group, sources
from ..fusion.inlining import latest_matmuls, needed
from ..fusion.work import Target, bytes_moved, instruction_count, loads
from ..graph.expressions import TRUE, Expr
from ..graph.indices import Index, linearize
from ..graph.nodes import FUSED, PART, PRODUCT, REDUCE, SCATTER, Graph, Node, indices_of
from ..graph.operators.matmul import PRECISIONS, Contraction, at
from .epilogue_costs import EpilogueCost, EpilogueCosts
from .estimates import BYTES_A_SECOND, LAUNCH_SECONDS, tilings
from .listing import MatmulFacts, Side, is_stored, registers, resident
from .rule import Rule
from .tilings import TMA, Layout, Tiling

_EXCHANGE_BYTES = 4096  # of shared memory, through which a reduction's warps combine


def _side(node: Node, number: int) -> Side:
    problem: Contraction = node.detail
    value, type = node.body.arguments[number], PRECISIONS[problem.precision]
    variables = problem.b_variables if number else problem.a_variables
    k, line = (variables[2], variables[1]) if number else (variables[1], variables[-1])

    def element(own: Index, step: Index) -> Expr:
        return at(value, (line, k), (own, step))

    probe = Operand(element, line.size, max(k.size * type.size // 16, 1), type)
    is_plain = (
        probe.is_plain and not problem.channels * type.size % 16 and problem.precision != "tf32"
    )
    suits_tma = problem.is_plain_matmul and streaming.as_it_lies(node, number) is not None
    sizes = math.prod(x.size for x in value.variables), sum(map(bytes_moved, loads(value)))
    return Side(*sizes, instruction_count(value), probe.lies_along_k, is_plain, suits_tma)


class _Fusion:
    def __init__(
        self, graph: Graph, node: Node, followers: Sequence[Node], readers: dict[Node, set[Node]]
    ) -> None:
        self.graph, self.node, self.followers, self.readers = graph, node, followers, readers
        self.problem: Contraction = node.detail
        self.fused = graph.add(FUSED, node.type)
        self.filters_last = node.strides[1] == 1 and node.shape[1] > 1

    def facts(self) -> MatmulFacts:
        near = {self.node}
        for node in self.followers:
            given = set(sources(node)).intersection([self.node, *self.followers])
            if given <= near and 4 * math.prod(node.space) > math.prod(self.node.shape):
                near |= {node} if not node.axes else set()
        own = instruction_count(*(x.body for x in near if x is not self.node))
        is_batched = self.problem.b_variables[0] in self.node.body.arguments[1].variables
        sides = _side(self.node, 0), _side(self.node, 1)
        return MatmulFacts(self.problem, *sides, is_batched, self.filters_last, min(own, 60))

    def epilogue(self, layout: Layout) -> Epilogue:
        """With its exports. In parts, the matmul itself becomes their sum."""
        node, is_streamed, parts = self.node, layout.tiling.unit == TMA, layout.tiling.parts
        spans, part = streaming.spans_of(layout) if is_streamed else (layout.spans, layout.part)
        strides = layout.tile_strides(self.filters_last)
        tile = self.graph.add(PART, node.type, shape=layout.tile_shape, strides=strides)
        followers = self.followers if parts == 1 else ()
        epilogue = epilogue_of(self.graph, node, tile, spans, followers, is_streamed)
        place = linearize(indices_of(node.shape), node.strides)
        if parts > 1:
            shares = self.graph.add(
                PART, node.type, shape=(parts * node.storage_size,), strides=(1,)
            )
            epilogue.export(shares, *epilogue.members[node], place + part * node.storage_size)
            space = (*node.shape, parts)
            body = Expr(
                "load",
                node.type,
                shares,
                linearize(indices_of(space), (*node.strides, node.storage_size)),
            )
            layout_of_sum = {
                "shape": (*node.shape, 1),
                "strides": (*node.strides, 1),
                "place": place,
            }
            fields = {"kind": REDUCE, "op": "add", "axes": (len(node.shape),), "detail": None}
            epilogue.changes[node] = {"space": space, "body": body, **layout_of_sum, **fields}
            return epilogue
        for member, (axes, value) in epilogue.members.items():
            if self.readers[member] - epilogue.members.keys() - epilogue.changes.keys():
                epilogue.export(member, axes, value, place if member is node else member.place)
        return epilogue

    def epilogue_cost(self, tiling: Tiling) -> EpilogueCost:
        """Of what its epilogue stores, and of reading that again."""
        epilogue, stored, own, later = self.epilogue(Layout(self.problem, tiling)), 0, 0, 0
        for target in (x.base for x in epilogue.nodes if x.base):
            size = target.storage_size * target.type.size
            left = self.readers[target].intersection(self.followers) - epilogue.members.keys()
            stored, once = stored + size, size / BYTES_A_SECOND
            own += once + (once + LAUNCH_SECONDS) * (target.kind == PART)
            later += bool(left) * (once + LAUNCH_SECONDS) + any(x.axes for x in left) * once / 2
        return EpilogueCost(stored, own, later, len(epilogue.members) + len(epilogue.changes))

    def epilogue_costs(self, target: Target) -> EpilogueCosts:
        elements = math.prod(self.node.shape)
        combines = any(x.axes or math.prod(x.space) < elements for x in self.followers)
        return EpilogueCosts(tilings(self.facts(), target), combines, work_out=self.epilogue_cost)

    def finish(self, tiling: Tiling, epilogue_costs: EpilogueCosts) -> None:
        facts, target = epilogue_costs.tilings.facts, epilogue_costs.tilings.target
        node, layout, start = self.node, Layout(self.problem, tiling), len(self.graph.nodes)
        epilogue, maps = self.epilogue(layout), ()
        exports = [x for x in epilogue.nodes if x.base]
        if tiling.unit == TMA:
            pair = [
                streaming.as_it_lies(node, n) or streaming.stored(self.graph, node, n)
                for n in (0, 1)
            ]
            built = streaming.streamed_kernel(
                layout, pair, epilogue.tile, exports, target.multiprocessors
            )
            kernel, arrays, maps = built
        else:
            sides = zip(
                operands(layout, node, target.arch), (facts.a, facts.b), (False, True), strict=True
            )
            pair = [
                x.stored(self.graph) if is_stored(layout, side, is_b) else x
                for x, side, is_b in sides
            ]
            steps = [
                x for x in grouped(needed(epilogue.nodes, exports), Rule()) if isinstance(x, Group)
            ]
            kept = stored_by(steps)
            works = [work for x in steps if (work := x.work(kept)).stores]
            limits = target.arch >= 80, int(resident(layout, registers(layout, facts), target))
            kernel, arrays = staged_kernel(layout, pair, epilogue.tile, works, *limits)
            more = _EXCHANGE_BYTES * any(x.collectives for x in works)
            if kernel.shared_bytes + more > target.shared_bytes and self.followers:
                # What an epilogue keeps beside the tile shows only once it is written.
                self.followers = self.followers[: len(self.followers) // 2]
                self.finish(tiling, epilogue_costs)
                return
        for new in self.graph.nodes[start:]:
            new.origins, new.helps = node.origins, epilogue_costs
        made = [x.memory for x in exports]
        size = (
            sum(x.storage_size * x.type.size for x in made)
            + facts.a.bytes_read
            + facts.b.bytes_read
        )
        about = list(dict.fromkeys([*node.origins, *epilogue.origins])), tiling.describe(), size
        work = self.problem.multiplications, self.problem.precision
        self.fused.detail = Launch(kernel, arrays, *about, epilogue_costs, tuple(maps), *work)
        # An array that is read may have been changed by a scatter, which must come first.
        scatters = (x for y in (node, *epilogue.nodes) for x in sources(y) if x.kind == SCATTER)
        self.fused.views = tuple(x.view for x in (*arrays, *scatters) if x not in made)
        for part in made:
            part.kind, part.base, part.body, part.axes = PART, self.fused, TRUE, ()
        for changed, fields in epilogue.changes.items():
            vars(changed).update(fields, helps=epilogue_costs)


def with_products_fused(
    graph: Graph,
    nodes: list[Node],
    outputs: Collection[Node],
    agent: Rule,
    targets: dict[str, Target],
) -> list[Node]:
    products = [x for x in nodes if x.kind == PRODUCT]
    if not products:
        return nodes
    followers, readers = (
        defaultdict[Node | None, list[Node]](list),
        defaultdict[Node, set[Node]](set),
    )
    for node, product in latest_matmuls(nodes).items():
        followers[product] += [node] * (node is not product)
        for source in sources(node):
            readers[source].add(node)
    for node in outputs:
        readers[node].add(graph.add(PART, node.type))
    for node in products:
        graph.device, target = node.device, targets[node.device]
        fusion = _Fusion(graph, node, followers[node] if agent.fuses() else [], readers)
        epilogue_costs = fusion.epilogue_costs(target)
        fusion.finish(agent.tiling(epilogue_costs), epilogue_costs)
    order: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in order:
            for source in sources(node):
                visit(source)
            order[node] = None

    for node in nodes:
        visit(node)
    return needed(list(order), outputs)
