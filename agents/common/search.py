"""What all agents share: the budget, the counts, and the best program so far."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...envs import Outcome
from ...envs.elementwise.checker import CandidateChecker, CheckedProgram
from ...envs.elementwise.closeness import NEAR_MISS
from ...envs.elementwise.probes import LANES
from ...envs.elementwise.scorer import Candidate, Scorer
from ...envs.speed.rivals import Habits
from ...grammar import Program, SassError, lower_body
from ...grammar.code import OPCODE, RESULT
from ...grammar.vocabulary import REGISTERS
from .drafts import Author, Draft, draft_of
from .settings import Settings

_NOISE = 0.02  # A measured cost must fall by this share to count as lower.
_PATIENCE = 20  # On a GPU, how many more programs to time that the table does not think faster.


@dataclass
class Progress:
    """All that a checkpoint keeps, apart from the agent and the best program."""

    seconds: float = 0.0
    episodes: int = 0
    steps: int = 0
    best_closeness: float = 0.0
    seconds_to_solve: float | None = None
    # Rows of seconds, episodes, mean return and best closeness.
    curve: list[list[float]] = field(default_factory=list)
    evaluations: int = 0
    # Each verified program, and the near misses of float tasks: sass, right, error and cycles.
    found: list[dict[str, Any]] = field(default_factory=list)
    random_return: float | None = None  # the mean return of an untrained policy, if it was measured
    restarts: list[float] = field(default_factory=list)  # when the policy began afresh, in seconds


class Kept(NamedTuple):
    """A verified program."""

    checked: CheckedProgram
    estimate: float  # of its cycles
    authors: tuple[str, ...]


class Agent(ABC):
    """A built-in agent. It is made from the `Search`, and compiles what it needs before `run`."""

    @abstractmethod
    def run(self) -> None:
        """Searches for as long as `search.goes_on()`."""

    def state(self) -> dict[str, np.ndarray]:
        """What a checkpoint keeps of it. By default that is nothing, and it starts afresh."""
        return {}

    def restore(self, state: dict[str, np.ndarray]) -> None:  # noqa: B027
        """Takes what `state` gave."""

    def save_policy(self, path: Path) -> None:  # noqa: B027
        """An agent that learns writes what `--policy` takes."""


class Search:
    """A running search. Your own agent needs only `task`, `rng`, `goes_on()` and `score()`."""

    def __init__(self, scorer: Scorer, settings: Settings, progress: Progress) -> None:
        self.scorer, self.settings, self.progress = scorer, settings, progress
        self.task = scorer.task
        # A resumed run must not repeat the draws that it began with.
        self.rng = np.random.default_rng([settings.seed, progress.episodes, progress.evaluations])
        scorer.seed(self.rng)
        self.checker = CandidateChecker(scorer, settings.proof_seconds, self.rng.spawn(1)[0])
        self.best: CheckedProgram | None = None
        self.verified: list[Kept] = []  # since this process began, the best among them
        self.closest: Candidate | None = None  # the best program, or else the nearest miss
        self.authors: tuple[str, ...] = ()  # of each instruction of the best program
        self.estimate: float | None = None  # of its cycles
        self.lifted: Program | None = None  # the user's function in our language
        self.obstacle = ""  # why the search could not start from that
        self.habits = Habits()
        self.opening: Draft | None = None  # what the user gave to start from
        self.reward: Callable[[Outcome], float] | None = None
        self.policy_hash: str | None = None
        self.notes: list[str] = []  # what the user should know about this run
        self.stopped = False
        self.on_report: Callable[[dict[str, float]], None] = lambda _: None
        self.on_best: Callable[[], object] = lambda: None
        self._origin = self._end = 0.0
        self._last_evaluation, self._began = math.inf, (0.0, 0)
        self._tried: set[bytes] = set()
        self._patience = _PATIENCE * scorer.device.is_gpu

    def start(self, seconds: float | None, evaluations: int | None = None) -> None:
        self._origin = time.monotonic() - self.progress.seconds
        self._began = self.progress.seconds, self.progress.evaluations
        self._end = self.progress.seconds + (seconds or math.inf)
        self._last_evaluation = self.progress.evaluations + (evaluations or math.inf)

    @property
    def spent(self) -> float:
        """The share of the budget that is used."""
        (seconds, evaluations), progress = self._began, self.progress
        by_time = (progress.seconds - seconds) / max(self._end - seconds, 1e-9)
        return max(
            by_time, (progress.evaluations - evaluations) / (self._last_evaluation - evaluations)
        )

    def is_open(self) -> bool:
        """Whether there is time to verify what has been scored."""
        self.progress.seconds = time.monotonic() - self._origin
        satisfied = self.settings.first and self.best is not None
        return not (self.stopped or satisfied or self.progress.seconds >= self._end)

    def goes_on(self) -> bool:
        return self.is_open() and self.progress.evaluations < self._last_evaluation

    def spend(self, count: int) -> int:
        """Counts candidates that are about to be scored. Returns how many the budget allows."""
        count = int(min(count, self._last_evaluation - self.progress.evaluations))
        self.progress.evaluations += count
        return count

    @contextmanager
    def unbudgeted(self) -> Iterator[None]:
        """For warming up, which finds nothing and so counts for nothing."""
        before = self.progress.evaluations
        yield
        self.progress.evaluations = before

    def report(self, mean_return: float, **scalars: float) -> None:
        progress = self.progress
        progress.curve.append(
            [progress.seconds, progress.episodes, mean_return, progress.best_closeness]
        )
        self.on_report({"mean_return": mean_return, **scalars})

    def near(self, candidate: Candidate | None, closeness: float) -> None:
        if candidate is not None and closeness > self.progress.best_closeness:
            self.closest, self.progress.best_closeness = candidate, float(closeness)

    def screen(self, codes: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Scores programs as `grammar.mask.sample` gives them, and offers those that pass.

        Every register counts. Returns the share of probes passed, for as many as the budget allows.
        """
        scorer, count = self.scorer, self.spend(len(codes))
        if not count:
            return np.zeros(0)
        codes, lengths, every = codes[:count], lengths[:count], self.settings.score_every_episode
        written = codes[..., RESULT] * (np.arange(codes.shape[1]) < lengths[:, None])
        last = np.where(written < REGISTERS, written, 0).max(1)
        choices = np.empty((count, len(self.task.outputs), 2), np.uint32)
        choices[..., 0] = np.minimum(len(self.task.inputs), last)[:, None]
        choices[..., 1] = last[:, None]
        rows, passed = scorer.screen.run(codes, lengths, choices, scorer.probes)
        share = np.bitwise_count(passed[..., 0]).mean(1) / LANES * (last > 0)
        self.progress.episodes += count
        self.progress.steps += int(lengths.sum())
        for index in {share.argmax(), *np.flatnonzero(last > 0 if every else share == 1)[:256]}:
            candidate = scorer.candidate(codes[index, : lengths[index]], rows[index, :, 0])
            self.near(candidate, NEAR_MISS * float(share[index]))
            if every and self.is_open():
                self.consider(candidate)
            elif share[index] == 1 and scorer.holds(candidate):
                self.offer(candidate)
        return share

    def score(self, programs: Iterable[str | Program]) -> list[float]:
        """Scores SASS programs, keeps the best right one, and returns a number for each.

        That is 1 for a program that passes the screen, up to 0.95 by the share of probes passed for
        one that does not, and 0 for one that is malformed, not allowed, or beyond the budget.
        """
        if isinstance(programs, str):
            raise TypeError("score takes a list of programs; put a single one in a list")
        scores = [self._score(program) if self.spend(1) else 0.0 for program in programs]
        self.progress.episodes += len(scores)
        if scores and self.progress.seconds > 0.1 * len(self.progress.curve):
            self.report(float(np.mean(scores)))
        return scores

    def read(self, program: str | Program) -> Draft:
        """A user's program as a draft. Raises SassError if this search may not use it."""
        scorer = self.scorer
        program = program if isinstance(program, Program) else scorer.language.parse(str(program))
        lower_body(program, len(self.task.inputs), len(self.task.outputs))
        for statement in program.statements:
            if not scorer.rules.enabled[scorer.language.instructions.index(statement.instruction)]:
                name = statement.instruction.name
                raise SassError(f"the task or the architecture rules out {name}", statement.line)
        return draft_of(scorer, program, [Author.USER] * len(program))

    def _score(self, program: str | Program) -> float:
        scorer = self.scorer
        try:
            candidate = self.read(program).trimmed().candidate(scorer)
        except SassError:
            return 0.0
        if candidate is None:
            return 0.0
        share = float(scorer.passed(candidate, scorer.probes).mean())
        self.near(candidate, NEAR_MISS * share)
        if share == 1 and scorer.holds(candidate):
            self.offer(candidate)
        return 1.0 if share == 1 and scorer.holds(candidate) else NEAR_MISS * share

    def submit(self, draft: Draft) -> bool:
        """Whether a trimmed draft is right in the outputs that it has. A whole one is offered."""
        scorer, candidate = self.scorer, draft.candidate(self.scorer)
        if candidate is None or not scorer.rules.enabled[candidate.code[:, OPCODE]].all():
            return False
        if draft.unsolved:
            solved = [x for x in range(len(draft.results)) if x not in draft.unsolved]
            return scorer.holds(candidate, solved)
        if not (scorer.holds(candidate) and scorer.is_grammatical(candidate)):
            return False
        self.offer(candidate, draft.authors)
        return scorer.holds(candidate)

    def cycles(self, candidate: Candidate) -> float:
        return self.scorer.cycles(candidate.code[:, OPCODE].tolist())

    def offer(self, candidate: Candidate, authors: Sequence[str] = ()) -> None:
        """Verifies a candidate that passed the screen, if it may beat the best."""
        if candidate.key in self._tried or not self.is_open():
            return
        if self.best and self.closest and self.cycles(candidate) >= self.cycles(self.closest):
            if not self._patience or self.cycles(candidate) > 1.25 * self.cycles(self.closest):
                return
            self._patience -= 1
        self._tried.add(candidate.key)
        self.consider(candidate, authors)

    def consider(self, candidate: Candidate, authors: Sequence[str] = ()) -> None:
        self.keep(self.checker(candidate), self.cycles(candidate), authors, candidate)

    def keep(
        self,
        checked: CheckedProgram,
        estimate: float,
        authors: Sequence[str],
        candidate: Candidate | None = None,
    ) -> None:
        """Makes a program the best if it is right and faster. A lifted one has no candidate."""
        best, program = self.best, checked.program
        if checked.cost is None or checked.verdict.evidence is None:
            return
        measured = checked.cost if self.scorer.device.is_gpu else None
        self.note(program, checked.verdict.evidence.max_error, estimate, True, measured)
        checked = replace(checked, cost=measured or estimate)
        assert checked.cost is not None
        authors = tuple(authors) or (self.settings.agent,) * len(program)
        self.verified.append(Kept(checked, estimate, authors))
        if best is not None and best.cost is not None:
            noise = _NOISE * best.cost * self.scorer.device.is_gpu
            shorter = len(program) < len(best.program) and checked.cost <= best.cost + noise
            if not (shorter or checked.cost < best.cost - noise):
                return
        self.best, self.closest, self.progress.best_closeness = checked, candidate, 1.0
        self.authors, self.estimate = authors, estimate
        if self.progress.seconds_to_solve is None:
            self.progress.seconds_to_solve = time.monotonic() - self._origin
        self.on_best()

    def prefer(self, kept: Kept) -> None:
        """After the search, makes a program the best although it may not be the fastest."""
        self.best, self.estimate, self.authors = kept
        evidence, on_gpu = self.best.verdict.evidence, self.scorer.device.is_gpu
        assert evidence
        measured = self.best.cost if on_gpu else None
        self.note(self.best.program, evidence.max_error, self.estimate, True, measured)

    def note(
        self,
        program: Program,
        error: float,
        estimate: float,
        right: bool = False,
        measured: float | None = None,
    ) -> None:
        """Keeps a program for the report. A wrong one must be cheaper or more exact than all."""
        found = self.progress.found
        entry = {"sass": str(program), "right": right, "error": error}
        entry |= {"estimated_cycles": estimate, "measured_cycles": measured}
        found[:] = [x for x in found if x["sass"] != entry["sass"]] + [entry]
        misses = [(x["estimated_cycles"], x["error"]) for x in found]
        found[:] = [
            x
            for x, own in zip(found, misses, strict=True)
            if x["right"] or not any(y != own and y[0] <= own[0] and y[1] <= own[1] for y in misses)
        ]
