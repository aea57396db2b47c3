"""Runs untrusted PTX in another process.

A GPU cannot stop an endless kernel, and after an illegal address its process can never use it
again. So a kernel that hangs or faults costs this worker, and the next one gets a new worker.
A card in exclusive-process mode admits no second process, so there kernels run in this one.
"""

import functools
import queue
import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..grammar.ptx import PtxError
from .children import Child, Message
from .cuda import is_exclusive
from .errors import DeviceError, LaunchError, TimeLimitError
from .opening import open_device, parse_device
from .toolchain import Compiled, ToolError
from .worker import Runner

_START_SECONDS = _LOAD_SECONDS = 120
_CONFINED_LOAD = 3  # times the limit of a launch
Counts = dict[str, Any]  # from the CPU device's `Counters`
UNSHARED = "is in exclusive-process mode, so a kernel that hangs or faults ends the run"


class Guarded(NamedTuple):
    """An argument that points `skip` elements into its array. All of the array comes back."""

    array: np.ndarray
    skip: int = 0
    writable: bool = True  # Only the CPU device holds a kernel to this.


class Call(NamedTuple):
    kernel: str
    arguments: Sequence[str | float]  # numbers, and the names of arrays
    grid: Sequence[int]
    block: Sequence[int]
    shared: int = 0


class Launches(NamedTuple):
    """Calls that follow each other. Scratch arrays have a type and a count, and start unwritten."""

    arrays: Mapping[str, Guarded]
    calls: Sequence[Call]
    scratch: Mapping[str, tuple[str, int]] = {}

    @classmethod
    def of(
        cls, kernel: str, arguments: Sequence[Guarded | int], grid: int, block: int
    ) -> "Launches":
        arrays = {str(n): x for n, x in enumerate(arguments) if isinstance(x, Guarded)}
        values = [str(n) if isinstance(x, Guarded) else x for n, x in enumerate(arguments)]
        return cls(arrays, [Call(kernel, values, (grid,), (block,))])


class Result(NamedTuple):
    arrays: list[np.ndarray]  # the array arguments, as the kernel left them
    seconds: list[float]
    registers: int  # of each thread, on a GPU
    counts: list[Counts]  # of each call, if they were counted


@functools.cache
def is_unshared(location: str) -> bool:
    kind, index = parse_device(location)
    if found := kind == "cuda" and is_exclusive(index or 0):
        print(f"ptxgym: {location} {UNSHARED}", file=sys.stderr)
    return found


