"""Passes kernels a pointer to their own part of a flat input, such as a bundle of saved tensors.

With the offset in its text, each layer of a model would have kernels of its own to assemble.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from ..graph.buffers import Buffer, Slice, View
from ..graph.expressions import Expr
from ..graph.graph import Graph
from ..graph.nodes import Call, buffer_of
from ..graph.terms import rewriter

_LEAST_SLICES, _MOST_SLICES = 8, 32  # One kernel may need an argument for each.
_ALIGNMENT = 16
Span = tuple[int, int]


def _span(view: View) -> Span:
    return view.offset, view.end


def _spans(graph: Graph, whole: Buffer) -> list[Span]:
    """Those that are read, if they lie apart, and nothing else is done with the input."""
    readers = graph.readers[whole]
    if whole in graph.results or whole in graph.extents:
        return []
    if any(isinstance(node, Call) or whole in node.stored_inputs for node in readers):
        return []
    reads = [read for node in readers for read in node.reads if buffer_of(read) is whole]
    if any(read.op != "read" for read in reads):
        return []
    spans = sorted({_span(read.arguments[0]) for read in reads})
    are_apart = all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))
    are_aligned = not any(start * whole.type.size % _ALIGNMENT for start, _ in spans)
    return (
        spans if are_apart and are_aligned and _LEAST_SLICES <= len(spans) <= _MOST_SLICES else []
    )


def _slices(graph: Graph) -> Iterator[tuple[tuple[Buffer, Span], Slice]]:
    ids = itertools.count(graph.next_id)
    inputs = [x for x in graph.readers if x.position is not None and x.strides == (1,)]
    for whole in (x for x in inputs if x.aligned and not x.layout):
        for start, end in _spans(graph, whole):
            form = whole.type, (end - start,), (1,), whole.device
            part = Slice(next(ids), *form, position=whole.position, whole=whole, start=start)
            yield (whole, (start, end)), part


def with_inputs_sliced(graph: Graph) -> Graph:
    slices = dict(_slices(graph))
    wholes = {whole for whole, _ in slices}

    @rewriter
    def sliced(term: Any) -> Any:
        if term.op != "read" or buffer_of(term) not in wholes:
            return term
        view, indices = term.arguments
        part = dataclasses.replace(view, buffer=slices[view.buffer, _span(view)], offset=0)
        return Expr("read", term.type, part, indices)

    steps = (x if wholes.isdisjoint(x.inputs) else x.rewritten(sliced) for x in graph.steps)
    return graph.with_steps(steps) if slices else graph
