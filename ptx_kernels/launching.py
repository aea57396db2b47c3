"""What the launchers share: the device, the arrays on it, and the loaded kernels."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..runtime import Device, DeviceArray, Kernel, open_device
from .templates import render

HALF, SINGLE, DOUBLE = map(np.dtype, (np.float16, np.float32, np.float64))
PTX_TYPES = {HALF: "f16", SINGLE: "f32", DOUBLE: "f64"}
# The longest axis, so that a tile past its end still has 32-bit indices.
MAX_SIZE = (1 << 31) - (1 << 16)

_TEMPLATES = Path(__file__).parent
_open_once = functools.cache(open_device)


def ceil_div(size: int, step: int) -> int:
    """The quotient, rounded up."""
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def shared_device(device: str | Device) -> Device:
    """A name gives the same device each time, so that its kernels are compiled once."""
    return device if isinstance(device, Device) else _open_once(device)


def has_mma(device: Device) -> bool:
    return device.arch >= 80


def is_hopper(device: Device) -> bool:
    """Whether it has `wgmma`, which later cards lack, and with it TMA and clusters."""
    return device.is_gpu and device.arch == 90


@functools.lru_cache(maxsize=512)
def load_kernel(device: Device, template: Path, **values: Any) -> Kernel:
    """Renders a template, and loads its one kernel."""
    module = device.load(render(template, **values))
    (name,) = module.signatures
    return module.kernel(name)


def load_builtin(device: Device, name: str, **values: Any) -> Kernel:
    """Loads a template of this package: "gemm/pack" stands for `gemm/pack.ptx.jinja`."""
    return load_kernel(device, _TEMPLATES / f"{name}.ptx.jinja", **values)


class Arguments:
    """The arrays of one call. If any of them is on a device, the work and the result stay there."""

    def __init__(self, device: str | Device | None, *arrays: Any) -> None:
        homes = [x.device for x in arrays if isinstance(x, DeviceArray)]
        self._stay = bool(homes)
        self.device = homes[0] if homes else shared_device(device or "auto")
        places = {home.location for home in homes}
        if device not in (None, "auto"):
            places.add(shared_device(device).location)
        if len(places) > 1:
            raise ValueError(f"the arrays and the device disagree: {' and '.join(sorted(places))}")

    def floats(self, name: str, array: Any) -> DeviceArray:
        """Floats keep their type. Whole numbers from the host become float64, as in NumPy."""
        if "bfloat16" in str(getattr(array, "dtype", "")):
            raise ValueError(f"{name} must hold float16, float32 or float64, not bfloat16")
        if not isinstance(array, DeviceArray) and not getattr(array, "is_cuda", False):
            array = np.asarray(array.detach() if hasattr(array, "detach") else array)
            if array.dtype.kind not in "biuf":
                raise ValueError(f"{name} must hold real numbers, not {array.dtype}")
            array = array if array.dtype.kind == "f" else array.astype(DOUBLE)
        array = self.device.to_device(array)
        if array.dtype not in PTX_TYPES:
            raise ValueError(f"{name} must hold float16, float32 or float64, not {array.dtype}")
        if max(array.shape, default=0) > MAX_SIZE:
            raise ValueError(f"{name} has an axis longer than the limit of {MAX_SIZE:,}")
        return array

    def optional(self, name: str, array: Any) -> Any:
        return None if array is None else self.floats(name, array)

    def output(
        self,
        out: DeviceArray | None,
        shape: tuple[int, ...],
        dtype: np.dtype,
        apart_from: Sequence[DeviceArray | None] = (),
    ) -> DeviceArray:
        if out is None:
            return self.device.empty(shape, dtype)
        if not isinstance(out, DeviceArray) or (out.shape, out.dtype) != (shape, dtype):
            raise ValueError(f"out must be a device array of {dtype} with shape {shape}")
        for x in apart_from:
            if x is not None and -out.nbytes < out.pointer - x.pointer < x.nbytes:
                raise ValueError("out overlaps an input")
        return out

    def result(self, array: DeviceArray) -> Any:
        return array if self._stay else array.numpy()


Allocate = Callable[[Device, int, bool], DeviceArray]  # so many bytes, which may have to be zero


def _on_the_device(device: Device, size: int, zeroed: bool) -> DeviceArray:
    return (device.zeros if zeroed else device.empty)(size, np.uint8)


def or_null(array: DeviceArray | None) -> DeviceArray | int:
    return 0 if array is None else array


class Launches:
    """Launches with their arguments, in order. Calling it makes them, and allocates nothing.

    It also hands out their memory. Since they run one after another, a buffer can serve again as
    soon as the last launch that reads it has been added.
    """

    def __init__(self, allocate: Allocate = _on_the_device) -> None:
        self._launches: list[Callable[[], object]] = []
        self._allocate, self.nbytes = allocate, 0
        self._kept: list[DeviceArray] = []
        self._taken: list[DeviceArray] = []
        self._free: list[DeviceArray] = []

    def add(self, kernel: Callable[..., object], *arguments: Any, **shape: Any) -> None:
        self._launches.append(functools.partial(kernel, *arguments, **shape))

    def keep(self, *arrays: DeviceArray) -> None:
        """Keeps arrays alive that a kernel reaches only through a tensor map."""
        self._kept += arrays

    def empty(self, device: Device, shape: Sequence[int], dtype: Any = SINGLE) -> DeviceArray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if not size:
            return device.empty(shape, dtype)
        if fitting := [block for block in self._free if block.size >= size]:
            self._free.remove(block := min(fitting, key=lambda block: block.size))
        else:
            block, self.nbytes = self._allocate(device, size, False), self.nbytes + size
        self._taken.append(block)
        return block[:size].view(dtype).reshape(shape)

    def counters(self, device: Device, count: int) -> DeviceArray:
        """Words that start at zero, which their kernel must leave so. They are never reused."""
        self.nbytes += 4 * count
        return self._allocate(device, 4 * count, True).view(np.uint32)

    def release(self, array: DeviceArray) -> None:
        """Does nothing to an array that came from elsewhere."""
        self._free += [block for block in self._taken if block.pointer == array.pointer]
        self._taken = [block for block in self._taken if block.pointer != array.pointer]

    @contextlib.contextmanager
    def scratch(self) -> Iterator[None]:
        """Releases all that is taken within it."""
        before = list(self._taken)
        yield
        for block in [block for block in self._taken if block not in before]:
            self.release(block)

    def since(self, count: int) -> "Launches":
        """Those that were added after the first `count`."""
        part = Launches()
        part._launches = self._launches[count:]
        return part

    def __len__(self) -> int:
        return len(self._launches)

    def __call__(self) -> None:
        for launch in self._launches:
            launch()
