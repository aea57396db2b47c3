"""What all agents share: the clock, the counts, and the best program so far."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from ..envs.judge import Judge, Judgement
from ..envs.scorer import Candidate, Scorer
from .settings import Settings

_NOISE = 0.02  # A measured cost must fall by this share to count as lower.
_PATIENCE = 20  # On a GPU, how many more programs to time that the table does not think faster.


@dataclass
class Progress:
    """All that a checkpoint keeps, apart from the agent and the best program."""

    seconds: float = 0.0
    episodes: int = 0
    steps: int = 0
    best_closeness: float = 0.0
    seconds_to_solve: float | None = None
    # Rows of seconds, episodes, mean return and best closeness.
    curve: list[list[float]] = field(default_factory=list)


class Agent(Protocol):
    def run(self) -> None:
        """Searches for as long as `search.goes_on()`."""

    def state(self) -> dict[str, np.ndarray]: ...

    def restore(self, state: dict[str, np.ndarray]) -> None: ...


class Search:
    def __init__(self, scorer: Scorer, settings: Settings, progress: Progress) -> None:
        self.scorer, self.settings, self.progress = scorer, settings, progress
        self.judge = Judge(scorer)
        # A resumed run must not repeat the draws that it began with.
        self.rng = np.random.default_rng([settings.seed, progress.episodes])
        scorer.seed(self.rng)
        self.best: Judgement | None = None
        self.closest: Candidate | None = None  # the best program, or else the nearest miss
        self.stopped = False
        self.on_report: Callable[[dict[str, float]], None] = lambda _: None
        self.on_best: Callable[[], object] = lambda: None
        self._origin = self._end = 0.0
        self._tried: set[bytes] = set()
        self._patience = _PATIENCE * scorer.device.is_gpu

    def start(self, seconds: float) -> None:
        self._origin = time.monotonic() - self.progress.seconds
        self._end = self.progress.seconds + seconds

    def goes_on(self) -> bool:
        self.progress.seconds = time.monotonic() - self._origin
        satisfied = self.settings.first and self.best is not None
        return not (self.stopped or satisfied or self.progress.seconds >= self._end)

    def report(self, mean_return: float, **scalars: float) -> None:
        progress = self.progress
        progress.curve.append(
            [progress.seconds, progress.episodes, mean_return, progress.best_closeness]
        )
        self.on_report({"mean_return": mean_return, **scalars})

    def near(self, candidate: Candidate, closeness: float) -> None:
        if closeness > self.progress.best_closeness:
            self.closest, self.progress.best_closeness = candidate, closeness

    def offer(self, candidate: Candidate) -> None:
        """Verifies a candidate that passed the screen, if it may beat the best."""
        if candidate.key in self._tried or not self.goes_on():
            return
        if self.best and self.closest and candidate.cost >= self.closest.cost:
            if not self._patience or candidate.cost > 1.25 * self.closest.cost:
                return
            self._patience -= 1
        self._tried.add(candidate.key)
        self.consider(candidate)

    def consider(self, candidate: Candidate) -> None:
        judgement, best = self.judge(candidate), self.best
        if judgement.cost is None:
            return
        if best is not None and best.cost is not None:
            noise = _NOISE * best.cost * self.scorer.device.is_gpu
            shorter = (
                len(judgement.program) < len(best.program) and judgement.cost <= best.cost + noise
            )
            if not (shorter or judgement.cost < best.cost - noise):
                return
        self.best, self.closest, self.progress.best_closeness = judgement, candidate, 1.0
        if self.progress.seconds_to_solve is None:
            self.progress.seconds_to_solve = time.monotonic() - self._origin
        self.on_best()
