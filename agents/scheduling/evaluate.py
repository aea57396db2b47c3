"""Scores a policy on the test models, beside the rule, the greedy search and our own policy.

A plan's time is the sum of its kernels'. A GPU times those that can run on noise, and without one
some have recorded times. The cost model estimates the rest.
"""

import contextlib
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...compiler import ModelAgent
from ...compiler.deciding.estimates import Estimator, kernels_in, share_of
from ...compiler.deciding.greedy import ClockedPolicy, Greedy
from ...compiler.graph.graph import Graph
from ...compiler.pipeline import fuse, schedule
from ...compiler.scheduling.learned.chooser import Chooser
from ...compiler.scheduling.learned.networks import CostModel
from ...compiler.scheduling.learned.policy import likeliest_action
from ...compiler.scheduling.schedules import Schedules
from ...envs.compiling.models.library import SHIPPED_GRAPHS, ModelTask, load_tasks
from ...envs.compiling.timings import Timings
from ...envs.compiling.trials import Trials, target_of
from ...runtime import Device, open_device
from ..common.plug_ins import find
from .batches import is_worth_timing, whole_timings

RECORDED = SHIPPED_GRAPHS.with_name("test-timings.npz")  # Nothing is fitted or trained on them.
AGENTS = ("yours", "rule", "greedy", "ppo")


def _agent_of(name: str) -> Chooser:
    found: Any = ":" in name and find(name)
    found = found() if isinstance(found, type) else found
    if isinstance(found, Chooser):
        return found
    if hasattr(found, "predict"):
        return ModelAgent(likeliest_action(found))
    if not callable(found):
        raise ValueError(
            f"{name} is no policy for CompileModel-v0: use module:name of a function of an "
            "observation and a mask, or of a MaskablePPO model"
        )
    return ModelAgent(found)


class _Clock:
    """With a card it times each new kernel, and without one it has the recorded times."""

    def __init__(self, card: Device | None) -> None:
        self.timings = Timings(card.name, target_of(card), []) if card else Timings.load(RECORDED)
        self.device = card.name if card else f"recorded times of an {self.timings.device}"
        self._card, self._estimator = card, Estimator(CostModel())

    def _measure(self, task: str, graph: Graph, agent: Chooser, card: Device) -> Schedules:
        with contextlib.closing(Trials(task, card, graph)) as trials:
            plan = trials.plan(agent)
            trials.time(filter(is_worth_timing, plan.steps))
            known = {(row.facts, row.choice) for row in self.timings.rows}
            rows = {(row.facts, row.choice): row for row in whole_timings(trials, plan)}
        self.timings.rows += [row for key, row in rows.items() if key not in known]
        return Schedules(tuple(step.scheduled for step in plan.steps), (), 0)

    def kernels(self, task: str, graph: Graph, agent: Chooser) -> Iterator[tuple[float, bool]]:
        """Each kernel's seconds, and whether a card has timed it."""
        targets = {"cpu": self.timings.target}
        if self._card:
            schedules = self._measure(task, graph, agent, self._card)
        else:
            schedules = schedule(fuse(graph, agent, targets), agent, targets)
        times = {(row.facts, row.choice): row.seconds for row in self.timings.rows}
        for step, pick in kernels_in(schedules, agent):
            if pick and (seconds := times.get((pick.menu.facts, pick.choice))):
                yield seconds * share_of(step), True
            else:
                yield self._estimator.kernel(step, pick), False


def _scored(task: ModelTask, yours: Chooser, clock: _Clock) -> dict[str, Any]:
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
    clock, rows = _Clock(card if card.is_gpu else None), []
    for number, name in enumerate(names := list(dict.fromkeys(only or tests)), 1):
        print(f"\rmodel {number} of {len(names)}", end="", file=sys.stderr, flush=True)
        rows.append(_scored(tests[name], yours, clock))
    print(file=sys.stderr)
    if record:
        clock.timings.save(record)
    times = [row["seconds_by_agent"] for row in rows]
    speedups = {x: statistics.geometric_mean(t["rule"] / t[x] for t in times) for x in AGENTS}
    shares = {x: statistics.fmean(row["measured_share"][x] for row in rows) for x in AGENTS}
    return {"device": clock.device, "rows": rows, "speedups": speedups, "measured_share": shares}
