"""The policy against the rule and other searches, on the test graphs, by measured times alone.

A score is the geometric mean, over the graphs, of the best known time over the time reached.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ...compiler import Target
from ...compiler.graph.nodes import Loop
from ...compiler.scheduling.learned.networks import (
    COSTS_FILE,
    POLICY_FILE,
    SHIPPED,
    CostModel,
    PolicyNetwork,
)
from ...envs.compiling.tasks import HELD_OUT, SPLITS, graph_of, kind_of
from ...envs.compiling.timings import SHIPPED_TIMINGS, TIMINGS_FILE
from ...envs.tasks.base import digest
from ...files import markdown_table, new_figure, write_figure
from ...runtime import DeviceError
from ...runtime.device import usable_cores
from ..harness.progress import Finished
from ..harness.results import commit, interval, row
from ..harness.workers import Outcome, Workers
from .learning_worker import Contest

DEFAULT, SEEDS, MEASUREMENTS = "ppo", 3, 500
TRIES = {
    "proposals": [0, 2, 4, 8],
    "random": [1, 2, 4, 8, 16, 32, 64],
    "evolution": [2, 4, 8, 16, 32],
}
TITLES = {
    "ppo": "PPO",
    "ppo-alone": "PPO, with no beam or cost model",
    "model-search": "Cost model, in PPO's time",
    "model-search-100x": "Cost model, in 100 times that",
    "nearest": "Nearest training task",
    "evolution": "Evolution",
    "random": "Random search",
    "rule": "The rule",
}
_POLICIES = Path(__file__).parents[1] / "policies"
_MOST_WORKERS = 18  # Each keeps 3.5 GB on the card.


def _files(folder: Path | None) -> tuple[list[Path], Path, Path]:
    """Each seed has a policy that was trained with that seed."""
    own, others = (folder, folder) if folder else (SHIPPED, _POLICIES)
    policies = [own / POLICY_FILE, *(others / f"policy-{n}.npz" for n in range(1, SEEDS))]
    CostModel(own / COSTS_FILE)
    for path in policies:
        PolicyNetwork(path)
    return policies, own / COSTS_FILE, folder / TIMINGS_FILE if folder else SHIPPED_TIMINGS


def _effort(task: str) -> int:
    """The longest jobs go first."""
    nodes = graph_of(task, Target()).steps
    return sum(len(node.terms) + (0 if isinstance(node, Loop) else 300) for node in nodes)


def _case(task: str, seed: int) -> str:
    return f"{task}, seed {seed}"


def run(device_name: str | None, folder: Path | None = None, only: Sequence[str] = ()) -> Finished:
    """What is done is saved after each graph and seed."""
    if unknown := set(only).difference(SPLITS["test"]):
        raise ValueError(f"{min(unknown)} is no test graph: name them as in {SPLITS['test'][0]}")
    tasks, (policies, costs, timings) = only or SPLITS["test"], _files(folder and folder.absolute())
    shared = str(costs), str(timings), TRIES, -(-MEASUREMENTS // SEEDS)
    contests = {
        _case(task, seed): Contest(task, seed, SEEDS, str(policy), *shared)
        for task in sorted(tasks, key=_effort, reverse=True)
        for seed, policy in enumerate(policies)
    }
    files = digest(*(path.read_bytes() for path in (*policies, costs, timings)))
    workers = Workers(__name__, device_name, None, contests, commit(), TRIES, MEASUREMENTS, files)
    progress, device, failures = workers.progress, workers.device, []

    def solve(case: str) -> None:
        child = workers.of_this_thread({"OMP_NUM_THREADS": "1"})
        outcome = workers.step(child, **asdict(contests[case]))
        if "failure" in outcome:  # It is not saved: the scores need every case, so it runs again.
            failures.append(f"{case}: {outcome['failure']}")
        else:
            progress.add(case, {"case": case, **outcome})

    count = min(usable_cores() + 2, _MOST_WORKERS) if device.type == "cuda" else usable_cores()
    with workers:
        workers.map(solve, progress.pending, count)
    if failures:
        raise DeviceError(f"a worker failed on {failures[0]}; the rest is saved")
    scores = scored(progress.rows, tasks)
    progress.finish()
    return scores


def _best_known(results: list[dict[str, Any]]) -> float:
    parts = dict(sorted((x for y in results for x in y["parts"]), key=lambda x: -x[1]))
    whole = (sum(parts[key] for key in shape) for x in results for shape in x["shapes"])
    return min(*whole, *(seconds for x in results for *_, seconds in x["entries"]))


def scored(outcomes: Mapping[str, Outcome], tasks: Sequence[str]) -> Finished:
    """Intervals hold 95% of the scores when graphs and seeds are drawn again, with replacement."""
    logs, rows, device = defaultdict[tuple[str, int], Any](lambda: defaultdict(list)), [], ""
    for task in tasks:
        results = [outcomes[_case(task, seed)] for seed in range(SEEDS)]
        best, first, device = _best_known(results), results[0], results[0]["device"]
        for name, count, seconds in (x for y in results for x in y["entries"]):
            logs[name, count][task].append(np.log(best / seconds))
        ours, rule = (best / np.exp(np.mean(logs[x, 0][task])) for x in (DEFAULT, "rule"))
        more = {x: sum(y[x] for y in results) for x in ("measurements", "different")}
        more |= {"best_seconds": best, "kernels": first["kernels"], "kinds": first["kinds"]}
        rows.append(
            row(task, float(ours), "rule", float(rule), max(x["error"] for x in results), **more)
        )
    groups = {
        "held out": [kind_of(x["case"]) in HELD_OUT for x in rows],
        "several kernels": [x["kernels"] > 1 for x in rows],
        **{
            y: [x["kinds"] == [y] and x["kernels"] == 1 for x in rows]
            for y in ("map", "reduce", "product")
        },
    }
    found: dict[str, Any] = {
        x: defaultdict(dict) for x in ("scores", "intervals", "seeds", "groups")
    }
    for (name, count), own in logs.items():
        table = np.array([own[x] for x in tasks])
        figures = {"scores": table.mean(), "intervals": interval(table), "seeds": table.mean(0)}
        for key, x in figures.items():
            found[key][name][str(count)] = np.exp(x).round(4).tolist()
        chosen = {title: table[x] for title, x in groups.items() if any(x)}
        found["groups"][name][str(count)] = {
            x: round(float(np.exp(y.mean())), 4) for x, y in chosen.items()
        }
    for own in found.values():
        own["default"] = own[DEFAULT]
    return device, rows, {key: dict(x) for key, x in found.items()} | {"default": DEFAULT}


def summary(results: dict[str, Any]) -> str:
    counts, rows = ("0", "2", "8", "32", "64"), []
    for name, title in TITLES.items():
        scores, intervals = results["scores"][name], results["intervals"][name]
        cells = (
            "{:.3f} ({:.3f} to {:.3f})".format(scores[x], *intervals[x]) if x in scores else ""
            for x in counts
        )
        rows.append([title, *cells])
    groups = {
        f"{TITLES[x]}, {n}": results["groups"][x].get(n)
        for x, n in [("rule", "0"), ("ppo", "0"), ("ppo", "8")]
    }
    parts = [[title, *(f"{y:.3f}" for y in x.values())] for title, x in groups.items() if x]
    titles = ["Method, measurements", *map(str.capitalize, results["groups"]["rule"]["0"])]
    return f"{markdown_table(['Measurements', *counts], rows)}\n\n{markdown_table(titles, parts)}"


def plot(results: dict[str, Any], path: Path) -> None:
    """Plots the score against the measurements."""
    figure, axes = new_figure(8, 5)
    for name, title in TITLES.items():
        counts, scores = [*map(int, results["scores"][name])], [*results["scores"][name].values()]
        (line,) = axes.plot(counts, scores, "o-", label=title, markersize=4)
        low, high = zip(*results["intervals"][name].values(), strict=True)
        axes.fill_between(counts, low, high, color=line.get_color(), alpha=0.12)
    axes.axhline(results["scores"]["rule"]["0"], color="grey", linestyle=":")
    axes.set_xscale("symlog", base=2, linthresh=1, linscale=0.5)
    axes.set_xticks(ticks := [0, *TRIES["random"]], map(str, ticks))
    axes.set(
        xlabel="Measurements of each kernel",
        ylabel="Share of the best known speed",
        xlim=(-0.2, 80),
    )
    axes.set(ylim=(0.7, 1), title=f"{len(results['rows'])} test graphs on {results['device']}")
    axes.legend(loc="lower right")
    write_figure(path, figure)
