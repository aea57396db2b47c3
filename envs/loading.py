"""Finds a task by its name or in a Python file."""

import dataclasses
import difflib
import os
import sys
import traceback
import types
from pathlib import Path

from ..files import FileError, read_text
from .inputs import check_task
from .suites import activations, bits, quant
from .task import Task
from .types import TaskError

SUITES = {"bits": bits.TASKS, "activations": activations.TASKS, "quant": quant.TASKS}
_BUILT_IN = {task.name: task for tasks in SUITES.values() for task in tasks}

TaskLike = Task | str | os.PathLike[str]


def find_task(task: TaskLike) -> Task:
    """Takes a name, a path or a Task. Raises `TaskError` with the cause if it cannot be used."""
    if isinstance(task, str) and task in _BUILT_IN:
        return _BUILT_IN[task]
    if isinstance(task, str | os.PathLike):
        name = os.fspath(task)
        if not (name.endswith(".py") or os.path.isfile(name)):
            close = difflib.get_close_matches(name.lower().replace("_", "-"), _BUILT_IN, 1, 0.3)
            hint = f"did you mean {close[0]}? " if close else ""
            raise TaskError(f"unknown task {name!r}: {hint}`ptxgym tasks` lists them")
        task = _load(Path(name))
    if not isinstance(task, Task):
        raise TaskError(f"a task is a name, a path or a Task, not {type(task).__name__}")
    check_task(task)
    return task


def _load(path: Path) -> Task:
    """Runs the file as Python would, so that it can import its neighbours."""
    try:
        source = read_text(path)
    except FileError as error:
        raise TaskError(str(error)) from None
    module = types.ModuleType(f"ptxgym_task_{path.stem}")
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
    tasks = [value for value in vars(module).values() if isinstance(value, Task)]
    task = vars(module).get("task", tasks[0] if len(tasks) == 1 else None)
    if not isinstance(task, Task):
        raise TaskError(f"{path} must define `task = Task(...)`")
    return dataclasses.replace(task, name=path.stem) if task.name == "task" else task
