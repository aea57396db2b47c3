"""An NVIDIA GPU, through PyCUDA.

Everything runs on the default stream of the primary context, which PyTorch and CuPy share. The
context is pushed around each call, because its stack belongs to a thread.
"""

import contextlib
import ctypes
import importlib
import os
import re
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..grammar.ptx import PtxError, parse_ptx
from ..grammar.text import without_mark
from .arrays import DeviceArray
from .cards import LEAST_ARCH, fitted
from .device import Device
from .errors import DeviceError, LaunchError, TimeLimitError, Triple
from .modules import Kernel, Module
from .parameters import Signature
from .tensor_maps import TensorMap
from .timing import Event

_EXCLUSIVE_PROCESS = 3  # a compute mode
_HANDLE_BYTES = 64  # of memory that processes share
_started_in: list[int] = []  # the process that started the driver


def has_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def _refuse_a_fork() -> None:
    if _started_in and _started_in[0] != os.getpid():
        raise DeviceError(
            "a forked process cannot use the GPU that its parent opened: start it with spawn, "
            'as in AsyncVectorEnv(..., context="spawn")'
        )


def _import_driver() -> Any:
    _refuse_a_fork()
    if not has_driver():
        raise DeviceError(
            "no NVIDIA driver is installed (a GPU needs it, and PyCUDA: pip install '.[cuda]')"
        )
    try:
        driver = importlib.import_module("pycuda.driver")
    except ImportError as error:
        raise DeviceError(f"PyCUDA is missing ({error}): run pip install '.[cuda]'") from None
    try:
        driver.init()
    except driver.Error as error:
        raise DeviceError(f"the NVIDIA driver finds no usable GPU ({error})") from None
    _started_in[:] = [os.getpid()]
    return driver


def gpu_count() -> int:
    """Raises `DeviceError` with the cause if there is none."""
    return _import_driver().Device.count()


def arch_of(index: int) -> int:
    major, minor = _card(index).compute_capability()
    return 10 * major + minor


def usable_gpus() -> list[int]:
    """Those that "auto" may take. Raises `DeviceError` with the cause if there is none."""
    arches = [arch_of(index) for index in range(gpu_count() or 1)]
    if max(arches) < LEAST_ARCH:
        raise DeviceError(f"the GPU is sm_{max(arches)}, and ptxgym needs sm_{LEAST_ARCH} or later")
    return [index for index, arch in enumerate(arches) if arch >= LEAST_ARCH]


def is_exclusive(index: int) -> bool:
    """Whether only one process at a time can use it."""
    driver = _import_driver()
    mode = _card(index).get_attribute(driver.device_attribute.COMPUTE_MODE)
    return mode == _EXCLUSIVE_PROCESS


def _card(index: int) -> Any:
    if index >= gpu_count():
        raise DeviceError(f"there is no cuda:{index}; GPUs found: {gpu_count()}")
    return _import_driver().Device(index)


def import_bindings() -> Any:
    """PyCUDA has no graphs and no tensor maps."""
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise DeviceError("cuda-bindings is missing: run pip install '.[cuda]'") from None


