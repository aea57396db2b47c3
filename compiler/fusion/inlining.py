"""Decides which maps are stored, and puts the others into the nodes that read them."""

import math
from collections import Counter, defaultdict
from typing import Any

from ..graph.buffers import Buffer, placed_at, variables_of
from ..graph.graph import Graph
from ..graph.indices import linearize
from ..graph.nodes import Attention, Loop, Map, Matmul, Node, Reduce, buffer_of
from ..graph.terms import rewriter
from .choices import Agent, Cut
from .groups import MOST_ARRAYS, loads_of
from .rewrites import about_maximum, cheaper
from .work import bytes_moved, instruction_count

_MOST_INSTRUCTIONS = 400  # A heavier map is always stored, which bounds the work of putting it in.


def latest_matmuls(graph: Graph) -> dict[Node, Matmul]:
    """Of those that each node depends on. Only that one's kernel can take the node in."""
    latest: dict[Any, Matmul] = {}
    for node in graph.steps:
        earlier = filter(None, (latest.get(graph.producers.get(x)) for x in node.inputs))
        if isinstance(node, Matmul):
            latest[node] = node
        elif matmul := max(earlier, key=lambda matmul: matmul.output.id, default=None):
            latest[node] = matmul
    return latest


def _followers(graph: Graph) -> dict[Matmul, dict[Map, bool]]:
    """The maps that follow each matmul element by element.

    Each comes with whether it is as narrow as those before it.
    """
    latest = latest_matmuls(graph)
    followers = defaultdict[Matmul, dict[Map, bool]](dict)
    narrowest: dict[Node, int] = {}  # the least size of an element on the way to each map
    for node, matmul in latest.items():
        if isinstance(node, Map) and math.prod(node.space) == math.prod(matmul.output.shape):
            sources = filter(None, map(graph.producers.get, node.inputs))
            maps = [x for x in sources if latest.get(x) is matmul and x is not matmul]
            if all(source in narrowest for source in maps):
                size = node.output.type.size
                narrowest[node] = min(size, max(map(narrowest.__getitem__, maps), default=size))
                followers[matmul][node] = narrowest[node] == size
    return followers


def _epilogues(graph: Graph, stored: frozenset[Buffer]) -> set[Node]:
    """The maps that are kept for a matmul's kernel to do, since it then stores no more.

    Such a map takes the place of all before it, or else the tensor cores need it in memory.
    """
    kept: set[Node] = set()
    for matmul, maps in _followers(graph).items():
        # The arrays that the kernel would have to store, with the readers that are yet to come.
        waiting = {matmul.output: set(graph.readers[matmul.output])}
        for node, is_narrow in maps.items():
            replaced = waiting.keys() & node.inputs
            for buffer in replaced:
                waiting[buffer].discard(node)
            readers = graph.readers[node.output]
            is_operand = any(isinstance(reader, Matmul | Attention) for reader in readers)
            if is_narrow and (is_operand or replaced and not any(waiting.values())):
                kept.add(node)
            if replaced and node.output not in stored:
                waiting[node.output] = set(readers)
    return kept


def only_widens(node: Node) -> bool:
    if not isinstance(node, Map) or node.body.op != "cast":
        return False
    (given,) = node.body.arguments
    return given.op == "read" and given.type.size < node.output.type.size


def stored_buffers(graph: Graph) -> frozenset[Buffer]:
    """Those that must lie in memory just as the graph has them."""
    return graph.results.union(*(node.stored_inputs for node in graph.steps))


class _Uses:
    """How often each array is read, and how many of its elements in all.

    The uses of an array's wider copy count as its own, so that the narrow one is stored.
    """

    def __init__(self, graph: Graph, stored: frozenset[Buffer]) -> None:
        self._graph = graph
        self._reads = Counter[Buffer]()
        self._evaluations = Counter[Buffer]()
        for node in reversed(graph.steps):
            for read in node.reads:
                sizes = (variable.size for variable in read.variables)
                count, points = 1, math.prod(node.space if isinstance(node, Loop) else sizes)
                if only_widens(node) and (copy := node.outputs[0]) not in stored:
                    count, points = self._reads[copy], self._evaluations[copy]
                self._reads[buffer_of(read)] += count
                self._evaluations[buffer_of(read)] += points

    def cut(self, node: Map) -> Cut:
        accesses = loads_of(node)
        elements = math.prod(node.space)
        return Cut(
            elements=elements,
            evaluations=self._evaluations[node.output],
            readers=self._reads[node.output],
            weight=instruction_count(node.body),
            loads=len(accesses),
            bytes_read=sum(map(bytes_moved, accesses)),
            bytes_stored=elements * node.output.type.size,
            is_operand=any(isinstance(x, Matmul) for x in self._graph.readers[node.output]),
            array=node.output.id,
        )


def _may_be_inlined(node: Map, cut: Cut) -> bool:
    """A main loop that waited for many arrays, as for those of a `cat`, would spill registers."""
    large = sum(16 * bytes_moved(access) >= cut.bytes_stored for access in loads_of(node))
    is_crowded = cut.is_operand and large > 2 and cut.bytes_read >= cut.bytes_stored
    return cut.weight <= _MOST_INSTRUCTIONS and not is_crowded


def inlined(graph: Graph, agent: Agent) -> Graph:
    """Each read of a view becomes a map's body, or a load from a buffer."""
    stored = stored_buffers(graph)
    epilogues = _epilogues(graph, stored)
    uses = _Uses(graph, stored)
    dequantises = agent.dequantises()
    maps: dict[Buffer, Map] = {}  # that are inlined

    def resolve(term: Any) -> Any:
        if term.op != "read":
            return term
        view, indices = term.arguments
        if (source := maps.get(view.buffer)) is None:
            return view.buffer.load(linearize(indices, view.strides, view.offset))
        return placed_at(source.body, variables_of(source.space), view.in_buffer(indices))

    resolved = rewriter(resolve)

    def with_loads(node: Node) -> Node:
        taken = (origin for x in node.inputs if x in maps for origin in maps[x].origins)
        return node.rewritten(resolved, origins=tuple(dict.fromkeys([*taken, *node.origins])))

    steps = []
    reductions: dict[Buffer, Node] = {}
    for old in graph.steps:
        node = with_loads(old)
        if len(set(map(buffer_of, node.reads))) > MOST_ARRAYS:
            for buffer in old.inputs:
                maps.pop(buffer, None)
            resolved = rewriter(resolve)
            node = with_loads(old)
        if isinstance(node, Map) and node.output not in stored and old not in epilogues:
            cut = uses.cut(node)
            if _may_be_inlined(node, cut) and not agent.stores(cut):
                maps[node.output] = node
                steps.append(node)  # It is pruned, unless a reader with many arrays needs it.
                continue
        if all(len(graph.readers[buffer]) == 1 for buffer in old.inputs):
            node = about_maximum(node, reductions)  # Nothing else needs its exponentials.
        steps.append(cheaper(node, dequantises))
        reductions |= dict.fromkeys(node.outputs if isinstance(node, Reduce) else (), node)
    return graph.with_steps(steps).pruned()
