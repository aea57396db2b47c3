"""The program under work, and the way from it to the search's verified best."""

import math

from ...envs.checking.verdict import Verdict
from ...envs.elementwise.scorer import Scorer
from ...envs.speed.costs import INTEGER
from ...grammar.code import OPCODE
from ..common.drafts import Draft
from ..common.search import Search
from .samples import Samples

_BATCH = 6  # changes that are verified together
_GAIN = 0.01  # of the best's cycles, that a program must save to be worth verifying
_DETOUR = 1.1  # The table's estimate may rise by this much where the machine code's falls.


class Climb:
    """A change must hold on the samples, and make the machine code no slower."""

    def __init__(self, search: Search, scorer: Scorer) -> None:
        self.search, self.scorer, self.samples = search, scorer, Samples(scorer, search.rng)
        task = scorer.task
        # The race adds this work, as any caller adds some.
        self.model = scorer.model.within(INTEGER.times(len(task.inputs) + len(task.outputs) // 2))
        self.best: Draft | None = None
        self.banned: set[bytes] = set()  # the marks of changes that could not be proved
        self._trail: list[tuple[Draft, bytes]] = []  # the unverified steps from the best
        self._seen: set[bytes] = set()

    @property
    def draft(self) -> Draft:
        draft = self._trail[-1][0] if self._trail else self.best
        assert draft is not None
        return draft

    def cost(self, draft: Draft) -> float:
        return self.model.cycles(draft.lines[:, OPCODE].tolist())

    def cycles(self, draft: Draft) -> float:
        """From its machine code, where ptxas is installed."""
        found = self.search.checker.estimate(draft.program(self.scorer)[0])
        return found.cycles if found else self.cost(draft)

    def dropped(self, draft: Draft) -> int:
        """The float comparisons that ptxas leaves out.

        It takes `-1 < |x|` to be true, also for NaN. So a program that needs such a test is right
        as PTX, fast, and wrong on a GPU.
        """
        program = draft.program(self.scorer)[0]
        comparing = "FSETP", "FMIN", "FMAX"
        tests = {x for x in program.statements if x.instruction.name.startswith(comparing)}
        found = self.search.checker.estimate(program)
        return max(0, len(tests) - round(found.float_tests)) if found else 0

    def step(self, draft: Draft, mark: bytes = b"", sideways: bool = False) -> bool:
        """Moves to a new draft if it holds and is cheaper, or with `sideways` no dearer."""
        now, key = self.draft, draft.key
        if key in self._seen or mark in self.banned or self.cost(draft) > _DETOUR * self.cost(now):
            return False
        if not self.search.spend(1) or not self.samples.hold(draft):
            return False
        self._seen.add(key)
        if self.dropped(draft) > self.dropped(now):
            return False
        change = self.cycles(draft) / self.cycles(now) - 1
        if change > -_GAIN and (change > 0 or self.cost(draft) > self.cost(now) - 1e-3 + sideways):
            return False
        self.take(draft, mark)
        return True

    def take(self, draft: Draft, mark: bytes = b"") -> None:
        self._seen.add(draft.key)
        self._trail.append((draft, mark))
        if len(self._trail) % _BATCH == 0:
            self.settle()

    def settle(self) -> None:
        """Verifies the draft if it is a gain. If it fails, an earlier step takes its place."""
        while self._trail and self.best and not self.search.stopped:
            shorter = len(self.draft.lines) < len(self.best.lines)
            if self.cycles(self.draft) > (1 - _GAIN * (not shorter)) * self.cycles(self.best):
                return
            trail, verdict = self._trail, self.verify(self.draft)
            if self.best is trail[-1][0]:
                return
            if verdict.counterexample:
                self._trail = [step for step in trail[:-1] if self.samples.hold(step[0])]
            else:  # Half as many changes may be easier to prove.
                self.banned.update([trail[0][1] or b"?"] * (len(trail) == 1))
                self._trail = trail[: len(trail) // 2]
            if not self.search.is_open() and not verdict.counterexample:
                return

    def verify(self, draft: Draft) -> Verdict:
        """Goes on from a draft if it is right, with evidence no weaker than the best has."""
        search, (program, authors) = self.search, draft.program(self.scorer)
        checked = search.checker.of_program(program, self.cycles(draft))
        verdict, before = checked.verdict, search.best and search.best.verdict.evidence
        needs_proof = before.level != "tested" if before else bool(search.obstacle)
        if verdict.counterexample:
            self.samples.add(verdict.counterexample.words)
        if verdict.evidence:
            if verdict.evidence.level != "tested" or search.task.is_tolerant or not needs_proof:
                self.start(draft)
                search.keep(checked, self.cycles(draft), authors)
        return verdict

    def start(self, draft: Draft) -> None:
        """Goes on from a draft that is verified."""
        self.best, self._trail = draft, []

    def restart(self, draft: Draft) -> None:
        """Goes on from another draft that holds on the samples."""
        self.settle()
        self._trail, self._seen = [(draft, draft.key)], set()

    @property
    def bound(self) -> float:
        return self.cycles(self.best) if self.best else math.inf
