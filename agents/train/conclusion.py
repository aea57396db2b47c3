"""Whether a run's best program is worth taking, and the files that hand it over."""

from typing import Any

import numpy as np

from ...envs import Task
from ...envs.exports import cuda_header, header_body, keeping_header, triton_snippet
from ...envs.speed.race import race
from ...envs.speed.rivals import Outcome, Rivals, measured
from ...envs.tasks.inputs import random_inputs
from ...envs.tasks.types import FloatType
from ...grammar import Body, Program
from ...runtime import LaunchError
from ...runtime.toolchain import ToolError
from ..common.search import Search
from .report import Report

_PLOTTED = 20_000


class Conclusion:
    def __init__(self, search: Search) -> None:
        self._search, self._origin = search, search.task.origin
        self._rivals = Rivals(search.checker.verifier, search.habits)
        self.timing: dict[str, Any] | None = None
        self._final: Outcome | None = None
        if self._origin:  # Compiled now, so that it does not count as searching.
            self._rivals.estimated(1)

    @property
    def outcome(self) -> Outcome | None:
        """Until `settle`, it is an estimate, and only a user's function has one."""
        search = self._search
        if self._final or not self._origin:
            return self._final
        ours = search.best and search.checker.estimate(search.best.program)
        found = self._rivals.estimated(ours.cycles) if ours else None
        if search.obstacle and (not search.best or found and found.keep_yours):
            return Outcome.without_race(search.obstacle)
        return found if search.best else Outcome.without_race("nothing has been verified yet")

    def settle(self) -> None:
        """Races the program as the user would call it: on a GPU by the clock."""
        search, device = self._search, self._search.scorer.device
        if not search.best or not (device.is_gpu or search.task.baseline):
            return
        if self.outcome and self.outcome.keep_yours and not device.is_gpu:
            return
        try:
            body = self._exported(search.best.program)
            if body is None:
                self._final = Outcome.without_race("nvcc makes something else of ours")
            elif device.is_gpu:
                self.timing = race(search.checker.verifier, body, self._rivals.bodies)
                self._final = measured(self.timing, device)
            else:
                self._final = self._rivals.estimated(self._rivals.cycles_of(body))
        except (LaunchError, ToolError) as error:
            self.timing = {"note": f"not timed: {error}"} if device.is_gpu else None

    def _exported(self, program: Program) -> Body | None:
        """None if `best.cuh`, compiled beside the user's function, is not right."""
        checker, origin, task = self._search.checker, self._origin, self._search.task
        if not (origin and origin.unit):
            return checker.as_called(program)
        body = header_body(task, cuda_header(task, program, ""), checker.scorer.device.arch)
        return body if checker.verifier.check(body, prove=False, enforce_bans=False).right else None

    def errors(self) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """For random inputs: the first float among them, the largest error, and its tolerance."""
        search, task = self._search, self._search.task
        floats = [at for at, x in enumerate(task.outputs) if isinstance(x, FloatType)]
        if not (search.best and floats):
            return None
        words = random_inputs(task, np.random.default_rng(0), _PLOTTED)
        results = search.checker.verifier.results(search.checker.body(search.best.program), words)
        along = next((at for at, x in enumerate(task.inputs) if isinstance(x, FloatType)), 0)
        x, expected = task.inputs[along].values(words[along]), task.expected(words)
        wanted, got = (
            np.stack([side[at].reshape(_PLOTTED, -1)[:, 0] for at in floats])
            for side in (
                expected,
                [x.values(y) for x, y in zip(task.outputs, results, strict=True)],
            )
        )
        with np.errstate(invalid="ignore"):
            errors = np.nan_to_num(got - wanted, posinf=0, neginf=0)
            worst = abs(errors).argmax(0), np.arange(_PLOTTED)
            return (
                x.reshape(_PLOTTED, -1)[:, 0],
                errors[worst],
                task.atol + task.rtol * abs(wanted[worst]),
            )


def exports(task: Task, program: Program | None, report: Report) -> dict[str, str]:
    """The files that go back into the user's code. An empty one is not to be kept."""
    texts = {"best.cuh": "", "best_triton.py": ""}
    if program:
        found = task, program, str(report.evidence_details)
        texts = {"best.cuh": cuda_header(*found), "best_triton.py": triton_snippet(*found)}
    if report.keep_yours and task.origin and task.origin.unit:
        texts["best.cuh"] = keeping_header(task, str(report.verdict))
    return texts
