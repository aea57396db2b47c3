"""Runs the search for an elementwise task, from its settings to its report."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...envs import Task, TaskError, find_task
from ...envs.checking.comparison import acceptable
from ...envs.lifting.lift import UNBOUNDED, lift_task
from ...envs.tasks.inputs import edge_inputs, random_inputs
from ...envs.tasks.loading import TaskLike
from ...envs.tasks.types import FloatType
from ...files import announced, write_figure
from ...runtime import Device, open_device
from ..common import plug_ins
from ..common.catalogue import AGENTS, KERNEL_AGENTS
from ..common.folder import RUN, RunFolder
from ..common.policy_files import PLAIN_PPO, POLICY_FILE, owner_of
from ..common.search import Agent, Progress, Search
from ..common.settings import PATHS, Settings
from . import checkpoint
from .assembly import make_scorer, make_search
from .conclusion import Conclusion, exports
from .report import Report
from .resuming import Budget, budget_left, resumed_settings

_CHECKPOINT_SECONDS = 2


def check_elementwise_options(options: dict[str, Any]) -> None:
    if options.get("tune") or options.get("agent") in list(KERNEL_AGENTS.keys() - AGENTS.keys()):
        raise ValueError("only kernel tasks can be tuned: `ptxgym tasks kernels` lists them")


def train_elementwise(
    task: TaskLike,
    *,
    out: str | os.PathLike[str] | None,
    device: str | Device,
    resume: bool,
    renew: bool,
    progress: bool,
    **options: Any,
) -> Report:
    options.pop("tune", None)
    given = {x: options[x] for x in ("agent", "reward") if callable(options.get(x))}
    options |= {name: plug_ins.name_of(x) for name, x in given.items()}
    options |= {x: os.path.abspath(options[x]) for x in PATHS if x in options}
    if "policy" in options and not resume and owner_of(Path(options["policy"])) == PLAIN_PPO:
        options.setdefault("agent", PLAIN_PPO)
    budgets = {name: options.get(name) for name in ("seconds", "evaluations")}
    options |= budgets if any(x is not None for x in budgets.values()) else {}
    settings, task = Settings(**options), find_task(task, device=device)
    unbounded = task.origin and task.origin.unbounded and lift_task(task).obstacle == UNBOUNDED
    if not unbounded:
        _refuse_loose_tolerance(task)
    with RunFolder(task, out, resume) as folder:
        done, saved, left = Progress(), None, (settings.seconds, settings.evaluations)
        prepared, device = None, open_device(device)
        if resume:
            settings = resumed_settings(folder.path, task, options, device)
            done, saved = checkpoint.load(folder.path)
            if not any(budgets.values()):
                left = budget_left(folder.path, done, settings, renew)
        with announced("preparing the search; the first run compiles for a minute", progress, 6):
            if not unbounded:  # Such a function may never return, so it is not run.
                scorer, settings = make_scorer(task, settings, device, checkpoint.table_of(saved))
                prepared = make_search(scorer, settings, done, given)
                folder.callback(prepared[0].checker.close)
        if resume and prepared:
            checkpoint.restore(folder.path, saved, *prepared)
        run = {
            "task": task.identity(),
            "settings": asdict(settings),
            "until": done.seconds + (left[0] or 0),
            "until_evaluations": done.evaluations + (left[1] or 0),
        }
        RUN.write_json(folder.path / "run.json", run)
        if prepared:
            return _run(*prepared, folder.path, left, progress)
        return _keep_yours(task, Report.unsearched(task, UNBOUNDED, settings, device, folder.path))


def _refuse_loose_tolerance(task: Task) -> None:
    rng = np.random.default_rng(0)
    words = np.hstack([random_inputs(task, rng, 4096), edge_inputs(task, rng)])
    zeros = np.zeros(words.shape[1], np.uint32)
    for index, expected in enumerate(task.expected(words) if task.is_tolerant else ()):
        if expected.any() and acceptable(task, task.outputs[index], zeros, expected).all():
            raise TaskError(f"the tolerance is so loose that zeros would pass for output {index}")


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


def _hints(search: Search) -> Iterator[str]:
    if not (origin := (task := search.task).origin):
        return
    yield from origin.notes
    floats = [x for x in task.inputs if isinstance(x, FloatType)]
    if floats and not task.is_tolerant and task.gives_floats:
        yield "results must match to the last bit; --atol or --rtol allows faster programs"
    if any(math.isinf(x.high - x.low) for x in floats):
        yield "the program must be right for every float; --range narrows that"
    if not search.scorer.device.is_gpu:
        yield "to time it against your code, run again on a GPU with --resume"


def _keep_yours(task: Task, report: Report) -> Report:
    from .page import write_page

    report.save(exports(task, None, report))
    write_page(report.folder / "report.html", report, Progress(), task)
    return report


def _run(search: Search, agent: Agent, folder: Path, budget: Budget, show: bool) -> Report:
    from .monitor import Monitor, curve
    from .page import write_page

    with announced("compiling your code in both of nvcc's modes", show, 4):
        conclusion = Conclusion(search)
    monitor, due = Monitor(search, folder, show), time.monotonic() + _CHECKPOINT_SECONDS

    def save() -> Report:
        nonlocal due
        begun = time.monotonic()
        report = Report.of(search, folder, conclusion.timing, conclusion.outcome)
        report = replace(report, guarded=conclusion.guards, outside_range=conclusion.outside_range)
        checkpoint.save(folder, search, agent)
        report.save(exports(search.task, search.best and search.best.program, report))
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
            # It may be the file that the run began from, if that was put in the run's folder.
            if os.path.abspath(folder / POLICY_FILE) != search.settings.policy:
                agent.save_policy(folder / POLICY_FILE)
            figure = curve(search.progress, f"{report.task}, {search.settings.agent}")
            write_figure(folder / "curve.png", figure)
            write_page(folder / "report.html", report, search.progress, search.task)
    if search.best and not search.stopped:
        with announced("checking the exports, and racing them against nvcc's code", show, 3):
            conclusion.settle()
        report, errors = save(), conclusion.errors()
        if report.verdict or report.timing or errors:
            write_page(folder / "report.html", report, search.progress, search.task, errors)
    return report
