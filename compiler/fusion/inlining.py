"""Decides which maps are stored, and puts the others into the nodes that read them."""

import math
from collections import Counter
from collections.abc import Collection
from typing import Any

from ..graph.expressions import Expr
from ..graph.indices import delinearize, linearize
from ..graph.nodes import (
    ATTENTION,
    CALL,
    MAP,
    PRODUCT,
    WRITE,
    Graph,
    Node,
    indices_of,
    variables_of,
)
from ..graph.terms import rewriter, substitution
from ..scheduling.rule import Cut, Rule
from .groups import MOST_ARRAYS, loads_of, reads, sources
from .layouts import other_layout, turned
from .rewrites import rewrite
from .work import bytes_moved, instruction_count, loads

_MOST_INSTRUCTIONS = 400  # A heavier map is always stored, which bounds the work of putting it in.


def needed(nodes: list[Node], outputs: Collection[Node]) -> list[Node]:
    live = set(outputs)
    for node in reversed(nodes):
        if node in live or node.kind == CALL or node.changes_an_input:
            live.update([node, *sources(node)])
    return [x for x in nodes if x in live]


def latest_matmuls(nodes: list[Node]) -> dict[Node, Node | None]:
    """Of those that each node depends on. Only that one's kernel can take the node in."""
    latest: dict[Node, Node | None] = {}
    for node in nodes:
        found = [node] if node.kind == PRODUCT else filter(None, map(latest.get, sources(node)))
        latest[node] = max(found, key=lambda x: x.rank, default=None)
    return latest


def _epilogues(nodes: list[Node]) -> set[Node]:
    """The maps that follow a matmul element by element. They are kept for its kernel to do."""
    latest, found = latest_matmuls(nodes), set[Node]()
    for node, product in latest.items():
        if product and node.kind == MAP and math.prod(node.shape) == math.prod(product.shape):
            if all(x is product or x in found for x in sources(node) if latest[x] is product):
                found.add(node)
    return {x for x in found if not _only_widens(x)}


def _only_widens(node: Node) -> bool:
    """Its readers had better read the narrow numbers."""
    given = node.body.arguments[0] if node.body.op == "cast" else node.body
    return given.op == "read" and given.type.size < node.type.size


def stored_nodes(graph: Graph, outputs: Collection[Node], agent: Rule) -> list[Node]:
    """Changes the graph's nodes, whose reads become loads of the nodes that are returned."""
    nodes = needed(graph.nodes, outputs)
    whole, readers, evaluations = {*outputs}, Counter[Node](), Counter[Node]()
    epilogues, operands = (
        _epilogues(nodes),
        {y for x in nodes if x.kind == PRODUCT for y in sources(x)},
    )
    for node in nodes:
        whole.update(sources(node) if node.kind == WRITE else (x.node for x in node.views))
        whole.update(filter(None, [node.base]))
        for read in reads(node):
            readers[read.arguments[0].node] += 1
            is_operand = node.kind in (PRODUCT, ATTENTION)
            space = [x.size for x in read.variables] if is_operand else node.space
            evaluations[read.arguments[0].node] += math.prod(space)
    inlined: set[Node] = set()

    def resolve(term: Any) -> Any:
        if not isinstance(term, Expr) or term.op != "read":
            return term
        view, indices = term.arguments
        if view.node not in inlined:
            return Expr("load", term.type, view.node, linearize(indices, view.strides, view.offset))
        own = dict(zip(variables_of(view.node.space), view.in_node(indices), strict=True))
        return substitution(own)(view.node.body)

    kept, resolved, dequantises = [], rewriter(resolve), agent.dequantises()
    for node in nodes:
        if len({x.node for x in loads(resolved(node.body))}) > MOST_ARRAYS:
            stored = inlined.intersection(sources(node))
            inlined -= stored
            kept, resolved = sorted([*kept, *stored], key=lambda x: x.rank), rewriter(resolve)
        taken = (origin for x in sources(node) if x in inlined for origin in x.origins)
        node.origins = tuple(dict.fromkeys([*taken, *node.origins]))
        node.body, node.place, node.guard = map(resolved, (node.body, node.place, node.guard))
        if node.kind == MAP and node not in whole and node not in epilogues:
            found, elements = loads_of(node), math.prod(node.shape)
            cost = instruction_count(node.body), len(found), sum(map(bytes_moved, found))
            cost += elements * node.type.size, node in operands
            cut = Cut(elements, evaluations[node], readers[node], *cost)
            if cut.weight <= _MOST_INSTRUCTIONS and not agent.stores(cut):
                inlined.add(node)
                continue
        rewrite(node, dequantises)
        kept.append(node)
    kept = needed(kept, outputs)
    _turn(kept, turned(kept, whole, agent))
    return kept


def _turn(nodes: list[Node], turning: set[Node]) -> None:
    """Gives some of them their other layout, and mends the loads of those."""

    def mended(term: Any) -> Any:
        if getattr(term, "op", "") != "load" or term.arguments[0] not in turning:
            return term
        node, offset = term.arguments
        indices = delinearize(offset, node.shape, node.strides)
        return Expr("load", term.type, node, linearize(indices, other_layout(node)))

    mend = rewriter(mended)
    for node in nodes if turning else ():
        node.body, node.place, node.guard = map(mend, (node.body, node.place, node.guard))
    for node in turning:
        node.strides = other_layout(node)
        node.place = linearize(indices_of(node.shape), node.strides)
