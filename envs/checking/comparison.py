"""Compares a program's results with the reference's, in float64.

It shares no code with the screen's comparison, so that a fault in one does not hide in the other.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ..tasks.task import Task
from ..tasks.types import FloatType, TaskError, WordType
from .verdict import Counterexample, Outside, Verdict


class WrongResult(Exception):
    def __init__(self, reason: str, counterexample: Counterexample | None = None) -> None:
        super().__init__(reason)
        self.verdict = Verdict("wrong", reason, counterexample=counterexample)


@dataclass
class Tally:
    """What one output has shown so far."""

    max_error: float = 0.0
    max_size: float = 0.0
    worst: tuple[int, ...] = ()


def acceptable(task: Task, type_: WordType, words: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Every test is one that NaN fails, unless NaN is the right answer."""
    if not isinstance(type_, FloatType):
        return type_.values(words) == expected
    got = type_.values(words)
    good = np.where(np.isnan(expected), np.isnan(got), type_.split(words) == type_.encode(expected))
    if task.is_tolerant:
        with np.errstate(invalid="ignore"):
            near = abs(got - expected) <= task.atol + task.rtol * abs(expected)
        good |= near & np.isfinite(expected)
    return np.asarray(good.all(-1)) if type_.shape else good


def shown(task: Task, words: Sequence[int]) -> tuple[str, ...]:
    return tuple(x.show(word) for x, word in zip(task.inputs, words, strict=False))


def _example(
    task: Task, index: int, words: np.ndarray, expected: np.ndarray, got: np.ndarray, at: int
) -> Counterexample:
    type_, inputs = task.outputs[index], tuple(words[:, at].tolist())
    wanted = f"{expected[at].tolist()} ({int(type_.words(expected[at : at + 1])[0]):#010x})"
    return Counterexample(inputs, shown(task, inputs), index, wanted, type_.show(int(got[at])))


def compare(
    task: Task,
    index: int,
    words: np.ndarray,
    expected: np.ndarray,
    got: np.ndarray,
    poison: np.ndarray,
    call: int,
) -> None:
    type_ = task.outputs[index]
    good = acceptable(task, type_, got, expected)
    if isinstance(type_, FloatType):
        good &= got != poison
    if not good.all():
        at = int(good.argmin())
        reason = (
            f"{np.count_nonzero(~good):,} of {len(good):,} results of call {call + 1} are wrong"
        )
        reason += ", and it leaves an output unwritten" * bool(got[at] == poison[at])
        raise WrongResult(reason, _example(task, index, words, expected, got, at))


def add_to_tally(
    task: Task,
    index: int,
    tally: Tally,
    words: np.ndarray,
    got: np.ndarray,
    expected: np.ndarray,
    call: int,
) -> None:
    values = task.outputs[index].values(got)
    finite = np.isfinite(expected) & np.isfinite(values)
    values, expected = values[finite], expected[finite]
    errors, sizes = abs(values - expected), abs(expected)
    if errors.max(initial=0) > tally.max_error:
        column = finite.nonzero()[0][errors.argmax()]
        tally.max_error, tally.worst = float(errors.max()), tuple(words[:, column].tolist())
    tally.max_size = max(tally.max_size, float(sizes.max(initial=0)))
    if call == 0 and task.is_tolerant and len(values) and np.ptp(expected) > 0:
        if np.ptp(values) == 0 or errors.sum() >= sizes.sum():
            raise WrongResult(
                f"output {index} is within the tolerance only because that is loose: "
                "it is a constant, or no closer to the reference than zeros are"
            )


def _short(value: float | list[float]) -> str:
    if isinstance(value, list):
        return f"({', '.join(map(_short, value))})"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def beside_the_reference(
    task: Task, words: np.ndarray, results: list[np.ndarray]
) -> tuple[Outside, ...]:
    """For inputs outside the task's range, where a difference does not count."""
    try:
        expected = task.expected(words)
    except TaskError:
        expected = None

    def listed(types: Sequence[WordType], rows: Iterable[np.ndarray]) -> list[str]:
        columns = [x.values(row).tolist() for x, row in zip(types, rows, strict=True)]
        return [", ".join(map(_short, values)) for values in zip(*columns, strict=True)]

    inputs, got = listed(task.inputs, words), listed(task.outputs, results)
    if expected is None:
        return tuple(Outside(*x, "an error", False) for x in zip(inputs, got, strict=True))
    triples = list(zip(task.outputs, results, expected, strict=True))
    agree = np.all([acceptable(task, *triple) for triple in triples], 0).tolist()
    wanted = listed(task.outputs, (type_.words(x) for type_, _, x in triples))
    return tuple(map(Outside, inputs, got, wanted, agree))
