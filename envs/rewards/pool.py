"""Scores many answers at once, on judges that stay up."""

import functools
import math
import os
import queue
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from ...runtime import Device, open_device
from ...runtime.cuda import usable_gpus
from ...runtime.device import usable_cores
from ..answers.reply import AnswerError, code_of
from ..checking.verdict import Verdict
from ..checking.verifier import Verifier
from ..problems.loading import is_problem_file, load_problem
from ..tasks.base import BaseTask
from ..tasks.kernel_task import KernelTask
from ..tasks.loading import TaskLike, find_any_task
from .judge import TIME_LIMIT, Judge

Judging = Callable[[KernelTask, str], Verdict]


class Pool:
    """A thread hands each answer to a free judge, whose processes do the work."""

    def __init__(self, judges: Sequence[Judging]) -> None:
        self.judges = judges
        self._free: queue.LifoQueue[Judging] = queue.LifoQueue()  # One answer wakes only one judge.
        for judge in judges:
            self._free.put(judge)

    def _verdict(self, case: tuple[KernelTask, str]) -> Verdict:
        judge = self._free.get()
        try:
            return judge(*case)
        finally:
            self._free.put(judge)

    def verdicts(self, tasks: Sequence[KernelTask], texts: Sequence[str]) -> list[Verdict]:
        """Equal answers to one task are judged once."""
        if odd := [type(x).__name__ for x in texts if not isinstance(x, str)]:
            raise TypeError(f"an answer is a text, not {odd[0]}")
        cases = list(zip(tasks, texts, strict=True))
        distinct, threads = list(dict.fromkeys(cases)), ThreadPoolExecutor(len(self.judges))
        try:
            found = dict(zip(distinct, threads.map(self._verdict, distinct), strict=True))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return [found[case] for case in cases]


def local_judges(
    device: str | Device, workers: int | None = None, time_limit: float = TIME_LIMIT
) -> list[Judge]:
    """One for each core, or else for each GPU, since an answer needs a card to itself."""
    if not 0 < time_limit < math.inf:
        raise ValueError(f"the time limit must be a positive number of seconds, not {time_limit}")
    if not (opened := open_device(device)).is_gpu:
        return [Judge(opened, time_limit) for _ in range(workers or usable_cores())]
    cards = [f"cuda:{x}" for x in usable_gpus()] if device in ("auto", "cuda") else [opened]
    return [Judge(card, time_limit) for card in cards[:workers]]


@functools.cache
def _shared_pool(device: str, _process: int) -> Pool:
    """A forked process must not talk to its parent's workers."""
    return Pool(local_judges(device))


def _elementwise_code(text: str) -> str:
    try:
        return code_of(text) if isinstance(text, str) else text
    except AnswerError:
        return text  # It has limits of its own.


def score(
    task: TaskLike | BaseTask, texts: Iterable[str], device: str | Device = "auto"
) -> list[Verdict]:
    """A verdict and a reward for each reply. A malformed one is `unusable`, and raises nothing.

    The task may be elementwise, a `KernelTask`, or the path of a KernelBench problem.
    """
    if isinstance(texts, str):
        raise TypeError("score takes a list of texts; put a single one in a list")
    found = load_problem(str(task)) if is_problem_file(task) else find_any_task(task)
    texts = list(texts)
    if not isinstance(found, KernelTask):
        with Verifier(found, device) as verifier:  # pyright: ignore[reportArgumentType]
            return [verifier.check(_elementwise_code(text)) for text in texts]
    pool = _shared_pool(device.location if isinstance(device, Device) else device, os.getpid())
    return pool.verdicts([found] * len(texts), texts)
