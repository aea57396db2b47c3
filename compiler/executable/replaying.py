"""Replays a row of launches as a CUDA graph, which saves the host's time for each kernel.

The graph owns no memory. Each call brings its own addresses and sizes, and the nodes whose
arguments have changed are updated. An allocator soon repeats its addresses, so few nodes are.
"""

import operator
import threading
from collections.abc import Callable, Sequence
from itertools import compress, count
from typing import Protocol

Words = tuple[int, ...]  # a call's addresses and numbers
Arguments = Sequence[tuple[int, int]]  # of a kernel: for each, one of the words and what to add
_MOST_GRAPHS = 4  # for calls that take turns, as when a result is held until the next one exists


class KernelGraph(Protocol):
    def update(self, node: int, arguments: Sequence[int]) -> None: ...
    def launch(self, stream: int) -> None: ...


class Replayer:
    """`build` takes each kernel's arguments. The first call launches the kernels one by one."""

    def __init__(
        self,
        launches: Sequence[Callable[..., None]],
        arguments: Sequence[Arguments],
        build: Callable[[list[list[int]]], KernelGraph],
    ) -> None:
        self._launches, self._arguments, self._build = launches, arguments, build
        self._readers: dict[int, set[int]] = {}  # the nodes that take each word
        for node, own in enumerate(arguments):
            for word, _ in own:
                self._readers.setdefault(word, set()).add(node)
        self._graphs: dict[Words, KernelGraph] = {}
        self._has_run = False
        self._lock = threading.Lock()

    def _given(self, node: int, words: Words) -> list[int]:
        return [words[word] + offset for word, offset in self._arguments[node]]

    def _stale_nodes(self, old: Words, new: Words) -> set[int]:
        changed = compress(count(), map(operator.ne, old, new))
        return set[int]().union(*map(self._readers.__getitem__, changed))

    def _graph_for(self, words: Words) -> KernelGraph:
        """It updates the nearest graph. While that is far, and there is room, it builds another."""
        stale = {old: self._stale_nodes(old, words) for old in self._graphs}
        nearest = min(stale, key=lambda old: len(stale[old]), default=None)
        nodes = range(len(self._launches))
        has_room = len(self._graphs) < _MOST_GRAPHS
        if nearest is None or has_room and 2 * len(stale[nearest]) > len(nodes):
            graph = self._build([self._given(node, words) for node in nodes])
        else:
            graph = self._graphs.pop(nearest)
            for node in stale[nearest]:
                graph.update(node, self._given(node, words))
        self._graphs[words] = graph
        return graph

    def __call__(self, stream: int, words: Words, is_capturing: bool = False) -> None:
        """While the caller captures the stream, no graph may be built or launched."""
        if self._has_run and not is_capturing:
            with self._lock:
                (self._graphs.get(words) or self._graph_for(words)).launch(stream)
            return
        self._has_run = True
        for node, launch in enumerate(self._launches):
            launch(stream, *self._given(node, words))
