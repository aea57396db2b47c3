"""The menus of the choices that shape a plan: cuts, layouts, parts and blocks.

Each function gives None where the rule's answer is the only sensible one.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...fusion.choices import Cut, Handover, Rows
from ...fusion.work import Work, bytes_moved
from ...graph.problems import Contraction
from ...target import Target
from ..loops import power_below
from ..windows import Windows
from .menus import Menu, menu_of

_LEAST_ELEMENTS, _MOST_BLOCKS = 1 << 16, 6


class Question(NamedTuple):
    """The first option is the rule's."""

    kind: str
    context: tuple[float, ...]
    options: tuple[tuple[float, ...], ...]  # the figures of each


def question_menu(question: Question) -> Menu:
    rows = np.arange(len(question.options))
    columns = {"figures": np.array(question.options).T, "choices": rows[None], "codes": rows[None]}
    columns |= {"seconds": np.ones(len(rows)), "branches": rows}
    return menu_of(question.kind, question, columns, 0, rows)


def _yes_or_no(kind: str, context: Sequence[float], by_rule: bool) -> Question:
    return Question(kind, tuple(context), ((by_rule,), (not by_rule,)))


def about_cut(cut: Cut, by_rule: bool) -> Question | None:
    repeats = cut.evaluations / max(cut.elements, 1)
    is_copy = not cut.weight and cut.bytes_read >= cut.bytes_stored and not cut.is_operand
    if cut.elements < _LEAST_ELEMENTS or repeats > 64 or is_copy:
        return None
    *own, _ = cut
    context = *own, repeats, 8 * cut.bytes_read / cut.bytes_stored, cut.bytes_stored / cut.elements
    return _yes_or_no("cut", context, by_rule) if repeats > 1 or cut.is_operand else None


def _of_matmul(problem: Contraction | None) -> tuple[float, ...]:
    if problem is None:
        return (0,) * 9
    last = problem.windows[-1]
    sizes = problem.groups, problem.channels, problem.filters, problem.taps, last.stride
    return *sizes, last.size & -last.size, last.size, last.length, problem.transposed


def about_layout(handover: Handover) -> Question | None:
    channels = handover.reader.channels
    if handover.elements < _LEAST_ELEMENTS or channels < 8:
        return None
    *own, maker, reader, _ = handover
    context = *own, *_of_matmul(maker), *_of_matmul(reader)
    return _yes_or_no(
        "layout", (*context, channels & -channels, len(handover.reader.windows)), False
    )


def about_finishing(rows: Rows) -> Question | None:
    is_long = rows.columns >= (4096 if rows.along_columns else 64)
    if not is_long or rows.rows * rows.columns < _LEAST_ELEMENTS:
        return None
    return _yes_or_no("finish", (*rows, rows.rows * rows.columns * rows.size), True)


def about_parts(work: Work, target: Target, is_spread: bool, by_rule: int) -> Question | None:
    """Reductions over the same rows give the same question, so that they are cut alike."""
    rows, columns, along = work.row.size, work.column.size, work.runs_along_columns
    filling = target.multiprocessors * (4 if along else 512) // rows
    middle = by_rule if by_rule > 1 else power_below(filling)
    others = (1, middle // 4, middle // 2, middle, middle * 2, middle * 4)[
        :: 1 if by_rule > 1 else 3
    ]
    fitting = (
        x for x in others if x == 1 and rows > 16 or 1 < x <= columns / (2048 if along else 32)
    )
    options = dict.fromkeys([by_rule, *fitting])
    if len(options) < 2 or rows * columns < _LEAST_ELEMENTS:
        return None
    size = max(work.accesses, key=bytes_moved).buffer.type.size
    context = rows, columns, along, size, work.scans, is_spread, rows * columns * size, rows & -rows
    figures = ((x, x == 1, x * rows / target.multiprocessors, columns / x) for x in options)
    return Question("parts", context, tuple(figures))


def blocks_to_try(windows: Windows, by_rule: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The rule's, the plain one, and the cheapest for each number of results."""
    cheapest = {
        math.prod(x): x for x in sorted(windows.blocks, key=windows.costs.__getitem__)[::-1]
    }
    return list(dict.fromkeys([by_rule, *(cheapest[x] for x in sorted(cheapest))]))[:_MOST_BLOCKS]


def about_block(windows: Windows, blocks: list[tuple[int, ...]], target: Target) -> Question | None:
    if (elements := math.prod(windows.space)) < _LEAST_ELEMENTS:
        return None
    access, starts = max(windows.families.items(), key=lambda x: bytes_moved(x[0]))
    element_bytes, families = access.buffer.type.size, len(windows.families)
    context = elements, windows.space[-1], len(starts), element_bytes, families
    context += (
        windows.instruction_count,
        8 * access.buffer.storage_size / elements,
    )
    context += (access.buffer.strides[-1:] == (1,),)
    each = elements / target.multiprocessors
    figures = ((math.prod(x), x[-1], max(x), windows.costs[x], each / math.prod(x)) for x in blocks)
    return Question("block", context, tuple(figures))
