"""Which tasks each agent solves, and how soon: `python -m ptxgym.benchmarks.search FILE [NAME...]`.

Every run stops at its first verified program. Runs that FILE holds already are not repeated.
"""

import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from ..agents import train
from ..envs import SUITES
from ..runtime import open_device
from .suites import RESULTS, commit


class Trial(NamedTuple):
    options: dict[str, Any]
    seeds: int = 1
    threads: int = 1
    seconds: dict[str, int] = dict.fromkeys(SUITES, 20)


AGENTS = {name: Trial({"agent": name}, 3) for name in ("ppo", "enumerate", "mcmc", "random")}
ABLATIONS = {
    "no-pretraining": Trial({"without": ["pretraining"]}),
    "no-updates": Trial({"without": ["updates"]}),
    "no-learning": Trial({"without": ["pretraining", "updates"]}),
    "no-finisher": Trial({"without": ["finisher"]}),
}
SCORES = Trial({}, threads=2, seconds={"bits": 60, "activations": 120, "quant": 120})
TRIALS = AGENTS | ABLATIONS | {"scores": SCORES}
_KEPT = ("task", "solved", "seconds_to_solve", "evidence", "instructions")


def measure(
    names: Iterable[str] = TRIALS, done: Iterable[dict[str, Any]] = ()
) -> Iterator[dict[str, Any]]:
    known, version = {(row["trial"], row["seed"], row["task"]) for row in done}, commit()
    for name in names:
        trial = TRIALS[name]
        device = open_device("cpu", threads=trial.threads)
        runs = [(n, x, task) for n in range(trial.seeds) for x in SUITES for task in SUITES[x]]
        for seed, suite, task in runs:
            if (name, seed, task.name) in known:
                continue
            options = {"seed": seed, "first": True, "progress": False, **trial.options}
            wall, processor = time.monotonic(), time.process_time()
            with tempfile.TemporaryDirectory() as folder:
                report = train(task, trial.seconds[suite], device=device, out=folder, **options)
            if report.interrupted:
                raise KeyboardInterrupt
            # Well below 1 in a long run, it shows that the machine was busy with something else.
            cores = (time.process_time() - processor) / (time.monotonic() - wall)
            row = {"trial": name, "seed": seed, **{field: report[field] for field in _KEPT}}
            yield row | {"cores": round(cores, 2), "commit": version}


def record(path: Path, names: Iterable[str]) -> None:
    def rows() -> list[dict[str, Any]]:
        return RESULTS.read_json(path)["rows"] if path.exists() else []

    for row in measure(names, rows()):
        with filelock.FileLock(f"{path}.lock"):
            device = open_device("cpu").name
            RESULTS.write_json(path, {"device": device, "commit": commit(), "rows": [*rows(), row]})


if __name__ == "__main__":
    record(Path(sys.argv[1]), sys.argv[2:] or TRIALS)
