"""Scores a policy on the test models, beside the rule, the greedy search and our own policy.

A plan's time is the sum of its kernels'. A GPU times each. Without one, a kernel has its recorded
time if there is one, and otherwise the cost model's.
"""

import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ...compiler import ModelAgent
from ...compiler.deciding.estimates import Estimator, kernels_in, share_of
from ...compiler.deciding.greedy import ClockedPolicy, Greedy
from ...compiler.graph.graph import Graph
from ...compiler.pipeline import fuse, schedule
from ...compiler.scheduling.learned.chooser import Chooser
from ...compiler.scheduling.learned.networks import CostModel
from ...envs.compiling.models.library import SHIPPED_GRAPHS, ModelTask, load_tasks
from ...envs.compiling.timings import Timing, Timings
from ...envs.compiling.trials import Trials, target_of
from ...nn_ptx.backend.options import named_agent
from ...runtime import Device, open_device
from .batches import whole_timings

RECORDED = SHIPPED_GRAPHS.with_name("test-timings.npz")  # Nothing is fitted or trained on them.
AGENTS = ("yours", "rule", "greedy", "ppo")


def _agent_of(name: str) -> Chooser:
    found = named_agent(name)
    if isinstance(found, Chooser):
        return found
    if hasattr(found, "predict"):
        return ModelAgent(
            lambda x, mask: found.predict(x, action_masks=mask, deterministic=True)[0]
        )
    if not callable(found):
        raise ValueError(
            f"{name} is no policy for CompileModel-v0: name a function of an observation and a "
            "mask, or a MaskablePPO model"
        )
    return ModelAgent(found)


class _FromRecords:
    def __init__(self) -> None:
        timings, costs = Timings.load(RECORDED), CostModel()
        self.device = f"recorded times of an {timings.device}, and the cost model"
        self._targets, self._estimator = {"cpu": costs.target}, Estimator(costs)
        self._recorded = defaultdict[Any, list[float]](list)
        for row in timings.rows:
            self._recorded[row.facts, row.choice].append(row.seconds)

    def kernels(self, task: str, graph: Graph, agent: Chooser) -> Iterator[tuple[float, bool]]:
        """Each kernel's seconds, and whether a card has timed it."""
        schedules = schedule(fuse(graph, agent, self._targets), agent, self._targets)
        for step, pick in kernels_in(schedules, agent):
            if pick and (times := self._recorded.get((pick.menu.facts, pick.choice))):
                yield statistics.median(times) * share_of(step), True
            else:
                yield self._estimator.kernel(step, pick), False


class _OnCard:
    def __init__(self, device: Device) -> None:
        self.device, self._card = device.name, device
        self.timings = Timings(device.name, target_of(device), list[Timing]())
        self._trials: dict[int, Trials] = {}  # Each keeps its graph alive.

    def kernels(self, task: str, graph: Graph, agent: Chooser) -> Iterable[tuple[float, bool]]:
        """A kernel that two agents share is timed once."""
        if id(graph) not in self._trials:
            self._trials[id(graph)] = Trials(task, self._card, graph)
        trials = self._trials[id(graph)]
        trials.time((plan := trials.plan(agent)).steps)
        self.timings.rows += whole_timings(trials, plan)
        return [(trials.seconds[step.kernel], True) for step in plan.steps]


def _scored(task: ModelTask, yours: Chooser, clock: _FromRecords | _OnCard) -> dict[str, Any]:
    graphs, seconds, measured = task.graphs("cpu"), {}, {}

    def score(name: str, agent: Chooser) -> None:
        kernels = [x for graph in graphs for x in clock.kernels(task.name, graph, agent)]
        seconds[name] = sum(own for own, _ in kernels)
        measured[name] = sum(own for own, is_measured in kernels if is_measured) / seconds[name]

    score("ppo", ours := ClockedPolicy())
    score("greedy", Greedy(seconds=ours.seconds / len(graphs)))
    score("rule", Chooser())
    score("yours", yours)
    return {"case": task.name, "seconds_by_agent": seconds, "measured_share": measured}


def evaluate(
    policy: str, device: str = "auto", only: Sequence[str] = (), record: Path | None = None
) -> dict[str, Any]:
    """`policy` is module:name. On a GPU, `record` gets the kernels' times."""
    tests = {task.name: task for task in load_tasks().values() if task.split == "test"}
    if unknown := set(only).difference(tests):
        raise ValueError(f"there is no test model {min(unknown)}: use {', '.join(tests)}")
    yours, card = _agent_of(policy), open_device(device)
    if record and not card.is_gpu:
        raise ValueError("only a GPU has times to record")
    clock, rows = _OnCard(card) if card.is_gpu else _FromRecords(), []
    for number, name in enumerate(names := list(dict.fromkeys(only or tests)), 1):
        print(f"\rmodel {number} of {len(names)}", end="", file=sys.stderr, flush=True)
        rows.append(_scored(tests[name], yours, clock))
    print(file=sys.stderr)
    if record and isinstance(clock, _OnCard):
        clock.timings.rows = list(dict.fromkeys(clock.timings.rows))
        clock.timings.save(record)
    times = [row["seconds_by_agent"] for row in rows]
    speedups = {x: statistics.geometric_mean(t["rule"] / t[x] for t in times) for x in AGENTS}
    shares = {x: statistics.fmean(row["measured_share"][x] for row in rows) for x in AGENTS}
    return {"device": clock.device, "rows": rows, "speedups": speedups, "measured_share": shares}
