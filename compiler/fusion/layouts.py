"""Lays out the arrays that matmuls read: with channels first or last, and with padded rows."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from ..graph.buffers import Buffer, indices_of, placed_at, storage_size_of, variables_of
from ..graph.expressions import below, masked
from ..graph.graph import Graph
from ..graph.indices import delinearize, dense_strides, linearize
from ..graph.nodes import Loop, Map, Matmul, Node
from ..graph.terms import rewriter
from .choices import Agent, Handover
from .inlining import stored_buffers

_CHUNK, _LINE = 16, 128  # bytes
_LEAST_PADDED, _LONG_ROW = 64, 2048  # elements


def _is_last(buffer: Buffer) -> bool:
    return buffer.strides[1] == 1


def _turned(buffer: Buffer) -> Buffer:
    order = None if _is_last(buffer) else [0, *range(2, len(buffer.shape)), 1]
    return dataclasses.replace(buffer, strides=dense_strides(buffer.shape, order))


def _has_channels(buffer: Buffer, like: Buffer) -> bool:
    is_image = len(buffer.shape) > 2 and min(buffer.shape[1], math.prod(buffer.shape[2:])) > 1
    return is_image and buffer.shape[:2] == like.shape[:2] and _is_last(buffer) == _is_last(like)


def turned_with(graph: Graph, last: Map, fixed: frozenset[Buffer]) -> list[Map | Matmul]:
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


def buffers_to_turn(graph: Graph, agent: Agent) -> Iterator[Buffer]:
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
        chain = turned_with(graph, node, fixed)
        maker = next((member.problem for member in chain if isinstance(member, Matmul)), None)
        own = buffer.storage_size, buffer.type.size, _is_last(buffer), len(readers)
        if agent.turns(Handover(*own, maker, problem, buffer.id)):
            yield from (member.output for member in chain)


def _may_join(node: Map, source: Node | None) -> bool:
    if isinstance(source, Matmul):
        return math.prod(source.output.shape) == math.prod(node.space)
    return isinstance(source, Loop) and math.prod(source.space) == math.prod(node.space)


def padded_length(length: int, element_size: int) -> int:
    """TMA needs rows that start at multiples of 16 bytes, and is fastest at multiples of 128."""
    if length < _LEAST_PADDED or not length * element_size % _CHUNK:
        return length
    return length + -length % ((_LINE if length >= _LONG_ROW else _CHUNK) // element_size)


def _padded_matrices(graph: Graph) -> Iterator[tuple[Buffer, Buffer]]:
    fixed = stored_buffers(graph)
    for node in graph.steps:
        if not isinstance(node, Map) or (buffer := node.output) in fixed or len(buffer.shape) < 2:
            continue
        *outer, length = buffer.shape
        readers = (x for x in graph.readers[buffer] if isinstance(x, Matmul))
        is_operand = any(reader.problem.is_plain_matmul for reader in readers)
        pitch = padded_length(length, buffer.type.size)
        is_plain = buffer.strides == dense_strides(buffer.shape) and buffer not in graph.extents
        if is_operand and pitch > length and is_plain:
            # A kernel of its own stores whole vectors if it fills the padding too.
            sources = (graph.producers.get(given) for given in node.inputs)
            padded = *outer, pitch
            # With the layout of an input, it may take over that one's memory.
            layout = buffer.type, storage_size_of(buffer.shape, dense_strides(padded))
            is_like_input = any((x.type, x.storage_size) == layout for x in node.inputs)
            keeps_shape = is_like_input or any(_may_join(node, x) for x in sources)
            shape = buffer.shape if keeps_shape else padded
            yield buffer, dataclasses.replace(buffer, shape=shape, strides=dense_strides(padded))


def with_layouts(graph: Graph, agent: Agent) -> Graph:
    turned = dict(_padded_matrices(graph))
    turned |= {buffer: _turned(buffer) for buffer in buffers_to_turn(graph, agent)}

    @rewriter
    def with_new_loads(term: Any) -> Any:
        if term.op != "load" or term.arguments[0] not in turned:
            return term
        old, offset = term.arguments
        indices = delinearize(offset, old.shape, old.strides)
        return turned[old].load(linearize(indices, turned[old].strides))

    def mended(node: Node) -> Node:
        if isinstance(node, Map) and (new := turned.get(node.output)):
            indices = indices_of(new.shape)
            body = placed_at(with_new_loads(node.body), variables_of(node.space), indices)
            body = masked(below(indices[-1], node.space[-1]), body)
            fields = {"output": new, "place": new.place, "space": new.shape, "body": body}
            return dataclasses.replace(node, **fields)
        if isinstance(node, Matmul) and (new := turned.get(node.output)):
            return node.rewritten(with_new_loads, output=new)
        return node.rewritten(with_new_loads)

    return graph.with_steps(map(mended, graph.steps)) if turned else graph
