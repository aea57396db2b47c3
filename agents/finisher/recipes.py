"""The instructions that enumeration tries: each opcode with constants, and places for values."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...envs.elementwise.probes import LANES
from ...envs.elementwise.scorer import Scorer
from ...envs.tasks.types import U32
from ...grammar import Instruction, Kind
from ...grammar.code import FLAGS, OPCODE, RESULT, SOURCES, WIDTH
from ...grammar.immediates import immediate_bits
from ..common.drafts import Author, Constant, line

_COMMON = (0, 1, -1)
_RARE = (2, 3, 4, 8, 16, 32, 0xFF, 0xFFFF, 0x80000000, 0x7FFFFFFF)
_FLOATS = ("0", "1", "-1", "0.5", "2")
_BYTE_ORDERS = [int("".join(x), 16) for x in itertools.product("0123", repeat=4)]
_TRIALS = 8  # warps of inputs on which two recipes must agree to count as one


class Recipes(NamedTuple):
    """Lines whose rows 0, 1 and 2 stand for any values. Each list goes by how many they use."""

    narrow: list[np.ndarray]  # with the commonest constants only
    wide: list[np.ndarray]
    selections: np.ndarray  # of rows 0 and 1, by the predicate in row 2


def filled(recipes: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Every recipe on every tuple of rows."""
    lines = np.tile(recipes, (len(rows), 1, 1))
    for index in range(3):
        reads = np.flatnonzero(recipes[:, FLAGS] >> index & 1 == 0)
        lines[:, reads, SOURCES + index] = rows[:, recipes[reads, SOURCES + index]]
    return lines.reshape(-1, WIDTH)


def _seen_in_targets(scorer: Scorer) -> list[int]:
    """Constants that the reference's results suggest: their extremes, and which bits vary."""
    found = []
    for type_, targets in zip(scorer.task.outputs, scorer.held_out.targets, strict=True):
        values, counts = np.unique(targets, return_counts=True)
        common = np.argsort(-counts, kind="stable")[:2]
        found += values[common[counts[common] > len(targets) / 20]].tolist()
        varying = int(np.bitwise_or.reduce(targets ^ targets[0]))
        if type_.kind == Kind.WORD and varying:
            found += [varying, ~varying, varying // (varying & -varying)]
    return list(dict.fromkeys(found))[:8]


def _choices(row: Instruction, place: int, extra: list[int] | None) -> list[int]:
    """The constants for an operand: the narrow ones without `extra`."""
    kind, three = row.sources[place], len(row.sources) >= 3
    if kind in (Kind.F32, Kind.F16X2, Kind.BF16X2):
        floats = [immediate_bits(text, kind) for text in _FLOATS[: 3 if extra is None else None]]
        return floats + (extra or []) * (not three)
    if row.name == "PRMT" and place == 1:
        return [] if extra is None else _BYTE_ORDERS
    if row.sources[0] == Kind.ANY and kind == Kind.WORD:  # a shift's count
        return [1, 31] if extra is None else list(range(1, 32))
    if row.name == "PRMT":
        return []
    return [*_COMMON, *(() if extra is None or three else (*_RARE, *extra))]


def _lines(scorer: Scorer, extra: list[int] | None) -> Iterator[list[int]]:
    for opcode, row in enumerate(scorer.language.instructions):
        if Kind.PREDICATE in row.sources:
            continue
        if Kind.TABLE in row.sources:
            for sources in ((0, 1, 1), (0, 1, 2)) * scorer.can_write(opcode, 0b1000):
                for table in range(256):
                    yield line(opcode, Author.ENUMERATION, *sources, Constant(table))
            continue
        places = range(len(row.sources))
        options = [[0, 1, 2, *map(Constant, _choices(row, at, extra))] for at in places]
        for operands in itertools.product(*options):
            used = {x for x in operands if not isinstance(x, Constant)}
            if used and max(used) < len(used):
                words = line(opcode, Author.ENUMERATION, *operands)
                if scorer.can_write(opcode, words[FLAGS]):
                    yield words


def _distinct(scorer: Scorer, lines: list[list[int]]) -> list[np.ndarray]:
    """Keeps the cheapest of those that behave alike, and none that is constant or a copy."""
    recipes = np.array(lines, np.uint32).reshape(-1, WIDTH)
    recipes = recipes[np.argsort(scorer.costs[recipes[:, OPCODE]], kind="stable")]
    recipes[:, RESULT] = 3 + np.arange(len(recipes))
    rng, files = np.random.default_rng(0), np.zeros((_TRIALS, 3 + len(recipes), LANES), np.uint32)
    immediates = np.unique(np.append(recipes[:, SOURCES : SOURCES + 3], 0)).astype(np.uint32)
    for trial, file in enumerate(files):
        file[:3] = U32().draw(rng, 3 * LANES).reshape(3, LANES)
        if trial % 2:
            file[:3] = rng.integers(-3, 34, (3, LANES)).astype(np.uint32)
        if trial % 4 == 3:
            file[0] = rng.choice(immediates[(immediates < 33) | (immediates > 0x3333)], LANES)
        if trial == 2:
            file[:3] = rng.normal(size=(3, LANES)).astype(np.float32).view(np.uint32)
        scorer.interpret(recipes, file)
    behaviours = files.transpose(1, 0, 2).reshape(files.shape[1], -1)
    seen, kept = {(False, x.tobytes()) for x in behaviours[:3]}, [[], [], []]
    for words, values in zip(recipes.tolist(), behaviours[3:], strict=True):
        key = scorer.is_test[words[OPCODE]], values.tobytes()
        if key not in seen and values.min() != values.max():
            seen.add(key)
            last = max(words[SOURCES + at] for at in range(3) if not words[FLAGS] >> at & 1)
            kept[last].append(words)
    return [np.array(group, np.uint32).reshape(-1, WIDTH) for group in kept]


def recipes_for(scorer: Scorer) -> Recipes:
    select, zero = scorer.opcode("SEL"), Constant(0)
    pairs = [(0, 1), (1, 0), (0, zero), (zero, 0), (0, Constant(-1)), (Constant(-1), 0)]
    selections = [line(select, Author.ENUMERATION, *x, 2) for x in pairs if select >= 0]
    return Recipes(
        _distinct(scorer, list(_lines(scorer, None))),
        _distinct(scorer, list(_lines(scorer, _seen_in_targets(scorer)))),
        np.array(selections, np.uint32).reshape(-1, WIDTH),
    )
