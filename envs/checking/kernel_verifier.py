"""Checks a kernel on fresh and hard data, with poisoned outputs between guard zones."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...grammar.kernels import Kernel
from ...grammar.program import SassError
from ...runtime import Device, LaunchError, PtxError, open_device
from ...runtime.comparison import Comparison, Tolerance, errors
from ...runtime.hard_data import UNWRITTEN, unwritten
from ...runtime.isolated import Counts, Guarded, Isolated, Launches
from ..answers.answer import Answer, Program, read_answer
from ..answers.reply import AnswerError
from ..tasks.kernel_task import KernelTask, Sizes
from ..tasks.types import TaskError
from .races import UNCHECKED, RaceChecker
from .verdict import Evidence, Verdict
from .wrong_elements import element, with_inputs

GUARD = 1024  # elements on each side of an array
OTHER_SIZES = ((37, 19, 45, 11), (1, 70, 3, 2))
_MANY = 1 << 16  # elements
_LIMITS_IN_ALL = 6  # A confined check may take so many times the limit of one launch.
_REMEMBERED_TOLERANCES = 1024
FAILURES = (AnswerError, SassError, PtxError, LaunchError)


class Round(NamedTuple):
    """The check at one set of sizes. None stands for all the cases."""

    sizes: Sizes
    hard_cases: int | None = None
    raced_cases: int | None = None
    most_raced_threads: float = math.inf  # A larger grid is left to the other rounds.
    spreads: Sequence[float] = (1, 7)  # of the cases with normal data
    is_counted: bool = False  # whether the CPU device counts the work of the first case


def guarded(values: np.ndarray, word: int | np.uint32 = UNWRITTEN) -> np.ndarray:
    zone = np.full(GUARD * values.itemsize // 4, word, np.uint32).view(values.dtype)
    return np.concatenate([zone, values.ravel(), zone])


def failed(error: Exception) -> Verdict:
    """The verdict for one of `FAILURES`."""
    return Verdict("wrong" if isinstance(error, LaunchError) else "unusable", str(error))


def check_output(comparison: Comparison, number: int, got: np.ndarray) -> tuple[int, str]:
    """The first wrong element, and what is wrong with it. That is empty if none is."""
    is_unwritten = got.reshape(-1, 1).view(np.uint32)[:, 0] == UNWRITTEN
    floats = got if got.dtype.kind == "f" else got.astype(float)
    with np.errstate(invalid="ignore"):
        wrong = is_unwritten | comparison.wrong(number, floats).ravel()
    if not wrong.any():
        return 0, ""
    index = int(wrong.argmax())
    found = "not written" if is_unwritten[index] else f"{got.flat[index]:.7g}"
    return index, f"should be {comparison.expected[number].flat[index]:.7g} and is {found}"


@functools.lru_cache(_REMEMBERED_TOLERANCES)
def _tolerance(task: KernelTask, *sizes: tuple[str, int]) -> Tolerance:
    """Finding one takes several runs of the reference, and all answers to a task share it."""
    return task.tolerance_at(dict(sizes))


class KernelVerifier:
    """Checks kernels for one task, in a worker process, with `time_limit` seconds a launch.

    `confined` is for answers that nobody has read: it also limits the memory and the whole time.
    """

    def __init__(
        self,
        task: KernelTask,
        device: str | Device = "auto",
        time_limit: float = 60,
        confined: bool = False,
    ) -> None:
        self.task, self.device = task, open_device(device)
        self.worker = Isolated(self.device.location, time_limit, confined=confined)
        self._races = RaceChecker(time_limit, confined)
        self.seconds = _LIMITS_IN_ALL * time_limit if confined else math.inf
        self._is_counting = confined and not self.device.is_gpu
        self._rng = np.random.default_rng()
        self.has_loaded = False  # whether the answer that was read last has reached the device
        self.counts: list[Counts] = []  # of each call, in the case that was counted last

    def start(self) -> None:
        """Starts the workers without waiting for them."""
        self.worker.start()
        self._races.worker.start()

    def close(self) -> None:
        self.worker.close()
        self._races.close()

    def read(self, reply: Kernel | str) -> Answer:
        self.has_loaded = False
        return read_answer(self.task, reply, self.device.arch, self._races.worker)

    def check(self, kernel: Kernel | str) -> Verdict:
        """Takes a kernel, or a text in our language, CUDA C++ or PTX.

        PTX whose comment gives `grid: N, block: N` is run at the task's sizes only.
        """
        task = self.task
        try:
            answer = self.read(kernel)
            others = [task.other_sizes(*x) for x in OTHER_SIZES if answer.has_any_sizes]
            rounds = [Round(x) for x in {str(x): x for x in others}.values() if x != task.sizes]
            # At large sizes one case of mixed rows is enough, if smaller sizes took all the others.
            few = rounds and task.elements(task.sizes) > _MANY
            rounds.append(Round(task.sizes, 1 if few else None))
            return Verdict("right", evidence=self.verify(answer, rounds))
        except FAILURES as error:
            return failed(error)

    def verify(self, answer: Answer, rounds: Sequence[Round]) -> Evidence:
        """Raises one of `FAILURES` unless the answer is right."""
        count, worst, relative = 0, 0.0, 0.0
        findings, loaded, deadline = [], "", time.monotonic() + self.seconds
        for this in rounds:
            program = answer.at(this.sizes)
            if program.ptx != loaded:
                self._load(answer, program)
                loaded = program.ptx
            self._races.renew()
            for case, (inputs, comparison) in enumerate(self._cases(this)):
                if time.monotonic() > deadline:
                    raise LaunchError(
                        f"its checks take longer than the limit of {self.seconds:g} s"
                    )
                is_raced = this.raced_cases is None or case < this.raced_cases
                is_raced &= program.threads <= this.most_raced_threads
                is_counted = self._is_counting and this.is_counted and not case
                with explaining(answer, program, this.sizes):
                    results = self._launch(program, inputs, this.sizes, is_raced, is_counted)
                comparison.deadline = deadline
                self._compare(this.sizes, inputs, comparison, results)
                for got, expected in zip(results, comparison.expected, strict=True):
                    count += expected.size
                    if case < len(this.spreads):  # The errors on hard data tell nothing.
                        gaps = errors(got, expected)
                        largest = abs(expected[np.isfinite(expected)]).max(initial=0)
                        error = float(gaps[np.isfinite(gaps)].max(initial=0))
                        worst, relative = max(worst, error), max(relative, error / (largest or 1))
            findings.append(self._races.finding)
        if self._is_counting and all(x.startswith(UNCHECKED) for x in findings):
            raise LaunchError(f"it is {findings[0]}")  # Stalling the checker must not hide a race.
        provisional = ".approx" in loaded and not self.device.is_gpu
        evidence = Evidence("tested", count, self.device.name, provisional, worst, float(relative))
        return replace(evidence, races=_summed_up([x.sizes for x in rounds], findings))

    def _load(self, answer: Answer, program: Program) -> None:
        self.has_loaded = True
        try:
            self.worker.load(program.ptx, *program.entries)
        except (PtxError, LaunchError) as error:  # It may also be too large to compile.
            raise AnswerError(answer.explained(str(error), program)) from None
        self._races.load(program.ptx, *program.entries, has_own_results=answer.has_own_results)

    def _cases(self, this: Round) -> Iterator[tuple[Sequence[np.ndarray], Comparison]]:
        task, rng, sizes = self.task, self._rng, this.sizes
        tolerance = _tolerance(task, *sizes.items())
        normal = (task.draw(rng, sizes, spread) for spread in this.spreads)
        for inputs in itertools.chain(normal, task.examples if sizes == task.sizes else ()):
            yield inputs, task.comparison(inputs, sizes, tolerance, rng)
        for inputs in itertools.islice(task.hard_cases(rng, sizes), this.hard_cases):
            # The reference may refuse them, as an inverse does zeros.
            with contextlib.suppress(TaskError):
                yield inputs, task.comparison(inputs, sizes, replace(tolerance, drifts=True), rng)

    def _launch(
        self,
        program: Program,
        inputs: Sequence[np.ndarray],
        sizes: Sizes,
        is_raced: bool,
        is_counted: bool,
    ) -> list[np.ndarray]:
        """The CPU device checks each access itself, and needs no guard zones."""
        task, guard = self.task, GUARD if self.device.is_gpu else 0
        given = (
            np.asarray(x, task.dtype(name)).ravel()
            for name, x in zip(task.inputs, inputs, strict=True)
        )
        blank = (unwritten(math.prod(task.shape(x, sizes)), task.dtype(x)) for x in task.outputs)
        values = dict(zip(task.shapes.arrays, (*given, *blank), strict=True))
        bare = {name: Guarded(x, 0, name in task.outputs) for name, x in values.items()}
        arrays = {name: Guarded(guarded(x), guard) for name, x in values.items()} if guard else bare
        if is_raced and guard:  # It says more than a GPU's fault does.
            self._races.run(Launches(bare, program.calls, program.scratch))
        result = self.worker.run(
            Launches(arrays, program.calls, program.scratch), counted=is_counted
        )
        self.counts = result.counts or self.counts
        for (name, old), new in zip(arrays.items(), result.arrays, strict=True):
            kept = np.r_[:guard, -guard:0] if name in task.outputs else slice(None)
            if old.array[kept].tobytes() != new[kept].tobytes():
                raise LaunchError(f"it writes {'outside' if name in task.outputs else 'to'} {name}")
        if is_raced and not guard:
            self._races.run(Launches(bare, program.calls, program.scratch))
        results = zip(task.outputs, result.arrays[len(inputs) :], strict=True)
        return [x[guard : len(x) - guard].reshape(task.shape(name, sizes)) for name, x in results]

    def _compare(
        self,
        sizes: Sizes,
        inputs: Sequence[np.ndarray],
        comparison: Comparison,
        results: list[np.ndarray],
    ) -> None:
        task = self.task
        for number, (name, got) in enumerate(zip(task.outputs, results, strict=True)):
            index, fault = check_output(comparison, number, got)
            if fault:
                named = dict(zip(task.inputs, inputs, strict=True))
                sources = with_inputs(task.reference_at(sizes), named, number, index)
                raise LaunchError(
                    f"at {dict(sizes)}, {element(name, got.shape, index)} {fault}, {sources}"
                )


@contextlib.contextmanager
def explaining(answer: Answer, program: Program, sizes: Sizes) -> Iterator[None]:
    """A launch's fault gets the sizes, and the lines of the answer that it names."""
    try:
        yield
    except LaunchError as error:
        raise LaunchError(
            f"at {dict(sizes)}, {answer.explained(str(error), program)}", error.line
        ) from None


def _summed_up(all_sizes: list[Sizes], findings: list[str]) -> str:
    if len(set(findings) - {""}) <= 1:
        return max(findings)
    pairs = zip(all_sizes, findings, strict=True)
    return "; ".join(f"at {dict(sizes)}, {finding}" for sizes, finding in pairs if finding)
