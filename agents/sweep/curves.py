"""Tasks solved over time, with bootstrap intervals across seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95
_RESAMPLES, _MOST_TIMES = 2000, 250


class Curve(NamedTuple):
    seconds: np.ndarray
    solved: np.ndarray  # the mean over the seeds
    low: np.ndarray | None  # None with one seed, which says nothing of the spread
    high: np.ndarray | None


def solved_over_time(tasks: Sequence[Sequence[float]], end: float) -> Curve:
    """Each task has a time to solve for each of its seeds, which is infinite where it failed.

    Runs are independent, so each task's seeds are resampled on their own, and tasks may differ in
    how many have finished. The intervals are percentiles.
    """
    times = np.unique([time for seeds in tasks for time in seeds if time < np.inf])
    if len(times) > _MOST_TIMES:
        times = times[np.linspace(0, len(times) - 1, _MOST_TIMES).round().astype(int)]
    seconds, rng = np.unique([0, *times, end]), np.random.default_rng(0)
    solved, resampled = np.zeros(len(seconds)), np.zeros((_RESAMPLES, len(seconds)))
    for seeds in tasks:
        # A draw matters only by the step of the curve that it falls in.
        steps = np.bincount(np.searchsorted(seconds, seeds), minlength=len(seconds) + 1)
        solved += steps.cumsum()[:-1] / len(seeds)
        drawn = rng.multinomial(len(seeds), steps / len(seeds), _RESAMPLES)
        resampled += drawn.cumsum(1)[:, :-1] / len(seeds)
    if max(map(len, tasks)) < 2:
        return Curve(seconds, solved, None, None)
    low, high = np.quantile(resampled, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], axis=0)
    return Curve(seconds, solved, low, high)
