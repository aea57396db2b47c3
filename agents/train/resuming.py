"""The settings and the budget with which an elementwise run goes on."""

from pathlib import Path
from typing import Any

from ...envs import Task
from ...envs.tasks.sources.importing import file_of
from ...files import FileError
from ...grammar.table import parse_arch
from ...runtime import Device
from ..common.folder import RUN
from ..common.search import Progress
from ..common.settings import Settings

_FIXED_FOR_A_RUN = ("agent", "seed", "arch", "max_instructions", "without", "policy", "grammar")
_NO_TIME = 1e-9  # A budget of 0 would mean none.

Budget = tuple[float | None, int | None]  # seconds and evaluations


def budget_left(folder: Path, done: Progress, settings: Settings, renew: bool) -> Budget:
    run = _saved_run(folder)
    seconds = settings.seconds and run["until"] - done.seconds
    evaluations = settings.evaluations and run["until_evaluations"] - done.evaluations
    if all(x is None or x > 0 for x in (seconds, evaluations)):
        return seconds, evaluations
    return (settings.seconds, settings.evaluations) if renew else (_NO_TIME, None)


def _saved_run(folder: Path) -> dict[str, Any]:
    run = {"until_evaluations": 0} | RUN.read_json(folder / "run.json")
    kinds = {"task": dict, "settings": dict, "until": int | float, "until_evaluations": int}
    if not all(isinstance(run.get(name), kind) for name, kind in kinds.items()):
        raise FileError(f"{folder / 'run.json'} is damaged")
    return run


def resumed_settings(folder: Path, task: Task, options: dict[str, Any], device: Device) -> Settings:
    """On an older card than the run began for, it goes on with that card's instructions."""
    run = _saved_run(folder)
    now = task.identity() if "values" in run["task"] else task.first_identity()
    changed = [name for name, value in now.items() if run["task"].get(name) != value]
    if device.is_gpu and isinstance(arch := run["settings"].get("arch"), int):
        run["settings"]["arch"] = min(arch, device.arch)
    if changed:
        raise FileError(
            f"{folder} holds a run of another task, {run['task'].get('name')}: "
            f"its {' and '.join(changed)} differ"
        )
    if "arch" in options:
        options = options | {"arch": parse_arch(options["arch"])}
    if "without" in options:
        options = options | {"without": list(Settings(without=options["without"]).without)}
    # In runs from before the finisher, which lack this setting, `ppo` meant plain PPO.
    if "without" not in run["settings"] and run["settings"].get("agent") == "ppo":
        run["settings"]["agent"] = "plain-ppo"
    if (run["settings"].get("agent"), options.get("agent")) == ("plain-ppo", "ppo"):
        options = options | {"agent": "plain-ppo"}
    for name in _FIXED_FOR_A_RUN:
        if name in options and options[name] != run["settings"].get(name):
            raise FileError(
                f"the run in {folder} has {name} {run['settings'].get(name)}, not {options[name]}"
            )
    try:
        # `first` is left behind, or a run that has been solved could never go on.
        gone = {"start": None} if not file_of(run["settings"].get("start") or "").is_file() else {}
        return Settings(**run["settings"] | {"first": False} | gone | options)
    except TypeError as error:
        raise FileError(f"{folder / 'run.json'} is damaged: {error}") from None
