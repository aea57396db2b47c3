"""Worker processes that take a case through its steps. A crash or a hang costs only that case."""

import os
import queue
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

from ...runtime.children import Child, Message, listen_to_parent
from ...runtime.device import usable_cores
from .progress import Progress

_STARTING_SECONDS = 300
_CACHES = ("PTXGYM_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
_CORES = sorted(getattr(os, "sched_getaffinity", lambda _: ())(0))
Outcome = dict[str, Any]  # of a step: a row, a `failure`, or nothing yet
Case = TypeVar("Case")
Result = TypeVar("Result")


class Workers(AbstractContextManager["Workers"]):
    """Each runs the module `{suite}_worker`, which calls `serve`.

    One step may take `limit` seconds, if any. `progress` has the cases that are still to do.
    """

    def __init__(
        self,
        suite: str,
        device: str | None,
        limit: float | None,
        cases: Collection[str],
        *settings: Any,
    ) -> None:
        from ...nn_ptx.backend.problems import device_name, torch_device

        if limit is not None and not 0 < limit < threading.TIMEOUT_MAX:
            raise ValueError(f"the limit must be a positive number of seconds, not {limit}")
        self.device = torch_device(device or "auto")
        self.progress = Progress(cases, device_name(self.device), *settings)
        self._command, self._limit = (f"{suite}_worker", str(self.device)), limit
        self._all, self.is_stopped = list[Child](), False
        self._own = threading.local()
        self.folder = Path(tempfile.mkdtemp())

    def caches(self, *names: str) -> dict[str, str]:
        """The environment of a worker whose caches are at first empty."""
        return {cache: str(self.folder.joinpath(*names, cache)) for cache in _CACHES}

    def map(
        self, solve: Callable[[Case], Result], cases: Iterable[Case], at_once: int
    ) -> list[Result]:
        """Solves each case on a thread. After an error or Ctrl-C, no further case begins."""
        pool = ThreadPoolExecutor(at_once)
        try:
            return list(pool.map(solve, cases))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def map_on_cores(
        self, solve: Callable[[Case, int], Result], cases: Iterable[Case]
    ) -> list[Result]:
        """As `map`, with a core's number that no other case has meanwhile."""
        cores = queue.SimpleQueue[int]()
        for core in range(usable_cores()):
            cores.put(core)

        def on_a_core(case: Case) -> Result:
            core = cores.get()
            try:
                return solve(case, core)
            finally:
                cores.put(core)

        return self.map(on_a_core, cases, usable_cores())

    def of_this_thread(self, environment: Mapping[str, str] | None = None) -> Child:
        """A worker serves its thread's cases until one fails, since it takes seconds to start."""
        child = getattr(self._own, "child", None)
        if child is None or not child.is_alive:
            self._own.child = child = self.started(environment)
        return child

    def started(self, environment: Mapping[str, str] | None = None) -> Child:
        """Inductor gets one core in it."""
        variables = {**os.environ, "TORCHINDUCTOR_COMPILE_THREADS": "1", **(environment or {})}
        # In a session of its own it does not hear Ctrl-C, which would count as a crash.
        self._all.append(child := Child(*self._command, env=variables, start_new_session=True))
        if failure := self._reply(child, _STARTING_SECONDS).get("failure"):
            raise OSError(f"a worker cannot start: {failure}")
        return child

    def step(self, child: Child, **case: Any) -> Outcome:
        """The first of a new case, or else the next. A worker that fails is stopped."""
        child.send(case)
        return self._reply(child, self._limit)

    def _reply(self, child: Child, limit: float | None) -> Outcome:
        try:
            reply = child.replies.get(timeout=limit)
            found = reply[0] if reply else {"failure": f"it crashed: {child.last_words()}"}
        except queue.Empty:
            found = {"failure": f"it hung for {limit:g} s"}
        if "failure" in found:
            child.stop()  # The card may refuse all its later work.
        return found

    def __exit__(self, *_: object) -> None:
        self.is_stopped = True
        for child in self._all:
            child.process.kill()
        shutil.rmtree(self.folder, ignore_errors=True)


def own_device() -> Any:
    """PyTorch's, in a worker."""
    import torch

    if sys.argv[1] != "cpu":
        torch.cuda.set_device(sys.argv[1])
    return torch.device(sys.argv[1])


def keep_to(first: int = 0, stop: int | None = None) -> None:
    """To a slice of the cores that the process began with, where the system can."""
    if cores := _CORES[first:stop]:
        os.sched_setaffinity(0, cores)


def cause_of(error: Exception) -> str:
    text = str(getattr(error, "inner_exception", error)).strip()
    return text.partition("\n")[0] or type(error).__name__


def serve(steps_of: Callable[..., Iterator[Outcome]]) -> None:
    """`steps_of` gets a case's fields as keywords."""
    requests: queue.Queue[Message] = queue.Queue()
    reply, steps = listen_to_parent(requests.put), iter(())
    reply({})
    while True:
        case, _ = requests.get()
        steps = steps_of(**case) if case else steps
        try:
            reply(next(steps))
        except Exception as error:
            reply({"failure": cause_of(error)})
