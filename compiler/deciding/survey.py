"""Finds a graph's decisions, by noting what the rule is asked while it inlines and lays out."""

import functools
import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..fusion.choices import Cut, Handover
from ..fusion.inlining import inlined, latest_matmuls, only_widens, stored_buffers
from ..fusion.layouts import buffers_to_turn, turned_with
from ..fusion.work import instruction_count
from ..graph.buffers import Buffer
from ..graph.graph import Graph
from ..graph.nodes import Map, Matmul, Node, Reduce, views_in
from ..scheduling.learned.chooser import Fusion
from ..scheduling.rule import Rule
from .decisions import NEIGHBOURS, OWN, SINKS, SOURCES, Decision, Neighbour
from .features import NodeFeatures, input_features, node_features

_LEAST_ELEMENTS = 1 << 12  # Below that, the launches are all that counts, and the rule has fewest.
_LEAST_CHANNELS, _MOST_REPEATS = 8, 4
_LIGHT = 10  # instructions


class Change(NamedTuple):
    """What an action other than the rule's does at one place."""

    toggled: int | None = None  # the map that is then stored, or no longer stored
    stored: int | None = None
    turned: int | None = None
    epilogue_end: tuple[int, int] | None = None


class Place(NamedTuple):
    kind: str
    array: int
    features: tuple[int, ...]
    changes: dict[int, Change]  # by action
    touched: frozenset[int]  # the arrays of the nodes whose kernels it can change


class _Listener(Rule):
    def __init__(self) -> None:
        self.cuts: list[Cut] = []
        self.handovers: list[Handover] = []

    def stores(self, cut: Cut) -> bool:
        self.cuts.append(cut)
        return super().stores(cut)

    def turns(self, handover: Handover) -> bool:
        self.handovers.append(handover)
        return False


def _is_open(cut: Cut, is_stored: bool) -> bool:
    """Whether the other answer could ever be faster."""
    repeats = cut.evaluations / max(cut.elements, 1)
    if cut.evaluations < _LEAST_ELEMENTS or repeats <= 1 and not cut.is_operand:
        return False
    if is_stored:
        return repeats <= _MOST_REPEATS and not (cut.is_operand and cut.weight > 2 * _LIGHT)
    saves_bytes = cut.bytes_read > cut.bytes_stored and cut.elements >= _LEAST_ELEMENTS
    is_window = repeats > _MOST_REPEATS and cut.elements >= _LEAST_ELEMENTS and cut.weight
    return bool(cut.is_operand or saves_bytes or is_window or cut.weight >= _LIGHT)


def _ids(buffers: Iterable[Buffer]) -> frozenset[int]:
    return frozenset(buffer.id for buffer in buffers)


def key_of(graph: Graph) -> str:
    """It tells a model's graph from another's, by the arrays that it takes and returns."""
    given = sorted(
        (x.position, x.shape, x.type.name) for x in graph.buffers if x.position is not None
    )
    results = [(view.shape, view.type.name) for view in views_in(graph.outputs)]
    return hashlib.sha256(repr((given, results)).encode()).hexdigest()[:16]


