"""The values within one or two instructions of an opening, on the scorer's probes."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numba
import numpy as np

from ...envs.elementwise.probes import LANES
from ...grammar import Kind
from ...grammar.code import FLAGS, OPCODE, RESULT, SOURCES, WIDTH
from ..common.drafts import Author, Draft, line
from ..common.search import Search
from .recipes import filled, recipes_for

_NEAR, _FAR, _SPARE = 1 << 16, 1 << 14, 1 << 13  # rows at one instruction, at two, and for endings
_RECENT = 7  # rows of a long opening that instructions with several operands read
_MIXERS = np.random.default_rng(0).integers(2**32, size=LANES, dtype=np.uint32) | np.uint32(1)


class Rows(NamedTuple):
    lines: np.ndarray
    values: np.ndarray
    costs: np.ndarray  # beyond the opening
    truths: np.ndarray  # whether a row is a predicate
    table: np.ndarray  # [slot]: a digest and the row that has it, or -1


@numba.njit(cache=True, inline="always")
def mixed(word: np.uint32, lane: int) -> np.uint32:
    """A lane's share of a row's digest."""
    return np.uint32(np.uint32(word ^ word >> np.uint32(15)) * _MIXERS[lane])


@numba.njit(cache=True, inline="always")
def slot_of(table: np.ndarray, digest: np.uint32) -> np.int64:
    """Where a digest is, or would go."""
    slot = np.int64(digest) >> 8 & len(table) - 1
    while table[slot, 1] >= 0 and table[slot, 0] != np.int32(digest):
        slot = slot + 1 & len(table) - 1
    return slot


@numba.njit(cache=True)
def _enter(rows: Rows, end: int) -> np.ndarray:
    """Enters the rows before `end` in the table, and returns those whose values are new."""
    fresh, count = np.empty(end, np.int64), 0
    for row in range(end):
        digest = np.uint32(rows.truths[row])
        for lane in range(LANES):
            digest = np.uint32(digest + mixed(rows.values[row, lane], lane))
        slot = slot_of(rows.table, digest)
        if rows.table[slot, 1] < 0:
            rows.table[slot, 0], rows.table[slot, 1] = np.int32(digest), row
            fresh[count], count = row, count + 1
    return fresh[:count]


@numba.njit(cache=True)
def _grow(rows: Rows, parents: np.ndarray, pattern: np.ndarray, first: int) -> None:
    """Writes the pattern's lines for each parent, which takes the place of row `first` in them."""
    for index in range(len(parents) * len(pattern)):
        source, parent = pattern[index % len(pattern)], parents[index // len(pattern)]
        words = rows.lines[first + index]
        for word in range(WIDTH):
            reads = word >= SOURCES and not source[FLAGS] >> word - SOURCES & 1
            words[word] = parent if reads and source[word] == first else source[word]
        words[RESULT] = first + index


def _tuples(rows: Sequence[int], count: int, *fixed: int) -> np.ndarray:
    tuples = [(*fixed, *x) for x in itertools.combinations(rows, count)]
    return np.array(tuples, np.uint32).reshape(-1, count + len(fixed))


class Pool:
    """Rows hold the opening, then the `near` values, then a batch of far ones, then endings."""

    def __init__(self, search: Search) -> None:
        self.search, self.scorer = search, search.scorer
        self.recipes = recipes_for(self.scorer)
        height = _NEAR + _FAR + _SPARE
        self.rows = Rows(
            np.zeros((height, WIDTH), np.uint32),
            np.zeros((height, LANES), np.uint32),
            np.zeros(height),
            np.zeros(height, bool),
            np.empty((0, 2), np.int32),
        )
        self._expansions: dict[tuple[bytes, bool], np.ndarray] = {}
        self.opening = Draft.empty(self.scorer)
        self.near = self.free = np.zeros(0, np.int64)
        self.simple = self.near  # the near words that come from one row of the opening
        self._end = self.spare = 0

    def _derive(self, first: int, count: int, beyond: np.ndarray | float = 0) -> int:
        """Evaluates as many independent lines as the budget allows, and returns where they end."""
        last = first + self.search.spend(count)
        lines = self.rows.lines[first:last]
        self.scorer.interpret(lines, self.rows.values)
        costs = self.scorer.costs[self.rows.lines[first : first + count, OPCODE]] + beyond
        self.rows.costs[first : first + count] = costs
        self.rows.truths[first:last] = self.scorer.is_test[lines[:, OPCODE]]
        return last

    def open(self, opening: Draft, wide: bool) -> None:
        """Runs the opening, and all that one more instruction can make of it."""
        rows, inputs, height = self.rows, opening.inputs, opening.rows
        self.opening = opening
        rows.values[:inputs], rows.lines[inputs:height] = self.scorer.probes.inputs, opening.lines
        rows.costs[:height] = 0
        rows.truths[inputs:height] = self.scorer.is_test[opening.lines[:, OPCODE]]
        self.scorer.interpret(opening.lines, rows.values, np.array([0, len(opening.lines)]))
        usable = ~rows.truths[:height]
        if all(type_.kind == Kind.WORD for type_ in self.scorer.task.inputs):
            # A finished float says nothing about the inputs that a word does not say better.
            floats = [x for x in opening.results if x >= inputs]
            usable[floats] &= self.scorer.rules.slots[rows.lines[floats, OPCODE], 0] == Kind.WORD
        words = np.flatnonzero(usable)
        recent = words[words >= inputs][-max(2, _RECENT - inputs) :]
        self.free = np.concatenate([words[:inputs], recent])
        key = (rows.truths[:height] + 2 * usable).tobytes(), wide
        if key not in self._expansions:
            if len(self._expansions) > 200:
                self._expansions.clear()
            self._expansions[key] = self._expansion(words, wide)
        lines = self._expansions[key]
        rows.lines[height : height + len(lines)] = lines
        self._end = self._derive(height, len(lines))
        self.rows = rows._replace(table=np.full((4 << self._end.bit_length(), 2), -1, np.int32))
        self.near = _enter(self.rows, self._end)
        lines, truths = self.rows.lines[self.near], self.rows.truths[self.near]
        reads = lines[:, FLAGS, None] >> np.arange(3) & 1 == 0
        sources = lines[:, SOURCES : SOURCES + 3]
        single = (sources * reads).max(1) == np.where(reads, sources, height).min(1)
        self.simple = self.near[~truths & (single | (self.near < height))]
        self.forget_endings()

    def _expansion(self, words: np.ndarray, wide: bool) -> np.ndarray:
        recipes, free = self.recipes.wide if wide else self.recipes.narrow, self.free.tolist()
        tuples = [words[:, None], _tuples(free, 2), _tuples(free[-_RECENT:], 3)]
        parts = [filled(*pair) for pair in zip(recipes, tuples, strict=True)]
        for truth in np.flatnonzero(self.rows.truths[: self.opening.rows]):
            parts.append(filled(self.recipes.selections, np.insert(tuples[1], 2, truth, axis=1)))
        lines = np.concatenate(parts)
        lines = lines[np.argsort(self.scorer.costs[lines[:, OPCODE]], kind="stable")]
        lines = lines[: _NEAR - self.opening.rows]
        lines[:, RESULT] = self.opening.rows + np.arange(len(lines))
        return lines

    def by_simplicity(self) -> np.ndarray:
        """The near values: first those with small constants and few operands, else at random."""
        near = self.near[self.near >= self.opening.rows]
        lines = self.rows.lines[near]
        constant = (lines[:, FLAGS, None] >> np.arange(3) & 1).astype(bool)
        sources = lines[:, SOURCES : SOURCES + 3]
        unusual = (constant & (sources + np.uint32(1) > 2) & (sources != 31)).any(1)
        three = self.scorer.rules.slots[lines[:, OPCODE], 3] >= 0
        slow = self.scorer.costs[lines[:, OPCODE]] > 2
        newest = (~constant & (sources == self.opening.rows - 1)).any(1) * bool(
            len(self.opening.lines)
        )
        rng = self.search.rng
        rank = 2 * unusual + 0.3 * slow - newest + rng.random(len(near))
        rank += three * rng.choice([0, 1.5, 1.5])
        return near[np.argsort(rank)]

    def far(self, effort: int, bound: float) -> Iterator[np.ndarray]:
        """Batches of rows two instructions away, about `effort` in all. Each replaces the last."""
        parents = self.by_simplicity()
        parents = parents[self.rows.costs[parents] + self.scorer.costs.min() <= bound]
        first, free, narrow = self._end, self.free.tolist(), self.recipes.narrow
        tuples = [_tuples(free, count, first) for count in range(3)]
        is_crowded = len(parents) * len(tuples[2]) * len(narrow[2]) > effort
        if is_crowded and self.search.rng.random() < 0.75:
            tuples[2] = tuples[2][:0]  # Three operands would crowd out most of the parents.
        pattern = np.concatenate([filled(*pair) for pair in zip(narrow, tuples, strict=True)])
        choice = filled(self.recipes.selections, np.insert(_tuples(free, 2), 2, first, axis=1))
        truths = self.rows.truths[parents]
        words = parents[~truths][: 1 + effort // max(1, len(pattern))]
        for group, lines in (
            (parents[truths][: 1 + effort // 4 // max(1, len(choice))], choice[:_FAR]),
            (words, pattern[:_FAR]),
        ):
            step = _FAR // max(1, len(lines))
            for start in range(0, len(group) * bool(len(lines)), step):
                some = group[start : start + step]
                _grow(self.rows, some, lines, first)
                beyond = np.repeat(self.rows.costs[some], len(lines))
                yield np.arange(first, self._derive(first, len(beyond), beyond))
        # Two simple values may also meet in an instruction that has no constant.
        plain = narrow[1][self.scorer.rules.slots[narrow[1][:, OPCODE], 3] < 0]
        pairs = _tuples(words[: int((effort / 4 / max(1, len(plain))) ** 0.5)].tolist(), 2)
        step = _FAR // max(1, len(plain))
        for start in range(0, len(pairs), step):
            lines = filled(plain, pairs[start : start + step])
            lines[:, RESULT] = first + np.arange(len(lines))
            self.rows.lines[first : first + len(lines)] = lines
            beyond = np.repeat(self.rows.costs[pairs[start : start + step]].sum(1), len(plain))
            yield np.arange(first, self._derive(first, len(lines), beyond))

    def append(self, lines: np.ndarray) -> np.ndarray:
        """Evaluates endings, and returns their rows. There may be room for only some."""
        first = self.spare
        lines = lines[: len(self.rows.lines) - first]
        lines[:, RESULT] = first + np.arange(len(lines))
        self.rows.lines[first : first + len(lines)] = lines
        reads = lines[:, FLAGS, None] >> np.arange(3) & 1 == 0
        sources = np.sort(lines[:, SOURCES : SOURCES + 3] * reads)
        # A value costs nothing more if it is read twice, or if another operand needed it.
        needs = self.rows.lines[sources[:, 2], SOURCES : SOURCES + 3]
        shared = (sources[:, :, None] == needs[:, None]).any(2)
        shared[:, :2] |= sources[:, :2] == sources[:, 1:]
        shared[:, 2] = False
        self.spare = self._derive(first, len(lines), (self.rows.costs[sources] * ~shared).sum(1))
        return np.arange(first, self.spare)

    def add(self, name: str, *operands: int | None) -> int | None:
        """One more line, unless the search may not use it or an operand is missing."""
        opcode, present = self.scorer.opcode(name), [x for x in operands if x is not None]
        if opcode < 0 or len(present) < len(operands):
            return None
        words = line(opcode, Author.SOLVER, *present)
        if not self.scorer.can_write(opcode, words[FLAGS]):
            return None
        return next(iter(self.append(np.array([words], np.uint32)).tolist()), None)

    def keep_only(self, rows: np.ndarray, mark: int) -> list[int]:
        """Frees the endings from `mark` on, but for these rows. Returns where they are now."""
        moving = rows >= mark
        self.spare = mark + int(moving.sum())
        for part in self.rows[:4] * bool(moving.any()):
            part[mark : self.spare] = part[rows[moving]]
        return np.where(moving, mark + np.cumsum(moving) - 1, rows).tolist()

    def forget_endings(self) -> None:
        self.spare = self._end + _FAR

    def draft(self, output: int, row: int) -> Draft:
        """The opening with a row as one more result."""
        whole = self.opening._replace(lines=self.rows.lines[self.opening.inputs :])
        return whole.giving(output, int(row)).trimmed()
