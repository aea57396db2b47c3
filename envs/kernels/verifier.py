"""Checks a kernel on fresh data, with poisoned outputs between guard zones."""

import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...grammar.kernels import Kernel, Lowered, lower_kernel, parse_kernel
from ...grammar.kernels.lowering import ENTRY
from ...grammar.program import SassError
from ...runtime import Device, LaunchError, PtxError, open_device
from ...runtime.isolated import Guarded, Isolated
from ..verdict import Evidence, Verdict
from .task import KernelTask, Sizes

GUARD = 1024  # floats on each side of an array
POISON = np.uint32(0x7FC0DEAD)  # a NaN, so that a read of it shows as well
_OTHER_SIZES = ((37, 19, 45, 11), (1, 70, 3, 2))


def guarded(values: np.ndarray) -> np.ndarray:
    return np.pad(
        np.asarray(values, np.float32).ravel().view(np.uint32), GUARD, constant_values=POISON
    )


class KernelVerifier:
    """Kernels run in a worker process, with `time_limit` seconds for each launch."""

    def __init__(
        self, task: KernelTask, device: str | Device = "auto", time_limit: float = 60
    ) -> None:
        self.task, self.device = task, open_device(device)
        self._worker, self._rng = (
            Isolated(self.device.location, time_limit),
            np.random.default_rng(),
        )

    def close(self) -> None:
        self._worker.close()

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

    def _cases(self, sizes: Sizes) -> Iterator[Sequence[np.ndarray]]:
        yield from (self.task.draw(self._rng, sizes, spread) for spread in (1, 7))
        yield from self.task.examples if sizes == self.task.sizes else ()

    def _run(
        self, lower: Callable[[Sizes], Lowered], all_sizes: list[Sizes], approximate: bool
    ) -> Verdict:
        task, count, worst, relative = self.task, 0, 0.0, 0.0
        for sizes in all_sizes:
            ptx, grid, block = lower(sizes)
            self._worker.load(ptx, ENTRY)
            for inputs in self._cases(sizes):
                results = task.expected(inputs, sizes)
                blank = [np.full(x.size, POISON).view(np.float32) for x in results]
                before = [guarded(x) for x in (*inputs, *blank)]
                after = self._worker.launch([Guarded(x, GUARD) for x in before], grid, block).arrays
                for name, old, new in zip(task.shapes.arrays, before, after, strict=True):
                    kept = np.r_[:GUARD, -GUARD:0] if name in task.outputs else slice(None)
                    if not np.array_equal(old[kept], new[kept]):
                        return Verdict(
                            "wrong",
                            f"it writes {'outside' if name in task.outputs else 'to'} {name}",
                        )
                for name, new, expected in zip(
                    task.outputs, after[len(inputs) :], results, strict=True
                ):
                    got = new[GUARD:-GUARD].view(np.float32).reshape(expected.shape)
                    errors = np.where(np.isfinite(expected), abs(got - expected), 0)
                    if not (right := errors <= task.tolerance(expected)).all():
                        place = tuple(map(int, np.unravel_index(right.argmin(), right.shape)))
                        found = (
                            "not written"
                            if got[place].view(np.uint32) == POISON
                            else f"{got[place]:g}"
                        )
                        return Verdict(
                            "wrong",
                            f"at {dict(sizes)}, {name}{list(place)} "
                            f"should be {expected[place]:g} and is {found}",
                        )
                    count, worst = count + expected.size, max(worst, float(errors.max()))
                    relative = max(relative, float(errors.max() / (np.nanmax(abs(expected)) or 1)))
        provisional = approximate and not self.device.is_gpu
        return Verdict(
            "right",
            evidence=Evidence("tested", count, self.device.name, provisional, worst, relative),
        )
