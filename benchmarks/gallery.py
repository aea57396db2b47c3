"""The best verified program for each built-in task, with the command that found it.

`python -m ptxgym.benchmarks.gallery FILE SEED [TASK...]` searches again, and keeps what is faster.
"""

import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import filelock

from ..agents import train
from ..envs import SUITES
from ..files import Format
from .harness.results import commit

GALLERY = Format("ptxgym-gallery", 1)
_EVALUATIONS = {"bits": 6_000_000, "activations": 12_000_000, "quant": 6_000_000}


def gallery(path: Path = Path(__file__).parent / "results" / "gallery.json") -> dict[str, Any]:
    """An entry for each task that has one."""
    return GALLERY.read_json(path)["programs"] if path.exists() else {}


def search(task: str, seed: int, evaluations: int) -> dict[str, Any] | None:
    with tempfile.TemporaryDirectory() as folder:
        report = train(
            task, evaluations=evaluations, seed=seed, device="cpu", out=folder, progress=False
        )
    if report.interrupted:
        raise KeyboardInterrupt
    command = f"ptxgym train {task} --device cpu --evaluations {evaluations} --seed {seed}"
    kept = {name: report[name] for name in ("sass", "authors", "evidence", "estimated_cycles")}
    return kept | {"command": command, "seed": seed, "commit": commit()} if report.solved else None


def improve(path: Path, seed: int, tasks: Iterable[str] = ()) -> None:
    """A task may be given as NAME=EVALUATIONS."""
    budgets = {task.name: _EVALUATIONS[suite] for suite in SUITES for task in SUITES[suite]}
    for task in tasks or budgets:
        task, _, evaluations = task.partition("=")
        found = search(task, seed, int(evaluations or budgets[task]))
        with filelock.FileLock(f"{path}.lock"):
            entries = gallery(path)
            if found and found["estimated_cycles"] < entries.get(task, {}).get(
                "estimated_cycles", 1e9
            ):
                entries[task] = found
                GALLERY.write_json(
                    path, {"programs": {x: entries[x] for x in budgets if x in entries}}
                )


if __name__ == "__main__":
    improve(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