class CudaDevice(Device):
    def __init__(self, index: int, time_limit: float | None) -> None:
        self.driver = driver = _import_driver()
        try:
            card = _card(index)
            self._context = card.retain_primary_context()
        except driver.Error as error:
            raise DeviceError(f"cuda:{index} cannot be opened ({error})") from None
        self.name, self.location, self.arch = card.name(), f"cuda:{index}", arch_of(index)
        self.multiprocessors, self.time_limit = card.multiprocessor_count, time_limit
        self.resident_threads = card.max_threads_per_multiprocessor
        self.hertz = 1000 * card.get_attribute(driver.device_attribute.CLOCK_RATE)
        # Where ptxas puts a kernel's parameters in its constant bank.
        self._parameters_start = 0x160 if self.arch < 90 else 0x210 if self.arch < 100 else 0
        self.redirected = threading.local()  # a thread's stream, if not the default
        self.max_shared = card.get_attribute(
            driver.device_attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        )

    @contextlib.contextmanager
    def current(self) -> Iterator[Any]:
        _refuse_a_fork()
        try:
            self._context.push()
            try:
                yield self.driver
            finally:
                self._context.pop()
        except self.driver.MemoryError:
            raise MemoryError(f"{self.name} is out of memory") from None
        except self.driver.Error as error:
            raise LaunchError(f"{self.name}: {error}") from None

    def graph(self, work: Callable[[], None]) -> Callable[[], None]:
        api = import_bindings()
        with self.current() as driver:
            stream = _Handle(self, driver.Stream())
            mode = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            checked(api.cuStreamBeginCapture(stream.value.handle, mode))
            self.redirected.stream = stream.value
            try:
                work()
            finally:
                self.redirected.stream = None
                captured = checked(api.cuStreamEndCapture(stream.value.handle))
            graph = checked(api.cuGraphInstantiate(captured, 0))
            api.cuGraphDestroy(captured)

        def replay(_keeps_alive: object = work) -> None:
            with self.current():
                checked(api.cuGraphLaunch(graph, 0))

        weakref.finalize(replay, api.cuGraphExecDestroy, graph)
        return replay

    @contextlib.contextmanager
    def in_order_with(self, stream: int) -> Iterator[None]:
        if not stream:
            yield
            return
        # PyCUDA launches only on streams of its own, so one of those branches off and joins again.
        api, local = import_bindings(), self.redirected
        with self.current() as driver:
            if not hasattr(local, "branch"):
                local.branch = _Handle(self, driver.Stream())
            ours = local.branch.value

            def order(first: int, then: int) -> None:
                event = checked(api.cuEventCreate(api.CUevent_flags.CU_EVENT_DISABLE_TIMING))
                checked(api.cuEventRecord(event, first), "recording an event")
                checked(api.cuStreamWaitEvent(then, event, 0), "waiting for a stream")
                api.cuEventDestroy(event)

            order(stream, ours.handle)
            local.stream = ours
            try:
                yield
            finally:
                local.stream = None
                order(ours.handle, stream)

    def lent(self, array: DeviceArray) -> list[Any]:
        with self.current():
            handle = checked(import_bindings().cuIpcGetMemHandle(array.pointer), "lending memory")
        return [*super().lent(array), ctypes.string_at(handle.getPtr(), _HANDLE_BYTES).hex()]

    @contextlib.contextmanager
    def borrowed(self, loan: list[Any]) -> Iterator[int]:
        process, pointer, size, digits = loan
        if process == os.getpid():
            yield pointer
            return
        api = import_bindings()
        handle = api.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), bytes.fromhex(digits), _HANDLE_BYTES)
        with self.current():
            flags = api.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
            opened = checked(api.cuIpcOpenMemHandle(handle, int(flags)), "borrowing memory")
            try:  # A kernel's first pass through a new mapping is slow, so it gets a copy.
                own = self.empty(size, np.uint8)
                checked(api.cuMemcpyDtoD(own.pointer, opened, size), "borrowing memory")
                yield own.pointer
                checked(api.cuMemcpyDtoD(opened, own.pointer, size), "returning memory")
                self.synchronize()
            finally:
                api.cuIpcCloseMemHandle(opened)

    def encode_map(self, described: TensorMap, pointer: int) -> bytes:
        with self.current():
            encoded = checked(described.for_gpu(import_bindings(), pointer), "a tensor map")
        return ctypes.string_at(encoded.getPtr(), 128)

    def record(self) -> Event:
        with self.current() as driver:
            return _CudaEvent(self, _Handle(self, driver.Event().record()))

    def synchronize(self) -> None:
        with self.current():
            self._context.synchronize()

    def copy_in(self, pointer: int, source: np.ndarray) -> None:
        if source.size:
            with self.current() as driver:
                driver.memcpy_htod(pointer, source.reshape(-1).view(np.uint8))

    def copy_out(self, pointer: int, target: np.ndarray) -> None:
        if target.size:
            with self.current() as driver:
                driver.memcpy_dtoh(target.reshape(-1).view(np.uint8), pointer)

    def _clear(self, pointer: int, size: int) -> None:
        with self.current() as driver:
            driver.memset_d8(pointer, 0, size)

    def _allocate(self, size: int) -> tuple[int, object]:
        try:
            with self.current() as driver:
                memory = _Handle(self, driver.mem_alloc(max(size, 1)))
        except (MemoryError, OverflowError):
            raise MemoryError(f"{self.name} is out of memory: {size:,} bytes do not fit") from None
        return int(memory.value), memory

    def _load(self, ptx: str) -> Module:
        entries = parse_ptx(ptx, bodies=False).entries
        signatures = [Signature.of(entry, self._parameters_start) for entry in entries]
        # The driver takes ASCII only, even in comments.
        ptx = fitted(without_mark(ptx), self.arch, self.driver.get_driver_version())
        text = ptx.encode("ascii", errors="replace") + b"\0"
        self.synchronize()  # So that an earlier launch's failure is not blamed on this text.
        with self.current() as driver:
            try:
                return _CudaModule(self, signatures, _Handle(self, driver.module_from_buffer(text)))
            except driver.Error as error:
                found = re.search(r"line (\d+); (?:error|fatal)\s*: (.*)", str(error))
                if found:
                    raise PtxError(found[2], int(found[1])) from None
                raise PtxError(" ".join(str(error).split())) from None


