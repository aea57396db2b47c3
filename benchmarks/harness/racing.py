"""Times our launches and a peer's in the same way, after checking the result."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ...nn_ptx.tensors import captured, reachable_by_torch
from ...runtime import Device, DeviceArray, open_device
from ...runtime.timing import Timer, Work
from .results import within

_GRAPH_SECONDS = 2e-3


def open_beside_torch(name: str | Device | None) -> Device:
    return reachable_by_torch(open_device(name or "auto"))


@contextlib.contextmanager
def torch_at_its_best(tf32: bool = False) -> Iterator[None]:
    """No autograd, cuDNN's own search, and tf32 exactly when it is asked for."""
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, tf32
    try:
        with (
            torch.no_grad(),
            torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=tf32),
        ):
            yield
    finally:
        matmul.allow_tf32 = before


def checked_error(case: str, result: Any, exact: torch.Tensor, tolerance: float) -> float:
    return within(tolerance, case, relative_error(torch.from_dlpack(result), exact))


def relative_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    return float((result.reshape(exact.shape).double() - exact).abs().max() / exact.abs().max())


def poison(array: DeviceArray) -> None:
    torch.from_dlpack(array).fill_(np.nan)


def peak_bytes(device: Device, work: Work) -> int | None:
    """What PyTorch allocates during the work, beyond what it held before."""
    if not device.is_gpu:
        return None
    torch.cuda.reset_peak_memory_stats(device.location)
    before = torch.cuda.memory_allocated(device.location)
    work()
    return torch.cuda.max_memory_allocated(device.location) - before


def race(
    device: Device,
    ours: Mapping[str, Work],
    peers: Mapping[str, Work],
    rounds: int = 3,
    most: int = 50,
) -> dict[str, float]:
    """The median seconds of each. On a GPU each side repeats its work in one CUDA graph.

    A graph holds at most `most` repeats. `ours` launch on the default stream, and `peers` on
    PyTorch's.
    """
    works = {**ours, **peers}
    if not device.is_gpu:
        return Timer(device.record, rounds).in_turns(works)
    for work in works.values():
        work()  # A first call may compile or tune, which a graph cannot hold.
    captures = dict.fromkeys(peers, functools.partial(captured, device.location))
    timer = Timer(
        device.record,
        rounds,
        samples=5 if rounds > 1 else 1,
        sample_seconds=_GRAPH_SECONDS,
        most_calls=most,
    )
    return timer.in_turns(works, captures | dict.fromkeys(ours, device.graph))
