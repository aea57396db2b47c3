"""Races small programs against nvcc's: all are compiled and checked first, and then timed alone."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from ...envs.speed.race import timed
from ...envs.speed.timing import BodyTimer
from ...grammar import Body
from ...runtime import Device, DeviceError, open_device
from ...runtime.device import usable_cores
from ...runtime.isolated import Isolated
from ...runtime.toolchain import ToolError, find_tool

_AT_ONCE = 12  # tasks that are compiled and checked side by side, each with a worker on the GPU


class Field(NamedTuple):
    """One task's contestants, by name: ours, nvcc's two, and any others."""

    timer: BodyTimer
    bodies: dict[str, Body]
    checks: dict[str, dict[str, Any]]


def racing_device(name: str | None, suite: str) -> Device:
    device = open_device("cuda" if name in (None, "auto") else name)
    if not device.is_gpu:
        raise DeviceError(f"the {suite} suite races nvcc, and so needs a GPU")
    if not find_tool("nvcc"):
        raise ToolError(f"the {suite} suite needs nvcc, which comes with the CUDA toolkit")
    return device


def raced(
    prepare: Callable[[str], Field], tasks: Sequence[str], device: Device
) -> list[dict[str, dict[str, Any]]]:
    """For each task, what each contestant's checks and times are."""
    with ThreadPoolExecutor(min(_AT_ONCE, usable_cores())) as pool:
        fields = list(pool.map(prepare, tasks))
    results, worker = [], Isolated(device.location)
    for timer, bodies, checks in fields:
        timer.worker = worker  # Nothing else runs on the card now.
        results.append({name: checks[name] | timed(timer, body) for name, body in bodies.items()})
    worker.close()
    return results
