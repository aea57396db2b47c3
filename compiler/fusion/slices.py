"""Passes kernels a pointer to their own part of a flat input, such as a bundle of saved tensors.

With the offset in its text, each layer of a model would have kernels of its own to assemble.
"""

import dataclasses
import itertools

from ..graph.buffers import Buffer, Slice, View
from ..graph.graph import Graph
from ..graph.nodes import Call, buffer_of

LEAST_SLICES, MOST_SLICES = 8, 32  # of one input. One kernel may need an argument for each.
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
    return spans if are_apart and are_aligned and LEAST_SLICES <= len(spans) <= MOST_SLICES else []


def with_inputs_sliced(graph: Graph) -> Graph:
    flat = [x for x in graph.readers if x.position is not None and x.strides == (1,)]
    parts = [(x, span) for x in flat if x.aligned and not x.layout for span in _spans(graph, x)]
    if not parts:
        return graph
    slices: dict[tuple[Buffer, Span], Slice] = {}
    for id, (whole, (start, end)) in enumerate(parts, graph.next_id):
        layout = whole.type, (end - start,), (1,), whole.device
        part = Slice(id, *layout, position=whole.position, whole=whole, start=start)
        slices[whole, (start, end)] = part

    def sliced(view: View) -> View:
        return dataclasses.replace(view, buffer=slices[view.buffer, _span(view)], offset=0)

    return graph.with_views_of({whole for whole, _ in parts}, sliced)
