"""Times one kernel, or whole calls side by side, on PyTorch's stream. It needs no PyCUDA."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import torch

from ....runtime.prepared import Launch
from ....runtime.timing import Event, HostEvent, Timer, Work
from ...tensors import captured, without_collection
from .host import stream_getter

_CALLS, _SAMPLE_SECONDS = 10, 2e-3
_HEAD_START_CYCLES = 300_000  # in which the host queues a launch and its events
# Processes that time kernels on one card can put a lock here, and so take turns.
card_lock: AbstractContextManager[object] = nullcontext()


class _StreamEvent(Event):
    """The present end of PyTorch's current stream."""

    def __init__(self, device: str | torch.device) -> None:
        self.event = torch.cuda.Event(enable_timing=True)
        self.event.record(torch.cuda.current_stream(device))

    def seconds_since(self, earlier: Event) -> float:
        assert isinstance(earlier, _StreamEvent)
        self.event.synchronize()
        return earlier.event.elapsed_time(self.event) / 1000


def kernel_seconds(device: str, launch: Launch, pointers: Sequence[int]) -> float:
    """On a GPU in a CUDA graph, which leaves the host's time out."""
    current = stream_getter(device)

    def work() -> None:
        launch(current(), *pointers)

    if device == "cpu":
        with without_collection():  # There is one sample, and a collection could fill it.
            return Timer(HostEvent).seconds(work)
    work()
    timer = Timer(partial(_StreamEvent, device), samples=5, calls=_CALLS)
    with torch.cuda.device(device):
        return timer.seconds(work, partial(captured, device))


def timed_launch(device: str, work: Work) -> Callable[[], float]:
    """Launches once, with the caches as the kernels before left them. The result reads the time."""
    if device == "cpu":
        clock = HostEvent
    else:
        clock = partial(_StreamEvent, device)
        with torch.cuda.device(device):
            torch.cuda._sleep(_HEAD_START_CYCLES)
    idle, start = clock(), clock()  # An event takes time too.
    work()
    end = clock()
    return lambda: max(end.seconds_since(start) - start.seconds_since(idle), 0)


def call_times(device: torch.device, works: Mapping[str, Work]) -> dict[str, float]:
    """With the host's time, since a whole call may wait for the card and so fit in no graph."""
    if device.type == "cpu":
        timer = Timer(HostEvent, warm_up=0)
    else:
        timer = Timer(partial(_StreamEvent, device))  # During the warm-up the host gets ahead.
    is_slow = sum(timer.in_turns(works).values()) > 10 * _SAMPLE_SECONDS
    rounds = 3 if is_slow else 5
    timer = replace(timer, rounds=rounds, sample_seconds=_SAMPLE_SECONDS, most_calls=_CALLS)
    return timer.in_turns(works)