class Survey:
    """Of a prepared graph. Its decisions are in the order of their first places."""

    def __init__(self, graph: Graph) -> None:
        self.graph, listener = graph, _Listener()
        self.key = key_of(graph)
        self.by_rule = inlined(graph, listener)
        for _ in buffers_to_turn(self.by_rule, listener):
            pass
        self._buffers = {buffer.id: buffer for buffer in graph.producers}
        self._features = functools.cache(self._features_of)
        self._sources = self._stored_sources()
        self._sinks = self._stored_sinks()
        self._stored = _ids(self.by_rule.producers)
        cuts = (cut for cut in listener.cuts if _is_open(cut, cut.array in self._stored))
        places = [self._cut(cut) for cut in cuts if not self._is_wider_copy(cut)]
        places += [*self._layouts(listener.handovers), *self._epilogues()]
        alike = defaultdict[object, list[Place]](list)
        for place in sorted(places, key=lambda place: place.array):
            alike[place.kind, place.features].append(place)
        self.places = list(alike.values())  # of each decision
        self._touching = defaultdict[int, list[tuple[int, int]]](list)
        for number, own in enumerate(self.places):
            for index, place in enumerate(own):
                for array in place.touched:
                    self._touching[array].append((number, index))
        self.decisions = [self._decision(number) for number in range(len(self.places))]

    def _is_wider_copy(self, cut: Cut) -> bool:
        return not cut.is_operand and only_widens(self.graph.producers[self._buffers[cut.array]])

    def _is_inlined(self, node: Node | None) -> bool:
        return isinstance(node, Map) and node.output not in self.by_rule.producers

    def nodes_behind(self, stored: Iterable[Node]) -> list[Node]:
        """The graph's own nodes that some of the rule's were made from."""
        found = dict.fromkeys(self.graph.producers[node.outputs[0]] for node in stored)
        for node in (waiting := list(found)):
            for source in map(self.graph.producers.get, node.inputs):
                if source and source not in found and self._is_inlined(source):
                    found[source] = None
                    waiting.append(source)
        return waiting

    def _stored_sources(self) -> dict[Buffer, dict[Buffer, None]]:
        """For each map, the arrays in memory that it is computed from."""
        sources: dict[Buffer, dict[Buffer, None]] = {}
        for node in (node for node in self.graph.steps if isinstance(node, Map)):
            sources[node.output] = own = {}
            for given in node.inputs:
                is_inlined = self._is_inlined(self.graph.producers.get(given))
                own |= sources[given] if is_inlined else {given: None}
        return sources

    def _stored_sinks(self) -> defaultdict[Buffer, dict[Buffer, None]]:
        """For each array, the results of the nodes that load it or compute it again."""
        sinks = defaultdict[Buffer, dict[Buffer, None]](dict)
        for node in reversed(self.graph.steps):
            own = dict.fromkeys(node.outputs[:1])
            for given in node.inputs:
                sinks[given] |= sinks[node.outputs[0]] if self._is_inlined(node) else own
        return sinks

    def _features_of(self, buffer: Buffer) -> NodeFeatures:
        node = self.by_rule.producers.get(buffer)
        return node_features(node, self.by_rule) if node else input_features(buffer, self.graph)

    def _place(
        self,
        kind: str,
        buffer: Buffer,
        own: Sequence[int],
        changes: dict[int, Change],
        sources: Iterable[Buffer],
        sinks: Iterable[Buffer],
    ) -> Place:
        """`own` comes after the number of elements, and whether the rule stores them."""
        sources, sinks = list(sources), list(sinks)
        before = sorted(map(self._features, sources), key=lambda x: (-x.elements, x))
        after = sorted(map(self._features, sinks), key=lambda x: (-x.points, x))
        counts = len(before), len(after), sum(x.is_matmul for x in after)
        is_stored = buffer in self.by_rule.producers
        numbers = [math.prod(buffer.shape), is_stored, *counts, *own, *[0] * OWN][:OWN]
        nothing = [NodeFeatures()] * SINKS
        shown = self._features(buffer), *(before + nothing)[:SOURCES], *(after + nothing)[:SINKS]
        features = *numbers, *(number for node in shown for number in node)
        large = (x for x in sources if 4 * x.storage_size >= buffer.storage_size)
        touched = _ids((buffer, *sinks, *(x for x in large if x.position is None)))
        return Place(kind, buffer.id, features, changes, touched)

    def _cut(self, cut: Cut) -> Place:
        buffer = self._buffers[cut.array]
        repeats = 4 * cut.evaluations // cut.elements
        own = repeats, cut.readers, cut.weight, cut.loads, cut.is_operand
        own += cut.bytes_stored, 8 * cut.bytes_read // cut.bytes_stored
        changes = {1: Change(toggled=cut.array)}
        return self._place("cut", buffer, own, changes, self._sources[buffer], self._sinks[buffer])

    def _layouts(self, handovers: Iterable[Handover]) -> Iterator[Place]:
        fixed = stored_buffers(self.by_rule)
        for handover in handovers:
            if handover.elements < _LEAST_ELEMENTS or handover.reader.channels < _LEAST_CHANNELS:
                continue
            buffer = self._buffers[handover.array]
            node = self.by_rule.producers[buffer]
            assert isinstance(node, Map)
            chain = [member.output for member in turned_with(self.by_rule, node, fixed)]
            readers = dict.fromkeys(x for member in chain for x in self._sinks[member])
            sinks = [reader for reader in readers if reader not in chain]
            own = handover.channels_last, len(chain), bool(handover.maker), buffer.shape[-1]
            sources = dict.fromkeys([*chain[1:], *self._sources[buffer]])
            yield self._place("layout", buffer, own, {1: Change(turned=buffer.id)}, sources, sinks)

    def _epilogues(self) -> Iterator[Place]:
        followers = defaultdict[Matmul, list[Node]](list)
        for node, matmul in latest_matmuls(self.by_rule).items():
            if node is not matmul and node.outputs:
                followers[matmul].append(node)
        for matmul, later in followers.items():
            if math.prod(matmul.output.shape) >= _LEAST_ELEMENTS:
                yield from self._epilogue(matmul.output, later)

    def _epilogue(self, sums: Buffer, followers: list[Node]) -> Iterator[Place]:
        near, maps, reductions = {sums}, list[Map](), list[Reduce]()
        for node in (node for node in followers if not near.isdisjoint(node.inputs)):
            if isinstance(node, Reduce):
                reductions.append(node)
            elif isinstance(node, Map) and 4 * math.prod(node.space) > math.prod(sums.shape):
                near.add(node.output)
                maps.append(node)
        changes, weight = {}, instruction_count(*(node.body for node in maps))
        if reductions:
            changes[1] = Change(epilogue_end=(sums.id, reductions[0].output.id))
        first, *others = self.graph.readers[sums]
        if isinstance(first, Map) and not others and weight > _LIGHT:
            ends = (x.outputs[0].id for x in followers if x.outputs[0] is not first.output)
            if (end := next(ends, None)) is not None:
                changes[2] = Change(stored=first.output.id, epilogue_end=(sums.id, end))
        if changes:
            loaded = {x for node in maps for x in node.inputs if x not in near}
            own = weight, len(maps), len(reductions), sum(x.nbytes for x in loaded)
            sinks = [node.output for node in (*reductions, *maps)]
            operands = self.by_rule.producers[sums].inputs
            place = self._place("epilogue", sums, own, changes, operands, sinks)
            yield place._replace(touched=_ids((sums, *sinks)))

    def touching(self, places: Iterable[Place]) -> Counter[tuple[int, int]]:
        """How many nodes they share with each place, by its decision's number and its index."""
        arrays = sorted({array for place in places for array in place.touched})
        return Counter(other for array in arrays for other in self._touching[array])

    def _decision(self, number: int) -> Decision:
        own = self.places[number]
        middle, neighbours = own[len(own) // 2], {}
        for (other, index), shared in self.touching([middle]).most_common():
            is_upstream = self.places[other][index].array < middle.array
            if other != number:
                neighbours.setdefault(other, Neighbour(other, shared, is_upstream))
        # Those that have been made come first, since the policy can build on them.
        nearest = sorted(neighbours.values(), key=lambda x: x.number > number)[:NEIGHBOURS]
        arrays = tuple(place.array for place in own)
        return Decision(middle.kind, (0, *middle.changes), middle.features, arrays, tuple(nearest))

    def fusion(self, actions: Sequence[int]) -> Fusion:
        """With one action for each decision."""
        pairs = zip(self.places, actions, strict=True)
        return self.changed(place.changes[x] for own, x in pairs if x for place in own)

    def changed(self, changes: Iterable[Change]) -> Fusion:
        """The rule's answers, with some changes."""
        changes = list(changes)
        stored = self._stored ^ {x.toggled for x in changes if x.toggled is not None}
        stored |= {x.stored for x in changes if x.stored is not None}
        turned = frozenset(x.turned for x in changes if x.turned is not None)
        return Fusion(stored, turned, dict(x.epilogue_end for x in changes if x.epilogue_end))
