"""Chooses whether the arrays that convolutions read have their channels first or last."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from ..graph.buffers import Buffer
from ..graph.graph import Graph
from ..graph.indices import delinearize, dense_strides, linearize
from ..graph.nodes import Map, Matmul, Node
from ..graph.terms import rewriter
from .choices import Agent, Handover
from .inlining import stored_buffers


def _is_last(buffer: Buffer) -> bool:
    return buffer.strides[1] == 1


def _turned(buffer: Buffer) -> Buffer:
    order = None if _is_last(buffer) else [0, *range(2, len(buffer.shape)), 1]
    return dataclasses.replace(buffer, strides=dense_strides(buffer.shape, order))


def _has_channels(buffer: Buffer, like: Buffer) -> bool:
    is_image = len(buffer.shape) > 2 and min(buffer.shape[1], math.prod(buffer.shape[2:])) > 1
    return is_image and buffer.shape[:2] == like.shape[:2] and _is_last(buffer) == _is_last(like)


def _chain(graph: Graph, last: Map, fixed: frozenset[Buffer]) -> list[Map | Matmul]:
    """A map takes along the maps before it, and the matmul whose epilogue they are."""
    chain: list[Map | Matmul] = [last]
    for member in chain:
        for buffer in member.inputs if isinstance(member, Map) else ():
            source = graph.producers.get(buffer)
            if not isinstance(source, Map | Matmul) or source in chain or buffer in fixed:
                continue
            is_as_large = buffer.storage_size == last.output.storage_size
            if is_as_large and _has_channels(buffer, last.output):
                chain.append(source)
    return chain


def _buffers_to_turn(graph: Graph, agent: Agent) -> Iterator[Buffer]:
    fixed = stored_buffers(graph)
    for node in graph.steps:
        if not isinstance(node, Map) or (buffer := node.output) in fixed:
            continue
        readers = graph.readers[buffer]
        problem = next((reader.problem for reader in readers if isinstance(reader, Matmul)), None)
        if problem is None or not _has_channels(buffer, buffer):
            continue
        if buffer.shape[:2] != (problem.batch, problem.groups * problem.channels):
            continue
        chain = _chain(graph, node, fixed)
        maker = next((member.problem for member in chain if isinstance(member, Matmul)), None)
        sizes = buffer.storage_size, buffer.type.size
        if agent.turns(Handover(*sizes, _is_last(buffer), len(readers), maker, problem)):
            yield from (member.output for member in chain)


def with_layouts(graph: Graph, agent: Agent) -> Graph:
    turned = {buffer: _turned(buffer) for buffer in _buffers_to_turn(graph, agent)}

    @rewriter
    def with_new_loads(term: Any) -> Any:
        if term.op != "load" or term.arguments[0] not in turned:
            return term
        old, offset = term.arguments
        indices = delinearize(offset, old.shape, old.strides)
        return turned[old].load(linearize(indices, turned[old].strides))

    def mended(node: Node) -> Node:
        if isinstance(node, Map) and (new := turned.get(node.output)):
            return node.rewritten(with_new_loads, output=new, place=new.place)
        if isinstance(node, Matmul) and (new := turned.get(node.output)):
            return node.rewritten(with_new_loads, output=new)
        return node.rewritten(with_new_loads)

    return graph.with_steps(map(mended, graph.steps)) if turned else graph
