"""The agents that decide about whole graphs. `Compile-v0`'s policy chooses their schedules."""

import os
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ...files import Format
from ..graph.graph import Graph
from ..scheduling.learned.chooser import Fusion
from ..scheduling.learned.menus import KERNEL_KINDS, Menu
from ..scheduling.learned.networks import POLICY_FILE, SHIPPED
from ..scheduling.learned.policy import SchedulingPolicy, Search, checked_action, loaded
from ..scheduling.learned.storing import whole
from .decisions import Decision, observation
from .estimates import Estimator
from .excerpts import Excerpts
from .network import ModelNetwork, model_policy_in
from .survey import Survey

PLAN = Format("ptxgym-plan", 1)
Act = Callable[[np.ndarray, np.ndarray], Any]  # It takes an observation and a mask.
Folder = str | os.PathLike[str]
# A check plans a few kernels for each action. So many take about a twentieth of a compile.
_LEAST_CHECKS, _NODES_A_CHECK, _MOST_CHECKS = 3, 400, 8


def actions_of(act: Act, decisions: Sequence[Decision]) -> list[int]:
    actions: list[int] = []
    for decision in decisions:
        action = act(observation(decisions, actions), decision.mask)
        actions.append(checked_action(action, decision.mask))
    return actions


class Deciding(SchedulingPolicy):
    """Override `actions`. A policy that the folder lacks is the package's."""

    def __init__(self, folder: Folder = SHIPPED, weights: Path | None = None) -> None:
        is_lacking = not Path(folder, POLICY_FILE).exists()
        super().__init__(folder, weights or (SHIPPED / POLICY_FILE if is_lacking else None))

    def actions(self, decisions: Sequence[Decision]) -> Sequence[int]:
        """One for each decision."""
        return [0] * len(decisions)

    def decide(self, graph: Graph) -> Fusion:
        survey = Survey(graph)
        return survey.fusion(self.actions(survey.decisions))

    def searched(self, menu: Menu, count: int) -> list[int]:
        """The decisions were scored with the rule's splits and blocks, so those stay."""
        return super().searched(menu, count) if menu.kind in KERNEL_KINDS else [menu.rule]


class Policy(Deciding):
    """The agent "ppo". One policy decides about the graph, and another schedules its kernels.

    The cost model checks the proposals of both, since a new family of models can mislead them.
    `folder` holds what `ptxgym learn` has made. The default is what comes with the package.
    `weights` and `model_weights` name other files for the two policies.
    """

    def __init__(
        self,
        folder: Folder = SHIPPED,
        weights: Path | None = None,
        model_weights: Path | None = None,
    ) -> None:
        super().__init__(folder, weights)
        self.model_network = loaded(ModelNetwork, model_weights or model_policy_in(folder))
        self._scheduler = Search(folder)

    def act(self, observation: np.ndarray, mask: np.ndarray) -> int:
        """Its action in `CompileModel-v0`."""
        return int(self.model_network.log_odds(observation).argmax())

    def actions(self, decisions: Sequence[Decision]) -> list[int]:
        return actions_of(self.act, decisions)

    def _doubts(
        self, decisions: Sequence[Decision], actions: Sequence[int]
    ) -> list[tuple[int, int]]:
        """Every action with its decision's number, the likely ones on large arrays first."""
        weights = {}
        for number, decision in enumerate(decisions):
            odds = self.model_network.log_odds(observation(decisions, actions[:number]))
            chances = np.exp(odds - np.logaddexp.reduce(odds))
            for action in decision.actions[1:]:
                weights[number, action] = decision.at_stake * chances[action] ** 0.5
        return sorted(weights, key=weights.__getitem__, reverse=True)

    def _checked(self, survey: Survey) -> tuple[list[int], list[tuple[int, int]]]:
        """Its actions, once the cost model has settled its first doubts, and all its doubts.

        A wrong layout can cost several times its array's traffic, so each new one is checked too.
        """
        graph, decisions = survey.graph, survey.decisions
        actions = dict(enumerate(self.actions(decisions)))
        doubts = self._doubts(decisions, list(actions.values()))
        turns = [x for x, action in actions.items() if action and decisions[x].kind == "layout"]
        least = 1 if graph.formulas else _LEAST_CHECKS  # Each bucket pays for its checks again.
        count = min(least + len(graph.steps) // _NODES_A_CHECK, _MOST_CHECKS)
        if doubts:
            targets = dict.fromkeys(graph.devices, self.costs.target)
            excerpts = Excerpts(survey, self._scheduler, Estimator(self.costs), targets)
            for number in dict.fromkeys([*turns, *list(dict(doubts))[:count]]):
                actions[number] = excerpts.best(number, actions)
        return list(actions.values()), doubts

    def decide(self, graph: Graph) -> Fusion:
        survey = Survey(graph)
        return survey.fusion(self._checked(survey)[0])

    def fusions(self, graph: Graph) -> Generator[Fusion | None, bool | None, None]:
        survey = Survey(graph)
        best, doubts = self._checked(survey)
        yield survey.fusion(best)
        if any(best) and (yield survey.fusion(by_rule := [0] * len(best))):
            best = by_rule
        for number, action in doubts:
            tried = [*best[:number], 0 if best[number] == action else action, *best[number + 1 :]]
            if (yield survey.fusion(tried)):
                best = tried


class ModelAgent(Deciding):
    """Asks a function of `CompileModel-v0`'s observation and mask for each action."""

    def __init__(self, act: Act, folder: Folder = SHIPPED) -> None:
        super().__init__(folder)
        self._act = act

    def actions(self, decisions: Sequence[Decision]) -> list[int]:
        return actions_of(self._act, decisions)


class Pass(Protocol):
    """What a plan needs to know of a graph."""

    @property
    def key(self) -> str: ...
    @property
    def decisions(self) -> Sequence[Decision]: ...


def plan_of(task: str, passes: Sequence[Pass], actions: Sequence[Sequence[int]]) -> dict[str, Any]:
    """Plain data, for JSON. It lists each action that is not the rule's, with its arrays."""
    graphs = {
        each.key: [
            {"kind": decision.kind, "arrays": list(decision.places), "action": action}
            for decision, action in zip(each.decisions, made, strict=False)
            if action
        ]
        for each, made in zip(passes, actions, strict=True)
    }
    return PLAN.stamp({"task": task, "graphs": graphs})


class Replay(Deciding):
    """Repeats the plan of an episode of `CompileModel-v0`, or one that was saved as JSON."""

    def __init__(self, plan: Mapping[str, Any] | Folder, folder: Folder = SHIPPED) -> None:
        super().__init__(folder)
        fields = plan if isinstance(plan, Mapping) else PLAN.read_json(Path(plan))
        with whole(Path("the plan" if isinstance(plan, Mapping) else plan)):
            self.task = fields["task"]
            self._graphs = {
                key: {(x["kind"], array): x["action"] for x in changes for array in x["arrays"]}
                for key, changes in dict(fields["graphs"]).items()
            }

    def actions_in(self, each: Pass) -> list[int]:
        if each.decisions and each.key not in self._graphs:
            raise ValueError(f"the plan is for {self.task}, and this graph has other arrays")
        return [
            checked_action(self._graphs[each.key].get((x.kind, x.places[0]), 0), x.mask)
            for x in each.decisions
        ]

    def decide(self, graph: Graph) -> Fusion:
        survey = Survey(graph)
        return survey.fusion(self.actions_in(survey))
