"""The process that runs a sweep's jobs, one after another."""

import contextlib
import platform
import shutil
import time
import traceback
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import filelock

from ...envs.tasks.base import BaseTask
from ...runtime import Device
from ..train.run import kind_of, train
from .jobs import Job, difference, option_conditions, task_conditions
from .records import FILE, LOCK, Record, Result
from .serving import open_once, serve

_LOG = "log.txt"
_COPIED = ("solved", "seconds", "episodes", "evaluations", "instructions", "evidence")
_COPIED += ("estimated_cycles", "device")


def _clear(folder: Path) -> None:
    for path in folder.iterdir():
        if path.name not in (LOCK, _LOG, FILE):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _checked_task(job: Job, device: Device) -> BaseTask:
    task = job.task.load(device)
    for part, now in (option_conditions(job.options) | {"task": task_conditions(task)}).items():
        if changed := difference(job.conditions[part], now):
            raise ValueError(f"a file differs from what the sweep began with: {changed}")
    return task


def _search(job: Job, device: Device, goes_on: bool) -> Result:
    folder, task, options = Path(job.folder), _checked_task(job, device), dict(job.options)
    kind = kind_of(task)
    resume = goes_on and (folder / kind.kept).exists() and (folder / "run.json").exists()
    if resume and kind.budget_is_kept:
        options |= {"seconds": None, "evaluations": None, "renew": False}
    elif not resume:
        _clear(folder)
    wall, processor = time.monotonic(), time.process_time()
    report = train(task, out=folder, device=device, resume=resume, **options)
    if report.interrupted:
        raise KeyboardInterrupt
    fields = report.as_json()
    to_solve = fields.get("seconds_to_solve") or report.seconds
    return Result(
        **{name: fields.get(name) for name in _COPIED},
        seconds_to_solve=to_solve if report.solved else None,
        arch=fields.get("settings", {}).get("arch", device.arch),
        version=version("ptxgym"),
        host=platform.node(),
        cores=round((time.process_time() - processor) / (time.monotonic() - wall), 2),
    )


def run_job(job: Job, location: str) -> None:
    """Leaves a record in the job's folder, with a result or an error unless it is interrupted."""
    (folder := Path(job.folder)).mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / LOCK):  # A killed sweep's worker may not have gone yet.
        earlier = Record.load(folder)
        if earlier and earlier.result:
            return
        goes_on = earlier is not None and not any(
            difference(earlier.conditions[part], now) for part, now in job.conditions.items()
        )
        if not goes_on:
            _clear(folder)
        starts = earlier.starts + 1 if earlier and goes_on else 1
        names = job.task_name, job.agent_name, job.options["seed"]
        (record := Record(*names, job.conditions, starts)).save(folder)
        with (
            (folder / _LOG).open("a", 1, "utf-8", "replace") as log,
            contextlib.redirect_stdout(log),
            contextlib.redirect_stderr(log),
        ):
            try:
                device = open_once(location, threads=job.threads)
                record = replace(record, result=_search(job, device, goes_on))
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                record = replace(record, error=" ".join(str(error).split())[:500] or repr(error))
        record.save(folder)


if __name__ == "__main__":
    serve(lambda fields, location: run_job(Job.from_json(fields), location))
