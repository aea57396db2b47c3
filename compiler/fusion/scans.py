"""Lines a scan up with a map that pads or flips it, so that one kernel does both."""

import dataclasses
from collections.abc import Callable

from ..graph.buffers import flipping, indices_of, placed_at, variables_of
from ..graph.expressions import identity, masked, within
from ..graph.graph import Graph
from ..graph.indices import dense_strides, linearize, with_index
from ..graph.nodes import Map, Node, Scan, buffer_of
from ..graph.terms import replacing


def _widened(scan: Scan, reader: Map) -> dict[Node, Node]:
    """Both nodes' replacements, if the map reads the scan only at one shift along its axis."""
    (axis,), old = scan.axes, scan.output
    load, *others = (x for x in reader.reads if buffer_of(x) is old)
    if others or len(reader.space) != len(scan.space):
        return {}
    length, wider = scan.space[axis], reader.space[axis]
    if not length < wider <= 2 * length or with_index(scan.space, axis, wider) != reader.space:
        return {}
    indices = indices_of(reader.space)
    shift = -load.arguments[1].constant // old.strides[axis]
    shifted = with_index(indices, axis, indices[axis] - shift)
    if not 0 <= shift <= wider - length or load.arguments[1] is not linearize(shifted, old.strides):
        return {}
    new = dataclasses.replace(old, shape=reader.space, strides=dense_strides(reader.space))
    term = placed_at(scan.body, variables_of(scan.space), shifted)
    body = masked(within(shifted[axis], length), term, identity(scan.op, term.type))
    return {
        scan: dataclasses.replace(scan, output=new, space=new.shape, place=new.place, body=body),
        reader: reader.rewritten(replacing({load: new.load(new.place)})),
    }


def _mirrored(scan: Scan, reader: Map) -> dict[Node, Node]:
    """A map that reads the scan only in reverse runs in reverse itself, as a suffix sum's does."""
    (axis,) = scan.axes
    mirror = flipping(variables_of(scan.space)[axis])
    offsets = {x.arguments[1] for x in reader.reads if buffer_of(x) is scan.output}
    is_flip = reader.space == scan.space and offsets == {mirror(scan.place)}
    return {reader: reader.rewritten(mirror)} if is_flip else {}


def _lined_up(graph: Graph, change: Callable[[Scan, Map], dict[Node, Node]]) -> Graph:
    changes: dict[Node, Node] = {}
    for scan in (node for node in graph.steps if isinstance(node, Scan)):
        reader, *others = graph.readers[scan.output] or [None]
        is_private = not (others or scan.output in graph.results or scan.output in graph.extents)
        if is_private and isinstance(reader, Map) and reader not in changes:
            changes |= change(scan, reader)
    return graph.with_steps(changes.get(node, node) for node in graph.steps) if changes else graph


def with_scans_shifted(graph: Graph) -> Graph:
    return _lined_up(graph, _widened)


def with_scans_mirrored(graph: Graph) -> Graph:
    """After layouts and epilogues, which count on maps that store in order."""
    return _lined_up(graph, _mirrored)
