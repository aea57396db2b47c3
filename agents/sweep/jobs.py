"""One run of a sweep as plain data, and the conditions under which runs may be pooled."""

import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from ...envs.tasks.base import BaseTask, digest
from ...envs.tasks.sources.importing import SOURCE, file_of
from ...envs.tasks.spec import TaskSpec
from ...files import read_unpacked
from ...grammar.table import parse_arch
from ..common import plug_ins
from ..common.catalogue import OPTIONAL
from ..common.settings import PATHS, Settings, is_plug_in

Conditions = dict[str, dict[str, Any]]  # of the sweep, the task and the agent


@dataclass(frozen=True)
class Job:
    task: TaskSpec
    options: dict[str, Any]  # of `train`, with the agent and the seed
    folder: str
    conditions: Conditions
    task_name: str
    agent_name: str  # as the user gave it; a node may find its file elsewhere
    module: ClassVar[str] = f"{__package__}.worker"

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Job":
        return cls(TaskSpec(**fields.pop("task")), **fields)

    @property
    def threads(self) -> int:
        return self.conditions["sweep"]["threads"]

    def __str__(self) -> str:
        return f"{self.task_name}, {self.agent_name}, seed {self.options['seed']}"

    def with_paths(self, change: Callable[[str], str]) -> "Job":
        """Passes the path of each file that it names through `change`."""

        def named(text: str) -> str:
            if found := SOURCE.fullmatch(text):
                return change(found[1]) + text[found.end(1) :]
            return change(text) if Path(text).is_file() or text.endswith(".py") else text

        def plugged(text: str) -> str:
            module, _, name = text.rpartition(":")
            if module.endswith(".py"):
                return f"{change(module)}:{name}"
            change(f"{module}.py")  # It is imported from the current folder, if it lies there.
            return text

        options = {x: named(self.options[x]) for x in PATHS if x in self.options}
        for role in ("agent", "reward"):
            if is_plug_in(self.options.get(role)):
                options[role] = plugged(self.options[role])
        examples = self.task.examples and change(self.task.examples)
        task = replace(self.task, name=named(self.task.name), examples=examples)
        return replace(self, task=task, options=self.options | options)


def _file_digest(name: str) -> str:
    """Of what the file holds, and of the function's name if there is one."""
    function = found[3] or "" if (found := SOURCE.fullmatch(name)) else ""
    return digest(read_unpacked(file_of(name)), function.encode())


def _source(plug_in: str) -> str:
    """A function's name, and the hash of its file."""
    found = plug_ins.load(plug_in)
    path = getattr(inspect.getmodule(found), "__file__", None)
    return f"{plug_in.rpartition(':')[2]} {path and digest(read_unpacked(Path(path)))}"


def task_conditions(task: BaseTask) -> dict[str, Any]:
    return task.first_identity() | task.identity()


def option_conditions(options: dict[str, Any]) -> Conditions:
    """Defaults are filled in, and a file stands for what it holds."""
    given = dict(options)
    tune = bool(given.pop("tune", False))
    found = asdict(Settings(**given))
    found |= {x: _file_digest(found[x]) for x in PATHS if found[x]}
    found |= {x: _source(found[x]) for x in ("agent", "reward") if is_plug_in(found[x])}
    found |= {"without": list(found["without"]), "tune": tune}
    found["arch"] = found["arch"] and parse_arch(found["arch"])
    del found["seed"]
    return {"agent": {x: found.pop(x) for x in ("agent", *OPTIONAL)}, "sweep": found}


def difference(earlier: dict[str, Any], now: dict[str, Any]) -> str:
    """In words, or "" if there is none. A setting that an earlier release lacked is passed over."""
    names = [x for x in now if x != "answers" or "values" not in earlier.keys() & now.keys()]
    changed = [name for name in names if earlier.get(name, now[name]) != now[name]]
    return ", ".join(f"{name} {earlier[name]} and not {now[name]}" for name in changed)
