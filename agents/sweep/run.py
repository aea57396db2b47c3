"""Runs a sweep from its arguments to its summary."""

import contextlib
import os
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...files import FileError
from ...runtime.opening import parse_device
from ..common.folder import check_folder, claimed
from .cluster import opened_workers
from .jobs import Job
from .plan import Names, plan, refuse_unlike
from .pool import TRIES, Lost, run_jobs
from .records import LOCK, Record, records_in
from .summary import Summary, rows_of

MAX_WORKERS = 4096


def sweep(
    tasks: Names,
    agents: Names = "ppo",
    seeds: int = 3,
    seconds: float | None = None,
    *,
    out: str | os.PathLike[str] = "runs/sweep",
    device: str = "auto",
    ray: str | None = None,
    workers: int | None = None,
    threads: int = 1,
    progress: bool = True,
    **options: Any,
) -> Summary:
    """Runs each agent on each task with each seed, in `out/TASK/AGENT/seed-N`.

    `tasks` are names of suites or tasks, or paths. `options` are those of `train` and the fields of
    `TaskSpec`, and `seed` is the first seed. `ray` is "local" or an address. Runs that `out` has
    finished are kept, and unfinished ones go on. Ctrl-C ends the sweep early, and saves everything.
    """
    for name, count in (("workers", 1 if workers is None else workers), ("threads", threads)):
        if not isinstance(count, int) or not 0 < count <= MAX_WORKERS:
            raise ValueError(f"{name} must be from 1 to {MAX_WORKERS:,}, not {count!r}")
    kind, _ = parse_device(device)
    options = {name: x for name, x in {**options, "seconds": seconds}.items() if x is not None}
    jobs = plan(tasks, agents, seeds, out := Path(out), options)
    check_folder(out, resume=False)
    with claimed(out, resume=False), contextlib.ExitStack() as stack:
        records = records_in(out.absolute())
        if kind == "auto":  # It stays on the device that it began on.
            begun = (x.conditions["sweep"].get("device") for x in records.values() if not x.error)
            device = kind = next(filter(None, begun), kind)
        refuse_unlike(_under(jobs, device=kind, threads=threads), records)
        pending, interrupted = _pending(jobs, records), False
        ledger = _Ledger(len(jobs), len(jobs) - len(pending), progress)
        if pending:
            kind, pool = stack.enter_context(opened_workers(ray, out, device, threads, workers))
            pool = pool[: len(pending)]
            ledger.tell(
                f"{len(pending):,} of {len(jobs):,} runs to go, {len(pool)} at a time on {kind}"
            )
            try:
                run_jobs(_under(pending, device=kind, threads=threads), pool, ledger.enter)
            except KeyboardInterrupt:
                interrupted = True
        records = records_in(out.absolute())
        settings = jobs[0].conditions["sweep"] | {"device": kind, "threads": threads}
        left = len(_pending(jobs, records))
        summary = Summary(out, settings, rows_of(records.items()), ledger.failed, left, interrupted)
        if summary.runs:
            summary.save()
    return summary


def _under(jobs: list[Job], **more: Any) -> list[Job]:
    shared = {"sweep": jobs[0].conditions["sweep"] | more}
    return [replace(job, conditions=job.conditions | shared) for job in jobs]


def _pending(jobs: list[Job], records: dict[Path, Record]) -> list[Job]:
    pending = []
    for job in jobs:
        record = records.get(folder := Path(job.folder))
        if record is None and not (folder / LOCK).exists() and any(folder.glob("[!.]*")):
            raise FileError(f"{folder} holds files that no sweep made: move them away")
        pending += [job] * (record is None or record.result is None)
    return pending


@dataclass
class _Ledger:
    """Counts the runs as they end, and says how each went."""

    total: int
    ended: int
    show: bool
    failed: list[dict[str, str]] = field(default_factory=list)

    def tell(self, text: str) -> None:
        if self.show:
            print(text, file=sys.stderr, flush=True)

    def enter(self, job: Job, lost: Lost | None) -> None:
        record = Record.load(folder := Path(job.folder))
        if record and (result := record.result):
            seconds = result.seconds_to_solve
            outcome = f"solved after {seconds:.1f} s" if result.solved else "not solved"
        else:
            error = str(record and record.error)
            if lost:
                error = f"its worker died {TRIES} times: {lost.cause}"
                if record:  # so that the cause can be mended, and the run begun again
                    replace(record, error=error).save(folder)
            self.failed.append({"run": str(job), "error": error})
            outcome = f"failed: {error}"
        self.ended += 1
        self.tell(f"[{self.ended}/{self.total}] {job}: {outcome}")
