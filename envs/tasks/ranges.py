"""Narrows a task's inputs to the ranges that a user gives."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .signatures import places
from .task import Task
from .types import S32, U32, FloatType, TaskError, WordType


def within(task: Task, ranges: Sequence[tuple[float, float]]) -> dict[str, Any]:
    """The task's new fields. A 64-bit integer is two words, and has one range."""
    slots = [x for _, x in places(task.origin.signature, inputs=True)] if task.origin else []
    high = {at for at, slot in enumerate(slots) if slot.is_high}
    firsts = [at for at in range(len(task.inputs)) if at not in high]
    if len(ranges) not in (1, len(firsts)):
        raise TaskError(f"{task.name} has {len(firsts)} inputs: give one range, or one for each")
    types, wide = list[WordType](), {}
    for at, ends in zip(firsts, list(ranges) * len(firsts), strict=False):
        if at + 1 in high:
            types += _halves(task.inputs[at + 1], *ends)
            wide[at] = ends
        else:
            types.append(task.inputs[at].within(*ends))
            if slots and slots[at].size < 4 and isinstance(own := slots[at].type, U32 | S32):
                types[-1] = own.within(max(own.low, ends[0]), min(own.high, ends[1]))
    return {"inputs": types} | ({"where": Between(wide)} if wide else {})


def _halves(top: WordType, low: Any, high: Any) -> list[WordType]:
    least = -(2**63) * isinstance(top, S32)
    whole = all(isinstance(end, numbers.Integral) for end in (low, high))
    if not (whole and least <= low <= high < least + 2**64):
        raise TaskError(f"{low} to {high} is not a range of 64-bit integers")
    one_high_word = low >> 32 == high >> 32
    return [
        U32(low % 2**32, high % 2**32) if one_high_word else U32(),
        top.within(low >> 32, high >> 32),
    ]


@dataclass(frozen=True, eq=False)
class Between:
    """The precondition that keeps 64-bit integers in range."""

    ends: dict[int, tuple[int, int]]  # by the number of each one's low word

    def __call__(self, *words: Any) -> Any:
        met = True
        for at, (low, high) in self.ends.items():
            x, top = words[at : at + 2]
            met = met & ((top > low >> 32) | (x >= np.uint32(low % 2**32)))
            met = met & ((top < high >> 32) | (x <= np.uint32(high % 2**32)))
        return met


def whole_types(task: Task) -> list[WordType]:
    """The inputs' types with every value that a caller can pass, NaN and infinities included."""
    if task.origin:
        return [slot.type for _, slot in places(task.origin.signature, inputs=True)]
    kinds: list[Any] = [type(x) for x in task.inputs]
    return [kind(finite=False) if issubclass(kind, FloatType) else kind() for kind in kinds]


def without_ranges(task: Task) -> Task:
    """The same function and tolerance, for every input. A user's own precondition stays."""
    where = None if isinstance(task.where, Between) else task.where
    return replace(task, inputs=whole_types(task), where=where)
