"""Takes a search's candidates down the full path: lower, load, verify and, on a GPU, time."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...grammar import Body, Program, Register, lower_body
from ...grammar.lowering import apply_kernel
from ...runtime import LaunchError
from ...runtime.toolchain import ToolError
from ..checking.verdict import Verdict
from ..checking.verifier import Verifier
from ..speed.estimates import Estimate, estimate
from ..speed.timing import BodyTimer, cycles_of
from ..tasks.signatures import narrowed
from .scorer import Candidate, Scorer


@dataclass(frozen=True)
class CheckedProgram:
    program: Program
    verdict: Verdict
    cost: float | None  # cycles a warp if it is right: measured on a GPU, or else the table's


class CandidateChecker:
    """With `rng`, the inputs of its checks come from that, so that a seed repeats a search."""

    def __init__(
        self, scorer: Scorer, proof_seconds: float = 5, rng: np.random.Generator | None = None
    ) -> None:
        self.scorer, self._rng = scorer, rng
        self.verifier = Verifier(
            scorer.task, scorer.device, scorer.language, proof_seconds=proof_seconds
        )
        self._estimates: dict[Program, Estimate] = {}
        self._checked: dict[bytes, CheckedProgram] = {}

    @cached_property
    def _timer(self) -> BodyTimer:
        return BodyTimer(self.verifier)

    def body(self, program: Program) -> Body:
        return lower_body(program, len(self.scorer.task.inputs), len(self.scorer.task.outputs))

    def __call__(self, candidate: Candidate) -> CheckedProgram:
        if candidate.key not in self._checked:
            self._checked[candidate.key] = self._check(candidate)
        return self._checked[candidate.key]

    def _check(self, candidate: Candidate) -> CheckedProgram:
        checked = self.of_program(self.scorer.program(candidate), candidate.cost)
        if not (verdict := checked.verdict).right:
            self.scorer.reject(candidate, verdict.counterexample and verdict.counterexample.words)
        return checked

    def of_program(self, program: Program, estimate: float) -> CheckedProgram:
        device, seed = self.scorer.device, self._rng and int(self._rng.integers(2**63))
        verdict, cost = self.verifier.check(program, seed=seed), estimate
        if verdict.right and device.is_gpu:
            try:
                cost = cycles_of(self._timer.time(self.as_called(program)).seconds, device)
            except LaunchError as error:
                verdict = Verdict("wrong", str(error))
        return CheckedProgram(program, verdict, cost if verdict.right else None)

    def estimate(self, program: Program) -> Estimate | None:
        """From its machine code, or None without ptxas."""
        if program not in self._estimates:
            try:
                self._estimates[program] = estimate(
                    self.as_called(program), self.scorer.device.arch
                )
            except ToolError:
                return None
        return self._estimates[program]

    def as_called(self, program: Program) -> Body:
        """With the conversions that narrow parameters cost the user's function too."""
        origin = self.scorer.task.origin
        return narrowed(self.body(program), origin.signature) if origin else self.body(program)

    def warm_up(self) -> None:
        """Starts the worker and makes what a first check needs, so that no search pays for it."""
        outputs = len(self.scorer.task.outputs)
        self.verifier.worker.load(
            apply_kernel(self.body(Program((), (Register(0),) * outputs))), "apply"
        )
        self.verifier.prepare_proofs()
        if self.scorer.device.is_gpu:
            _ = self._timer

    def close(self) -> None:
        self.verifier.worker.close()
