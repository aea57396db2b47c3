"""Whether a run's best program is worth taking, and the files that hand it over."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from ...envs import Evidence, Task
from ...envs.exports import about_guard, cuda_header, header_body, keeping_header, triton_snippet
from ...envs.speed.estimates import estimate, guarded_cycles
from ...envs.speed.race import race
from ...envs.speed.rivals import Outcome, Rivals, measured
from ...envs.tasks.guards import guarded, inline_original, range_test
from ...envs.tasks.inputs import random_inputs
from ...envs.tasks.signatures import narrowed
from ...envs.tasks.types import FloatType
from ...grammar import Body, Program
from ...runtime import LaunchError
from ...runtime.toolchain import ToolError
from ..common.search import Kept, Search
from .report import Report
from .unguarded import UnguardedSearch, can_run_everywhere

_PLOTTED = 20_000
# A program without a guard may be this much slower: it also keeps its code small.
_PREFERENCE = 1.05
_GUARD_CYCLES = 4  # of one comparison and a branch, where there is no ptxas to ask


class Conclusion:
    def __init__(self, search: Search) -> None:
        self._search, self._origin = search, search.task.origin
        self._rivals = Rivals(search.checker.verifier, search.habits)
        self._arch = search.scorer.device.arch
        self.timing: dict[str, Any] | None = None
        self._final: Outcome | None = None
        self._has_range = bool(range_test(search.task))
        self._everywhere: Evidence | None = None  # that the best is right outside the range too
        self._unguarded = UnguardedSearch(search)
        self._guarded_cycles = functools.cache(self._estimate_with_guard)
        if self._origin:  # Compiled now, so that it does not count as searching.
            self._rivals.estimated(1)

    @property
    def guards(self) -> bool:
        """Until `settle` finds that the best program needs no guard, the exports have one."""
        return self._has_range and self._search.settings.guard and not self._everywhere

    @property
    def outside_range(self) -> str | None:
        """What the exports do there."""
        if not (self._has_range and self._search.best):
            return None
        if self._everywhere:
            evidence = replace(self._everywhere, not_proved="")
            return f"no guard is needed, as the program is right for every input ({evidence})"
        if not self.guards:
            return "there is no guard, so nothing is promised outside the range"
        task = self._search.task
        about = about_guard(task, self._arch)
        if task.origin and task.origin.unit and not inline_original(task, self._arch):
            return f"best.cuh calls the original outside the range; in best_triton.py, {about}"
        return about

    @property
    def outcome(self) -> Outcome | None:
        """Until `settle`, it is an estimate, and only a user's function has one."""
        search = self._search
        if self._final or not self._origin:
            return self._final
        found = None
        if search.best and (ours := search.checker.estimate(search.best.program)):
            cycles = self._guarded_cycles(search.best.program) if self.guards else ours.cycles
            found = self._marked(self._rivals.estimated(cycles))
        if search.obstacle and (not search.best or found and found.keep_yours):
            return Outcome.without_race(search.obstacle)
        return found if search.best else Outcome.without_race("nothing has been verified yet")

    def _marked(self, outcome: Outcome | None) -> Outcome | None:
        return outcome.with_guard() if outcome and self.guards else outcome

    def _as_called(self, program: Program) -> Body:
        """As the exports have it, but with the original's PTX in place of a call in C++."""
        body = self._search.checker.body(program)
        body = guarded(self._search.task, body, self._arch) if self.guards else body
        return narrowed(body, self._origin.signature) if self._origin else body

    def _estimate_with_guard(self, program: Program, whole: Body | None = None) -> float:
        bare, whole = self._search.checker.as_called(program), whole or self._as_called(program)
        return guarded_cycles(self._search.task, bare, whole, self._arch)

    def _avoid_guard(self, best: Program) -> None:
        """Takes the fastest program that needs no guard, unless the best is faster with one."""
        search = self._search

        def cycles(kept: Kept) -> float:
            found = search.checker.estimate(kept.checked.program)
            return found.cycles if found else kept.estimate

        if search.checker.estimate(best):
            bound = _PREFERENCE * self._guarded_cycles(best)
        else:
            bound = (search.estimate or 0) + _GUARD_CYCLES

        def is_worth_trying(kept: Kept) -> bool:
            if kept.checked.program == best:
                return True
            # One that is no gain over the user's own code must not displace the best.
            outcome = self._rivals.estimated(cycles(kept))
            return cycles(kept) <= bound and not (outcome and outcome.keep_yours)

        ranked = sorted(search.verified, key=lambda x: (cycles(x), x.checked.program != best))
        if found := self._unguarded.first([x for x in ranked if is_worth_trying(x)]):
            search.prefer(found[0])
            self._everywhere = found[1]

    def settle(self) -> None:
        """Races the program as the user would call it: on a GPU by the clock."""
        search, device = self._search, self._search.scorer.device
        if search.best and self.guards and can_run_everywhere(search.task):
            self._avoid_guard(search.best.program)
        if not search.best or not (device.is_gpu or search.task.baseline):
            return
        if self.outcome and self.outcome.keep_yours and not device.is_gpu:
            return
        program = search.best.program
        try:
            body = self._exported(program)
            if body is None:
                self._final = Outcome.without_race("nvcc makes something else of ours")
            elif device.is_gpu:
                self.timing = race(search.checker.verifier, body, self._rivals.bodies)
                self._final = self._marked(measured(self.timing, device))
            elif self.guards:
                cycles = self._estimate_with_guard(program, body)
                self._final = self._marked(self._rivals.estimated(cycles))
            else:
                self._final = self._rivals.estimated(estimate(body, self._arch).cycles)
        except (LaunchError, ToolError) as error:
            self.timing = {"note": f"not timed: {error}"} if device.is_gpu else None

    def _exported(self, program: Program) -> Body | None:
        """None if `best.cuh`, compiled beside the user's function, is not right."""
        task, verifier = self._search.task, self._search.checker.verifier
        if not (self._origin and self._origin.unit):
            return self._as_called(program)
        body = header_body(task, cuda_header(task, program, "", self.guards), self._arch)
        verifiers = [verifier, self._unguarded.verifier] if self._everywhere else [verifier]
        verdicts = (x.check(body, prove=False, enforce_bans=False) for x in verifiers)
        return body if all(verdict.right for verdict in verdicts) else None

    def errors(self) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """For random inputs: the first float among them, the largest error, and its tolerance."""
        search, task = self._search, self._search.task
        floats = [at for at, x in enumerate(task.outputs) if isinstance(x, FloatType)]
        if not (search.best and floats):
            return None
        words = random_inputs(task, np.random.default_rng(0), _PLOTTED)
        results = search.checker.verifier.results(search.checker.body(search.best.program), words)
        along = next((at for at, x in enumerate(task.inputs) if isinstance(x, FloatType)), 0)

        def firsts(values: np.ndarray) -> np.ndarray:
            return values.reshape(_PLOTTED, -1)[:, 0]

        x, expected = task.inputs[along].values(words[along]), task.expected(words)
        wanted = np.stack([firsts(expected[at]) for at in floats])
        got = np.stack([firsts(task.outputs[at].values(results[at])) for at in floats])
        with np.errstate(invalid="ignore"):
            errors = np.nan_to_num(got - wanted, posinf=0, neginf=0)
            worst = abs(errors).argmax(0), np.arange(_PLOTTED)
            return firsts(x), errors[worst], task.atol + task.rtol * abs(wanted[worst])


def exports(task: Task, program: Program | None, report: Report) -> dict[str, str]:
    """The files that go back into the user's code. An empty one is not to be kept."""
    texts = {"best.cuh": "", "best_triton.py": ""}
    if program:
        # A guarded export says itself what its guard does.
        evidence = report.evidence_in_range if report.guarded else report.evidence_text
        found = task, program, evidence, report.guarded, report.hardware["arch"]
        texts = {"best.cuh": cuda_header(*found), "best_triton.py": triton_snippet(*found)}
    if report.keep_yours and task.origin and task.origin.unit:
        texts["best.cuh"] = keeping_header(task, str(report.verdict))
    return texts
