"""Launches with little host time, on the caller's stream, of kernels that take 64-bit words.

A GPU is reached through cuda-bindings alone, which PyTorch installs. The driver assembles the PTX,
and its machine code is cached on disk.
"""

import contextlib
import ctypes
import functools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..files import cached_bytes
from ..grammar.ptx import PtxError
from .arrays import DeviceArray
from .cards import fitted
from .cuda import checked, import_bindings
from .cuda_graphs import CudaGraph, KernelNode, Words, destroy_dropped
from .device import Device
from .errors import LaunchError
from .modules import Module
from .tensor_maps import TensorMap
from .toolchain import assemble, assembles_for

Launch = Callable[..., None]  # takes the stream's handle, and then the pointers
_LOG_BYTES, _BYTE = 4096, np.dtype(np.uint8)
_REMEMBERED_STREAMS = 4
_EMPTY_KERNEL = ".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n"
_CAPTURES_OVERLAPS = 12030  # the first driver whose CUDA graphs can hold such a launch
_REMEMBERED_MAPS = 16  # for each argument. An allocator soon repeats its addresses.


class Shape(NamedTuple):
    grid: int
    block: int
    shared: int = 0
    maps: Sequence[tuple[int, TensorMap]] = ()  # the first arguments, each of one of the arrays
    overlaps: bool = False  # It may start early, and waits with `griddepcontrol.wait`.
    # For each array whose size varies: its argument, one that counts its parts, and a part's bytes.
    lengths: Sequence[tuple[int, int, int]] = ()
    numbers: Sequence[int] = ()  # If any, the last argument: 32-bit words that no call changes.

    @property
    def last(self) -> list[Words]:
        return [Words(self.numbers)] if self.numbers else []


def on_device(device: Device, module: Module, shape: Shape, sizes: Sequence[int | None]) -> Launch:
    """On the device's own stream. The CPU device holds every access to the arrays' `sizes`.

    An argument without a size is a number.
    """
    kernel, last = module.kernel(*module.signatures), [bytes(x.memory) for x in shape.last]

    def launch(_stream: int, *words: int) -> None:
        lengths = {array: words[count] * each for array, count, each in shape.lengths}
        arguments = [
            np.uint64(word)
            if size is None
            else DeviceArray(device, word, (lengths.get(number, size),), _BYTE, None)
            for number, (word, size) in enumerate(zip(words, sizes, strict=True))
        ]
        maps = (
            device.encode_map(described.within(lengths.get(array)), words[array])
            for array, described in shape.maps
        )
        kernel(*maps, *arguments, *last, grid=shape.grid, block=shape.block, shared=shape.shared)

    return launch


@dataclass(eq=False)
class _Loaded:
    """A kernel, whose module stays loaded as long as a launch or a graph holds this."""

    function: Any


