"""Whether a run's best program is worth taking, and the files that hand it over."""

from pathlib import Path
from typing import Any

import numpy as np

from ...envs import Task
from ...envs.baseline import race
from ...envs.exports import cuda_header, header_body, keeping_header, triton_snippet
from ...envs.inputs import random_inputs
from ...envs.rivals import Outcome, Rivals, measured
from ...envs.types import FloatType
from ...files import write_text
from ...grammar import Body, Program
from ...runtime import LaunchError
from ...runtime.toolchain import ToolError
from ..search import Search
from .report import Report

_PLOTTED = 20_000


class Conclusion:
    def __init__(self, search: Search) -> None:
        self._search, self._origin = search, search.task.origin
        self._rivals = Rivals(search.judge.verifier, search.habits)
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
        ours = search.best and search.judge.estimate(search.best.program)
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
                self.timing = race(search.judge.verifier, body, self._rivals.bodies)
                self._final = measured(self.timing, device)
            else:
                self._final = self._rivals.estimated(self._rivals.cycles_of(body))
        except (LaunchError, ToolError) as error:
            self.timing = {"note": f"not timed: {error}"} if device.is_gpu else None

    def _exported(self, program: Program) -> Body | None:
        """None if `best.cuh`, compiled beside the user's function, is not right."""
        judge, origin, task = self._search.judge, self._origin, self._search.task
        if not (origin and origin.unit):
            return judge.as_called(program)
        body = header_body(task, cuda_header(task, program, ""), judge.scorer.device.arch)
        return body if judge.verifier.check(body, prove=False, enforce_bans=False).right else None

    def errors(self) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """For random inputs: the first float among them, the largest error, and its tolerance."""
        search, task = self._search, self._search.task
        floats = [at for at, x in enumerate(task.outputs) if isinstance(x, FloatType)]
        if not (search.best and floats):
            return None
        words = random_inputs(task, np.random.default_rng(0), _PLOTTED)
        results = search.judge.verifier.results(search.judge.body(search.best.program), words)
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


def hand_over(folder: Path, task: Task, program: Program | None, report: Report) -> None:
    """Writes the `best` files, and takes away any that the report no longer stands behind."""
    texts = dict.fromkeys(("best.sass", "best.ptx", "best.cuh", "best_triton.py"), "")
    if program and report.sass and report.ptx:
        found = task, program, str(report.evidence_details)
        texts = {"best.sass": report.sass, "best.ptx": report.ptx, "best.cuh": cuda_header(*found)}
        texts["best_triton.py"] = triton_snippet(*found)
    if report.keep_yours and task.origin and task.origin.unit:
        texts["best.cuh"] = keeping_header(task, str(report.verdict))
    for name, text in texts.items():
        if text:
            write_text(folder / name, text)
        else:
            (folder / name).unlink(missing_ok=True)
