"""Turns a sweep's arguments into jobs, and refuses bad ones before anything runs."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

from ...envs.tasks.base import BaseTask
from ...envs.tasks.loading import LISTED
from ...envs.tasks.spec import TaskSpec
from ...files import FileError
from ...ptx_kernels.launching import shared_device
from ...runtime.checks import check_count
from ...runtime.device import usable_cores
from ..common.catalogue import takes
from ..common.folder import stem
from ..common.settings import PATHS, Settings
from ..train.run import kind_of
from .jobs import Job, difference, option_conditions, task_conditions
from .records import Record

MAX_RUNS = 100_000
_OF_THE_TASK = [field.name for field in dataclasses.fields(TaskSpec)][1:]

Names = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def _names(what: str, given: Names) -> list[str]:
    many = isinstance(given, Iterable) and not isinstance(given, str)
    texts: list[Any] = list(cast(Iterable[Any], given)) if many else [given]
    if not all(isinstance(text, str | os.PathLike) for text in texts):
        raise ValueError(f"a sweep's {what} run in other processes, so give their names or paths")
    names = []
    for text in map(os.fspath, texts):  # A comma may also be part of a path, or of a template.
        whole = "<" in text or os.path.isfile(text) or os.path.isfile(text.rpartition(":")[0])
        names += [text] if whole else filter(None, map(str.strip, text.split(",")))
    if not names:
        raise ValueError(f"a sweep needs {what}")
    return list(dict.fromkeys(names))


def _task_names(tasks: Names) -> list[str]:
    suites = {name: [task.name for task in suite] for name, suite in LISTED.items()}
    names = (x for name in _names("tasks", tasks) for x in suites.get(name, [name]))
    return list(dict.fromkeys(names))


def _folder_name(name: str) -> str:
    """Of a long name it keeps the end, where a path has its file."""
    return stem(name[-60:]).strip("-") or "unnamed"


def _check_folders(what: str, names: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if (folder := _folder_name(name).lower()) in seen:
            raise ValueError(f"the {what} {seen[folder]} and {name} would share a folder")
        seen[folder] = name


def _by_agent(agents: list[str], options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """An option goes to the agents that take it. If none does, they all get it, and refuse it."""
    unused = [name for name in options if not any(takes(agent, name) for agent in agents)]
    return {
        agent: {x: y for x, y in options.items() if takes(agent, x) or x in unused}
        | {"agent": agent}
        for agent in agents
    }


def plan(tasks: Names, agents: Names, seeds: int, out: Path, options: dict[str, Any]) -> list[Job]:
    """One seed comes after another, so that a sweep that is cut short is still a fair one."""
    options = {x: os.fspath(y) if isinstance(y, os.PathLike) else y for x, y in options.items()}
    of_the_task = {name: options.pop(name) for name in _OF_THE_TASK if name in options}
    options |= {name: os.path.abspath(options[name]) for name in PATHS if name in options}
    options.setdefault("seconds", None if "evaluations" in options else Settings.seconds)
    seeds = check_count("seeds", seeds)
    first = Settings(seed=options.pop("seed", 0)).seed
    names, by_agent = _task_names(tasks), _by_agent(_names("agents", agents), options)
    if (count := len(names) * len(by_agent) * seeds) > MAX_RUNS:
        raise ValueError(f"{count:,} runs are over the limit of {MAX_RUNS:,}")
    Settings(seed=first + seeds - 1)  # It checks the last seed.
    conditions = {agent: option_conditions(own) for agent, own in by_agent.items()}
    specs = [TaskSpec(name, **of_the_task) for name in names]
    # nvcc takes seconds for each function, and a task's Python file must not run in a thread.
    with ThreadPoolExecutor(usable_cores()) as pool:
        compiled = {x.name: pool.submit(x.load, "cpu") for x in specs if x.is_source}
        loaded = [compiled[x.name].result() if x.is_source else x.load("cpu") for x in specs]
    _check_folders("tasks", (task.name for task in loaded))
    _check_folders("agents", by_agent)
    _check_fit(loaded, by_agent.values())
    meanings = list(map(task_conditions, loaded))
    return [
        Job(
            spec,
            own | {"seed": seed},
            str(out.absolute() / _folder_name(task.name) / _folder_name(agent) / f"seed-{seed}"),
            conditions[agent] | {"task": meaning},
            task.name,
            agent,
        )
        for seed in range(first, first + seeds)
        for spec, task, meaning in zip(specs, loaded, meanings, strict=True)
        for agent, own in by_agent.items()
    ]


def _check_fit(tasks: list[BaseTask], by_agent: Iterable[dict[str, Any]]) -> None:
    one_of_each_kind = {type(task): task for task in reversed(tasks)}.values()
    for options in by_agent:
        for task in tasks:
            kind_of(task).check_options({name: x for name, x in options.items() if x is not None})
        settings = Settings(**{name: x for name, x in options.items() if name != "tune"})
        for task in tasks if settings.start else one_of_each_kind:  # A start may suit only some.
            kind_of(task).check_files(task, settings, shared_device("cpu"))


def refuse_unlike(jobs: list[Job], records: Mapping[Path, Record]) -> None:
    """All runs in a folder share their settings, and a name means one task or agent there."""

    def parts(folder: Path) -> dict[str, str]:
        return {"sweep": "", "task": folder.parts[-3], "agent": folder.parts[-2]}

    wanted = {
        (part, name): job.conditions[part]
        for job in jobs
        for part, name in parts(Path(job.folder)).items()
    }
    for folder, record in records.items():
        for part, name in () if record.error else parts(folder).items():
            if changed := difference(record.conditions[part], wanted.get((part, name), {})):
                what = f"another {part} named {name}" if name else "other settings"
                raise FileError(
                    f"{folder.parents[2]} holds runs with {what} ({changed}), "
                    "and unlike runs are never pooled: give another --out"
                )
