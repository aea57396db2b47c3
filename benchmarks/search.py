"""Which tasks each agent solves, and how soon: `python -m ptxgym.benchmarks.search FILE [NAME...]`.

Each is a sweep under `runs/search/`, so one that is cut short goes on. Every run stops at its first
verified program.
"""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..agents import sweep
from ..envs import SUITES
from .harness.results import RESULTS, commit


class Trial(NamedTuple):
    options: dict[str, Any]
    seeds: int = 1
    threads: int = 1
    seconds: dict[str, int] = dict.fromkeys(SUITES, 20)


AGENTS = {name: Trial({"agents": name}, 3) for name in ("ppo", "enumerate", "mcmc", "random")}
ABLATIONS = {
    "no-pretraining": Trial({"without": ["pretraining"]}),
    "no-updates": Trial({"without": ["updates"]}),
    "no-learning": Trial({"without": ["pretraining", "updates"]}),
    "no-finisher": Trial({"without": ["finisher"]}),
}
SCORES = Trial({}, threads=2, seconds={"bits": 60, "activations": 120, "quant": 120})
TRIALS = AGENTS | ABLATIONS | {"scores": SCORES}
_KEPT = ("seed", "task", "solved", "seconds_to_solve", "evidence", "instructions", "cores")


def _runs(name: str, version: str | None) -> Iterator[dict[str, Any]]:
    trial = TRIALS[name]
    for suite, seconds in trial.seconds.items():
        out = Path("runs", "search", version or "", name, suite)
        options = {"device": "cpu", "threads": trial.threads, "first": True, **trial.options}
        summary = sweep(suite, seeds=trial.seeds, seconds=seconds, out=out, **options)
        if summary.unfinished:
            sys.exit(str(summary))
        yield from summary.runs


def record(path: Path, names: Iterable[str]) -> None:
    """Replaces these trials' rows, and keeps the others."""
    version = commit()
    for name in names:
        runs = list(_runs(name, version))
        earlier = RESULTS.read_json(path)["rows"] if path.exists() else []
        rows = [row for row in earlier if row["trial"] != name]
        rows += [{"trial": name, **{x: run[x] for x in _KEPT}, "commit": version} for run in runs]
        RESULTS.write_json(path, {"device": runs[0]["device"], "commit": version, "rows": rows})


if __name__ == "__main__":
    record(Path(sys.argv[1]), sys.argv[2:] or TRIALS)
