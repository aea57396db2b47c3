"""Runs a search from its settings to its report."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ...envs import KernelTask, Task, TaskError, find_task
from ...envs.comparison import acceptable
from ...envs.inputs import edge_inputs, random_inputs
from ...envs.lifting import UNBOUNDED, lift_task
from ...envs.loading import TaskLike, find_any_task
from ...envs.sources.tasks import file_of
from ...envs.types import FloatType
from ...files import FileError, announced
from ...grammar.table import parse_arch
from ...runtime import Device, open_device
from .. import plug_ins
from ..search import Agent, Progress, Search
from ..settings import PATHS, Settings
from . import checkpoint
from .assembly import make_scorer, make_search
from .conclusion import Conclusion, hand_over
from .folder import REPORT, RUN, check_folder, claimed, identity, latest_folder, new_folder
from .report import Report

_CHECKPOINT_SECONDS = 2
_FIXED_FOR_A_RUN = ("agent", "seed", "arch", "max_instructions", "without", "policy", "grammar")
_NO_TIME = 1e-9  # A budget of 0 would mean none.

Budget = tuple[float | None, int | None]  # seconds and evaluations


def train(
    task: TaskLike | KernelTask,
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
    check_options(task := find_any_task(task), options)
    if isinstance(task, KernelTask):
        from ..kernels import train_kernel  # It imports this package.

        return train_kernel(
            task, out=out, device=device, resume=resume, progress=progress, **options
        )
    options.pop("tune", None)
    given = {x: options[x] for x in ("agent", "reward") if callable(options.get(x))}
    options |= {name: plug_ins.name_of(x) for name, x in given.items()}
    options |= {x: os.path.abspath(options[x]) for x in PATHS if x in options}
    budgets = {name: options.get(name) for name in ("seconds", "evaluations")}
    options |= budgets if any(x is not None for x in budgets.values()) else {}
    settings, task = Settings(**options), find_task(task, device=device)
    unbounded = task.origin and task.origin.unbounded and lift_task(task).obstacle == UNBOUNDED
    if not unbounded:
        _refuse_loose_tolerance(task)
    folder = Path(out) if out is not None else latest_folder(task) if resume else None
    if folder is not None:
        check_folder(folder, resume)
    if folder is not None and resume:
        settings = _resumed_settings(folder, task, options)
    with ExitStack() as stack:
        done, saved, left = Progress(), None, (settings.seconds, settings.evaluations)
        if folder is not None and resume:
            stack.enter_context(claimed(folder, resume))
            done, saved = checkpoint.load(folder)
            left = left if any(budgets.values()) else _left(folder, done, settings, renew)
        prepared, device = None, open_device(device)
        with announced("preparing the search; the first run compiles for a minute", progress, 6):
            if not unbounded:  # Such a function may never return, so it is not run.
                scorer, settings = make_scorer(task, settings, device, checkpoint.table_of(saved))
                prepared = make_search(scorer, settings, done, given)
                stack.callback(prepared[0].judge.close)
        folder = folder or new_folder(task)
        if not resume:
            stack.enter_context(claimed(folder, resume))
        elif prepared:
            checkpoint.restore(folder, saved, *prepared)
        run = {
            "task": identity(task),
            "settings": asdict(settings),
            "until": done.seconds + (left[0] or 0),
            "until_evaluations": done.evaluations + (left[1] or 0),
        }
        RUN.write_json(folder / "run.json", run)
        if prepared:
            return _run(*prepared, folder, left, progress)
        return _keep_yours(task, Report.unsearched(task, UNBOUNDED, settings, device, folder))


def check_options(task: TaskLike | KernelTask, options: dict[str, Any]) -> None:
    """Refuses those that do not go with this kind of task."""
    if isinstance(task, KernelTask):
        from ..kernels import check_kernel_options

        check_kernel_options(options)
    elif options.get("tune"):
        raise ValueError("only kernel tasks can be tuned: `ptxgym tasks kernels` lists them")


def _left(folder: Path, done: Progress, settings: Settings, renew: bool) -> Budget:
    run = _saved_run(folder)
    seconds = settings.seconds and run["until"] - done.seconds
    evaluations = settings.evaluations and run["until_evaluations"] - done.evaluations
    if all(x is None or x > 0 for x in (seconds, evaluations)):
        return seconds, evaluations
    return (settings.seconds, settings.evaluations) if renew else (_NO_TIME, None)


def _refuse_loose_tolerance(task: Task) -> None:
    rng = np.random.default_rng(0)
    words = np.hstack([random_inputs(task, rng, 4096), edge_inputs(task, rng)])
    zeros = np.zeros(words.shape[1], np.uint32)
    for index, expected in enumerate(task.expected(words) if task.is_tolerant else ()):
        if expected.any() and acceptable(task, task.outputs[index], zeros, expected).all():
            raise TaskError(f"the tolerance is so loose that zeros would pass for output {index}")


def _saved_run(folder: Path) -> dict[str, Any]:
    run = {"until_evaluations": 0} | RUN.read_json(folder / "run.json")
    kinds = {"task": dict, "settings": dict, "until": int | float, "until_evaluations": int}
    if not all(isinstance(run.get(name), kind) for name, kind in kinds.items()):
        raise FileError(f"{folder / 'run.json'} is damaged")
    return run


def _resumed_settings(folder: Path, task: Task, options: dict[str, Any]) -> Settings:
    run = _saved_run(folder)
    changed = [name for name, value in identity(task).items() if run["task"].get(name) != value]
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


@contextmanager
def _stopping_on_signals(search: Search) -> Iterator[None]:
    """The first Ctrl-C lets the present step finish. A second does not wait."""

    def stop(*_: object) -> None:
        if search.stopped:
            raise KeyboardInterrupt
        search.stopped = True

    in_main = threading.current_thread() is threading.main_thread()
    before = {x: signal.signal(x, stop) for x in (signal.SIGINT, signal.SIGTERM) if in_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _hints(search: Search) -> list[str]:
    task = search.task
    floats = [x for x in task.inputs if isinstance(x, FloatType)]
    hints = {
        "results must match to the last bit; --atol or --rtol allows faster programs": bool(floats)
        and not task.is_tolerant
        and any(isinstance(x, FloatType) for x in task.outputs),
        "the program must be right for every float; --range narrows that": any(
            math.isinf(x.high - x.low) for x in floats
        ),
        "to time it against your code, run again on a GPU with --resume": (
            not search.scorer.device.is_gpu
        ),
    }
    return (
        [*task.origin.notes, *(x for x, applies in hints.items() if applies)] if task.origin else []
    )


def _keep_yours(task: Task, report: Report) -> Report:
    from .page import write_page

    hand_over(report.folder, task, None, report)
    REPORT.write_json(report.folder / "report.json", report.as_json())
    write_page(report.folder / "report.html", report, Progress(), task)
    return report


def _run(search: Search, agent: Agent, folder: Path, budget: Budget, show: bool) -> Report:
    from .monitor import Monitor, draw_curve
    from .page import write_page

    with announced("compiling your code in both of nvcc's modes", show, 4):
        conclusion = Conclusion(search)
    monitor, due = Monitor(search, folder, show), time.monotonic() + _CHECKPOINT_SECONDS

    def save() -> Report:
        nonlocal due
        begun = time.monotonic()
        report = Report.of(search, folder, conclusion.timing, conclusion.outcome)
        checkpoint.save(folder, search, agent)
        hand_over(folder, search.task, search.best and search.best.program, report)
        REPORT.write_json(folder / "report.json", report.as_json())
        # Saving may take a thirtieth of the time at most.
        due = time.monotonic() + max(_CHECKPOINT_SECONDS, 30 * (time.monotonic() - begun))
        return report

    def on_report(scalars: dict[str, float]) -> None:
        monitor.update(scalars)
        if time.monotonic() > due:
            save()

    search.notes += _hints(search)
    search.on_report, search.on_best = on_report, save
    with _stopping_on_signals(search):
        try:
            search.start(*budget)
            if search.opening and not search.opening.unsolved and not search.task.origin:
                search.submit(search.opening.trimmed())
            agent.run()
            search.goes_on()  # It reads the clock a last time.
        finally:
            monitor.close()
            report = save()
            draw_curve(
                folder / "curve.png", search.progress, f"{report.task}, {search.settings.agent}"
            )
            write_page(folder / "report.html", report, search.progress, search.task)
    if search.best and not search.stopped:
        with announced("racing the result against nvcc's code", show, 3):
            conclusion.settle()
        report, errors = save(), conclusion.errors()
        if report.verdict or report.timing or errors:
            write_page(folder / "report.html", report, search.progress, search.task, errors)
    return report
