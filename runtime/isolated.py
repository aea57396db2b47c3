"""Runs untrusted PTX in another process.

A GPU cannot stop an endless kernel, and after an illegal address its process can never use it
again. So a kernel that hangs or faults costs this worker, and the next one gets a new worker.
A card in exclusive-process mode admits no second process, so there kernels run in this one.
"""

import functools
import queue
import sys
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..grammar.ptx import PtxError
from .children import Child, Message
from .cuda import is_exclusive
from .errors import DeviceError, LaunchError, TimeLimitError
from .opening import open_device, parse_device
from .worker import Runner

_START_SECONDS = _LOAD_SECONDS = 120
UNSHARED = "is in exclusive-process mode, so a kernel that hangs or faults ends the run"


class Guarded(NamedTuple):
    """An argument that points `skip` elements into its array. All of the array comes back."""

    array: np.ndarray
    skip: int = 0


class Result(NamedTuple):
    arrays: list[np.ndarray]  # the array arguments, as the kernel left them
    seconds: list[float]
    registers: int  # of each thread, on a GPU


@functools.cache
def is_unshared(location: str) -> bool:
    kind, index = parse_device(location)
    if found := kind == "cuda" and is_exclusive(index or 0):
        print(f"ptxgym: {location} {UNSHARED}", file=sys.stderr)
    return found


class Isolated:
    """Runs one kernel at a time in a worker process. `time_limit` is for each launch.

    `check` turns on the CPU device's checking mode.
    """

    def __init__(self, location: str, time_limit: float = 10, check: bool = False) -> None:
        self.location, self.time_limit = location, time_limit
        self._options = (location, "check") if check else (location,)
        self.workers_started = 0
        self._process: Child | None = None
        self._kernel, self._started = "", False
        self._here: Runner | None = None

    def start(self) -> Child | Runner:
        """Starts the worker without waiting for it."""
        if is_unshared(self.location):
            self._here = self._here or Runner(
                open_device(self.location, time_limit=self.time_limit)
            )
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

    def load(self, ptx: str, kernel: str) -> None:
        self._kernel = kernel
        self._ask({"ptx": ptx, "kernel": kernel}, [], _LOAD_SECONDS)

    def launch(
        self, arguments: Sequence[Guarded | int], grid: int, block: int, repeats: int = 0
    ) -> Result:
        """Launches the kernel that was loaded last. With `repeats`, it is also timed."""
        reply, after = self._launch(arguments, grid=grid, block=block, repeats=repeats)
        return Result(after, reply["seconds"], reply["registers"])

    def try_blocks(
        self, arguments: Sequence[Guarded | int], grid: int, block: int, blocks: Sequence[int] = ()
    ) -> None:
        """On the CPU device, runs these blocks of the grid, or else all, to see if one faults."""
        self._launch(arguments, grid=grid, block=block, blocks=list(blocks))

    def _launch(self, arguments: Sequence[Guarded | int], **fields: Any) -> Message:
        arrays, described = [], []
        for argument in arguments:
            if isinstance(argument, Guarded):
                described.append({"array": len(arrays), "skip": argument.skip})
                arrays.append(argument.array)
            else:
                described.append(argument)
        request = {"kernel": self._kernel, "arguments": described, **fields}
        return self._ask(request, arrays, self.time_limit)

    def _ask(self, request: dict[str, Any], arrays: list[np.ndarray], seconds: float) -> Message:
        process = self.start()
        try:
            if isinstance(process, Runner):
                reply = process.answer(request, arrays)
            else:
                reply = self._exchange(process, request, arrays, seconds)
            if "error" in reply[0] and not reply[0]["in_ptx"]:
                raise LaunchError(reply[0]["error"], reply[0]["line"])
        except BaseException as error:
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
