"""Arrays in a device's memory."""

from __future__ import annotations

import ctypes
import math
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

if TYPE_CHECKING:
    from .device import Device

DLPACK_CPU, DLPACK_CUDA = 1, 2
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DeviceArray:
    """A C-ordered array. `numpy()` copies it; DLPack and `__cuda_array_interface__` share it."""

    def __init__(
        self,
        device: Device,
        pointer: int,
        shape: tuple[int, ...],
        dtype: np.dtype,
        owner: object,
        writable: bool = True,
    ) -> None:
        self.device, self.pointer, self.shape, self.dtype = device, pointer, shape, dtype
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self.writable, self._owner = writable, owner

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, on {self.device.location})"

    def __reduce__(self) -> Any:
        raise TypeError("a device array cannot be pickled or copied; use its numpy()")

    def __len__(self) -> int:
        return len(self._as_numpy())

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numpy(self) -> np.ndarray:
        host = np.empty(self.shape, self.dtype)
        self.device.copy_out(self.pointer, host)
        return host

    def write(self, values: ArrayLike) -> None:
        """Replaces the contents with host values, broadcast to this array's shape."""
        if not self.writable:
            raise ValueError("the array is read-only")
        host = np.broadcast_to(np.asarray(values, self.dtype), self.shape)
        self.device.copy_in(self.pointer, np.ascontiguousarray(host))

    def reshape(self, *shape: Any) -> DeviceArray:
        return self._view(self._as_numpy().reshape(*shape))

    def view(self, dtype: DTypeLike) -> DeviceArray:
        return self._view(self._as_numpy().view(dtype))

    def __getitem__(self, rows: int | slice) -> DeviceArray:
        """A view of one row, or of neighbouring rows."""
        if not isinstance(rows, int | np.integer | slice):
            raise TypeError("a device array takes one integer or slice, for its first axis")
        part = self._as_numpy()[rows, ...]
        if not part.flags.c_contiguous:
            raise IndexError("a slice of a device array must have a step of 1")
        return self._view(part)

    def _view(self, part: np.ndarray) -> DeviceArray:
        pointer = part.ctypes.data if part.size else self.pointer
        return DeviceArray(self.device, pointer, part.shape, part.dtype, self._owner, self.writable)

    def _interface(self) -> dict[str, Any]:
        data = (self.pointer, not self.writable)
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data}

    def _as_numpy(self) -> np.ndarray:
        """An array at this address. On a GPU it only works out shapes, and is never read."""
        if not self.size:
            return np.empty(self.shape, self.dtype)
        holder = SimpleNamespace(__array_interface__=self._interface(), keeps_alive=self)
        return np.asarray(holder).view(self.dtype)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if not self.device.is_gpu:
            return np.array(self._as_numpy(), dtype, copy=copy)
        if copy is False:
            raise ValueError("an array on a GPU cannot reach NumPy without a copy")
        return np.asarray(self.numpy(), dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self.device.is_gpu:
            raise AttributeError("an array on the CPU device has no __cuda_array_interface__")
        return {**self._interface(), "strides": None, "stream": 1}

    def __dlpack_device__(self) -> tuple[int, int]:
        index = self.device.location.partition(":")[2]
        return (DLPACK_CUDA, int(index)) if index else (DLPACK_CPU, 0)

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        if not self.device.is_gpu:
            return self._as_numpy().__dlpack__(**options)
        place = self.__dlpack_device__()
        if options.get("copy") or tuple(options.get("dl_device") or place) != place:
            raise BufferError("an array on a GPU is only shared there; use numpy() for a copy")
        if stream not in (None, -1, 1):  # 1 is the default stream, on which our kernels run.
            self.device.synchronize()
        # NumPy builds the capsule and its deleter. Only the device, after the pointer, is ours.
        capsule = self._as_numpy().__dlpack__()
        (ctypes.c_int32 * 2).from_address(capsule_pointer(capsule, b"dltensor") + 8)[:] = place
        return capsule
