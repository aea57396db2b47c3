"""Makes sure, without a GPU, that the checks have seen what an answer does at its problem's sizes.

No result is computed at a large problem's own sizes. But a few blocks run there for the estimate,
and they show how the answer's decisions about sizes and indices come out. An outcome that no check
has had leads to further checks, on a smaller grid or at larger sizes. If none of those has it, the
answer is not called right.
"""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence

from ...runtime import LaunchError
from ..answers.answer import Answer, Outcome, Program
from ..checking.kernel_verifier import FAILURES, KernelVerifier, Round
from ..problems.shrinking import LARGE, Work, shrunk
from ..tasks.kernel_task import KernelTask, Sizes
from .estimating import sampled

_GROWTHS = 2, 8, 32, 64, 128, 256  # of the work of the largest ordinary check
_NARROW_GRIDS = 3, 4, 7  # blocks. Each leaves other remainders in an unrolled loop.


class _Narrowed(Answer):
    """One launch has fewer blocks. A grid-stride loop is then right too, and goes round again."""

    def __init__(self, answer: Answer, call: int, axes: Sequence[int], blocks: int) -> None:
        self._answer, self._call, self._axes, self._blocks = answer, call, axes, blocks
        self.explained = answer.explained

    def at(self, sizes: Sizes) -> Program:
        program = self._answer.at(sizes)
        call = program.calls[self._call]
        grid = [min(x, self._blocks) if n in self._axes else x for n, x in enumerate(call.grid)]
        program.calls[self._call] = call._replace(grid=grid)
        return program


def _larger_sizes(task: KernelTask) -> Iterator[Sizes]:
    """Yields ever larger sizes. For each budget it shrinks all sizes, all but one, or just one."""

    def measure(sizes: Sizes) -> Work | None:
        whole = task.completed(sizes)
        return Work(task.elements(whole), task.products(whole)) if whole else None

    own, free, given = task.sizes, task.free_sizes, []
    choices = [free, *([x for x in free if x != kept] for kept in free), *([x] for x in free)]
    for budget, names in itertools.product(map(LARGE.times, _GROWTHS), choices):
        sizes = task.completed(shrunk(own, own, names, measure, budget))
        if sizes and sizes not in given and (work := measure(sizes)) and work.fits(budget):
            given.append(sizes)
            yield sizes


def outcomes_at(verifier: KernelVerifier, answer: Answer, *all_sizes: Sizes) -> set[Outcome]:
    """Collects the outcomes of the runs since the last call, which were made at these sizes."""
    outcomes = {x for sizes in all_sizes for x in answer.at(sizes).outcomes}
    if answer.is_compiled_once:
        outcomes |= {Outcome(x, f"line {line}", n) for x, line, n in verifier.worker.outcomes()}
    return outcomes


class Confirmation:
    """The further checks of one answer. `unseen` holds the outcomes that they must produce."""

    def __init__(
        self, verifier: KernelVerifier, answer: Answer, checked: Sizes, unseen: set[Outcome]
    ) -> None:
        self._verifier, self._answer = verifier, answer
        self._checked, self._unseen = checked, unseen

    def run(self) -> None:
        """Raises one of `FAILURES` unless further checks have all the outcomes, and pass."""
        task, deadline = self._verifier.task, time.monotonic() + self._verifier.seconds
        program = self._answer.at(self._checked)
        for number, call in enumerate(program.calls):
            wide = [axis for axis, blocks in enumerate(call.grid) if blocks > 1]
            for axes in dict.fromkeys([(*wide,), *zip(wide)] if wide else []):
                self._check_narrowed(number, call.kernel, axes)
        for sizes in _larger_sizes(task) if self._unseen else ():
            if self._would_show_more(sizes):
                self._verifier.verify(self._answer, [_one_case(sizes)])
                self._unseen -= outcomes_at(self._verifier, self._answer, sizes)
            if not self._unseen or time.monotonic() > deadline:
                break
        if self._unseen:
            place = self._answer.explained(
                f"{min(self._unseen).place} goes a way that it goes at no size that can be checked "
                "without a GPU: let the same code serve large and small sizes",
                program,
            )
            raise LaunchError(f"at {dict(task.sizes)}, {place}")

    def _check_narrowed(self, call: int, kernel: str, axes: Sequence[int]) -> None:
        """An answer need not be right on a smaller grid. If it is, that counts as a check."""
        verifier, sizes = self._verifier, self._checked
        for blocks in _NARROW_GRIDS:
            if all(x.kernel != kernel for x in self._unseen):
                return
            narrowed = _Narrowed(self._answer, call, axes, blocks)
            try:
                verifier.verify(narrowed, [_one_case(sizes)])
            except FAILURES:
                return
            seen = self._unseen & outcomes_at(verifier, narrowed, sizes)
            seen |= {x for x in self._unseen if x.kernel == kernel and x.is_of_grid}
            self._unseen -= seen
            if seen and ".shared" in narrowed.at(sizes).ptx:  # One round may race with the next.
                verifier.verify(narrowed, [_one_case(sizes)._replace(raced_cases=1)])

    def _would_show_more(self, sizes: Sizes) -> bool:
        """Predicts from a few blocks whether a check at these sizes has an unseen outcome."""
        verifier, answer = self._verifier, self._answer
        if answer.is_compiled_once:
            program = answer.at(sizes)
            verifier.worker.load(program.ptx, *program.entries)
            with contextlib.suppress(LaunchError):  # The check will tell whether it is real.
                sampled(verifier, answer, sizes, self._checked)
        return not self._unseen.isdisjoint(outcomes_at(verifier, answer, sizes))


def _one_case(sizes: Sizes) -> Round:
    return Round(sizes, hard_cases=0, raced_cases=0, spreads=[1])
