"""Hands jobs to workers, and gives a job another try when its worker dies."""

import collections
import contextlib
import os
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

from ...runtime import DeviceError
from ...runtime.children import Child
from ...runtime.cuda import arch_of, gpu_count, usable_gpus
from ...runtime.device import usable_cores
from ...runtime.opening import parse_device

TRIES = 3


class Job(Protocol):
    """A frozen dataclass of plain data. Its work leaves files in its `folder`."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    module: ClassVar[str]  # that a worker process runs

    @property
    def folder(self) -> str: ...

    @property
    def threads(self) -> int: ...

    def with_paths(self, change: Callable[[str], str]) -> Self: ...


AnyJob = TypeVar("AnyJob", bound=Job)


class Lost(NamedTuple):
    cause: str
    begun: bool = True


class Worker(Protocol):
    def wait_until_ready(self) -> None: ...

    def run(self, job: Job) -> Lost | None:
        """Returns None once the job's folder has its result or its error."""

    def interrupt(self) -> None:
        """As Ctrl-C does to `train`."""

    def close(self) -> None: ...


class Process:
    """A worker on this machine. Its process serves many jobs, since it takes seconds to start."""

    def __init__(self, location: str, environment: Mapping[str, str] = {}) -> None:
        self._location, self._environment = location, environment
        self._child: Child | None = None
        self._stopped, self._lock = False, threading.Lock()

    def wait_until_ready(self) -> None:
        """It always is."""

    def run(self, job: Job, cwd: str | None = None) -> Lost | None:
        with self._lock:
            if self._stopped:
                return Lost("it was interrupted")
            if not (self._child and self._child.is_alive):
                threads = {"OMP_NUM_THREADS": str(job.threads)}
                self._child = Child(
                    job.module,
                    self._location,
                    cwd=cwd,
                    env={**os.environ, **threads, **self._environment},
                    start_new_session=True,  # or a terminal's Ctrl-C would reach it twice
                )
            child = self._child
            child.send(asdict(job))
        if child.replies.get() is not None:
            return None
        with self._lock:
            if self._child is child:
                cause, self._child = child.last_words(), None
                child.stop()
                return Lost(cause)
        return Lost("it was interrupted")

    def interrupt(self) -> None:
        with self._lock:
            self._stopped = True
            if self._child:
                self._child.send({})

    def restart(self) -> None:
        with self._lock:
            if self._child:
                self._child.stop()
            self._child = None

    def close(self) -> None:
        self._stopped = True
        self.restart()


def local_gpus(device: str) -> list[int]:
    """The cards that a sweep on this device can use. It raises if it needs one, and has none."""
    if device != "auto":
        return [] if device == "cpu" else list(range(gpu_count()))
    try:
        return usable_gpus()
    except DeviceError:
        return []


def local_workers(
    device: str, threads: int, most: int | None, sharing: int = 1
) -> tuple[str, list[Worker]]:
    """The kind of device, and `sharing` workers for each GPU, or else for each `threads` cores."""
    if ":" in device:
        # A context in this process would lock the worker out of a card in exclusive mode.
        arch_of(index := parse_device(device)[1] or 0)
        locations = ([f"cuda:{index}"] * sharing)[:most]
    else:
        locations = [f"cuda:{index}" for index in local_gpus(device) * sharing][:most]
    kind = "cuda" if locations else "cpu"
    locations = locations or ["cpu"] * (most or max(1, usable_cores() // threads))
    return kind, list(map(Process, locations))


def run_jobs(
    jobs: Sequence[AnyJob], workers: Sequence[Worker], on_end: Callable[[AnyJob, Lost | None], None]
) -> None:
    """The first Ctrl-C waits for the running jobs to save their state. A second does not."""
    waiting: queue.SimpleQueue[AnyJob | None] = queue.SimpleQueue()
    ended: queue.SimpleQueue[tuple[AnyJob, Lost | None] | Exception] = queue.SimpleQueue()
    running, losses, left = set[str](), collections.Counter[str](), len(jobs)

    def serve(worker: Worker) -> None:
        try:
            while True:
                worker.wait_until_ready()
                if (job := waiting.get()) is None:
                    return
                running.add(job.folder)
                try:
                    lost = worker.run(job)
                finally:
                    running.discard(job.folder)
                ended.put((job, lost))
        except Exception as error:
            ended.put(error)

    def dismiss() -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                waiting.get_nowait()
        for _ in workers:
            waiting.put(None)

    for job in jobs:
        waiting.put(job)
    try:
        for worker in workers:
            threading.Thread(target=serve, args=[worker], daemon=True).start()
        while left:
            if isinstance(item := ended.get(), Exception):
                raise item
            job, lost = item
            losses[job.folder] += bool(lost and lost.begun)
            if lost and losses[job.folder] < TRIES:
                waiting.put(job)
            else:
                left -= 1
                on_end(job, lost)
    except KeyboardInterrupt:
        dismiss()
        for worker in workers:
            worker.interrupt()
        while running:
            with contextlib.suppress(queue.Empty):
                ended.get(timeout=0.1)
        raise
    finally:
        dismiss()
        for worker in workers:
            worker.close()
