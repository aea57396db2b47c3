"""The inputs that a task is tried on, as words of shape [input, n]."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...grammar.ptx import syntax
from .types import FloatType, TaskError, WordType

if TYPE_CHECKING:
    from .task import Task

MAX_EDGE_CASES = 1 << 16
_MOST_CONSTANTS = 256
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


def constants_in(module: syntax.Module) -> list[int]:
    """The words that its instructions name, on which a rare branch may turn."""
    instructions = (x for x in module.statements() if isinstance(x, syntax.Instruction))
    operands = (y for x in instructions for y in x.operands if isinstance(y, syntax.Number))
    numbers = [int(x.value) for x in operands if isinstance(x.value, int)]
    return list(dict.fromkeys(x >> shift & 0xFFFFFFFF for x in numbers for shift in (0, 32)))


def _with_constants(type_: WordType, constants: Sequence[int]) -> np.ndarray:
    words = np.array(constants[:_MOST_CONSTANTS], np.uint32)
    words = np.r_[words, words - 1, words + 1, -words]
    if isinstance(type_, FloatType):
        words = np.r_[words, words ^ 1 << type_.bits - 1]
        words = np.r_[words, (words & 0xFFFF) * 0x10001] if type_.shape else words
    return np.unique(np.r_[type_.edges(), words[type_.contains(words)]])


def edge_inputs(task: Task, rng: np.random.Generator, constants: Sequence[int] = ()) -> np.ndarray:
    """Every combination of the types' edge values, or a sample of them if there are too many.

    The constants in a user's function count as edge values too, and so do those given.
    """
    constants = [*constants, *(task.origin.constants if task.origin else ())]
    edges = [_with_constants(x, constants) if constants else x.edges() for x in task.inputs]
    if math.prod(map(len, edges)) <= MAX_EDGE_CASES:
        words = np.stack([axis.ravel() for axis in np.meshgrid(*edges)])
    else:
        words = np.stack([rng.choice(values, MAX_EDGE_CASES) for values in edges])
    return np.ascontiguousarray(words[:, task.admits(words)])


def outside_inputs(task: Task) -> np.ndarray:
    """For each float input in turn: NaN, the infinities and values beyond its range."""
    usual, columns = random_inputs(task, np.random.default_rng(0), 1), []
    for index, type_ in enumerate(task.inputs):
        if isinstance(type_, FloatType):
            width = type_.high - type_.low
            beyond = [type_.low - width / 2, type_.high + width / 2, -1e4, 1e4, -3e38, 3e38]
            values = np.array([math.nan, -math.inf, math.inf, *beyond])
            words = type_.words(np.stack([values] * 2, 1) if type_.shape else values)
            words = np.array(list(dict.fromkeys(words[~type_.contains(words)].tolist())), np.uint32)
            columns.append(np.repeat(usual, len(words), 1))
            columns[-1][index] = words
    return np.hstack([usual[:, :0], *columns])


def domain_size(task: Task) -> int:
    return math.prod(sum(map(len, type_.runs())) for type_ in task.inputs)


def all_inputs(task: Task, chunk: int, part: int = 0, parts: int = 1) -> Iterator[np.ndarray]:
    """In chunks, which several parts take in turn."""
    total = domain_size(task)
    for start in range(part * chunk, total, parts * chunk):
        rest = np.arange(min(chunk, total - start), dtype=np.uint32) + np.uint32(start)
        words = np.empty((len(task.inputs), len(rest)), np.uint32)
        for row, type_ in zip(words, task.inputs, strict=True):
            first, second = (*type_.runs(), range(0))[:2]
            size = len(first) + len(second)
            rest, row[:] = (rest * 0, rest) if size == total else np.divmod(rest, size)
            if second:
                row += (row >= len(first)) * np.uint32((second.start - first.stop) % 2**32)
            row += np.uint32(first.start % 2**32)
        admitted = task.admits(words)
        yield words if admitted.all() else np.ascontiguousarray(words[:, admitted])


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
