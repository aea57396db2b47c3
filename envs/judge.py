"""Takes a search's candidates down the full path: lower, load, verify and, on a GPU, time."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..grammar import Body, Program, lower_body
from ..runtime import LaunchError
from .scorer import Candidate, Scorer
from .timing import Timer
from .verdict import Verdict
from .verifier import Verifier

_WARP_LANES, _SCHEDULERS = 32, 4


@dataclass(frozen=True)
class Judgement:
    program: Program
    verdict: Verdict
    cost: float | None  # cycles a warp if it is right: measured on a GPU, or else the table's


class Judge:
    """With `rng`, the inputs of its checks come from that, so that a seed repeats a search."""

    def __init__(
        self,
        scorer: Scorer,
        proof_seconds: float = 5,
        rng: np.random.Generator | None = None,
    ) -> None:
        self.scorer, self._rng = scorer, rng
        self.verifier = Verifier(
            scorer.task, scorer.device, scorer.language, proof_seconds=proof_seconds
        )
        self._judged: dict[bytes, Judgement] = {}

    @cached_property
    def _timer(self) -> Timer:
        return Timer(self.verifier)

    def body(self, program: Program) -> Body:
        return lower_body(program, len(self.scorer.task.inputs), len(self.scorer.task.outputs))

    def __call__(self, candidate: Candidate) -> Judgement:
        if candidate.key not in self._judged:
            self._judged[candidate.key] = self._judge(candidate)
        return self._judged[candidate.key]

    def _judge(self, candidate: Candidate) -> Judgement:
        program, device = self.scorer.program(candidate), self.scorer.device
        seed = self._rng and int(self._rng.integers(2**63))
        verdict, cost = self.verifier.check(program, seed=seed), candidate.cost
        if verdict.right and device.is_gpu:
            try:
                seconds = self._timer.time(self.body(program)).seconds
                cost = seconds * device.hertz * _WARP_LANES * _SCHEDULERS * device.multiprocessors
            except LaunchError as error:
                verdict = Verdict("wrong", str(error))
        if not verdict.right:
            self.scorer.reject(candidate, verdict.counterexample and verdict.counterexample.words)
        return Judgement(program, verdict, cost if verdict.right else None)

    def close(self) -> None:
        self.verifier.worker.close()
