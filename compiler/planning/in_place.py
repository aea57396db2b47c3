"""Lets a scatter change an input where it lies, as when a token joins a cache.

PyTorch's graph copies the input, changes the copy, and writes all of that back.
"""

import math
from collections import Counter
from collections.abc import Collection

from ..graph.indices import flat
from ..graph.nodes import MAP, SCATTER, WRITE, Graph, Node
from .groups import sources
from .inlining import needed


def _copied(node: Node) -> Node | None:
    """The array whose every element it puts at the same offset, if it does only that."""
    if node.kind not in (MAP, WRITE) or node.body.op != "read":
        return None
    view, indices = node.body.arguments
    is_whole = math.prod(node.space) == node.memory.span == view.node.span
    in_order = flat(indices, view.strides, view.offset) is node.place
    return view.node if is_whole and in_order and view.type is node.type else None


def _original(node: Node) -> tuple[Node, list[Node]]:
    """Also returns the copies that lead to it."""
    copies = []
    while source := _copied(node):
        node, copies = source, [*copies, node]
    return node, copies


def scatter_in_place(graph: Graph, outputs: Collection[Node]) -> None:
    """Only where nothing else reads the input as it was, and the changed copy is no result."""
    if not (writes := [x for x in graph.nodes if x.kind == WRITE]):
        return
    readers = Counter(y for x in needed(graph.nodes, outputs) for y in set(sources(x)))
    for write in writes:
        scatter, target = _original(write)[0], write.memory
        if scatter.kind != SCATTER or not scatter.base or scatter in outputs:
            continue
        original, copies = _original(scatter.base)
        is_private = all(readers[x] == 1 and x not in outputs for x in copies)
        if original is target and is_private and readers[target] == 2 and target.aligned:
            scatter.base = target
            graph.nodes.remove(write)
