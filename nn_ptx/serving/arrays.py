"""A loaded model's arguments and results, as the caller has them."""

import ctypes
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...compiler.graph.types import BF16, BOOL, Type
from ...grammar.immediates import bfloat16_bits
from ...runtime import Device, DeviceArray
from ...runtime.arrays import capsule_pointer
from ...runtime.foreign import describe, to_host
from .host import DeviceHost, Tensor

_TYPE_CODE_AT, _BFLOAT_CODE = 20, 4  # in DLPack


def items_of(tree: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The leaves of lists, tuples and dictionaries, each with its path."""
    if isinstance(tree, Mapping | list | tuple):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from items_of(item, f"{name}[{key!r}]")
    else:
        yield name, tree


def arguments_of(args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    named = {f"argument {n}": x for n, x in enumerate(args)} | dict(kwargs)
    return {path: x for name, tree in named.items() for path, x in items_of(tree, name)}


def _dtype(type: Type) -> np.dtype:
    """NumPy has no bfloat16, so that is kept as its bits."""
    kind = "b" if type is BOOL else "u" if type is BF16 else {"S": "i"}.get(type.name[0])
    return np.dtype(f"{kind or type.name[0].lower()}{type.size}")


def taken(x: Any, name: str, type: Type, device: Device, host: DeviceHost) -> tuple[Tensor, bool]:
    """Converts an argument to a tensor, and says whether it was on the device already."""
    if isinstance(x, np.ndarray | np.generic) and type is BF16:
        x = x.view(np.uint16) if x.dtype.name == "bfloat16" else x
        x = np.asarray(bfloat16_bits(x.astype(np.float64))) if x.dtype == np.float32 else x
    if (memory := describe(np.asarray(x) if isinstance(x, np.generic) else x)) is None:
        raise TypeError(f"{name} must be an array, not {x.__class__.__name__}")
    if memory.dtype.newbyteorder("=") != _dtype(type):
        wanted = "bfloat16, or float32 in NumPy" if type is BF16 else _dtype(type)
        raise TypeError(f"{name} must be {wanted}, not {getattr(x, 'dtype', memory.dtype)}")
    is_here = memory.location == device.location and not isinstance(x, np.ndarray | np.generic)
    if is_here and memory.is_dense and not memory.pointer % 16:
        return Tensor(memory.pointer, memory.shape, type, device.adopt(memory)), True
    return host.copied(to_host(x).astype(_dtype(type), copy=False), type), is_here


class _BFloats(DeviceArray):
    """NumPy sees their bits, and DLPack their type."""

    def __dlpack__(self, *, stream: int | None = None, **_: Any) -> Any:
        capsule = super().__dlpack__(stream=stream)
        code = capsule_pointer(capsule, b"dltensor") + _TYPE_CODE_AT
        ctypes.c_uint8.from_address(code).value = _BFLOAT_CODE
        return capsule


def given(tensor: Tensor, device: Device, stays: bool) -> DeviceArray | np.ndarray:
    """Unless it `stays` on the device, bfloat16 becomes float32."""
    kind = _BFloats if tensor.type is BF16 else DeviceArray
    array = kind(device, tensor.pointer, tuple(tensor.shape), _dtype(tensor.type), tensor.owner)
    if stays:
        return array
    if tensor.type is not BF16:
        return array.numpy()
    return np.asarray(array.numpy().astype(np.uint32) << 16).view(np.float32)
