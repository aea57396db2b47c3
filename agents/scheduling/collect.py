"""Times the kernels of generated graphs and real models, on all the GPUs that it is given."""

import math
import sys
import time
from pathlib import Path
from typing import Any

from ...compiler.deciding.network import MODEL_POLICY_FILE
from ...compiler.scheduling.learned.networks import COSTS_FILE, POLICY_FILE
from ...envs.compiling.models.library import load_tasks
from ...envs.compiling.tasks import SPLITS
from ...envs.compiling.timings import TIMINGS_FILE, Timings
from ...envs.tasks.base import digest
from ...files import check_writable, read_text
from ..sweep.cluster import opened_workers
from ..sweep.pool import Lost, run_jobs
from .batches import FAULTS, Batch

_BATCH = 4  # tasks


def _tasks(count: int | None) -> list[str]:
    """Validation tasks come among the others, so that a short collection has some."""
    splits = SPLITS["train"], SPLITS["validation"]
    both = [(n / len(split), task) for split in splits for n, task in enumerate(split, 1)]
    return [task for _, task in sorted(both)][:count]


def _models(count: int | None) -> list[str]:
    """Any stretch of them has many families."""
    names = (task.name for task in load_tasks().values() if task.split != "test")
    return sorted(names, key=lambda name: digest(name.encode()))[:count]


def collect(
    out: Path,
    device: str = "auto",
    tasks: int | None = None,
    plans: int = 16,
    seconds: float | None = None,
    ray: str | None = None,
    workers: int | None = None,
    sharing: int = 4,
    model_seconds: float = 60,
) -> dict[str, Any]:
    """Adds a round to `out`, or goes on with one. If `out` has a policy, it times its proposals.

    `sharing` workers compile for each GPU, and take turns on it. It takes `tasks` generated
    graphs, and then as many real models, each for `model_seconds`.
    """
    limits = {"plans": plans, "workers": workers, "sharing": sharing}
    for name, x in (
        limits | {"tasks": tasks, "seconds": seconds, "model-seconds": model_seconds}
    ).items():
        if x is not None and not 0 < x <= (4096 if name in limits else math.inf):
            raise ValueError(f"{name} must be above 0{' and at most 4,096' * (x > 0)}, not {x}")
    check_writable(out / TIMINGS_FILE)
    learned = [out.absolute() / x for x in (POLICY_FILE, COSTS_FILE, MODEL_POLICY_FILE)]
    learned = [path for path in learned if path.exists()] if learned[0].exists() else []
    name = f"policy-{digest(learned[0].read_bytes())[:8]}" if learned else "first"
    until, names = time.time() + (seconds or 1e9), _tasks(tasks)
    names = names[::-1] if learned else names  # A first round that was cut short lacks the last.
    groups = {first: names[first : first + _BATCH] for first in range(0, len(names), _BATCH)}
    shares = {f"{first}-{len(own)}": own for first, own in groups.items()}
    shares |= {model: [model] for model in _models(tasks)}
    files, rounds = [*map(str, learned)], out.absolute() / "rounds" / name
    batches = [
        Batch(str(rounds / folder), own, plans, until, files, model_seconds)
        for folder, own in shares.items()
    ]
    pending, faults = [x for x in batches if not Path(x.folder, TIMINGS_FILE).exists()], []

    def on_end(batch: Batch, lost: Lost | None) -> None:
        faults.extend([f"a worker died on {', '.join(batch.tasks)}: {lost.cause}"] if lost else [])
        if Path(batch.folder, TIMINGS_FILE).exists():
            faults.extend(read_text(Path(batch.folder, FAULTS)).splitlines())
            done = sum(Path(x.folder, TIMINGS_FILE).exists() for x in batches)
            print(f"\r{done:,} of {len(batches):,} batches", end="", file=sys.stderr, flush=True)

    try:
        if pending:
            with opened_workers(ray, out, device, 1, workers, sharing) as (_, pool):
                run_jobs(pending, pool[: len(pending)], on_end)
    finally:
        print(file=sys.stderr)
        count = _merge(out)
    left = sum(len(x.tasks) for x in batches if not Path(x.folder, TIMINGS_FILE).exists())
    return {"round": name, "timings": count, "tasks_left": left, "faults": faults}


def _merge(out: Path) -> int:
    """A kernel that has been timed in several rounds keeps each time."""
    paths = [*out.glob(TIMINGS_FILE), *sorted(out.glob(f"rounds/*/*/{TIMINGS_FILE}"))]
    if not paths:
        return 0
    found = Timings.joined([*map(Timings.load, paths)])
    found.rows = list(dict.fromkeys(found.rows))
    found.save(out / TIMINGS_FILE)
    return len(found.rows)
