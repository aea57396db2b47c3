"""Times our launches and a peer's in the same way, after checking the result."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ...nn_ptx.tensors import captured, reachable_by_torch
from ...runtime import Device, DeviceArray, LaunchError, open_device

Work = Callable[[], Any]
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
    error = relative_error(torch.from_dlpack(result), exact)
    if not error < tolerance:
        raise LaunchError(f"{case} is wrong by {error:.2g}, so it is not timed")
    return error


def relative_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    return float((result.reshape(exact.shape).double() - exact).abs().max() / exact.abs().max())


def poison(array: DeviceArray) -> None:
    torch.from_dlpack(array).fill_(np.nan)


def seconds(device: Device, work: Work, repeats: int = 11) -> float:
    return statistics.median(device.time(work, repeats))


def race(
    device: Device,
    ours: Mapping[str, Work],
    peers: Mapping[str, Work],
    rounds: int = 3,
    most: int = 50,
) -> dict[str, float]:
    """The median seconds of each. On a GPU each side repeats its work in one CUDA graph.

    A graph holds at most `most` repeats. `ours` launch on the default stream, and `peers` on
    PyTorch's. The sides take turns, so that none gets the card while it is cooler.
    """
    replays: dict[str, tuple[Work, int]] = {}
    for name, work in {**ours, **peers}.items():
        count = 1
        if device.is_gpu:
            work()
            record = device.graph if name in ours else functools.partial(captured, device.location)
            once = record(work)
            count = max(1, min(int(_GRAPH_SECONDS / device.time(once, 1, 1)[0]), most))

            def repeated(work: Work = work, count: int = count) -> None:
                for _ in range(count):
                    work()

            work = record(repeated) if count > 1 else once
        replays[name] = work, count
    times: dict[str, list[float]] = {name: [] for name in replays}
    for _ in range(rounds):
        for name, (replay, count) in replays.items():
            times[name] += [
                x / count for x in device.time(replay, 5 if device.is_gpu and rounds > 1 else 1, 1)
            ]
    return {name: statistics.median(found) for name, found in times.items()}
