"""Decides which maps are stored, and puts the others into the nodes that read them."""

import math
from collections import Counter
from collections.abc import Collection
from typing import Any

from ..graph.expressions import Expr
from ..graph.indices import flat
from ..graph.nodes import CALL, MAP, WRITE, Graph, Node, variables_of
from ..graph.terms import rewriter, substitution
from ..schedules.work import Target, bytes_moved, weight
from .choices import Cut, Rule
from .groups import alone, loads_of
from .splitting import split

_HEAVIEST = 400  # A heavier map is always stored, which bounds the work of putting it in.


def _reads(node: Node) -> list[Expr]:
    return [x for x in node.terms if isinstance(x, Expr) and x.op in ("read", "load")]


def sources(node: Node) -> list[Node]:
    read = (x.arguments[0].node if x.op == "read" else x.arguments[0] for x in _reads(node))
    return [*read, *(view.node for view in node.views), *filter(None, [node.base])]


def needed(nodes: list[Node], outputs: Collection[Node]) -> list[Node]:
    live = set(outputs)
    for node in reversed(nodes):
        if node in live or node.kind in (WRITE, CALL):
            live.update([node, *sources(node)])
    return [x for x in nodes if x in live]


def stored_nodes(
    graph: Graph, outputs: Collection[Node], agent: Rule, target: dict[str, Target]
) -> list[Node]:
    """Changes the graph's nodes, whose reads become loads of the nodes that are returned."""
    nodes = needed(graph.nodes, outputs)
    whole, readers, evaluations = set(outputs), Counter[Node](), Counter[Node]()
    for node in nodes:
        whole.update(sources(node) if node.kind == WRITE else (x.node for x in node.views))
        whole.update(filter(None, [node.base]))
        for read in _reads(node):
            readers[read.arguments[0].node] += 1
            evaluations[read.arguments[0].node] += math.prod(node.space)
    inlined: set[Node] = set()

    def resolve(term: Any) -> Any:
        if not isinstance(term, Expr) or term.op != "read":
            return term
        view, indices = term.arguments
        if view.node not in inlined:
            return Expr("load", term.type, view.node, flat(indices, view.strides, view.offset))
        own = dict(zip(variables_of(view.node.space), view.in_node(indices), strict=True))
        return substitution(own)(view.node.body)

    kept, resolved = [], rewriter(resolve)
    for node in nodes:
        taken = (origin for x in sources(node) if x in inlined for origin in x.origins)
        node.origins = tuple(dict.fromkeys([*taken, *node.origins]))
        node.body, node.place, node.guard = map(resolved, (node.body, node.place, node.guard))
        if node.kind == MAP and node not in whole:
            found, elements = loads_of(node), math.prod(node.shape)
            cost = weight(node.body), len(found), sum(map(bytes_moved, found))
            cut = Cut(elements, evaluations[node], readers[node], *cost, elements * node.type.size)
            if cut.weight <= _HEAVIEST and not agent.stores(cut):
                inlined.add(node)
                continue
        if node.axes and all(node.space):
            parts = agent.parts(alone(node).work({node}), target[node.device])
            kept += split(graph, node, parts) if parts > 1 else []
        kept.append(node)
    return needed(kept, outputs)
