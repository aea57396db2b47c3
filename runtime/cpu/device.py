"""The CPU device, its modules and its kernels."""

import ctypes
import functools
import platform
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ...grammar.ptx import PtxError
from ..arrays import DeviceArray
from ..device import Device, usable_cores
from ..errors import DeviceError, Triple
from ..foreign import Strided
from ..hard_data import UNWRITTEN
from ..modules import Kernel, Module
from ..parameters import Signature
from ..tensor_maps import TensorMap
from ..timing import Event, HostEvent
from .codegen import KERNEL_SYMBOL
from .image import Image, build_image
from .jit import link
from .launcher import Launcher, Program
from .regions import Allocation, Registration


def _processor_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


class CpuDevice(Device):
    location, arch = "cpu", 90

    def __init__(
        self, threads: int | None, check: bool, time_limit: float | None, counts: bool = False
    ) -> None:
        """With `counts`, its kernels are compiled so that `launcher.counted` can count them."""
        if threads is not None and not (isinstance(threads, int) and 1 <= threads <= 1024):
            raise DeviceError(f"threads must be a whole number from 1 to 1,024, not {threads!r}")
        self.name, self.time_limit = f"CPU ({_processor_name()})", time_limit
        self.multiprocessors = threads or usable_cores()
        self._check, self._counts = check, counts
        # The checker and the counters each keep one record for the whole launch.
        self.launcher = Launcher(1 if check or counts else self.multiprocessors, check)

    def encode_map(self, described: TensorMap, pointer: int) -> bytes:
        return described.for_cpu(pointer)

    def record(self) -> Event:
        return HostEvent()

    def synchronize(self) -> None:
        """A launch has finished when it returns."""

    def copy_in(self, pointer: int, source: np.ndarray) -> None:
        ctypes.memmove(pointer, source.ctypes.data, source.nbytes)

    def copy_out(self, pointer: int, target: np.ndarray) -> None:
        ctypes.memmove(target.ctypes.data, pointer, target.nbytes)

    def _clear(self, pointer: int, size: int) -> None:
        ctypes.memset(pointer, 0, size)

    def _allocate(self, size: int) -> tuple[int, object]:
        allocation = Allocation(size)
        if self._check:
            allocation.fill(UNWRITTEN)
        return allocation.pointer, (allocation, Registration(allocation.pointer, size, True))

    def _register(self, memory: Strided) -> object:
        return memory.owner, Registration(memory.pointer, memory.owner.nbytes, memory.writable)

    def _load(self, ptx: str) -> Module:
        # The checking mode spends its time in the checker, so optimising a kernel would not pay.
        return _CpuModule(self, *build_image(ptx, self._counts, is_quick=self._check))


class _CpuModule(Module):
    def __init__(self, device: CpuDevice, image: Image, code: Callable[[str], bytes]) -> None:
        super().__init__(device, image.signatures)
        self.launcher, self.image = device.launcher, image
        self.library = functools.cache(lambda name: link(code(name), [KERNEL_SYMBOL]))
        self.data = data = Allocation(image.data.size)
        for offset, digits in image.data.contents:
            ctypes.memmove(data.pointer + offset, bytes.fromhex(digits), len(digits) // 2)
        for offset, target, first, count in image.data.pointers:
            address = (data.pointer + target).to_bytes(8, "little")
            ctypes.memmove(data.pointer + offset, address[first : first + count], count)
        self._registrations = [
            Registration(data.pointer + offset, size, space == "global")
            for space, offset, size in image.data.variables.values()
        ]

    def variable(self, name: str) -> DeviceArray:
        if name not in self.image.data.variables:
            raise PtxError(f"the module has no variable named {name!r}")
        _, offset, size = self.image.data.variables[name]
        pointer = self.data.pointer + offset
        return DeviceArray(self.device, pointer, (size,), np.dtype(np.uint8), self)

    def _kernel(self, signature: Signature) -> Kernel:
        return _CpuKernel(self, signature)


class _CpuKernel(Kernel):
    def __init__(self, module: _CpuModule, signature: Signature) -> None:
        super().__init__(module, signature)
        compiled = module.image.kernels[signature.name]
        self.max_dynamic_shared = self.device.max_shared - compiled.static_shared_bytes
        code = module.library(signature.name)[KERNEL_SYMBOL]
        self._program = Program(
            signature.name, compiled, code, module.data.pointer, signature.cluster
        )
        self._launcher = module.launcher

    def _launch(
        self, packed: bytes, arrays: list[DeviceArray], grid: Triple, block: Triple, shared: int
    ) -> None:
        limit = self.device.time_limit
        self._launcher.run(self._program, packed, arrays, grid, block, shared, limit)
