"""Lets a scatter change an input itself, and not a copy that is written back."""

import dataclasses
import math

from ..graph.buffers import Buffer
from ..graph.graph import Graph
from ..graph.indices import linearize
from ..graph.nodes import Map, Node, Scatter, Write


def _copied(node: Node | None) -> Buffer | None:
    """The array whose every element it puts at the same offset, if it does only that."""
    if not isinstance(node, Map | Write) or node.body.op != "read":
        return None
    view, indices = node.body.arguments
    is_whole = math.prod(node.space) == node.output.storage_size == view.buffer.storage_size
    in_order = linearize(indices, view.strides, view.offset) is node.place
    return view.buffer if is_whole and in_order and view.type is node.output.type else None


def _original(graph: Graph, buffer: Buffer) -> tuple[Buffer, list[Buffer]]:
    """Also returns the copies that lead to it."""
    copies = []
    while source := _copied(graph.producers.get(buffer)):
        copies.append(buffer)
        buffer = source
    return buffer, copies


def with_scatters_in_place(graph: Graph) -> Graph:
    """As when a token joins a cache: PyTorch copies the input, changes that, and writes it back.

    Only where nothing else reads the input as it was, and the changed copy is no result.
    """
    buffers: dict[Buffer, Buffer] = {}
    nodes: dict[Node, Node | None] = {}
    for write in (node for node in graph.steps if isinstance(node, Write)):
        changed, _ = _original(graph, write.output)
        scatter = graph.producers.get(changed)
        if not isinstance(scatter, Scatter) or not changed.base or changed in graph.results:
            continue
        target = write.output.memory
        original, copies = _original(graph, changed.base)
        is_private = all(len(graph.readers[x]) == 1 and x not in graph.results for x in copies)
        if original is target and is_private and len(graph.readers[target]) == 2 and target.aligned:
            buffers[changed] = dataclasses.replace(changed, base=target)
            nodes[scatter] = dataclasses.replace(scatter, output=buffers[changed])
            nodes[write] = None
    if not nodes:
        return graph
    steps = filter(None, (nodes.get(node, node) for node in graph.steps))
    return graph.with_steps(steps).with_buffers(buffers).pruned()
