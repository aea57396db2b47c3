"""Where a kernel can write to memory that it reads, and so needs none of its own."""

import math
from collections import Counter
from collections.abc import Collection, Sequence

from ..codegen.kernels import Launch, arrays_of
from ..graph.indices import linearize
from ..graph.nodes import MAP, SCATTER, WRITE, Graph, Node
from .groups import sources
from .inlining import needed
from .work import Work

_LEAST_DONATED_BYTES = 16 << 20


def _copied(node: Node) -> Node | None:
    """The array whose every element it puts at the same offset, if it does only that."""
    if node.kind not in (MAP, WRITE) or node.body.op != "read":
        return None
    view, indices = node.body.arguments
    is_whole = math.prod(node.space) == node.memory.storage_size == view.node.storage_size
    in_order = linearize(indices, view.strides, view.offset) is node.place
    return view.node if is_whole and in_order and view.type is node.type else None


def _original(node: Node) -> tuple[Node, list[Node]]:
    """Also returns the copies that lead to it."""
    copies = []
    while source := _copied(node):
        node, copies = source, [*copies, node]
    return node, copies


def scatter_in_place(graph: Graph, outputs: Collection[Node]) -> None:
    """As when a token joins a cache: PyTorch copies the input, changes that, and writes it back.

    Only where nothing else reads the input as it was, and the changed copy is no result.
    """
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


def overwritten(
    steps: Sequence[list[Launch] | Node], donated: Collection[Node], outputs: Collection[Node]
) -> dict[Node, Node]:
    """Large maps, each with the spare array that it is the last to read, element by element."""
    last, found = {x: step for step in steps for x in arrays_of(step)}, {}
    handed = {x for step in steps if isinstance(step, Node) for x in arrays_of(step)}
    donated = set(donated) - handed  # A call's result may be a view of its argument.
    for step in steps:
        work = step[0].subject if isinstance(step, list) and len(step) == 1 else None
        if not isinstance(work, Work) or len(work.stores) > 1 or work.collectives:
            continue
        *read, (made, place) = work.accesses
        # Timing repeats a kernel, which in place would drive indices out of range.
        is_large = made.storage_size * made.type.size >= _LEAST_DONATED_BYTES and made.type.is_float
        if made.kind != MAP or made.base or made in outputs or not is_large:
            continue
        for x in dict.fromkeys(x.node for x in read if x.node in donated):
            is_alike = (x.type, x.storage_size, x.aligned) == (made.type, made.storage_size, True)
            offsets = {y.offset for y in read if y.node.memory is x}
            if is_alike and last[x] is step and x not in outputs and offsets == {place}:
                found[made] = x
    return found
