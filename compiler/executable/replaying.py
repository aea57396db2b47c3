"""Replays a row of launches as a CUDA graph, which saves the host's time for each kernel.

The graph owns no memory. Each call brings its own addresses and sizes, and the nodes whose
arguments have changed are updated. An allocator soon repeats its addresses, so few nodes are.
"""

import operator
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from itertools import compress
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
        readers = defaultdict[int, set[int]](set)
        for node, own in enumerate(arguments):
            for word, _ in own:
                readers[word].add(node)
        self._readers = [readers[word] for word in range(len(readers))]  # the nodes that take each
        self._missed = deque[Words](maxlen=_MOST_GRAPHS)
        self._graphs: dict[Words, KernelGraph] = {}
        self._has_run = False
        self._lock = threading.Lock()

    def _given(self, node: int, words: Words) -> list[int]:
        return [words[word] + offset for word, offset in self._arguments[node]]

    def _graph_for(self, words: Words) -> KernelGraph:
        """Words that have come back get a graph of their own. New ones update the latest graph."""
        has_come_back = words in self._missed
        self._missed.append(words)
        if not self._graphs or has_come_back and len(self._graphs) < _MOST_GRAPHS:
            graph = self._build([self._given(node, words) for node in range(len(self._launches))])
        else:
            old = next(iter(self._graphs) if has_come_back else reversed(self._graphs))
            graph = self._graphs.pop(old)
            changed = compress(self._readers, map(operator.ne, old, words))
            for node in set[int]().union(*changed):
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