def checked(returned: tuple[Any, ...], what: str = "a CUDA graph") -> Any:
    """cuda-bindings returns a status, and then any result."""
    if int(returned[0]):
        raise LaunchError(f"{what} failed: {returned[0].name}")
    return returned[-1]


class _Handle:
    """Holds a PyCUDA object, which must be destroyed with its context current, on any thread."""

    def __init__(self, device: CudaDevice, value: Any) -> None:
        self._box = [value]
        weakref.finalize(self, _destroy, device, self._box)

    @property
    def value(self) -> Any:
        return self._box[0]


def _destroy(device: CudaDevice, box: list[Any]) -> None:
    with contextlib.suppress(LaunchError, DeviceError), device.current():
        box.clear()


class _CudaEvent(Event):
    def __init__(self, device: CudaDevice, handle: _Handle) -> None:
        self.device, self.handle = device, handle

    def seconds_since(self, earlier: Event) -> float:
        assert isinstance(earlier, _CudaEvent)
        with self.device.current():
            return self.handle.value.synchronize().time_since(earlier.handle.value) / 1000


class _CudaModule(Module):
    def __init__(self, device: CudaDevice, signatures: list[Signature], handle: _Handle) -> None:
        super().__init__(device, signatures)
        self.card, self.handle = device, handle

    def variable(self, name: str) -> DeviceArray:
        with self.card.current() as driver:
            try:
                pointer, size = self.handle.value.get_global(name)
            except driver.LogicError:
                raise PtxError(f"the module has no variable named {name!r}") from None
        return DeviceArray(self.card, int(pointer), (size,), np.dtype(np.uint8), self)

    def _kernel(self, signature: Signature) -> Kernel:
        return CudaKernel(self, signature)


class CudaKernel(Kernel):
    def __init__(self, module: _CudaModule, signature: Signature) -> None:
        super().__init__(module, signature)
        self._card = card = module.card
        with card.current() as driver:
            function = module.handle.value.get_function(signature.name)
            function.prepare([f"{signature.size}s"] if signature.size else [])
            self.registers: int = function.num_regs
            self.max_dynamic_shared = card.max_shared - function.shared_size_bytes
            largest = driver.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
            function.set_attribute(largest, self.max_dynamic_shared)
            self._function = _Handle(card, function)

    def _launch(
        self, packed: bytes, arrays: list[DeviceArray], grid: Triple, block: Triple, shared: int
    ) -> None:
        limit, arguments = self._card.time_limit, [packed] if packed else []
        with self._card.current() as driver:
            stream = getattr(self._card.redirected, "stream", None)
            self._function.value.prepared_async_call(
                grid, block, stream, *arguments, shared_size=shared
            )
            if limit is not None and stream is None:
                # A GPU cannot stop a kernel: it runs on until the process ends.
                deadline, done = time.monotonic() + limit, driver.Event().record()
                while not done.query():
                    if time.monotonic() > deadline:
                        raise TimeLimitError(self.name, limit)
                    time.sleep(1e-5)
