"""Records the learning curve of `make demo`: `python -m ptxgym.benchmarks.curve FILE`."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from ..agents import train
from ..agents.train import checkpoint
from ..runtime import open_device
from .harness.results import RESULTS, commit

_TASK, _EPISODES, _SEEDS = "mask-trailing-zeros", 60_000, 3


def _run(seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        train(_TASK, agent="plain-ppo", evaluations=_EPISODES, seed=seed, device="cpu", out=folder)
        progress, _ = checkpoint.load(Path(folder))
    return {
        "seed": seed,
        "episodes": [int(episodes) for _, episodes, _, _ in progress.curve],
        "returns": [round(mean_return, 3) for _, _, mean_return, _ in progress.curve],
        "random_return": progress.random_return,
    }


def record(path: Path) -> None:
    about = {"device": open_device("cpu").name, "commit": commit(), "task": _TASK}
    RESULTS.write_json(path, about | {"rows": [_run(seed) for seed in range(_SEEDS)]})


if __name__ == "__main__":
    record(Path(sys.argv[1]))
