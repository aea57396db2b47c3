"""Checks a kernel on fresh and hard data, with poisoned outputs between guard zones."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ...grammar.kernels import Kernel, Lowered, lower_kernel, parse_kernel
from ...grammar.kernels.lowering import ENTRY
from ...grammar.program import SassError
from ...runtime import Device, LaunchError, PtxError, open_device
from ...runtime.comparison import Comparison, errors
from ...runtime.isolated import Guarded, Isolated
from ..tasks.kernel_task import KernelTask, Sizes
from ..tasks.types import TaskError
from .races import RaceChecker
from .verdict import Evidence, Verdict

GUARD = 1024  # floats on each side of an array
POISON = np.uint32(0x7FC0DEAD)  # a NaN, so that a read of it shows as well
_OTHER_SIZES = ((37, 19, 45, 11), (1, 70, 3, 2))
_MANY = 1 << 16  # elements


def guarded(values: np.ndarray) -> np.ndarray:
    return np.pad(
        np.asarray(values, np.float32).ravel().view(np.uint32), GUARD, constant_values=POISON
    )


class KernelVerifier:
    """Checks kernels for one task, in a worker process, with `time_limit` seconds a launch."""

    def __init__(
        self, task: KernelTask, device: str | Device = "auto", time_limit: float = 60
    ) -> None:
        self.task, self.device = task, open_device(device)
        self._worker = Isolated(self.device.location, time_limit)
        self._races = RaceChecker(time_limit)
        self._rng = np.random.default_rng()

    def close(self) -> None:
        self._worker.close()
        self._races.close()

    def check(self, kernel: Kernel | str) -> Verdict:
        """Takes a kernel, its text, or PTX whose comment gives `grid: N, block: N`.

        PTX has its sizes built in, so it is run at the task's only.
        """
        task = self.task
        try:
            if isinstance(kernel, str) and re.search(r"(?m)^\s*\.version\b", kernel):
                launch = re.search(r"grid: (\d{1,10}), block: (\d{1,4})\b", kernel)
                if not launch:
                    return Verdict("unusable", "the PTX needs a comment `// grid: N, block: N`")
                lowered = Lowered(kernel, int(launch[1]), int(launch[2]))
                return self._run(lambda _: lowered, [task.sizes], ".approx" in kernel)
            parsed = parse_kernel(kernel) if isinstance(kernel, str) else kernel
            others = [task.other_sizes(*values) for values in _OTHER_SIZES]
            sizes = {str(x): x for x in (*others, task.sizes)}.values()
            approximate = any(x.opcode.startswith("MUFU") for x in parsed.statements)
            return self._run(
                lambda x: lower_kernel(parsed, task.shapes, x), list(sizes), approximate
            )
        except (SassError, PtxError) as error:
            return Verdict("unusable", str(error))
        except LaunchError as error:
            return Verdict("wrong", str(error))

    def _cases(
        self, sizes: Sizes, is_only: bool
    ) -> Iterator[tuple[Sequence[np.ndarray], Comparison]]:
        """At large sizes one case of mixed rows is enough, if smaller sizes took all the others."""
        task, rng, tolerance = self.task, self._rng, self.task.tolerance_at(sizes)
        normal = (task.draw(rng, sizes, spread) for spread in (1, 7))
        for inputs in itertools.chain(normal, task.examples if sizes == task.sizes else ()):
            yield inputs, task.comparison(inputs, sizes, tolerance, rng)
        elements = sum(np.prod(task.shape(name, sizes)) for name in task.shapes.arrays)
        few = sizes == task.sizes and elements > _MANY and not is_only
        for inputs in itertools.islice(task.hard_cases(rng, sizes), 1 if few else None):
            with suppress(TaskError):  # The reference refuses them, as an inverse does zeros.
                yield inputs, task.comparison(inputs, sizes, replace(tolerance, drifts=True), rng)

    def _launch(
        self, lowered: Lowered, inputs: Sequence[np.ndarray], sizes: Sizes
    ) -> list[np.ndarray]:
        task = self.task
        shapes = [task.shape(name, sizes) for name in task.outputs]
        before = [guarded(x) for x in (*inputs, *(np.full(x, POISON).view("f4") for x in shapes))]
        arrays = [Guarded(x, GUARD) for x in before]
        after = self._worker.launch(arrays, lowered.grid, lowered.block).arrays
        for name, old, new in zip(task.shapes.arrays, before, after, strict=True):
            kept = np.r_[:GUARD, -GUARD:0] if name in task.outputs else slice(None)
            if not np.array_equal(old[kept], new[kept]):
                raise LaunchError(f"it writes {'outside' if name in task.outputs else 'to'} {name}")
        self._races.launch(arrays, lowered.grid, lowered.block)
        results = zip(after[len(inputs) :], shapes, strict=True)
        return [x[GUARD:-GUARD].view(np.float32).reshape(shape) for x, shape in results]

    def _run(
        self, lower: Callable[[Sizes], Lowered], all_sizes: list[Sizes], approximate: bool
    ) -> Verdict:
        task, count, worst, relative = self.task, 0, 0.0, 0.0
        findings = []
        for sizes in all_sizes:
            self._worker.load((lowered := lower(sizes)).ptx, ENTRY)
            self._races.load(lowered.ptx, ENTRY)
            for case, (inputs, comparison) in enumerate(self._cases(sizes, len(all_sizes) == 1)):
                results = self._launch(lowered, inputs, sizes)
                for number, (name, got) in enumerate(zip(task.outputs, results, strict=True)):
                    expected, unwritten = comparison.expected[number], got.view("u4") == POISON
                    if (wrong := unwritten | comparison.wrong(number, got)).any():
                        place = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
                        found = "not written" if unwritten[place] else f"{got[place]:.7g}"
                        return Verdict(
                            "wrong",
                            f"at {dict(sizes)}, {name}{list(place)} should be "
                            f"{expected[place]:.7g} and is {found}, {_described(task, inputs)}",
                        )
                    count += expected.size
                    if case < 2:  # The errors on hard data are of every size, and tell nothing.
                        gaps = errors(got, expected)
                        largest = abs(expected[np.isfinite(expected)]).max(initial=0)
                        error = float(gaps[np.isfinite(gaps)].max(initial=0))
                        worst, relative = max(worst, error), max(relative, error / (largest or 1))
            findings.append(self._races.finding)
        provisional = approximate and not self.device.is_gpu
        evidence = Evidence("tested", count, self.device.name, provisional, worst, float(relative))
        return Verdict("right", evidence=replace(evidence, races=_summed_up(all_sizes, findings)))


def _summed_up(all_sizes: list[Sizes], findings: list[str]) -> str:
    if len(set(findings)) == 1:
        return findings[0]
    pairs = zip(all_sizes, findings, strict=True)
    return "; ".join(f"at {dict(sizes)}, {finding}" for sizes, finding in pairs if finding)


def _described(task: KernelTask, inputs: Sequence[np.ndarray]) -> str:
    pairs = zip(task.inputs, inputs, strict=True)
    return "with " + " and ".join(
        f"{name} from {x.min():.3g} to {x.max():.3g}" for name, x in pairs
    )
