"""The one timer. A method of timing is a clock, and the numbers in a `Timer`."""

import itertools
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

Work = Callable[[], Any]
Capture = Callable[[Work], Work]  # records work in a CUDA graph, as `Device.graph` does


class Event(ABC):
    """A moment in a device's queue of work."""

    @abstractmethod
    def seconds_since(self, earlier: "Event") -> float:
        """Waits for this event."""


class HostEvent(Event):
    """The present, by the host's clock. It does not wait for a GPU."""

    def __init__(self) -> None:
        self.moment = time.perf_counter()

    def seconds_since(self, earlier: Event) -> float:
        assert isinstance(earlier, HostEvent)
        return self.moment - earlier.moment


def _repeated(work: Work, calls: int) -> Work:
    def repeat() -> None:
        for _ in range(calls):
            work()

    return work if calls == 1 else repeat


@dataclass(frozen=True)
class Timer:
    """Each piece of work has one turn in a round. A turn warms up, and then takes its samples.

    Taking turns keeps one side of a comparison from getting the card while it is cooler.
    """

    clock: Callable[[], Event]
    """`device.record` for a device's events, or `HostEvent`"""
    rounds: int = 1
    before_turn: Work = lambda: None
    warm_up: int = 1
    """untimed calls in each turn, or untimed replays of a graph"""
    samples: int = 1
    """in each turn. They follow each other without a wait, so that the host can get ahead."""
    calls: int = 1
    """in each sample"""
    sample_seconds: float = 0
    """if given, a trial turn chooses as many calls as fit this time, from `calls` on"""
    most_calls: int = 1
    """that the trial turn may choose"""
    statistic: Callable[[list[float]], float] = statistics.median
    """of the samples of all rounds"""

    def seconds(self, work: Work, capture: Capture | None = None) -> float:
        """The time of one call. With `capture`, a sample is one replay of a CUDA graph."""
        return self.in_turns({"": work}, {"": capture} if capture else {})[""]

    def in_turns(
        self, works: Mapping[str, Work], captures: Mapping[str, Capture] = {}
    ) -> dict[str, float]:
        """The time of one call of each. Those named in `captures` run in CUDA graphs."""
        turns = {name: self._turn(work, captures.get(name)) for name, work in works.items()}
        samples: dict[str, list[float]] = {name: [] for name in works}
        for _ in range(self.rounds):
            for name, turn in turns.items():
                samples[name] += turn()
        return {name: self.statistic(seconds) for name, seconds in samples.items()}

    def sampled(self, work: Work) -> list[float]:
        """The time of one call, in each sample of one turn."""
        return self._turn(work, None)()

    def _calls_for(self, work: Work, capture: Capture | None) -> int:
        if not self.sample_seconds:
            return self.calls
        trial = replace(self, rounds=1, samples=1, calls=1, sample_seconds=0)
        fitting = int(self.sample_seconds / trial.seconds(work, capture))
        return max(self.calls, min(fitting, self.most_calls))

    def _turn(self, work: Work, capture: Capture | None) -> Callable[[], list[float]]:
        calls = self._calls_for(work, capture)
        sample = _repeated(work, calls)
        if capture:
            work = sample = capture(sample)

        def turn() -> list[float]:
            self.before_turn()
            for _ in range(self.warm_up):
                work()
            events = [self.clock()]
            for _ in range(self.samples):
                sample()
                events.append(self.clock())
            return [end.seconds_since(start) / calls for start, end in itertools.pairwise(events)]

        return turn
