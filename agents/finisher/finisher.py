"""Tries the endings of an opening, for one output at a time."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from ...envs.elementwise.closeness import NEAR_MISS, relate
from ...envs.tasks.types import FloatType
from ...grammar.code import WIDTH
from ..common.drafts import Constant, Draft
from ..common.search import Search
from .endings import ALL, CONSTANT, NAMES, Quest, compare, propose_endings
from .goals import Goal, float_goals, halves, word_goals
from .pool import Pool

_PROPOSALS, _PARTS = 512, 48
_CHECKED = 6  # endings that may fail on held-out inputs before the probes count as too weak
_RETRIES = 3
_PIECES = 6  # values that a goal's bits may be gathered from


class Finisher:
    def __init__(self, search: Search, pool: Pool | None = None) -> None:
        self.search, self.scorer, self.pool = search, search.scorer, pool or Pool(search)
        self._opcodes = np.array([self.scorer.opcode(name) for name in NAMES])
        self._goals: dict[int, tuple[bytes, list[Goal], tuple[str, list[list[Goal]]] | None]] = {}
        outputs = range(len(self.scorer.task.outputs))
        self._samples = [self.scorer.wanted(self.scorer.held_out, output) for output in outputs]
        self._misled = False

    def warm_up(self) -> None:
        """Has Numba compile everything now, so that it does not count as searching."""
        with self.search.unbudgeted():
            self.pool.open(Draft.empty(self.scorer), wide=False)
            self._reaching(self._quest(self.scorer.probes.targets[0]), self.pool.near, math.inf)
            next(self.pool.far(1, math.inf), None)
            self.nearest(0)

    def finish(
        self, opening: Draft, output: int, effort: int = 0, bound: float = math.inf
    ) -> Draft | None:
        """The cheapest ending found that gives the output, if the whole costs at most `bound`.

        It tries endings of two instructions, and `effort` times as many of three or four. Without
        effort it also keeps to the commonest constants in the first of them.
        """
        for _ in range(_RETRIES):
            self._misled, best = False, None
            self.pool.open(opening, wide=effort > 0)
            # The pool adds costs up, and two units can work at once.
            for rows in self._endings(output, effort, 2 * bound):
                best = self._best(rows, output, bound)
                if self._misled or best is not None or not self.search.goes_on():
                    break
            if best is not None or not self._misled:
                return best
        return None

    def nearest(self, output: int) -> tuple[Draft, float]:
        """The closest that the last opening came to an output, within one instruction."""
        rows, probes = self.pool.rows, self.scorer.probes
        near = self.pool.near[~rows.truths[self.pool.near]]
        target, windows = probes.targets[output], probes.windows[output]
        lanes, bits = np.bitwise_count(self._compare(near, target)).astype(int)
        own = near[near < self.pool.opening.rows].tolist()
        scores = {
            row: relate(rows.values[row], target, windows, self.scorer.floating[output])[0]
            for row in (*own, *near[[lanes.argmax(), bits.argmax()]].tolist())
        }
        row = max(scores, key=scores.__getitem__)
        return self.pool.draft(output, row), min(scores[row], NEAR_MISS)

    def replacements(self, row_values: np.ndarray) -> list[int]:
        """Rows of the pool, one or two instructions from its opening, that have these values."""
        return self._reaching(self._quest(row_values), self.pool.near, math.inf)

    def _best(self, rows: list[int], output: int, bound: float) -> Draft | None:
        costs = self.pool.rows.costs
        drafts = [self.pool.draft(output, x) for x in sorted(rows, key=costs.__getitem__)[:24]]
        drafts = [x for x in drafts if x.cost(self.scorer) <= bound]
        drafts.sort(key=lambda x: (x.cost(self.scorer), len(x.lines)))
        before = self.scorer.probes.inputs.tobytes()
        found = next((x for x in drafts[:_CHECKED] if self.search.submit(x)), None)
        self._misled = before != self.scorer.probes.inputs.tobytes()
        return found

    def _endings(self, output: int, effort: int, bound: float) -> Iterator[list[int]]:
        pool, (goals, packed) = self.pool, self._goals_of(output)
        direct = self._quest(goals[0].values)
        rows = self._reaching(direct, pool.near, bound)
        chosen = goals[1:]
        if not effort and chosen:
            chosen = [chosen[int(len(chosen) * self.search.rng.random() ** 3)]]
        for thorough, some in ((False, chosen), (True, chosen[: 2 * bool(effort)])):
            for goal in some:
                cheapest = min(pool.rows.costs[rows].tolist(), default=bound)
                rows += self._through(goal, cheapest, thorough)
        if effort and not rows:
            rows = self._quotients(direct.goal)
        if effort and packed:
            parts = [
                [x for goal in half for x in self._through(goal, bound, False)]
                for half in packed[1]
            ]
            cheapest = (min(x, key=pool.rows.costs.__getitem__, default=None) for x in parts)
            rows += filter(None, [pool.add(packed[0], *cheapest)])
        yield rows + self._gathered(direct.goal)
        for far in pool.far(effort, bound) if effort else ():
            pool.forget_endings()
            yield self._reaching(direct, far, bound)

    def _goals_of(self, output: int) -> tuple[list[Goal], tuple[str, list[list[Goal]]] | None]:
        probes, type_ = self.scorer.probes, self.scorer.task.outputs[output]
        key = probes.inputs.tobytes()
        if self._goals.get(output, (b"",))[0] != key:
            known = self.scorer.wanted(probes, output), self._samples[output]
            floating = isinstance(type_, FloatType)
            more = float_goals(type_, *known) if floating else word_goals(type_, *known)
            packed = halves(type_, *known) if floating and type_.shape else None
            self._goals[output] = key, [Goal(probes.targets[output].copy()), *more], packed
        return self._goals[output][1:]

    def _through(self, goal: Goal, bound: float, thorough: bool) -> list[int]:
        """A row that holds the target, by way of a goal."""
        if any(self.scorer.opcode(step[0]) < 0 for step in goal.steps):
            return []
        if thorough:
            quest, near = self._quest(goal.values), self.pool.near
        else:
            quest, near = self._bare_quest(goal.values), self.pool.simple
        rows = self._reaching(quest, near, bound - len(goal.steps) - 1, keep=1)
        row = next(iter(rows or self._gathered(goal.values)), None)
        for name, *constants in goal.steps:
            row = self.pool.add(name, row, *constants)
        return [] if row is None else [row]

    def _compare(self, rows: np.ndarray, goal: np.ndarray) -> np.ndarray:
        masks = np.empty((2, len(rows)), np.uint32)
        compare(self.pool.rows.values, rows, goal, masks)
        return masks

    def _quest(self, goal: np.ndarray) -> Quest:
        pool = self.pool
        near = pool.near[~pool.rows.truths[pool.near]]
        masks = self._compare(near, goal)[0]
        counts = np.bitwise_count(masks).astype(int)
        own = near < pool.opening.rows
        some = np.flatnonzero(~own & (counts >= 8))
        some = some[np.unique(masks[some], return_index=True)[1]]
        some = np.sort(some[np.argsort(-counts[some], kind="stable")[:_PARTS]])
        constants: dict[int, int] = {}
        for lane, value in enumerate(goal.tolist()):
            constants[CONSTANT + value] = constants.get(CONSTANT + value, 0) | 1 << lane
        matching = own & (counts > 0)
        parts = [
            *zip(near[matching].tolist(), masks[matching].tolist(), strict=True),
            *(pair for pair in constants.items() if pair[1].bit_count() > 1),
            *zip(near[some].tolist(), masks[some].tolist(), strict=True),
        ]
        array = np.array(parts, np.int64).reshape(-1, 2)
        return self._bare_quest(goal)._replace(free=pool.free, parts=array)

    def _bare_quest(self, goal: np.ndarray) -> Quest:
        """For endings that read one value and constants."""
        found, count = np.zeros((_PROPOSALS, WIDTH), np.uint32), np.zeros(1, np.int64)
        return Quest(goal, count[:0], np.zeros((0, 2), np.int64), self._opcodes, found, count)

    def _reaching(self, quest: Quest, rows: np.ndarray, bound: float, keep: int = 64) -> list[int]:
        """The cheapest rows that hold the goal: some of these, or one instruction beyond them."""
        pool, quest.tally[0] = self.pool, 0
        propose_endings(pool.rows, quest, rows, bound)
        proposed = quest.found[: quest.tally[0]]
        if self.scorer.grammar is not None:
            proposed = proposed[[self.scorer.can_write(x[0], x[3]) for x in proposed.tolist()]]
        mark = pool.spare
        if len(proposed):
            rows = np.concatenate([rows, pool.append(proposed)])
        rows = rows[self._compare(rows, quest.goal)[0] == ALL]
        rows = rows[~pool.rows.truths[rows] & (rows >= pool.opening.inputs)]
        return pool.keep_only(rows[np.argsort(pool.rows.costs[rows], kind="stable")[:keep]], mark)

    def _gathered(self, goal: np.ndarray) -> list[int]:
        """Merges the goal's bits from the values that have them, and then sets and flips some."""
        pool = self.pool
        near = pool.simple
        varying = missing = np.bitwise_or.reduce(goal ^ goal[0])
        columns = self._compare(near, goal)[1]
        if not varying or varying & ~np.bitwise_or.reduce(columns):
            return []
        row = None
        for piece in itertools.count():
            if piece == _PIECES or piece and row is None:
                return []
            best = np.argmax(np.bitwise_count(columns & missing) - pool.rows.costs[near] / 100)
            mask, part = Constant(columns[best] & missing), int(near[best])
            row = pool.add("LOP3.LUT", part, row, mask, Constant(0xE4)) if piece else part
            missing = missing & ~columns[best]
            if not missing:
                break
        if row is not None and (pool.rows.values[row] != goal).any():
            flips = Constant(pool.rows.values[row, 0] & varying ^ goal[0])
            row = pool.add("LOP3.LUT", row, Constant(varying), flips, Constant(0x6A))
        return [] if row is None else [row]

    def _quotients(self, goal: np.ndarray) -> list[int]:
        """A quotient by a constant is the top of a product with its reciprocal."""
        pool, lane, rows = self.pool, int(goal.argmax()), []
        for row in pool.free.tolist() * bool(goal[lane]):
            divisor = int(pool.rows.values[row, lane]) // int(goal[lane])
            if divisor > 2 and (pool.rows.values[row] // np.uint32(divisor) == goal).all():
                for shift in (0, (divisor - 1).bit_length() - 1):
                    top = pool.add("IMUL.HI.U32", row, Constant(-(-(1 << 32 + shift) // divisor)))
                    rows.append(pool.add("SHR.U32", top, Constant(shift)) if shift else top)
        return [row for row in rows if row is not None]
