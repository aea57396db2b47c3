"""Finds the memory behind other libraries' arrays, without importing those libraries."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .arrays import DLPACK_CPU, DeviceArray

# Devices need this module, so `opening.py` hands over the function that opens them.
open_device: Callable[[str], Any]


@dataclass
class Strided:
    location: str
    pointer: int
    shape: tuple[int, ...]
    dtype: np.dtype
    is_dense: bool  # C-ordered, aligned and in the host's byte order
    writable: bool
    owner: Any
    on_side_stream: bool = False  # whether work on it may be queued off the default stream


def _is_tensor(data: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(data, torch.Tensor)


def _plain_tensor(tensor: Any) -> Any:
    """NumPy has no bfloat16, so those tensors come as their bits."""
    torch, tensor = sys.modules["torch"], tensor.detach()
    return tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor


def describe(data: Any) -> Strided | None:
    """Returns None for anything that is not an array."""
    if isinstance(data, DeviceArray):
        place = data.device.location
        return Strided(place, data.pointer, data.shape, data.dtype, True, data.writable, data)
    if _is_tensor(data):
        data = _plain_tensor(data)
        if data.is_cuda:
            cuda = sys.modules["torch"].cuda
            aside = cuda.current_stream(data.device) != cuda.default_stream(data.device)
            return _on_gpu(data, data.device.index, aside)
        data = data.numpy()
    elif hasattr(data, "__cuda_array_interface__"):
        index = data.__dlpack_device__()[1] if hasattr(data, "__dlpack_device__") else 0
        return _on_gpu(data, index, data.__cuda_array_interface__.get("stream") not in (None, 1))
    elif not isinstance(data, np.ndarray):
        if not hasattr(data, "__dlpack_device__") or data.__dlpack_device__()[0] != DLPACK_CPU:
            return None
        data = np.from_dlpack(data)
    if data.dtype.hasobject or data.dtype.kind in "US":
        raise TypeError(f"a device array holds numbers, not {data.dtype}")
    flags = data.flags
    dense = flags.c_contiguous and flags.aligned and data.dtype.isnative
    return Strided("cpu", data.ctypes.data, data.shape, data.dtype, dense, flags.writeable, data)


def _on_gpu(data: Any, index: int, aside: bool) -> Strided:
    interface = data.__cuda_array_interface__
    shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    pointer, read_only = interface["data"]
    strides, step, dense = interface.get("strides"), dtype.itemsize, True
    for size, stride in reversed(list(zip(shape, strides or (), strict=False))):
        dense, step = dense and (size == 1 or stride == step), step * size
    return Strided(f"cuda:{index}", pointer, shape, dtype, dense, not read_only, data, aside)


def to_host(data: Any) -> np.ndarray:
    if _is_tensor(data):
        return _plain_tensor(data).cpu().numpy()
    memory = describe(data)
    if memory is None or isinstance(data, DeviceArray):
        return np.asarray(data)
    if memory.location == "cpu":
        return memory.owner
    return _span_on_host(memory)[1]


def write_back(memory: Strided, values: np.ndarray) -> None:
    """Puts a staged copy's values into the array that it was made from."""
    if memory.location == "cpu":
        memory.owner[...] = values
        return
    span, view, upload = _span_on_host(memory)
    view[...] = values
    upload(span)


def _span_on_host(memory: Strided) -> tuple[np.ndarray, np.ndarray, Any]:
    """Copies all that a GPU array's strides reach. Returns it, the view, and the way back."""
    device = open_device(memory.location)  # noqa: F821
    device.synchronize()
    strides = memory.owner.__cuda_array_interface__.get("strides")
    strides = strides or np.empty(memory.shape, memory.dtype).strides
    reaches = [(size - 1) * stride for size, stride in zip(memory.shape, strides, strict=True)]
    first, last = sum(x for x in reaches if x < 0), sum(x for x in reaches if x > 0)
    span = np.empty((last - first + memory.dtype.itemsize) * all(memory.shape), np.uint8)
    device.copy_out(memory.pointer + first, span)
    view = np.ndarray(memory.shape, memory.dtype, span, -first * bool(span.size), strides)
    return span, view, lambda changed: device.copy_in(memory.pointer + first, changed)
