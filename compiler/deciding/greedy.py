"""The baseline that asks the cost model about one decision after another."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

from ..graph.graph import Graph
from ..scheduling.learned.chooser import Fusion
from ..scheduling.learned.networks import SHIPPED
from ..scheduling.learned.policy import Search
from ..scheduling.rule import Rule
from .agents import Folder, Policy
from .estimates import Estimator
from .excerpts import KernelExcerpts
from .survey import Survey


class ClockedPolicy(Policy):
    """It adds up the CPU time that it takes to answer, which is what `Greedy` gets."""

    seconds = 0.0

    def __init__(self) -> None:
        super().__init__()
        for name in (name for name in vars(Rule) if not name.startswith("_")):
            setattr(self, name, functools.partial(self._answer_to, getattr(self, name)))

    def _answer_to(self, method: Callable[..., Any], *question: Any) -> Any:
        start = time.thread_time()
        answer = method(*question)
        self.seconds += time.thread_time() - start
        return answer


class Greedy(Search):
    """Tries each decision's other actions, the largest arrays first, and keeps those that gain.

    It has `seconds` for each graph, once it has planned that by the rule.
    """

    def __init__(self, folder: Folder = SHIPPED, seconds: float = math.inf) -> None:
        super().__init__(folder)
        self._scheduler, self._seconds = Search(folder), seconds

    def decide(self, graph: Graph) -> Fusion:
        survey, targets = Survey(graph), dict.fromkeys(graph.devices, self.costs.target)
        excerpts = KernelExcerpts(survey, self._scheduler, Estimator(self.costs), targets)
        decisions, end = survey.decisions, time.thread_time() + self._seconds
        actions = dict.fromkeys(range(len(decisions)), 0)
        for number in sorted(actions, key=lambda n: -decisions[n].at_stake):
            if time.thread_time() < end:
                actions[number] = excerpts.best(number, actions)
        return survey.fusion(list(actions.values()))
