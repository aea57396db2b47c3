"""Looks for races in shared memory, with the CPU device's checking mode.

Results cannot show a missing barrier or `cp.async` wait, since the threads usually happen to run in
a harmless order. So this runs beside the comparison, whichever device computes the results.
"""

import re
import time
from collections.abc import Sequence

import numpy as np

from ...runtime import LaunchError, PtxError, TimeLimitError
from ...runtime.isolated import Guarded, Isolated

_SECONDS = 5.0  # for the launches of one module, after which its blocks are sampled
_RANDOM_BLOCKS = 2  # in a sample, beside the first and the last
_SYNCHRONISES = re.compile(r"\.shared\b|\bbar(rier)?\.")


class RaceChecker:
    """Call `load` and then `launch`, as on the device. `finding` says how far the check got."""

    def __init__(self, time_limit: float) -> None:
        self._worker, self._time_limit = Isolated("cpu", check=True), time_limit
        self._ptx = self._entry = ""
        self._seconds_left = 0.0
        self.finding = ""

    def close(self) -> None:
        self._worker.close()

    def load(self, ptx: str, entry: str) -> None:
        self._ptx, self._entry, self.finding = ptx, entry, ""
        # Without shared memory or a barrier, the checking mode has nothing to look at.
        self._seconds_left = _SECONDS if _SYNCHRONISES.search(ptx) else 0

    def launch(self, arguments: Sequence[Guarded | int], grid: int, block: int) -> None:
        """Raises a `LaunchError` with the line and the threads of a fault."""
        if self._seconds_left <= 0:
            return
        try:
            self._launch(arguments, grid, block)
        except (PtxError, LaunchError) as error:
            if isinstance(error, LaunchError) and error.line:
                raise LaunchError(self._with_its_lines(str(error)), error.line) from None
            # A GPU may take what the CPU device does not, so this is not the kernel's fault.
            self.finding = f"NOT checked for races, because on the CPU device {error}"
            self._seconds_left = 0

    def _launch(self, arguments: Sequence[Guarded | int], grid: int, block: int) -> None:
        worker, is_first = self._worker, not self.finding
        if is_first:
            worker.load(self._ptx, self._entry)
        worker.time_limit, start = min(_SECONDS, self._time_limit), time.monotonic()
        try:
            worker.try_blocks(arguments, grid, block)
            self._seconds_left -= time.monotonic() - start
            self.finding = "no race in shared memory"
        except TimeLimitError:
            self._seconds_left = 0
            if is_first:
                self._sample(arguments, grid, block)

    def _sample(self, arguments: Sequence[Guarded | int], grid: int, block: int) -> None:
        """Shared memory belongs to one block, so a block shows its races when it runs alone."""
        others = np.random.default_rng().integers(grid, size=_RANDOM_BLOCKS).tolist()
        blocks = list(dict.fromkeys([grid - 1, 0, *others]))
        self._worker.time_limit = self._time_limit
        self._worker.load(self._ptx, self._entry)  # The time limit ended the last worker.
        self._worker.try_blocks(arguments, grid, block, blocks)
        self.finding = f"no race in shared memory in {len(blocks)} of the {grid:,} blocks"

    def _with_its_lines(self, fault: str) -> str:
        """The PTX may be our own lowering, which the user has not seen."""
        lines = dict(enumerate(self._ptx.split("\n"), 1))
        numbers = dict.fromkeys(map(int, re.findall(r"\bline (\d+)", fault)))
        quotes = (f"line {n} of the PTX is `{lines.get(n, '').strip()[:100]}`" for n in numbers)
        return "; ".join([fault, *quotes])
