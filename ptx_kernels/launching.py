"""What the launchers share: the device, the arrays on it, and the loaded kernels."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..runtime import Device, DeviceArray, Kernel, open_device
from .templates import render

HALF, SINGLE, DOUBLE = map(np.dtype, (np.float16, np.float32, np.float64))
PTX_TYPES = {HALF: "f16", SINGLE: "f32", DOUBLE: "f64"}
MAX_SIZE = (1 << 31) - (
    1 << 16
)  # of one axis, so that a tile past its end still has 32-bit indices

_open_once = functools.cache(open_device)


def ceil_div(size: int, step: int) -> int:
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
    """The one kernel in a template."""
    module = device.load(render(template, **values))
    (name,) = module.signatures
    return module.kernel(name)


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


class Launches:
    """Launches with their arguments, in order. Calling it makes them, and allocates nothing."""

    def __init__(self) -> None:
        self._launches: list[Callable[[], None]] = []
        self._kept: list[DeviceArray] = []

    def add(self, kernel: Kernel, *arguments: Any, **shape: Any) -> None:
        self._launches.append(functools.partial(kernel, *arguments, **shape))

    def keep(self, *arrays: DeviceArray) -> None:
        """Keeps arrays alive that a kernel reaches only through a tensor map."""
        self._kept += arrays

    def __len__(self) -> int:
        return len(self._launches)

    def __call__(self) -> None:
        for launch in self._launches:
            launch()
