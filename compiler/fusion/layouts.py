"""Chooses whether the arrays that convolutions read have their channels first or last."""

import math
from collections import defaultdict
from collections.abc import Collection

from ..graph.indices import dense_strides
from ..graph.nodes import MAP, PRODUCT, Node, Shape
from ..graph.operators.matmul import Contraction
from ..scheduling.rule import Handover, Rule
from .groups import loads_of, sources


def _is_last(node: Node) -> bool:
    return node.strides[1] == 1


def other_layout(node: Node) -> Shape:
    rank = len(node.shape)
    return dense_strides(node.shape, None if _is_last(node) else [0, *range(2, rank), 1])


def _has_channels(node: Node, like: Node) -> bool:
    is_image = len(node.shape) > 2 and min(node.shape[1], math.prod(node.shape[2:])) > 1
    return is_image and node.shape[:2] == like.shape[:2] and _is_last(node) == _is_last(like)


def turned(nodes: list[Node], fixed: Collection[Node], agent: Rule) -> set[Node]:
    """Those that take the other layout. A map takes along the matmul whose epilogue it is."""
    readers = defaultdict[Node, list[Node]](list)
    for node in nodes:
        for source in dict.fromkeys(sources(node)):
            readers[source].append(node)
    found = set[Node]()
    for node in nodes:
        forms: list[Contraction] = [x.detail for x in readers[node] if x.kind == PRODUCT]
        if node.kind != MAP or node in fixed or not forms or not _has_channels(node, node):
            continue
        if (problem := forms[0]).batch != node.shape[0] or problem.a_variables[
            1
        ].size != node.shape[1]:
            continue
        chain = [node]
        for member in chain:
            given = dict.fromkeys(x.node for x in loads_of(member) if member.kind == MAP)
            own = (
                x for x in given if x.kind in (MAP, PRODUCT) and x.storage_size == node.storage_size
            )
            chain += [x for x in own if _has_channels(x, node) and x not in (*chain, *fixed)]
        makers = [x.detail for x in chain if x.kind == PRODUCT]
        about = _is_last(node), len(readers[node]), makers[0] if makers else None, problem
        if agent.turns(Handover(node.storage_size, node.type.size, *about)):
            found.update(chain)
    return found
