"""Trains on a task of any kind."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from ...envs import KernelTask, Task
from ...envs.tasks.base import BaseTask
from ...envs.tasks.loading import TaskLike, find_any_task
from ...runtime import Device
from ..common.report import BaseReport
from ..kernels.run import check_kernel_options, train_kernel
from .assembly import check_files
from .elementwise import check_elementwise_options, train_elementwise


class Kind(NamedTuple):
    """How one kind of task is trained on."""

    train: Callable[..., BaseReport]  # It takes the arguments of `train` below.
    check_options: Callable[[dict[str, Any]], None]
    kept: str  # the file without which a run has nothing to go on from
    budget_is_kept: bool = False  # whether a resumed run knows what it has left, and takes `renew`
    check_files: Callable[..., None] = lambda task, settings, device: None


KINDS: dict[type, Kind] = {
    Task: Kind(train_elementwise, check_elementwise_options, "checkpoint.npz", True, check_files),
    KernelTask: Kind(train_kernel, check_kernel_options, "best.sass"),
}


def kind_of(task: TaskLike | BaseTask) -> Kind:
    """What is still a name is left to the elementwise kind, which reads CUDA and PTX."""
    return next((kind for type_, kind in KINDS.items() if isinstance(task, type_)), KINDS[Task])


def train(
    task: TaskLike | BaseTask,
    seconds: float | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    device: str | Device = "auto",
    resume: bool = False,
    renew: bool = True,
    progress: bool = True,
    **options: Any,
) -> Any:
    """Searches for a program, and saves the run in `out`, by default a new folder under `runs/`.

    `options` are the fields of `Settings`, and `agent` and `reward` may also be functions. With
    `resume`, the run in `out` (by default the task's latest) goes on for `seconds` or `evaluations`
    more, or else for what it had left. If that is nothing, it gets its budget again, unless `renew`
    is off. Ctrl-C ends the search early, and saves everything.
    It returns a `Report`, or for a kernel task what `train_kernel` does.
    """
    options = {name: x for name, x in {**options, "seconds": seconds}.items() if x is not None}
    (kind := kind_of(task := find_any_task(task))).check_options(options)
    options |= {"renew": renew} if kind.budget_is_kept else {}
    return kind.train(task, out=out, device=device, resume=resume, progress=progress, **options)