class Isolated:
    """Runs one kernel at a time in a worker process. `time_limit` is for each launch.

    `check` turns on the CPU device's checking mode. On that device, a `confined` worker has one
    thread and a limit on its memory, and keeps nothing from one module to the next.
    """

    def __init__(
        self, location: str, time_limit: float = 10, check: bool = False, confined: bool = False
    ) -> None:
        self.location, self.time_limit = location, time_limit
        self._options = [location, "check" if check else "", "confined" if confined else ""]
        self._load_seconds = _CONFINED_LOAD * time_limit if confined else _LOAD_SECONDS
        self.workers_started = 0
        self._process: Child | None = None
        self._kernel, self._started = "", False
        self._here: Runner | None = None

    def start(self) -> Child | Runner:
        """Starts the worker without waiting for it."""
        if is_unshared(self.location):
            opened = functools.partial(open_device, self.location, time_limit=self.time_limit)
            self._here = self._here or Runner(functools.cache(opened))
            self.workers_started = 1
            return self._here
        if self._process is None or not self._process.is_alive:
            self.close()
            self._process, self._started = Child(f"{__package__}.worker", *self._options), False
            self._stop = weakref.finalize(self, self._process.stop)
            self.workers_started += 1
        return self._process

    def close(self) -> None:
        if self._process is not None:
            self._process = None
            self._stop()

    def compile(self, source: str, arch: str, kernels: Sequence[str]) -> Compiled:
        """Compiles CUDA C++ under a time limit, since a source can keep NVRTC busy for ever."""
        self._kernel = "the compiler"
        reply, _ = self._ask(
            "compile", [], self._load_seconds, source=source, arch=arch, kernels=kernels
        )
        if "missing" in reply:
            raise ToolError(reply["missing"])
        return Compiled(**reply)

    def load(self, ptx: str, kernel: str, *more: str) -> None:
        kernels = [kernel, *more]
        self._kernel = ", ".join(kernels)
        self._ask("load", [], self._load_seconds, ptx=ptx, kernels=kernels)

    def launch(
        self, arguments: Sequence[Guarded | int], grid: int, block: int, repeats: int = 0
    ) -> Result:
        """Launches the kernel that was loaded last. With `repeats`, it is also timed."""
        return self.run(Launches.of(self._kernel, arguments, grid, block), repeats)

    def run(self, launches: Launches, repeats: int = 0, counted: bool = False) -> Result:
        """A confined worker on the CPU device can count what each call does."""
        reply, after = self._send("run", launches, repeats=repeats, counted=counted)
        return Result(after, **reply)

    def try_blocks(
        self, launches: Launches, blocks: Sequence[int] = (), races_only: bool = False
    ) -> None:
        """On the CPU device, runs these blocks of the grid, or else all, to see if one faults."""
        self._send("try_blocks", launches, blocks=list(blocks), races_only=races_only)

    def sample(
        self,
        arrays: Mapping[str, tuple[np.ndarray, int]],
        calls: Sequence[Call],
        blocks: Sequence[Sequence[int]],
        fuel: int,
    ) -> list[list[Counts]]:
        """Counts the first few of each call's `blocks`, until they have used some of the `fuel`.

        An array is a few values, and the count of elements through which they repeat.
        """
        values = [x for x, _ in arrays.values()]
        counts = {name: count for name, (_, count) in arrays.items()}
        return self._ask(
            "sample", values, self.time_limit, arrays=counts, calls=calls, blocks=blocks, fuel=fuel
        )[0]["samples"]

    def outcomes(self) -> list[tuple[str, int, int]]:
        """Returns the outcomes that a confined CPU worker has recorded since the last call."""
        return self._ask("outcomes", [], self.time_limit)[0]["outcomes"]

    def time(
        self, memory: list[Any], arrays: Mapping[str, tuple[int, int]], calls: Sequence[Call]
    ) -> float:
        """Runs the calls once. An array is an offset and a size in memory that a device lent."""
        reply, _ = self._ask("time", [], self.time_limit, memory=memory, arrays=arrays, calls=calls)
        return reply["seconds"]

    def _send(self, action: str, launches: Launches, **fields: Any) -> Message:
        arrays, calls, scratch = launches
        described = {name: (x.skip, x.writable) for name, x in arrays.items()}
        values = [x.array for x in arrays.values()]
        return self._ask(
            action,
            values,
            self.time_limit,
            arrays=described,
            calls=calls,
            scratch=scratch,
            **fields,
        )

    def _ask(self, action: str, values: list[np.ndarray], seconds: float, **fields: Any) -> Message:
        process, request = self.start(), {"action": action, **fields}
        try:
            if isinstance(process, Runner):
                reply = process.answer(request, values)
            else:
                reply = self._exchange(process, request, values, seconds)
            if "error" in reply[0] and not reply[0]["in_ptx"]:
                raise LaunchError(reply[0]["error"], reply[0]["line"])
        except BaseException as error:
            # Only the CPU device names a fault's line, and it survives the fault.
            if not (isinstance(error, LaunchError) and error.line):
                self.close()
            if isinstance(error, queue.Empty):
                raise TimeLimitError(self._kernel, seconds) from None
            raise
        if "error" in reply[0]:
            raise PtxError(reply[0]["error"])
        return reply

    def _exchange(
        self, process: Child, request: dict[str, Any], arrays: list[np.ndarray], seconds: float
    ) -> Message:
        if not self._started:
            self._started = process.replies.get(timeout=_START_SECONDS) is not None
            if not self._started:
                raise DeviceError(f"a worker could not start: {process.last_words()}")
        process.send(request, arrays)
        if (reply := process.replies.get(timeout=seconds)) is None:
            raise LaunchError(f"the worker died: {process.last_words()}")
        return reply
