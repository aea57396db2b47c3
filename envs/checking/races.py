"""Looks for races and uninitialised reads, with the CPU device's checking mode.

Results cannot show a missing barrier or `cp.async` wait, since the threads usually happen to run in
a harmless order. So this runs beside the comparison, whichever device computes the results.
"""

import math
import re
import time
from collections.abc import Sequence

import numpy as np

from ...runtime import LaunchError, PtxError, TimeLimitError
from ...runtime.isolated import Guarded, Isolated, Launches
from ..answers.quoting import with_ptx_lines

_SECONDS = 5.0  # for the launches of one module, after which its blocks are sampled
_RANDOM_BLOCKS = 2  # in a sample, beside the first and the last
_SYNCHRONISES = re.compile(r"\.shared\b|\bbar(rier)?\.")
UNCHECKED = "NOT checked for races"
_CLEAN = "no race in global or shared memory"


class RaceChecker:
    """Call `load` and then `run`, as on the device. `finding` says how far the check got."""

    def __init__(self, time_limit: float, confined: bool = False) -> None:
        self.worker, self._time_limit = Isolated("cpu", time_limit, True, confined), time_limit
        self._ptx, self._loaded_in = "", 0
        self._entries: Sequence[str] = ()
        self._seconds_left, self._is_needed = 0.0, False
        self.finding = ""

    def close(self) -> None:
        self.worker.close()

    def load(self, ptx: str, *entries: str, has_own_results: bool = True) -> None:
        """`has_own_results` says that no thread touches the global memory that another writes."""
        self._ptx, self._entries, self._loaded_in = ptx, entries, 0
        self._is_needed = not has_own_results or bool(_SYNCHRONISES.search(ptx))
        self.renew()

    def renew(self) -> None:
        """Gives the same module its time again, as for other sizes."""
        self._seconds_left, self.finding = _SECONDS if self._is_needed else 0, ""

    def launch(self, arguments: Sequence[Guarded | int], grid: int, block: int) -> None:
        try:
            self.run(Launches.of(self._entries[0], arguments, grid, block))
        except LaunchError as error:
            raise LaunchError(with_ptx_lines(str(error), self._ptx), error.line) from None

    def run(self, launches: Launches) -> None:
        """Raises a `LaunchError` with the line and the threads of a fault."""
        if self._seconds_left <= 0:
            return
        try:
            self._run(launches)
        except (PtxError, LaunchError) as error:
            if isinstance(error, LaunchError) and error.line:
                raise
            # A GPU may take what the CPU device does not, so this is not the kernel's fault.
            self.finding = f"{UNCHECKED}, because on the CPU device {error}"
            self._seconds_left = 0

    def _try(self, launches: Launches, seconds: float, blocks: Sequence[int] = ()) -> float:
        """Returns the time that it took."""
        self.worker.start()
        if self._loaded_in != self.worker.workers_started:  # A time limit ends a worker.
            self.worker.load(self._ptx, *self._entries)
            self._loaded_in = self.worker.workers_started
        self.worker.time_limit, start = seconds, time.monotonic()
        try:
            self.worker.try_blocks(launches, blocks)
        except LaunchError as error:
            if "uninitialised" in str(error):
                self._raise_a_race(launches, blocks)
            raise
        return time.monotonic() - start

    def _raise_a_race(self, launches: Launches, blocks: Sequence[int]) -> None:
        """If a read only came too early, the race with its write is the more useful report."""
        try:
            self.worker.try_blocks(launches, blocks, races_only=True)
        except LaunchError as error:
            if "memory race" in str(error):
                raise error from None

    def _run(self, launches: Launches) -> None:
        try:
            self._seconds_left -= self._try(launches, min(_SECONDS, self._time_limit))
            self.finding = _CLEAN
        except TimeLimitError:
            self._seconds_left = 0
            if self.finding:
                return
            if launches.calls[1:]:  # A later call would read what the other blocks did not write.
                raise
            self._sample(launches)

    def _sample(self, launches: Launches) -> None:
        """A block shows the races between its own threads when it runs alone."""
        grid = math.prod(launches.calls[0].grid)
        others = np.random.default_rng().integers(grid, size=_RANDOM_BLOCKS).tolist()
        blocks = list(dict.fromkeys([grid - 1, 0, *others]))
        self._try(launches, self._time_limit, blocks)
        self.finding = f"no race within {len(blocks)} of the {grid:,} blocks"
