"""Inputs with their acceptable results, in the form that the screen compares quickly.

A result is right if `(key - low) <= span` in unsigned arithmetic, where the key is the word with a
negative float's other bits flipped. A second window tests the word's low half in the same way.
"""

from typing import NamedTuple

import numpy as np

from ..tasks.task import Task
from ..tasks.types import FloatType, WordType

LANES = 32
FLIP = 0x7FFFFFFF


class Probes(NamedTuple):
    inputs: np.ndarray  # [input, n]
    targets: np.ndarray  # [output, n]: the reference's results, rounded
    windows: np.ndarray  # [output, 4, n]: low and span of the word, then of its low half

    def take(self, columns: np.ndarray | slice) -> "Probes":
        return Probes(*(np.ascontiguousarray(part[..., columns]) for part in self))


def _key(words: np.ndarray) -> np.ndarray:
    return words ^ (words >> 31) * np.uint32(FLIP)


def exact_windows(words: np.ndarray) -> list[np.ndarray]:
    return [_key(words), *np.zeros((2, len(words))), np.full(len(words), 2**32 - 1)]


def within_windows(words: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """The screen's test, for words of shape [output, n]."""
    whole, half = (
        _key(words << 16 * at) - windows[:, 2 * at] <= windows[:, 2 * at + 1] for at in (0, 1)
    )
    return whole & half


def _windows(task: Task, type_: WordType, values: np.ndarray) -> list[np.ndarray]:
    if not isinstance(type_, FloatType):
        return exact_windows(type_.words(values))
    first = last = type_.rank(type_.encode(values))
    if task.is_tolerant:
        finite = np.isfinite(values)
        centre = np.where(finite, values, 0)
        slack = task.atol + task.rtol * abs(centre)
        low, high = type_.ranks_between(centre - slack, centre + slack)
        first = np.where(finite, np.minimum(first, low), first)
        last = np.where(finite, np.maximum(last, high), last)
    # Keys wrap around, so the positive NaN run on into the negative ones.
    first = np.where(np.isnan(values), type_.infinity + 1, first)
    last = np.where(np.isnan(values), (1 << type_.bits) - type_.infinity - 2, last)
    return windows_between(type_, first, last)


def windows_between(type_: FloatType, first: np.ndarray, last: np.ndarray) -> list[np.ndarray]:
    """For the ranks of the least and the greatest result that is right."""
    anything = [np.zeros(len(first)), np.full(len(first), 2**32 - 1)]
    if type_.bits == 32:
        return [first, last - first, *anything]
    low, span = first << 16, (last - first) << 16 | 0xFFFF
    return [low[:, 1], span[:, 1], low[:, 0], span[:, 0]] if type_.shape else [*anything, low, span]


def make_probes(task: Task, words: np.ndarray) -> Probes:
    pairs = list(zip(task.outputs, task.expected(words), strict=True))
    windows = np.array([_windows(task, *pair) for pair in pairs], np.int64).astype(np.uint32)
    targets = np.stack([type_.words(values) for type_, values in pairs])
    return Probes(np.ascontiguousarray(words), targets, windows)


def varied(probes: Probes, rng: np.random.Generator) -> np.ndarray:
    """Chooses a warp of columns in which rare results are as likely as common ones."""
    _, group, counts = np.unique(probes.targets, axis=1, return_inverse=True, return_counts=True)
    weights = 1 / counts[group.ravel()]
    return rng.choice(len(weights), LANES, replace=False, p=weights / weights.sum())
