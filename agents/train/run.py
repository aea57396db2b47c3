"""Runs a search from its settings to its report."""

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
from ...envs.baseline import race
from ...envs.inputs import edge_inputs, random_inputs
from ...envs.loading import TaskLike
from ...envs.scorer import Scorer
from ...envs.verifier import acceptable
from ...files import FileError, write_text
from ...grammar.mask import MAX_LENGTH
from ...grammar.table import parse_arch
from ...runtime import Device, LaunchError, open_device
from ..search import Agent, Search
from ..settings import Settings
from . import checkpoint
from .folder import REPORT, RUN, check_folder, claimed, identity, latest_folder, new_folder
from .report import Report

_CHECKPOINT_SECONDS = 2
_FIXED_FOR_A_RUN = ("agent", "seed", "arch", "max_instructions")


def train(
    task: TaskLike,
    seconds: float | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    device: str | Device = "auto",
    resume: bool = False,
    progress: bool = True,
    **options: Any,
) -> Report:
    """Searches for a program, and saves the run in `out`, by default a new folder under `runs/`.

    `options` are the fields of `Settings`. With `resume`, the run in `out` (by default the task's
    latest) goes on for `seconds` more, or else for what it had left. Ctrl-C ends the search early,
    and saves everything.
    """
    options = {name: x for name, x in {**options, "seconds": seconds}.items() if x is not None}
    settings, task = Settings(**options), find_task(task)
    _refuse_loose_tolerance(task)
    folder = Path(out) if out is not None else latest_folder(task) if resume else None
    if folder is not None:
        check_folder(folder, resume)
    if folder is not None and resume:
        settings = _resumed_settings(folder, task, options)
    length = settings.max_instructions
    length = min(MAX_LENGTH, 2 + 3 * len(task.outputs)) if length is None else length
    scorer = Scorer(task, device=open_device(device), arch=settings.arch, max_instructions=length)
    settings = replace(settings, arch=scorer.arch, max_instructions=length)
    folder = folder or new_folder(task)
    with claimed(folder, resume):
        done, saved = checkpoint.load(folder)
        left = settings.seconds
        if resume and seconds is None:
            left = _saved_run(folder)["until"] - done.seconds
            left = left if left > 0 else settings.seconds
        search = Search(scorer, settings, done)
        try:
            search.judge.verifier.worker.start()
            agent = _make_agent(search)
            if saved:
                checkpoint.restore(folder, saved, search, agent)
            run = {
                "task": identity(task),
                "settings": asdict(settings),
                "until": done.seconds + left,
            }
            RUN.write_json(folder / "run.json", run)
            return _run(search, agent, folder, left, progress)
        finally:
            search.judge.close()


def _refuse_loose_tolerance(task: Task) -> None:
    rng = np.random.default_rng(0)
    words = np.hstack([random_inputs(task, rng, 4096), edge_inputs(task, rng)])
    zeros = np.zeros(words.shape[1], np.uint32)
    for index, expected in enumerate(task.expected(words) if task.is_tolerant else ()):
        if expected.any() and acceptable(task, task.outputs[index], zeros, expected).all():
            raise TaskError(f"the tolerance is so loose that zeros would pass for output {index}")


def _saved_run(folder: Path) -> dict[str, Any]:
    run = RUN.read_json(folder / "run.json")
    kinds = {"task": dict, "settings": dict, "until": int | float}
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
    for name in _FIXED_FOR_A_RUN:
        if name in options and options[name] != run["settings"].get(name):
            raise FileError(
                f"the run in {folder} has {name} {run['settings'].get(name)}, not {options[name]}"
            )
    try:
        # `first` is left behind, or a run that has been solved could never go on.
        return Settings(**run["settings"] | {"first": False} | options)
    except TypeError as error:
        raise FileError(f"{folder / 'run.json'} is damaged: {error}") from None


def _make_agent(search: Search) -> Agent:
    # Imported here, because PyTorch takes seconds and random search does without it.
    if search.settings.agent == "random":
        from ..random_search import RandomAgent

        return RandomAgent(search)
    from ..ppo import PpoAgent

    return PpoAgent(search)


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


def _run(search: Search, agent: Agent, folder: Path, seconds: float, show: bool) -> Report:
    from .monitor import Monitor, draw_curve

    monitor, saved_at = Monitor(search, folder, show), time.monotonic()

    def save(timing: dict[str, Any] | None = None) -> Report:
        nonlocal saved_at
        report = Report.of(search, folder, timing)
        checkpoint.save(folder, search, agent)
        if report.sass and report.ptx:
            write_text(folder / "best.sass", report.sass)
            write_text(folder / "best.ptx", report.ptx)
        REPORT.write_json(folder / "report.json", report.as_json())
        saved_at = time.monotonic()
        return report

    def on_report(scalars: dict[str, float]) -> None:
        monitor.update(scalars)
        if time.monotonic() - saved_at > _CHECKPOINT_SECONDS:
            save()

    search.on_report, search.on_best = on_report, save
    with _stopping_on_signals(search):
        try:
            search.start(seconds)
            agent.run()
        finally:
            monitor.close()
            report = save()
            draw_curve(
                folder / "curve.png", search.progress, f"{report.task}, {search.settings.agent}"
            )
    if search.best and search.scorer.device.is_gpu and not search.stopped:
        try:
            report = save(race(search.judge.verifier, search.judge.body(search.best.program)))
        except LaunchError as error:
            report = save({"note": f"not timed: {error}"})
    return report