class Card:
    """A GPU's primary context, which PyTorch shares. Get one from `card_at`."""

    def __init__(self, index: int) -> None:
        self._api = api = import_bindings()
        checked(api.cuInit(0), "starting the driver")
        device = checked(api.cuDeviceGet(index), f"opening cuda:{index}")
        self._context = checked(api.cuDevicePrimaryCtxRetain(device), f"opening cuda:{index}")
        self.driver = checked(api.cuDriverGetVersion(), "asking the driver")

        def attribute(name: str) -> int:
            code = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return checked(api.cuDeviceGetAttribute(code, device), "asking the driver")

        major, minor = (attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        self.arch, self.multiprocessors = 10 * major + minor, attribute("MULTIPROCESSOR_COUNT")
        self.has_clusters = bool(attribute("CLUSTER_LAUNCH"))
        self.shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        clock, width = attribute("MEMORY_CLOCK_RATE"), attribute("GLOBAL_MEMORY_BUS_WIDTH")
        self.peak_bytes_a_second = 2 * 1000 * clock * width / 8
        self.assembled: dict[str, bytes] = {}  # by PTX: machine code that came from elsewhere
        self._kernels = weakref.WeakValueDictionary[tuple[str, str, int], _Loaded]()
        self._unused = deque[Any]()  # modules

    @functools.cached_property
    def largest_cluster(self) -> int:
        """A power of two, for blocks that each fill a multiprocessor."""
        if not self.has_clusters:
            return 1
        api, launch = self._api, self._api.CUlaunchConfig()
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = 8, 1, 1
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = 1024, 1, 1
        launch.sharedMemBytes = self.shared_bytes

        def asked() -> int:
            kernel = self._load(_EMPTY_KERNEL, "empty", self.shared_bytes)
            found = api.cuOccupancyMaxPotentialClusterSize(kernel.function, launch)
            return checked(found, "asking for the largest cluster")

        return 1 << max(self._in_context(asked).bit_length() - 1, 0)

    def _in_context(self, work: Callable[[], Any]) -> Any:
        checked(self._api.cuCtxPushCurrent(self._context), "entering the context")
        try:
            return work()
        finally:
            self._api.cuCtxPopCurrent()

    def _assemble(self, ptx: str) -> bytes:
        api, log = self._api, bytearray(_LOG_BYTES)
        ptx = fitted(ptx, self.arch, self.driver)
        text = ptx.encode() + b"\0"
        if "setmaxnreg" in ptx:
            # The linker compiles as `ptxas -c` does, which ignores that instruction and so spills.
            # Without ptxas, the loader takes the PTX, compiles it whole, and has its own cache.
            return assemble(ptx, "90a") if assembles_for(self.driver) else text
        options = [api.CUjit_option.CU_JIT_ERROR_LOG_BUFFER]
        options += [api.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        state = checked(api.cuLinkCreate(2, options, [log, _LOG_BYTES]), "starting the assembler")
        try:
            kind = api.CUjitInputType.CU_JIT_INPUT_PTX
            (status,) = api.cuLinkAddData(state, kind, text, len(text), b"kernel", 0, [], [])
            status, address, size = (status, 0, 0) if int(status) else api.cuLinkComplete(state)
            if int(status):
                raise PtxError(f"{status.name}: {log.rstrip(bytes(1)).decode(errors='replace')}")
            return ctypes.string_at(int(address), size)
        finally:
            api.cuLinkDestroy(state)

    def machine_code(self, ptx: str) -> bytes:
        key = f"{self.arch} {self.driver} {ptx}".encode()
        build = functools.partial(self._in_context, lambda: self._assemble(ptx))
        return self.assembled.get(ptx) or cached_bytes("machine-code", key, build)

    def _load(self, ptx: str, entry: str, shared: int) -> _Loaded:
        code = self.machine_code(ptx)
        module = checked(self._api.cuModuleLoadData(code), "loading a kernel")
        function = checked(
            self._api.cuModuleGetFunction(module, entry.encode()), "loading a kernel"
        )
        limit = self._api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(self._api.cuFuncSetAttribute(function, limit, shared), "asking for shared memory")
        weakref.finalize(kernel := _Loaded(function), self._unused.append, module)
        return kernel

    def unload_unused(self) -> None:
        """Unloads the modules that nothing holds. No stream may be capturing, since it may wait."""

        def unload() -> None:
            destroy_dropped(self._api)
            with contextlib.suppress(IndexError):
                while True:  # Another thread may take some.
                    self._api.cuModuleUnload(self._unused.popleft())

        self._in_context(unload)

    def _encoder(self, described: TensorMap, part_bytes: int) -> Callable[[int, int], Any]:
        """Returns a function from an array's address and its count of parts to its tensor map."""

        @functools.lru_cache(_REMEMBERED_MAPS)
        def encoded(pointer: int, parts: int) -> Any:
            clipped = described.within(parts * part_bytes or None)
            found = self._in_context(lambda: clipped.for_gpu(self._api, pointer))
            return checked(found, "describing an array to TMA")

        return encoded

    def _starter(self, function: Any, shape: Shape) -> Callable[..., Any]:
        """Returns a launcher that takes the stream, and then the driver's last two arguments."""
        api, sizes = self._api, (shape.grid, 1, 1, shape.block, 1, 1, shape.shared)
        if not shape.overlaps or self.driver < _CAPTURES_OVERLAPS:
            return functools.partial(api.cuLaunchKernel, function, *sizes)

        @functools.lru_cache(_REMEMBERED_STREAMS)
        def settings(stream: int) -> Any:
            early, found = api.CUlaunchAttribute(), api.CUlaunchConfig()
            early.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            found.gridDimX, found.gridDimY, found.gridDimZ = sizes[:3]
            found.blockDimX, found.blockDimY, found.blockDimZ, found.sharedMemBytes = sizes[3:]
            found.hStream, found.attrs, found.numAttrs = api.CUstream(stream), [early], 1
            return found

        return lambda stream, *rest: api.cuLaunchKernelEx(settings(stream), function, *rest)

    def _maps(self, shape: Shape) -> list[tuple[Callable[[int, int], Any], int, int]]:
        """Each map's encoder, and the two arguments that it takes."""
        lengths = {array: (count, each) for array, count, each in shape.lengths}
        maps = []
        for array, described in shape.maps:
            count, each = lengths.get(array, (array, 0))
            maps.append((self._encoder(described, each), array, count))
        return maps

    def _loaded(self, ptx: str, entry: str, shape: Shape) -> _Loaded:
        key = ptx, entry, shape.shared
        kernel = self._kernels.get(key) or self._in_context(lambda: self._load(*key))
        return self._kernels.setdefault(key, kernel)

    def graph(
        self, kernels: Sequence[tuple[str, str, Shape]], arguments: Sequence[Sequence[int]]
    ) -> CudaGraph:
        """Builds a graph of kernels that run in order. Each is its PTX, its entry and its shape."""
        nodes = []
        for ptx, entry, shape in kernels:
            overlaps = shape.overlaps and self.driver >= _CAPTURES_OVERLAPS
            launch = shape.grid, shape.block, shape.shared, overlaps
            kernel = self._loaded(ptx, entry, shape)
            nodes.append(KernelNode(kernel, *launch, self._maps(shape), shape.last))
        return CudaGraph(self._api, self._in_context, nodes, arguments)

    def prepare(self, ptx: str, entry: str, shape: Shape, arrays: int) -> Launch:
        kernel = self._loaded(ptx, entry, shape)
        start = self._starter(kernel.function, shape)
        maps, last = self._maps(shape), tuple(shape.last)
        types = (None,) * len(maps) + (ctypes.c_void_p,) * arrays + (None,) * len(last)

        def launch(stream: int, *values: Any) -> None:
            if maps:
                values = (
                    *[encoded(values[n], values[count]) for encoded, n, count in maps],
                    *values,
                )
            values += last
            if start(stream, (values, types), 0)[0]:
                # This thread may have no context yet, or another card's.
                (status,) = self._in_context(lambda: start(stream, (values, types), 0))
                if status:
                    raise LaunchError(f"a launch failed: {status.name}")

        vars(launch)["kernel"] = kernel  # It stays loaded for as long as the launch lives.
        return launch


@functools.cache
def card_at(location: str) -> Card:
    """Returns the card at a location such as "cuda:0"."""
    return Card(int(location.partition(":")[2]))
