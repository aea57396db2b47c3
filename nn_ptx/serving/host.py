"""A device as the host of an executable, with a pool of its memory."""

import operator
import os
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...compiler.executable.executable import Array, CallResult
from ...compiler.graph.buffers import Shape, storage_size_of
from ...compiler.graph.nodes import Symbol
from ...compiler.graph.types import Type
from ...runtime import Device, DeviceArray

FUNCTIONS = ("seed", "unchanged")  # that an exported program may call


class _Block:
    """It goes back to its pool when nothing refers to it. All work is on one stream."""

    def __init__(self, memory: DeviceArray, pool: list[DeviceArray]) -> None:
        self.memory, self._pool = memory, pool

    def __del__(self) -> None:
        self._pool.append(self.memory)


class Tensor(NamedTuple):
    pointer: int
    shape: Shape
    type: Type
    owner: Any


class DeviceHost:
    address = staticmethod(operator.attrgetter("pointer"))

    def __init__(self, device: Device) -> None:
        self._device = device
        self._pools = defaultdict[int, list[DeviceArray]](list)  # by size, a power of two

    def empty(self, type: Type, shape: Shape, elements: int) -> Tensor:
        size = 1 << max(elements * type.size - 1, 0).bit_length()
        pool = self._pools[size]
        try:
            memory = pool.pop()
        except IndexError:
            memory = self._device.empty(size, np.uint8)
        return Tensor(memory.pointer, shape, type, _Block(memory, pool))

    def copied(self, values: np.ndarray, type: Type) -> Tensor:
        tensor = self.empty(type, values.shape, values.size)
        self._device.copy_in(tensor.pointer, np.ascontiguousarray(values))
        return tensor

    @staticmethod
    def view(tensor: Tensor, shape: Shape, _strides: Shape, offset: int) -> Tensor:
        """All results are dense, so nobody needs the strides."""
        return tensor._replace(pointer=tensor.pointer + offset * tensor.type.size, shape=shape)

    tracked_view = view

    def allocator(self, array: Array) -> Callable[..., Tensor]:
        def allocate(shape: Shape = array.shape, strides: Shape = array.strides) -> Tensor:
            return self.empty(type, shape, storage_size_of(shape, strides))

        type = Type[array.type]
        return allocate

    def arena_lender(self, arena: Array) -> "_Lender":
        return _Lender(self.allocator(arena))

    def stream_getter(self, device: str) -> Callable[[], int]:
        return int

    def is_capturing(self) -> bool:
        return False

    def _seed(self, _device: Any, count: int = 1) -> list[Tensor]:
        seeds = np.frombuffer(os.urandom(8 * count), np.int64)
        return [self.copied(np.array(seed), Type.S64) for seed in seeds]

    def function(self, name: str) -> Callable[..., Any]:
        return {"seed": self._seed, "unchanged": lambda tensor: tensor}[name]

    def value_of(self, symbol: Symbol) -> Any:
        return symbol.name

    def conformed(self, tensor: Tensor, array: Array, result: CallResult) -> Tensor:
        return tensor


class _Lender(NamedTuple):
    allocate: Callable[[], Tensor]

    def take(self, stream: int) -> Tensor:
        return self.allocate()

    def give_back(self, stream: int, arena: Tensor) -> None:
        """The pool gets it back by itself."""
