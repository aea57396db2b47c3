"""Many episodes of `Synthesis-v1` at once. The single environment is a batch of one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...grammar import Program, mask
from ...grammar.code import BLANK, RESULT, ROWS, decode
from ...grammar.mask import ENDED, LENGTH
from ...grammar.vocabulary import REGISTERS
from ...runtime import DeviceArray
from .closeness import NEAR_MISS, relate_all
from .probes import LANES
from .scorer import Candidate, Scorer


@dataclass(frozen=True)
class Outcome:
    """How an episode ended. `cost` is in cycles a warp: measured on a GPU, or else the table's."""

    program: Program
    closeness: float
    right: bool
    cost: float


def default_reward(closeness: float, right: bool, cost: float) -> float:
    """Below 1 for a wrong program. Between 2 and 3 for a right one, and more the faster it is."""
    return 2 + 8 / (8 + cost) if right else closeness


class Step(NamedTuple):
    rewards: np.ndarray
    finished: np.ndarray
    wrote: np.ndarray  # the episodes that completed a statement
    right: dict[int, Candidate]


class SynthesisBatch:
    """Episodes that step together. One that has finished stays so until `restart`.

    `reward` replaces the default, and is paid at the end. `judge` is asked about every finished
    program, and returns its measured cost, or None if it is wrong.
    """

    def __init__(
        self,
        scorer: Scorer,
        count: int,
        reward: Callable[[Outcome], float] | None = None,
        judge: Callable[[Candidate], float | None] | None = None,
    ) -> None:
        self.scorer, self.count, self._reward, self._judge = scorer, count, reward, judge
        self.inputs, outputs = len(scorer.task.inputs), len(scorer.task.outputs)
        self.cursors, self.codes = mask.blank(scorer.rules, count)
        self.values = np.zeros((count, ROWS, LANES), np.uint32)
        self.targets = np.zeros((count, outputs, LANES), np.uint32)
        self._windows = np.zeros((count, outputs, 4, LANES), np.uint32)
        # For each output and register: closeness, share of probes passed, agreement in shape.
        self.relations = np.zeros((count, outputs, REGISTERS, 3), np.float32)
        self.used = np.zeros((count, ROWS), bool)
        self.closeness, self._paid = np.zeros(count), np.zeros(count)
        self.results = np.zeros((count, outputs), np.int64)  # of the closest program so far
        self._lengths = np.zeros(count, np.int64)  # of that program
        self._over = np.zeros(count, bool)
        progress = self.closeness, self._paid, self.results, self._lengths, self._over
        self._scores = self.relations, self.used, *progress
        episodes = self.cursors, self.codes, self.values, self.targets, self._windows
        self._state = *episodes, *self._scores
        self.restart()

    @cached_property
    def _files(self) -> DeviceArray:
        device = self.scorer.device
        return device.to_device(self.values) if device.is_gpu else device.share(self.values)

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own register files."""
        return {name: value for name, value in vars(self).items() if name != "_files"}

    def restart(self, which: np.ndarray | slice = slice(None)) -> None:
        """Starts empty programs, on the scorer's present probes."""
        probes = self.scorer.probes
        self.cursors[which], self.codes[which] = self.scorer.rules.start, BLANK
        self.values[which, : self.inputs] = probes.inputs
        self.targets[which], self._windows[which] = probes.targets, probes.windows
        for state in self._scores:
            state[which] = 0
        self._stale = self.scorer.device.is_gpu

    def begin_with(self, index: int, opening: Program) -> bool:
        """Restarts an episode with statements already written. Returns whether it can go on."""
        self.restart(slice(index, index + 1))
        cursor, scorer = self.cursors[index], self.scorer
        for statement in opening.statements:
            if not mask.rewrite(scorer.rules, cursor, self.codes[index], scorer.words, statement):
                return False
            self._execute(np.array([index]))
        self._paid[index] = 0 if self._reward else self.closeness[index]
        return not cursor[ENDED] and cursor[LENGTH] < scorer.rules.max_length

    def copy_from(self, other: "SynthesisBatch", theirs: np.ndarray, ours: np.ndarray) -> None:
        """Continues some of another batch's episodes in place of some of these."""
        for target, source in zip(self._state, other._state, strict=True):
            target[ours] = source[theirs]
        self._stale = self.scorer.device.is_gpu

    def action_masks(self) -> np.ndarray:
        masks = np.empty((self.count, len(self.scorer.words)), bool)
        mask.fill_masks(self.scorer.rules, self.cursors, self.codes, masks)
        return masks

    def step(self, actions: np.ndarray) -> Step:
        """A token that the mask forbids ends its episode, as END does."""
        wrote = np.empty(self.count, bool)
        mask.advance_all(
            self.scorer.rules, self.cursors, self.codes, np.asarray(actions, np.int64), wrote
        )
        owners = np.flatnonzero(wrote)
        right = self._execute(owners) if len(owners) else {}
        finished = self.cursors[:, ENDED] != 0
        total = self._paid.copy() if self._reward else self.closeness.copy()
        ending = np.flatnonzero(finished & ~self._over).tolist()
        for index in ending if self._judge or self._reward else list(right):
            candidate = right.get(index) or self.candidate(index)
            cost = candidate.cost if index in right else None
            if self._judge and len(candidate.code):
                cost = self._judge(candidate)
            if cost is None:
                right.pop(index, None)
                self.closeness[index] = min(self.closeness[index], NEAR_MISS)
            else:
                right[index], self.closeness[index] = candidate, 1
            closeness = float(self.closeness[index])
            scores = closeness, cost is not None, candidate.cost if cost is None else cost
            if self._reward:
                total[index] = self._reward(Outcome(self.scorer.program(candidate), *scores))
            else:
                total[index] = default_reward(*scores)
        total[self._over] = self._paid[self._over]
        rewards = total - self._paid
        self._paid[:], self._over[:] = total, finished
        return Step(rewards, finished, owners, right)

    def _execute(self, owners: np.ndarray) -> dict[int, Candidate]:
        """Runs the new statements, and returns the programs that are now right."""
        if self._stale:
            self._files.write(self.values)
            self._stale = False
        statements = self.codes[owners, self.cursors[owners, LENGTH] - 1]
        written = self.scorer.screen.extend(statements, owners, self._files)
        self.values[owners, statements[:, RESULT]] = written
        state = (self.targets, self._windows, self.scorer.floating, self.relations, self.used)
        relate_all(owners, statements, written, *state)
        scores = self.relations[owners, :, :, 0]
        rows, closeness, right = scores.argmax(2), scores.max(2).mean(1), {}
        for place in np.flatnonzero(closeness == 1):
            index = int(owners[place])
            candidate = self.scorer.candidate(
                self.codes[index, : self.cursors[index, LENGTH]], rows[place]
            )
            if self.scorer.holds(candidate):
                right[index], self.cursors[index, ENDED] = candidate, 1
            else:
                self.relations[index, :, :, 0] = self.relations[index, :, :, 0].clip(max=NEAR_MISS)
                closeness[place] = NEAR_MISS
        better = closeness > self.closeness[owners]
        improved = owners[better]
        self.closeness[improved], self.results[improved] = closeness[better], rows[better]
        self._lengths[improved] = self.cursors[improved, LENGTH]
        return right

    def candidate(self, index: int) -> Candidate:
        """The closest program that an episode has held."""
        return self.scorer.candidate(self.codes[index, : self._lengths[index]], self.results[index])

    def program(self, index: int) -> Program:
        """All that an episode has written, with the registers that have come closest."""
        results = self.results[index].tolist() if self._lengths[index] else []
        code = self.codes[index, : self.cursors[index, LENGTH]]
        return decode(code, results, self.scorer.language.instructions)
