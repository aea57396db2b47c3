"""What every device offers."""

import contextlib
import functools
import math
import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .arrays import DeviceArray
from .errors import DeviceError
from .foreign import Strided, describe, to_host
from .modules import Module
from .tensor_maps import LINE, TensorMap
from .timing import Event, Timer

_SWEPT_BYTES, _SWEEPS = 256 << 20, 8


def usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


class Device(ABC):
    """A GPU or the CPU device: it holds arrays, loads PTX and times work."""

    name: str  # of the card or processor
    location: str  # "cpu" or "cuda:N"; devices with one location share their arrays
    arch: int  # 90 for sm_90
    multiprocessors: int
    resident_threads: int = 256  # that a multiprocessor holds at once
    max_shared: int = 227 << 10  # bytes for a block; the CPU device has the H100's
    hertz: float = 0  # the peak clock of a GPU
    time_limit: float | None

    def __repr__(self) -> str:
        return f"<{self.location} device: {self.name}>"

    def __deepcopy__(self, _: object) -> "Device":
        return self  # Gymnasium copies an environment's arguments.

    @property
    def is_gpu(self) -> bool:
        return self.location != "cpu"

    def load(self, ptx: str | bytes) -> Module:
        """Compiles PTX text. Raises `PtxError` if the device cannot run it."""
        if not isinstance(ptx, str | bytes):
            raise TypeError(f"load takes PTX text, not {type(ptx).__name__}")
        return self._load(ptx if isinstance(ptx, str) else ptx.decode(errors="replace"))

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> DeviceArray:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
        dtype = np.dtype(dtype)
        if any(size < 0 for size in sizes):
            raise ValueError(f"the shape {sizes} has a negative size")
        if dtype.hasobject or dtype.kind in "US":
            raise TypeError(f"a device array holds numbers, not {dtype}")
        pointer, owner = self._allocate(math.prod(sizes) * dtype.itemsize)
        return DeviceArray(self, pointer, sizes, dtype.newbyteorder("="), owner)

    def zeros(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> DeviceArray:
        array = self.empty(shape, dtype)
        self._clear(array.pointer, array.nbytes)
        return array

    def to_device(self, data: Any) -> DeviceArray:
        """Returns a C-ordered array on this device.

        NumPy arrays and lists are copied. A contiguous tensor or device array that is already
        here is shared, as with PyTorch's `Tensor.to`.
        """
        if isinstance(data, DeviceArray) and data.device.location == self.location:
            return data
        memory = None if isinstance(data, np.ndarray) else describe(data)
        if memory and memory.location == self.location and memory.is_dense:
            return self.adopt(memory)
        host = to_host(data)
        array = self.empty(host.shape, host.dtype)
        array.write(host)
        return array

    def share(self, data: Any, wait: bool = True) -> DeviceArray:
        """Wraps a NumPy array, tensor or DLPack object without a copy, or says why it cannot.

        Without `wait`, the caller orders its launches with the owner's stream, by `in_order_with`.
        """
        memory = describe(data)
        if memory is None:
            raise TypeError(f"a {type(data).__name__} has no memory to share")
        if memory.location != self.location:
            raise ValueError(f"the array is on {memory.location}, not on {self.location}")
        if not memory.is_dense:
            raise ValueError("only an aligned, C-ordered array can be shared; to_device copies it")
        memory.on_side_stream &= wait
        return self.adopt(memory)

    def adopt(self, memory: Strided) -> DeviceArray:
        """Wraps dense memory that is on this device, once its owner's work on it is done."""
        if memory.on_side_stream:
            self.synchronize()
        owner = self._register(memory)
        return DeviceArray(self, memory.pointer, memory.shape, memory.dtype, owner, memory.writable)

    def time(self, work: Callable[[], object], repeats: int = 11, warm_up: int = 2) -> list[float]:
        """The seconds that each of several runs of `work` takes, measured with events."""
        return Timer(self.record, warm_up=warm_up, samples=repeats).sampled(work)

    def time_cold(self, work: Callable[[], object]) -> float:
        """Of one run, after writes that empty the L2 cache and let the host get ahead."""
        for _ in range(_SWEEPS):
            self._clear(self._swept.pointer, self._swept.nbytes)
        return Timer(self.record, warm_up=0).seconds(work)

    @functools.cached_property
    def _swept(self) -> DeviceArray:
        return self.empty(_SWEPT_BYTES if self.is_gpu else 0, np.uint8)

    def lent(self, array: DeviceArray) -> list[Any]:
        """Plain data with which a worker can borrow a whole array, if both are on one GPU."""
        return [os.getpid(), array.pointer, array.nbytes]

    @contextlib.contextmanager
    def borrowed(self, loan: list[Any]) -> Iterator[int]:
        """The address, in this process, of the array or of a copy that is written back."""
        if loan[0] != os.getpid():
            raise DeviceError(f"{self.name} cannot use another process's memory")
        yield loan[1]

    def graph(self, work: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that repeats the launches of `work`, at less cost on a GPU.

        `work` must do nothing but launch kernels on device arrays, which it keeps alive.
        """
        return work

    @contextlib.contextmanager
    def in_order_with(self, stream: int) -> Iterator[None]:
        """Launches within it follow the work in a CUDA stream, and precede what comes next there.

        The host does not wait, and a graph that is being captured on the stream takes them in.
        """
        yield

    def tensor_map(self, array: DeviceArray, box: tuple[int, int], rounds: bool = False) -> bytes:
        """Describes a [batch, rows, columns] array to Hopper's copy engine, as a kernel argument.

        The engine moves boxes of (rows, columns), swizzled in 128 bytes, with zeros past the edges.
        If it `rounds`, float32 arrives as TF32.
        """
        (_, rows, columns), size = array.shape, array.dtype.itemsize
        if box[1] * size != LINE:
            raise DeviceError(f"a box's rows must be {LINE} bytes long, not {box[1] * size}")
        strides = rows * columns * size, columns * size
        described = TensorMap(size, (len(array), rows, columns), strides, box[0], rounds=rounds)
        return self.encode_map(described, array.pointer)

    def encode_map(self, described: TensorMap, pointer: int) -> bytes:
        """As `tensor_map`, for any description of the memory at an address."""
        raise DeviceError(f"{self.name} has no tensor maps")

    @abstractmethod
    def record(self) -> Event: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all launches. Raises `LaunchError` if one of them failed."""

    @abstractmethod
    def copy_in(self, pointer: int, source: np.ndarray) -> None:
        """Copies a C-ordered host array to an address on the device."""

    @abstractmethod
    def copy_out(self, pointer: int, target: np.ndarray) -> None: ...

    @abstractmethod
    def _load(self, ptx: str) -> Module: ...

    @abstractmethod
    def _allocate(self, size: int) -> tuple[int, object]:
        """Returns an address, and an object that frees the memory when it is collected."""

    @abstractmethod
    def _clear(self, pointer: int, size: int) -> None: ...

    def _register(self, memory: Strided) -> object:
        return memory.owner
