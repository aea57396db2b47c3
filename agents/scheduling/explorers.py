"""Agents whose plans are worth timing, to learn from."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...compiler import Rule, Target
from ...compiler.deciding.agents import Policy
from ...compiler.deciding.estimates import Estimator
from ...compiler.deciding.excerpts import KernelExcerpts
from ...compiler.deciding.survey import Survey
from ...compiler.graph.graph import Graph
from ...compiler.pipeline import prepared
from ...compiler.scheduling.learned.chooser import Chooser, Fusion
from ...compiler.scheduling.learned.estimated import Estimates
from ...compiler.scheduling.learned.menus import KERNEL_KINDS, Menu, Narrowing
from ...compiler.scheduling.learned.networks import CostModel
from ...compiler.scheduling.learned.policy import SchedulingPolicy
from ...envs.compiling.models.library import ModelTask

_TRIES = 6
_MATMUL_WEIGHT, _CHANGED_SHARE = 6, 0.2  # A matmul's menu has far more to learn than a loop's.


class Explorer(Chooser):
    """Strays from the rule a little, or follows the plain estimates loosely. It repeats no row."""

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__()
        self.rng, self._taken = rng, set()

    def pick(self, menu: Menu) -> int:
        if menu.kind not in KERNEL_KINDS:
            return self._answer_to(menu)
        row = menu.rule
        for _ in range(_TRIES):
            if (menu.facts, row) not in self._taken:
                break
            row = self._drawn(menu)
        self._taken.add((menu.facts, row))
        return row

    def _answer_to(self, menu: Menu) -> int:
        return int(self.rng.integers(menu.size)) if self._taken and self.rng.random() < 0.5 else 0

    def _drawn(self, menu: Menu) -> int:
        loyalty, heat = self.rng.choice([0.75, 0, 0]), self.rng.choice([0.05, 0.15, 0.4])
        state = Narrowing(menu)
        while not state.is_settled:
            action = state.action_of_rule
            if action is None or self.rng.random() >= loyalty:
                firsts = state.firsts
                costs = np.log(menu.seconds[firsts] + menu.later_seconds[firsts])
                action = state.mask.nonzero()[0][
                    (costs - heat * self.rng.gumbel(size=len(costs))).argmin()
                ]
            state = state.after(int(action))
        return state.row


class Follower(Explorer):
    """Takes what a policy proposes, and the rows that the cost model may be too hopeful about."""

    def __init__(self, rng: np.random.Generator, policy: SchedulingPolicy) -> None:
        super().__init__(rng)
        self._policy, self._predicted = policy, {}

    def _answer_to(self, menu: Menu) -> int:
        return super()._answer_to(menu) if self.rng.random() < 0.5 else self._policy.pick(menu)

    def _drawn(self, menu: Menu) -> int:
        if self.rng.random() < 0.4:
            fresh = (
                x for x in self._policy.proposals(menu, 8) if (menu.facts, x) not in self._taken
            )
            return next(fresh, menu.rule)
        if menu.facts not in self._predicted:
            seconds = self._policy.costs.seconds(menu, slice(None)) + menu.later_seconds
            self._predicted[menu.facts] = np.log(seconds)
        costs = self.rng.choice(self._predicted[menu.facts])
        return int(
            (costs - self.rng.choice([0.01, 0.04]) * self.rng.gumbel(size=menu.size)).argmin()
        )


def _kernels(excerpts: KernelExcerpts) -> Iterator[tuple[float, set[int]]]:
    """Each different kernel of the rule's plan, with those that serve it, and its weight."""
    parts, firsts = defaultdict[int, set[int]](set), dict[Any, Any]()
    for number, (_, pick) in enumerate(excerpts.kernels):
        if pick and not isinstance(pick.menu.facts, Estimates):
            parts[id(pick)].add(number)
            firsts.setdefault(pick.menu.facts, pick)
    for pick in firsts.values():
        weight = _MATMUL_WEIGHT if pick.menu.kind == "product" else 1
        yield weight * pick.menu.seconds[pick.row] ** 0.5, parts[id(pick)]


def drawn_excerpts(
    task: ModelTask, target: Target, rng: np.random.Generator, policy: Policy | None
) -> Iterator[tuple[Graph, Fusion]]:
    """Single kernels, the slow ones first, and decisions' surroundings with an action taken.

    With a policy, the actions are those that it proposes.
    """
    targets, estimator = {"cpu": target}, Estimator(CostModel())
    kernels, changed = [], []
    for graph in task.graphs("cpu"):
        survey = Survey(prepared(graph, Rule(), targets))
        excerpts = KernelExcerpts(survey, Chooser(), estimator, targets)
        kernels += [(weight, excerpts, numbers) for weight, numbers in _kernels(excerpts)]
        drawn = [rng.choice(decision.actions[1:]) for decision in survey.decisions]
        actions = policy.actions(survey.decisions) if policy else drawn
        changed += [
            (excerpts, own[0], x) for own, x in zip(survey.places, actions, strict=True) if x
        ]
    kernels.sort(key=lambda kernel: np.log(kernel[0]) + rng.gumbel())
    while kernels:
        if changed and rng.random() < _CHANGED_SHARE:
            excerpts, place, action = changed.pop(rng.integers(len(changed)))
            yield excerpts.around(place.touched), excerpts.survey.changed([place.changes[action]])
        else:
            _, excerpts, numbers = kernels.pop()
            yield excerpts.of_parts(numbers), excerpts.survey.changed([])
