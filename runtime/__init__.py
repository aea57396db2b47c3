"""Devices, arrays, modules, launches and timing. The same PTX runs on a GPU and on the CPU."""

from ..grammar.ptx import PtxError
from .arrays import DeviceArray
from .device import Device
from .errors import DeviceError, LaunchError, TimeLimitError
from .modules import Kernel, Module
from .opening import open_device
from .timing import Event

__all__ = [
    "Device",
    "DeviceArray",
    "DeviceError",
    "Event",
    "Kernel",
    "LaunchError",
    "Module",
    "PtxError",
    "TimeLimitError",
    "open_device",
]
