"""Times one kernel, or whole calls side by side."""

import statistics
import timeit
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ...runtime.prepared import Launch
from ..tensors import captured
from .calls import stream_getter

_REPEATS, _ROUND_SECONDS = 10, 2e-3


def kernel_seconds(device: str, launch: Launch, pointers: Sequence[int]) -> float:
    """On a GPU in a CUDA graph, which leaves the host's time out."""
    current = stream_getter(device)

    def work() -> None:
        launch(current(), *pointers)

    work()
    if device == "cpu":
        return timeit.timeit(work, number=1)
    with torch.cuda.device(device):
        replay = captured(device, lambda: [work() for _ in range(_REPEATS)])
        events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
        for event in events:
            replay()
            event.record()
        events[-1].synchronize()
    return (
        statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1e3 / _REPEATS
    )


def _call_seconds(device: torch.device, work: Callable[[], Any], count: int) -> float:
    if device.type == "cpu":
        return timeit.timeit(work, number=count) / count
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()  # While this runs, the host gets ahead.
    start.record(torch.cuda.current_stream(device))
    for _ in range(count):
        work()
    end.record(torch.cuda.current_stream(device))
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / count


def call_times(device: torch.device, works: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """With the host's time, since a whole call may wait for the card and so fit in no graph.

    The sides take turns, so that none gets the card while it is cooler.
    """
    first = {name: _call_seconds(device, work, 1) for name, work in works.items()}
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(3 if sum(first.values()) > 10 * _ROUND_SECONDS else 5):
        for name, work in works.items():
            count = max(1, min(int(_ROUND_SECONDS / first[name]), _REPEATS))
            times[name].append(_call_seconds(device, work, count))
    return {name: statistics.median(found) for name, found in times.items()}
