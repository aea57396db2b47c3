"""Loaded modules, and the checks that come before every launch."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..grammar.ptx import PtxError
from .arrays import DeviceArray
from .errors import LaunchError, Triple
from .foreign import Strided, describe, to_host, write_back
from .parameters import Signature

if TYPE_CHECKING:
    from .device import Device

_MAX_GRID, _MAX_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
_SCALARS = (np.generic, int, float, bytes)


class Module(ABC):
    """Loaded PTX, with its kernels and variables."""

    def __init__(self, device: Device, signatures: Sequence[Signature]) -> None:
        self.device = device
        self.signatures = {signature.name: signature for signature in signatures}

    def kernel(self, name: str) -> Kernel:
        if name not in self.signatures:
            known = ", ".join(self.signatures) or "none"
            raise PtxError(f"the module has no kernel named {name!r}; it has {known}")
        return self._kernel(self.signatures[name])

    @abstractmethod
    def variable(self, name: str) -> DeviceArray:
        """The bytes of a `.global` or `.const` variable, to read or to write."""

    @abstractmethod
    def _kernel(self, signature: Signature) -> Kernel: ...


class Kernel(ABC):
    """An entry of a module. Calling it launches it."""

    max_dynamic_shared: int

    def __init__(self, module: Module, signature: Signature) -> None:
        self.module, self.device, self.signature = module, module.device, signature
        self.name, self._size = signature.name, signature.size
        self._checked: tuple[str, Triple, Triple] = ("", (0, 0, 0), (0, 0, 0))

    def __call__(
        self,
        *arguments: Any,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        shared: int = 0,
    ) -> None:
        """Launches the kernel. `shared` is in bytes, and an empty grid does nothing.

        An array that is not dense in the device's memory is copied there and back.
        """
        shape, checked = repr((grid, block, shared)), self._checked
        if shape != checked[0]:  # Launches repeat, so the last shape is not checked again.
            threads = self._extent("block", block, 1, _MAX_BLOCK)
            self._check_block(threads, shared)
            checked = self._checked = shape, self._extent("grid", grid, 0, _MAX_GRID), threads
        _, blocks, threads = checked
        parameters = self.signature.parameters
        if len(arguments) != len(parameters):
            listed = f" ({', '.join(map(str, parameters))})" * bool(parameters)
            raise LaunchError(
                f"{self.name} takes {len(parameters)} arguments{listed}, not {len(arguments)}"
            )
        packed, arrays, foreign = bytearray(self._size), [], {}
        for number, (parameter, value) in enumerate(zip(parameters, arguments, strict=True), 1):
            try:
                array = None if isinstance(value, _SCALARS) else self._array(value, foreign)
                if array is None:
                    encoded = parameter.encode(value)
                elif parameter.takes_pointer:
                    encoded = array.pointer.to_bytes(8, "little")
                    arrays.append(array)
                else:
                    raise ValueError("an array needs a 64-bit pointer parameter")
            except (ValueError, TypeError) as error:
                raise LaunchError(f"{self.name}, argument {number}, {parameter}: {error}") from None
            packed[parameter.offset : parameter.offset + parameter.size] = encoded
        if 0 not in blocks:
            self._launch(bytes(packed), arrays, blocks, threads, int(shared))
            for memory, array in foreign.values():
                self._hand_back(memory, array)

    def _array(self, value: Any, foreign: dict[int, tuple[Strided, DeviceArray]]) -> Any:
        here = self.device.location
        if isinstance(value, DeviceArray) and value.device.location == here:
            return value
        if id(value) not in foreign:
            memory = describe(value)
            if memory is None:
                return None
            if memory.location not in (here, "cpu") or isinstance(value, DeviceArray):
                raise ValueError(f"the array is on {memory.location}, and the kernel on {here}")
            if memory.location == here and memory.is_dense:
                array = self.device.adopt(memory)
            else:
                array = self.device.to_device(to_host(value))
                array.writable = memory.writable
            foreign[id(value)] = memory, array
        return foreign[id(value)][1]

    def _hand_back(self, memory: Strided, array: DeviceArray) -> None:
        if array.pointer != memory.pointer and memory.writable:
            write_back(memory, array.numpy())
        if memory.on_side_stream:
            self.device.synchronize()

    def _extent(self, what: str, given: Any, least: int, limits: Triple) -> Triple:
        try:
            sizes = tuple(map(operator.index, given if hasattr(given, "__len__") else (given,)))
        except TypeError:
            sizes = ()
        if not 1 <= len(sizes) <= 3:
            raise LaunchError(f"{self.name}: {what} must be 1 to 3 whole numbers, not {given!r}")
        x, y, z = (*sizes, 1, 1)[:3]
        if min(sizes) < least or x > limits[0] or y > limits[1] or z > limits[2]:
            raise LaunchError(f"{self.name}: {what} {sizes} must lie between {least} and {limits}")
        return x, y, z

    def _check_block(self, block: Triple, shared: int) -> None:
        signature, threads = self.signature, block[0] * block[1] * block[2]
        if threads > signature.max_threads:
            limit = signature.max_threads
            raise LaunchError(f"{self.name}: a block of {threads} threads is over its {limit}")
        if signature.required_block not in ((), block):
            raise LaunchError(f"{self.name} requires the block {signature.required_block}")
        if not isinstance(shared, int | np.integer) or not 0 <= shared <= self.max_dynamic_shared:
            limit = self.max_dynamic_shared
            raise LaunchError(f"{self.name}: shared must be 0 to {limit} bytes, not {shared!r}")

    @abstractmethod
    def _launch(
        self, packed: bytes, arrays: list[DeviceArray], grid: Triple, block: Triple, shared: int
    ) -> None: ...
