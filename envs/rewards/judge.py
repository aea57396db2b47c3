"""Gives one answer after another its verdict and its speed."""

import contextlib
import functools
from typing import TYPE_CHECKING

from ...runtime import Device, open_device
from ..answers.answer import Answer
from ..answers.reply import AnswerError, has_launch_comment
from ..checking.kernel_verifier import (
    FAILURES,
    OTHER_SIZES,
    KernelVerifier,
    Round,
    explaining,
    failed,
)
from ..checking.submissions import Submission, check_submission
from ..checking.verdict import Speed, Verdict
from ..problems.problem import Problem
from ..problems.shrinking import LARGE, SMALL, Work, shrunk, with_one_long
from ..tasks.kernel_task import KernelTask, Sizes
from ..tasks.suites.kernels import KERNELS
from .confirming import Confirmation, outcomes_at
from .estimating import estimated, profile_of

if TYPE_CHECKING:
    from .measuring import Racetrack

TIME_LIMIT = 10
_REMEMBERED_TASKS, _MOST_RACED_THREADS = 256, 1 << 16


@functools.lru_cache(_REMEMBERED_TASKS)
def smaller_sizes(task: KernelTask) -> list[Sizes]:
    """Returns the sizes to check at, from small odd ones up. A small task's own come last."""
    if isinstance(task, Problem):
        return list(task.smaller)

    def measure(sizes: Sizes) -> Work:
        return Work(task.elements(sizes), task.products(sizes))

    own, free = task.sizes, task.free_sizes
    odd, lopsided = (task.other_sizes(*x) for x in OTHER_SIZES)
    large = own if measure(own).fits(LARGE.times(4)) else shrunk(own, own, free, measure, LARGE)
    long = with_one_long(own, shrunk(own, large, free, measure, SMALL), free, measure)
    return [*{str(x): x for x in (odd, lopsided, *long) if x != large}.values(), large]


def rounds_for(task: KernelTask, answer: Answer) -> list[Round]:
    """Plans the checks. The first has every kind of data, and the rest look for indexing bugs."""
    first, *others = smaller_sizes(task)
    if not answer.has_any_sizes:
        if [first, *others][-1] != task.sizes:
            raise AnswerError(
                "this problem is checked at smaller sizes, so PTX needs `// launch:` comments"
            )
        first, others = task.sizes, []
    if not answer.is_compiled_once:  # Lowering proves its indices in bounds.
        others = others[-1:]
    rounds = [Round(first, raced_cases=2)]
    rounds += [Round(x, 1, 1, _MOST_RACED_THREADS, spreads=[1]) for x in others[:-1]]
    rounds += [Round(x, 1, 1, spreads=[1]) for x in others[-1:]]
    return [*rounds[:-1], rounds[-1]._replace(is_counted=True)]


class Judge:
    """Scores answers. It keeps its worker processes between them, whatever their tasks."""

    def __init__(self, device: str | Device = "auto", time_limit: float = TIME_LIMIT) -> None:
        self.device = open_device(device)
        self.verifier = KernelVerifier(KERNELS["saxpy"], self.device, time_limit, confined=True)
        self._track = functools.lru_cache(_REMEMBERED_TASKS)(self._new_track)

    def close(self) -> None:
        self.verifier.close()

    def __call__(self, task: KernelTask, reply: str) -> Verdict:
        verifier = self.verifier
        verifier.task = task
        verifier.start()
        try:
            answer = verifier.read(reply)
            rounds = rounds_for(task, answer)
            evidence = verifier.verify(answer, rounds)
            if self.device.is_gpu:
                return Verdict("right", evidence=evidence, speed=self._measured(task, answer))
            return Verdict("right", evidence=evidence, speed=self._estimated(answer, rounds))
        except FAILURES as error:
            return failed(error)
        finally:
            if self.device.is_gpu and verifier.has_loaded:
                # A GPU clears memory only between processes.
                verifier.worker.close()
                verifier.worker.start()

    def _estimated(self, answer: Answer, rounds: list[Round]) -> Speed:
        verifier, task, checked = self.verifier, self.verifier.task, rounds[-1].sizes
        seen = outcomes_at(verifier, answer, *(x.sizes for x in rounds))
        profile = profile_of(verifier, answer, checked)
        if checked != task.sizes and (unseen := outcomes_at(verifier, answer, task.sizes) - seen):
            Confirmation(verifier, answer, checked, unseen).run()
        return estimated(task, profile)

    def _new_track(self, task: KernelTask) -> "Racetrack":
        from .measuring import Racetrack

        return Racetrack(task, self.device, smaller_sizes(task)[-1])

    def _measured(self, task: KernelTask, answer: Answer) -> Speed:
        track, program, worker = self._track(task), answer.at(task.sizes), self.verifier.worker
        worker.load(program.ptx, *program.entries)
        with explaining(answer, program, task.sizes):
            seconds = track.seconds(worker, program)
        return Speed(seconds, track.peers, self.device.name, is_estimate=False)


@check_submission.register
def _check_kernel(task: KernelTask, given: Submission) -> tuple[Verdict, list[str]]:
    if given.names_a_function:
        raise ValueError("a whole kernel is checked from its file alone, with no :function")
    if given.exhaustive:
        raise ValueError("a kernel's inputs are too many for --exhaustive")
    if given.language and not (isinstance(task, Problem) or has_launch_comment(given.text)):
        # What `train` writes is meant for the task's own sizes, however large they are.
        with contextlib.closing(KernelVerifier(task, given.device, given.time_limit)) as verifier:
            return verifier.check(given.text), []
    with contextlib.closing(Judge(given.device, given.time_limit)) as judge:
        verdict = judge(task, given.text)
    return verdict, [f"its reward is {verdict.reward:.3f}"]
