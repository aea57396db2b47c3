"""Opens a device by its name."""

import re
import sys

from . import foreign
from .device import Device
from .errors import DeviceError


def parse_device(name: str) -> tuple[str, int | None]:
    """Its kind, which is auto, cpu or cuda, and the card's number if the name has one."""
    found = re.fullmatch(r"auto|cpu|cuda(?::(\d{1,4}))?", str(name))
    if not found:
        raise DeviceError(f"unknown device {name!r}: use auto, cpu, cuda or cuda:N")
    return found[0].partition(":")[0], int(found[1]) if found[1] else None


def open_device(
    name: str | Device = "auto",
    *,
    threads: int | None = None,
    check: bool = False,
    time_limit: float | None = None,
) -> Device:
    """Opens "cpu", "cuda" or "cuda:N". "auto" prefers a GPU, and says so when there is none.

    `threads` (by default, all cores) and `check` (report races, uninitialised reads and missed
    barriers) are settings of the CPU device. `time_limit` is in seconds, for each launch.
    """
    if isinstance(name, Device):
        return name
    kind, index = parse_device(name)
    if time_limit is not None and not time_limit > 0:
        raise DeviceError(f"time_limit must be a positive number of seconds, not {time_limit}")
    if kind != "cpu":
        from .cuda import CudaDevice, usable_gpus

        try:
            return CudaDevice(usable_gpus()[0] if kind == "auto" else index or 0, time_limit)
        except DeviceError as error:
            if kind != "auto":
                raise
            print(f"ptxgym: using the CPU device, because {error}", file=sys.stderr)
    from .cpu.device import CpuDevice

    return CpuDevice(threads, check, time_limit)


foreign.open_device = open_device
