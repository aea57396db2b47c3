"""The policy against the rule and other searches, by the times of the test models' whole calls.

A row is PPO's, in the geometric mean of three seeds, and its peer is the rule.
"""

import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...compiler.deciding.network import SHIPPED_MODEL_POLICY, ModelNetwork
from ...envs.compiling.models.library import load_tasks
from ...files import markdown_table
from ...runtime.children import Child
from ..harness.results import interval
from ..harness.workers import Outcome, Workers, with_empty_caches

SEEDS = 3
POLICIES = [SHIPPED_MODEL_POLICY]
POLICIES += [Path(__file__).parents[1] / f"policies/model-policy-{n}.npz" for n in range(1, SEEDS)]
_OTHERS = {"rule": "The rule", "search": "`search`", "greedy": "`greedy`"}
_OTHERS |= {"tuned": "PPO with measurements", "best": "The best of all"}


def run(
    device_name: str | None, only: Sequence[str] = (), limit: float = 1800, measurements: int = 8
) -> tuple[str, list[Outcome], dict[str, Any]]:
    """The workers compile side by side, each on one core, and afterwards take turns on the card."""
    from ...nn_ptx.backend import Options
    from ...nn_ptx.backend import problems as backend
    from ..harness.progress import Progress

    tests = [task.name for task in load_tasks().values() if task.split == "test"]
    if unknown := set(only).difference(tests):
        raise ValueError(f"there is no case {min(unknown)}: use {', '.join(tests)}")
    Options(measurements=measurements)
    steps = [ModelNetwork(path).fields["steps"] for path in POLICIES]
    device = backend.torch_device(device_name or "auto")
    progress = Progress(dict.fromkeys(only or tests), backend.device_name(device), measurements)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        Workers(f"{__name__}_worker", str(device), limit) as workers,
    ):

        def compiled(name: str, core: int) -> tuple[Child, Outcome]:
            child = workers.started(with_empty_caches(Path(folder, name)))
            fields = {"measurements": measurements, "lock": f"{folder}/lock"}
            return child, workers.step(child, name=name, core=core, **fields)

        ready = workers.map_on_cores(compiled, names := list(progress.pending))
        for name, (child, found) in zip(names, ready, strict=True):
            progress.add(name, found if "failure" in found else workers.step(child) | found)
            child.stop()
    name, rows, more = progress.finish()
    return name, rows, more | {"measurements": measurements, "steps": steps}


def ratio(rows: Sequence[Outcome], other: str) -> tuple[float, float, float]:
    """PPO's speed over another's, with the interval that holds 95% of it.

    The interval comes from drawing models and seeds again, and keeps each model's pair together.
    """
    logs = np.log(
        [row["seconds_by_agent"][other] / np.array(row["seconds_by_seed"]) for row in rows]
    )
    low, high = interval(logs)
    return float(np.exp(logs.mean())), float(np.exp(low)), float(np.exp(high))


def summary(results: dict[str, Any]) -> str:
    notes = [f"- {case}: {why}" for case, why in results["failures"].items()]
    if not (rows := results["rows"]):
        return "\n".join(notes)
    lines = []
    for name in (name for name in _OTHERS if name in rows[0]["seconds_by_agent"]):
        least = min(row["seconds_by_agent"][name] / row["seconds"] for row in rows)
        mean, low, high = ratio(rows, name)
        lines.append([_OTHERS[name], f"{mean:.3f}", f"{low:.3f} to {high:.3f}", f"{least:.3f}"])
    share = statistics.fmean(row["agent_seconds"] / row["compile_seconds"] for row in rows)
    notes.insert(0, f"- PPO's share of a cold compile, on average: {share:.0%}")
    titles = ["PPO's speed over", "Geometric mean", "95% interval", "Least"]
    return "\n".join([markdown_table(titles, lines), "", *notes])
