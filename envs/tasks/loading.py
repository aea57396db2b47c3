"""Finds a task by its name or in a Python file."""

import dataclasses
import difflib
import os
import re
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from ...runtime import Device
from .base import BaseTask, read_task_file
from .inputs import check_task
from .kernel_task import KernelTask
from .ranges import within
from .sources.importing import SOURCE, source_task
from .suites import activations, bits, quant
from .suites.functions import FUNCTIONS
from .suites.kernels import KERNELS
from .task import Task
from .types import TaskError

SUITES = {"bits": bits.TASKS, "activations": activations.TASKS, "quant": quant.TASKS}
LISTED = {**SUITES, "functions": FUNCTIONS.values(), "kernels": KERNELS.values()}  # by suite
_BUILT_IN = {task.name: task for tasks in SUITES.values() for task in tasks}
_OF_ANY_KIND = _BUILT_IN | KERNELS

TaskLike = Task | str | os.PathLike[str]


def find_task(
    task: TaskLike | BaseTask,
    *,
    ranges: Sequence[tuple[float, float]] = (),
    atol: float | None = None,
    rtol: float | None = None,
    ban: Sequence[str] = (),
    include: Sequence[str] = (),
    define: Sequence[str] = (),
    types: Sequence[str] = (),
    device: str | Device = "auto",
) -> Task:
    """Loads an elementwise task from a name, a path or a Task, or raises `TaskError`.

    A path is a Python file, `file.cu:function` (with `include` and `define` for nvcc) or
    `file.ptx:function` (with `types`), and such a function runs on `device`. `ranges` has one range
    for all inputs or one for each. It and the tolerances replace the task's, and `ban` adds to it.
    """
    if isinstance(task, str) and (entry := FUNCTIONS.get(task)):
        found = source_task(entry.source, include, define, types, device)
        task = dataclasses.replace(found, name=task, summary=entry.summary)
        ranges = ranges or entry.ranges
        atol, rtol = (entry.atol if atol is None else atol), (entry.rtol if rtol is None else rtol)
    elif isinstance(task, str | os.PathLike) and SOURCE.fullmatch(os.fspath(task)):
        task = source_task(os.fspath(task), include, define, types, device)
    elif include or define or types:
        raise TaskError("-I, -D and --types go with a .cu or a .ptx file")
    task = _elementwise(task)
    changes: dict[str, Any] = {x: y for x, y in (("atol", atol), ("rtol", rtol)) if y is not None}
    if ban:
        changes["banned"] = (*task.banned, *([ban] if isinstance(ban, str) else ban))
    if ranges:
        changes |= within(task, ranges)
    if changes or _BUILT_IN.get(task.name) is not task:
        task = dataclasses.replace(task, **changes) if changes else task
        if not (task.origin and task.origin.unbounded):  # It may take for ever to run.
            check_task(task)
    return task


def find_any_task(task: TaskLike | BaseTask) -> TaskLike | BaseTask:
    """A built-in task, or that of a Python file, of any kind. All else is left to `find_task`."""
    if isinstance(task, str) and task in _OF_ANY_KIND:
        return _OF_ANY_KIND[task]
    is_file = isinstance(task, str | os.PathLike) and os.fspath(task).endswith(".py")
    return _load(Path(task)) if is_file else task  # pyright: ignore[reportArgumentType]


def find_kernel_task(task: TaskLike | BaseTask) -> KernelTask:
    found = find_any_task(task)
    if not isinstance(found, KernelTask):
        raise TaskError(f"{task!r} is not a KernelTask, nor one of {', '.join(KERNELS)}")
    return found


def _elementwise(task: Any) -> Task:
    if isinstance(task := find_any_task(task), str | os.PathLike):
        if not os.path.isfile(name := os.fsdecode(task)):
            known = [*_OF_ANY_KIND, *FUNCTIONS]
            close = difflib.get_close_matches(name.lower().replace("_", "-"), known, 1, 0.3)
            hint = f"did you mean {close[0]}? " if close else ""
            raise TaskError(f"unknown task {name!r}: {hint}`ptxgym tasks` lists them")
        task = _load(Path(name))
    if not isinstance(task, BaseTask):
        raise TaskError(f"a task is a name, a path or a Task, not {type(task).__name__}")
    if not isinstance(task, Task):
        raise TaskError(f"{task.name} is {task.KIND}, and this takes only elementwise tasks")
    return task


def run_file(path: Path) -> ModuleType:
    """Runs a file as Python would, so that it can import its neighbours."""
    source = read_task_file(path)
    module = ModuleType(re.sub(r"\W", "_", f"ptxgym_task_{path.stem}", flags=re.ASCII))
    module.__file__, sys.modules[module.__name__] = str(path), module
    folder = str(path.resolve().parent)
    sys.path.append(folder)
    try:
        exec(compile(source, str(path), "exec"), module.__dict__)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        cause = str(error) if isinstance(error, TaskError) else f"{type(error).__name__}: {error}"
        raise TaskError(f"{path}{''.join(lines[-1:])}: {cause}") from error
    finally:
        sys.path.remove(folder)
    return module


def _load(path: Path) -> BaseTask:
    module = run_file(path)
    tasks = [value for value in vars(module).values() if isinstance(value, BaseTask)]
    task = vars(module).get("task", tasks[0] if len(tasks) == 1 else None)
    if not isinstance(task, BaseTask):
        raise TaskError(f"{path} must define `task = Task(...)`")
    return dataclasses.replace(cast(Any, task), name=path.stem) if task.name == "task" else task
