"""The inputs that a task is tried on, as words of shape [input, n]."""

import math
from collections.abc import Iterator

import numpy as np

from .task import Task
from .types import TaskError

MAX_EDGE_CASES = 1 << 16
_PATIENCE = 1 << 20  # random inputs to try before giving up on a precondition
_RAREST = 300  # Beyond that, one input in this many must meet it.


def _related(words: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Makes some inputs equal or close to an earlier one, which chance alone would not."""
    count = words.shape[1]
    for index in range(1, len(words)):
        other = words[rng.integers(index, size=count), np.arange(count)]
        low_bits = words[index] >> rng.integers(32, size=count, dtype=np.uint32)
        near = np.choose(
            rng.integers(5, size=count), [other, other + 1, other - 1, *[other ^ low_bits] * 2]
        )
        words[index] = np.where(rng.random(count) < 0.2, near, words[index])
    return words


def random_inputs(task: Task, rng: np.random.Generator, count: int) -> np.ndarray:
    found, total, tried, size = [], 0, 0, max(count, 256)
    while total < count and (tried < _PATIENCE or total * _RAREST > tried):
        words = _related(np.stack([type_.draw(rng, size) for type_ in task.inputs]), rng)
        if task.sample is not None:
            words = np.hstack([words, task.sampled(rng, size)])
        found.append(words[:, task.admits(words)])
        total, tried, size = total + found[-1].shape[1], tried + size, min(2 * size, 1 << 20)
    if total < count:
        share = "no input" if total == 0 else f"only {total} of {tried:,} inputs"
        raise TaskError(
            f"{share} met the task's ranges and precondition, so its range is empty or too "
            "narrow to find by chance; give sample= to supply inputs"
        )
    return np.ascontiguousarray(np.hstack(found)[:, rng.permutation(total)[:count]])


def edge_inputs(task: Task, rng: np.random.Generator) -> np.ndarray:
    """Every combination of the types' edge values, or a sample of them if there are too many."""
    edges = [type_.edges() for type_ in task.inputs]
    if math.prod(map(len, edges)) <= MAX_EDGE_CASES:
        words = np.stack([axis.ravel() for axis in np.meshgrid(*edges)])
    else:
        words = np.stack([rng.choice(values, MAX_EDGE_CASES) for values in edges])
    return np.ascontiguousarray(words[:, task.admits(words)])


def domain_size(task: Task) -> int:
    return math.prod(sum(map(len, type_.runs())) for type_ in task.inputs)


def all_inputs(task: Task, chunk: int) -> Iterator[np.ndarray]:
    total = domain_size(task)
    for start in range(0, total, chunk):
        rest, columns = np.arange(start, min(start + chunk, total)), []
        for type_ in task.inputs:
            first, second = (*type_.runs(), range(0))[:2]
            rest, index = np.divmod(rest, len(first) + len(second))
            columns.append(
                index + np.where(index < len(first), first.start, second.start - len(first))
            )
        words = np.array(columns).astype(np.uint32)
        yield np.ascontiguousarray(words[:, task.admits(words)])


def check_task(task: Task) -> None:
    """Tries the reference, so that a faulty one is refused before any search."""
    rng = np.random.default_rng(0)
    words = np.hstack([random_inputs(task, rng, 4096), edge_inputs(task, rng)[:, :4096]])
    part = rng.permutation(words.shape[1])[:1000]
    for whole, again in zip(task.expected(words), task.expected(words[:, part]), strict=True):
        exact = whole.dtype.kind != "f"
        if not exact and np.isnan(whole).all():
            raise TaskError("the reference returned NaN for every input")
        if not np.allclose(whole[part], again, rtol=0 if exact else 1e-6, atol=0, equal_nan=True):
            raise TaskError(
                "the reference must depend on each element's own inputs and nothing else"
            )
