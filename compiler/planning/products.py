"""Makes each product one kernel with its loads and its ending."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from ..graph.expressions import TRUE, Expr
from ..graph.indices import Index, flat
from ..graph.nodes import FUSED, PART, PRODUCT, REDUCE, SCATTER, Graph, Node, indices_of
from ..graph.products import PRECISIONS, Product, at
from ..schedules import streaming
from ..schedules.estimates import BYTES_A_SECOND, LAUNCH_SECONDS, tilings
from ..schedules.listing import Facts, Side, is_stored, registers, resident
from ..schedules.products import operands, staged_kernel
from ..schedules.staging import Operand
from ..schedules.tilings import TMA, Layout, Tiling
from ..schedules.work import Target, bytes_moved, loads, weight
from .choices import Rule
from .endings import Ending, ending_of
from .grouping import grouped, stored_by
from .groups import Group, sources
from .inlining import latest_products, needed
from .launches import Launch
from .outcomes import Outcome, Outcomes

_EXCHANGE_BYTES = 4096  # of shared memory, through which a reduction's warps combine


def _side(node: Node, number: int) -> Side:
    form: Product = node.detail
    value, type = node.body.arguments[number], PRECISIONS[form.precision]
    variables = form.b_variables if number else form.a_variables
    k, line = (variables[2], variables[1]) if number else (variables[1], variables[-1])

    def element(own: Index, step: Index) -> Expr:
        return at(value, (line, k), (own, step))

    probe = Operand(element, line.size, max(k.size * type.size // 16, 1), type)
    is_plain = probe.is_plain and not form.channels * type.size % 16 and form.precision != "tf32"
    suits_tma = form.is_matrix_product and streaming.as_it_lies(node, number) is not None
    sizes = math.prod(x.size for x in value.variables), sum(map(bytes_moved, loads(value)))
    return Side(*sizes, weight(value), probe.lies_along_k, is_plain, suits_tma)


class _Fusion:
    def __init__(
        self, graph: Graph, node: Node, followers: Sequence[Node], readers: dict[Node, set[Node]]
    ) -> None:
        self.graph, self.node, self.followers, self.readers = graph, node, followers, readers
        self.form: Product = node.detail
        self.fused = graph.add(FUSED, node.type)
        self.filters_last = node.strides[1] == 1 and node.shape[1] > 1

    def facts(self) -> Facts:
        near = {self.node}
        for node in self.followers:
            given = set(sources(node)).intersection([self.node, *self.followers])
            if given <= near and 4 * math.prod(node.space) > math.prod(self.node.shape):
                near |= {node} if not node.axes else set()
        own = weight(*(x.body for x in near if x is not self.node))
        has_images = self.form.b_variables[0] in self.node.body.arguments[1].variables
        sides = _side(self.node, 0), _side(self.node, 1)
        return Facts(self.form, *sides, has_images, self.filters_last, min(own, 60))

    def ending(self, layout: Layout) -> Ending:
        """With its exports. In parts, the product itself becomes their sum."""
        node, is_streamed, parts = self.node, layout.tiling.unit == TMA, layout.tiling.parts
        spans, part = streaming.spans_of(layout) if is_streamed else (layout.spans, layout.part)
        strides = layout.tile_strides(self.filters_last)
        tile = self.graph.add(PART, node.type, shape=layout.tile_shape, strides=strides)
        followers = self.followers if parts == 1 else ()
        ending = ending_of(self.graph, node, tile, spans, followers, is_streamed)
        place = flat(indices_of(node.shape), node.strides)
        if parts > 1:
            shares = self.graph.add(PART, node.type, shape=(parts * node.span,), strides=(1,))
            ending.export(shares, *ending.members[node], place + part * node.span)
            space = (*node.shape, parts)
            body = Expr(
                "load", node.type, shares, flat(indices_of(space), (*node.strides, node.span))
            )
            layout_of_sum = {
                "shape": (*node.shape, 1),
                "strides": (*node.strides, 1),
                "place": place,
            }
            fields = {"kind": REDUCE, "op": "add", "axes": (len(node.shape),), "detail": None}
            ending.changes[node] = {"space": space, "body": body, **layout_of_sum, **fields}
            return ending
        for member, (axes, value) in ending.members.items():
            if self.readers[member] - ending.members.keys() - ending.changes.keys():
                ending.export(member, axes, value, place if member is node else member.place)
        return ending

    def outcome(self, tiling: Tiling) -> Outcome:
        """Of what its ending stores, and of reading that again."""
        ending, stored, own, later = self.ending(Layout(self.form, tiling)), 0, 0, 0
        for target in (x.base for x in ending.nodes if x.base):
            size = target.span * target.type.size
            left = self.readers[target].intersection(self.followers) - ending.members.keys()
            stored, once = stored + size, size / BYTES_A_SECOND
            own += once + (once + LAUNCH_SECONDS) * (target.kind == PART)
            later += bool(left) * (once + LAUNCH_SECONDS) + any(x.axes for x in left) * once / 2
        return Outcome(stored, own, later, len(ending.members) + len(ending.changes))

    def outcomes(self, target: Target) -> Outcomes:
        elements = math.prod(self.node.shape)
        combines = any(x.axes or math.prod(x.space) < elements for x in self.followers)
        return Outcomes(tilings(self.facts(), target), combines, work_out=self.outcome)

    def finish(self, tiling: Tiling, outcomes: Outcomes) -> None:
        facts, target = outcomes.tilings.facts, outcomes.tilings.target
        node, layout, start = self.node, Layout(self.form, tiling), len(self.graph.nodes)
        ending, maps = self.ending(layout), ()
        exports = [x for x in ending.nodes if x.base]
        if tiling.unit == TMA:
            pair = [
                streaming.as_it_lies(node, n) or streaming.stored(self.graph, node, n)
                for n in (0, 1)
            ]
            built = streaming.streamed_kernel(
                layout, pair, ending.tile, exports, target.multiprocessors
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
                x for x in grouped(needed(ending.nodes, exports), Rule()) if isinstance(x, Group)
            ]
            kept = stored_by(steps)
            works = [work for x in steps if (work := x.work(kept)).stores]
            limits = target.arch >= 80, int(resident(layout, registers(layout, facts), target))
            kernel, arrays = staged_kernel(layout, pair, ending.tile, works, *limits)
            more = _EXCHANGE_BYTES * any(x.collectives for x in works)
            if kernel.shared_bytes + more > target.shared_bytes and self.followers:
                # What an ending keeps beside the tile shows only once it is written.
                self.followers = self.followers[: len(self.followers) // 2]
                self.finish(tiling, outcomes)
                return
        for new in self.graph.nodes[start:]:
            new.origins, new.helps = node.origins, outcomes
        made = [x.memory for x in exports]
        size = sum(x.span * x.type.size for x in made) + facts.a.bytes_read + facts.b.bytes_read
        about = list(dict.fromkeys([*node.origins, *ending.origins])), tiling.describe(), size
        work = self.form.multiplications, self.form.precision
        self.fused.detail = Launch(kernel, arrays, *about, outcomes, tuple(maps), *work)
        # An array that is read may have been changed by a scatter, which must come first.
        scatters = (x for y in (node, *ending.nodes) for x in sources(y) if x.kind == SCATTER)
        self.fused.views = tuple(x.view for x in (*arrays, *scatters) if x not in made)
        for part in made:
            part.kind, part.base, part.body, part.axes = PART, self.fused, TRUE, ()
        for changed, fields in ending.changes.items():
            vars(changed).update(fields, helps=outcomes)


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
    for node, product in latest_products(nodes).items():
        followers[product] += [node] * (node is not product)
        for source in sources(node):
            readers[source].add(node)
    for node in outputs:
        readers[node].add(graph.add(PART, node.type))
    for node in products:
        graph.device, target = node.device, targets[node.device]
        fusion = _Fusion(graph, node, followers[node] if agent.fuses() else [], readers)
        outcomes = fusion.outcomes(target)
        fusion.finish(agent.tiling(outcomes), outcomes)
    order: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in order:
            for source in sources(node):
                visit(source)
            order[node] = None

    for node in nodes:
        visit(node)
    return needed(list(order), outputs)
