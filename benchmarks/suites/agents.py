"""The policy against the rule and other searches, by the times of the test models' whole calls.

A row is PPO's, in the geometric mean of three seeds, and its peer is the rule.
"""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...compiler.deciding.network import SHIPPED_MODEL_POLICY, ModelNetwork
from ...envs.compiling.models.library import load_tasks
from ...runtime.children import Child
from ..harness.progress import Finished, chosen
from ..harness.results import interval, with_notes
from ..harness.workers import Outcome, Workers

SEEDS = 3
POLICIES = [SHIPPED_MODEL_POLICY]
POLICIES += [Path(__file__).parents[1] / f"policies/model-policy-{n}.npz" for n in range(1, SEEDS)]
_OTHERS = {"rule": "The rule", "search": "`search`", "greedy": "`greedy`"}
_OTHERS |= {"tuned": "PPO with measurements", "best": "The best of all"}


def run(
    device_name: str | None, only: Sequence[str] = (), limit: float = 1800, measurements: int = 8
) -> Finished:
    """The workers compile side by side, each on one core, and afterwards take turns on the card."""
    from ...nn_ptx.backend import Options

    tests = chosen(only, [task.name for task in load_tasks().values() if task.split == "test"])
    Options(measurements=measurements)
    steps = [ModelNetwork(path).fields["steps"] for path in POLICIES]
    with Workers(__name__, device_name, limit, tests, measurements) as workers:
        progress = workers.progress

        def compiled(name: str, core: int) -> tuple[Child, Outcome]:
            child = workers.started(workers.caches(name))
            fields = {"measurements": measurements, "lock": f"{workers.folder}/lock"}
            return child, workers.step(child, name=name, core=core, **fields)

        ready = workers.map_on_cores(compiled, names := list(progress.pending))
        for name, (child, found) in zip(names, ready, strict=True):
            progress.add(name, found if "failure" in found else workers.step(child) | found)
            child.stop()
    return progress.finish(measurements=measurements, steps=steps)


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
    titles, lines = ["PPO's speed over", "Geometric mean", "95% interval", "Least"], []
    if not (rows := results["rows"]):
        return with_notes(titles, lines, results["failures"])
    for name in (name for name in _OTHERS if name in rows[0]["seconds_by_agent"]):
        least = min(row["seconds_by_agent"][name] / row["seconds"] for row in rows)
        mean, low, high = ratio(rows, name)
        lines.append([_OTHERS[name], f"{mean:.3f}", f"{low:.3f} to {high:.3f}", f"{least:.3f}"])
    share = statistics.fmean(row["agent_seconds"] / row["compile_seconds"] for row in rows)
    notes = {"PPO's share of a cold compile, on average": f"{share:.0%}"}
    return with_notes(titles, lines, notes | results["failures"])
