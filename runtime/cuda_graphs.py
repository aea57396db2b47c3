"""A CUDA graph built node by node. No stream is captured, so no other thread is disturbed."""

import contextlib
import ctypes
import functools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .cuda import checked

# Destroying a graph could spoil a capture of the caller's, so that waits for the next new graph.
_dropped = deque[tuple[Any, Any, Sequence["KernelNode"]]]()


def destroy_dropped(api: Any) -> None:
    with contextlib.suppress(IndexError):
        while True:  # Another thread may take some.
            executable, graph, _ = _dropped.popleft()
            api.cuGraphExecDestroy(executable)
            api.cuGraphDestroy(graph)


class Words:
    """32-bit words that a kernel takes by value, in the form that cuda-bindings reads."""

    def __init__(self, words: Sequence[int]) -> None:
        self.memory = (ctypes.c_uint32 * len(words))(*words)
        self.getPtr = functools.partial(ctypes.addressof, self.memory)


class KernelNode(NamedTuple):
    kernel: Any  # It has the `function`, and keeps that loaded.
    grid: int
    block: int
    shared: int
    overlaps: bool  # the end of the node before it
    maps: Sequence[tuple[Callable[[int, int], Any], int, int]]  # encoders, with what they take
    last: Sequence[Words]  # the arguments after those that each call gives


class _Parameters:
    """The launch parameters of one node. The driver copies them whenever it is given them."""

    def __init__(self, api: Any, node: KernelNode, count: int) -> None:
        self._maps = node.maps
        self._words = (ctypes.c_uint64 * count)()
        start = ctypes.addressof(self._words)
        places = *[0] * len(node.maps), *range(start, start + 8 * count, 8)
        places += tuple(words.getPtr() for words in node.last)
        self._places = (ctypes.c_void_p * len(places))(*places)
        self._fields = fields = api.CUDA_KERNEL_NODE_PARAMS()
        fields.func, fields.sharedMemBytes = node.kernel.function, node.shared
        fields.gridDimX, fields.gridDimY, fields.gridDimZ = node.grid, 1, 1
        fields.blockDimX, fields.blockDimY, fields.blockDimZ = node.block, 1, 1
        fields.kernelParams = ctypes.addressof(self._places)

    def holding(self, arguments: Sequence[int]) -> Any:
        self._words[:] = arguments
        for number, (encoded, array, count) in enumerate(self._maps):  # The encoder keeps it alive.
            self._places[number] = encoded(arguments[array], arguments[count]).getPtr()
        return self._fields


class CudaGraph:
    """`in_context` runs a function with the card's context current."""

    def __init__(
        self,
        api: Any,
        in_context: Callable[[Callable[[], Any]], Any],
        nodes: Sequence[KernelNode],
        arguments: Sequence[Sequence[int]],
    ) -> None:
        self._api, self._in_context = api, in_context
        pairs = zip(nodes, arguments, strict=True)
        self._parameters = [_Parameters(api, node, len(given)) for node, given in pairs]
        self._nodes: list[Any] = []
        graph = checked(api.cuGraphCreate(0))
        self._graph = in_context(lambda: self._instantiated(graph, nodes, arguments))
        weakref.finalize(self, _dropped.append, (self._graph, graph, nodes))

    def _instantiated(
        self, graph: Any, nodes: Sequence[KernelNode], arguments: Sequence[Sequence[int]]
    ) -> Any:
        api = self._api
        destroy_dropped(api)
        for node, parameters, given in zip(nodes, self._parameters, arguments, strict=True):
            before = self._nodes[-1:]
            awaited = [] if node.overlaps else before
            fields = parameters.holding(given)
            self._nodes.append(
                checked(api.cuGraphAddKernelNode(graph, awaited, len(awaited), fields))
            )
            if node.overlaps and before:
                edge = api.CUgraphEdgeData()
                edge.from_port = api.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
                edge.type = int(api.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
                add = getattr(
                    api, "cuGraphAddDependencies_v2", api.cuGraphAddDependencies
                )  # CUDA 12
                checked(add(graph, before, self._nodes[-1:], [edge], 1))
        return checked(api.cuGraphInstantiate(graph, 0))

    def _call(self, function: Callable[..., Any], *arguments: Any) -> None:
        if function(*arguments)[0]:  # This thread may have no context yet, or another card's.
            checked(self._in_context(lambda: function(*arguments)))

    def update(self, node: int, arguments: Sequence[int]) -> None:
        """Launches that are under way keep their arguments."""
        fields = self._parameters[node].holding(arguments)
        self._call(self._api.cuGraphExecKernelNodeSetParams, self._graph, self._nodes[node], fields)

    def launch(self, stream: int) -> None:
        self._call(self._api.cuGraphLaunch, self._graph, stream)
