"""Times an agent's proposals, and keeps the quickest."""

import contextlib
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ...graph.graph import Graph
from .chooser import Chooser, Fusion, Pick
from .menus import KERNEL_KINDS, Menu
from .policy import Proposer

_LEAST_GAIN = 0.001  # A smaller one is the timer's noise.
Kernels = Sequence[tuple[Pick | None, float]]  # of one plan: the pick behind each, and its seconds
PlanTimer = Callable[[Sequence[Chooser]], Sequence[Kernels]]  # plans with each agent


class Taking(Chooser):
    """Takes each kernel's `settled` row, or else its proposal of one rank."""

    def __init__(
        self,
        proposer: Proposer,
        count: int,
        rank: int,
        cuts_by_rule: bool = False,
        fusion: Fusion | None = None,
    ) -> None:
        super().__init__()
        self._proposer, self._count, self._rank = proposer, count, rank
        self._cuts_by_rule, self.least_elements = cuts_by_rule, proposer.least_elements
        self.settled: dict[Any, int] = {}
        self.told = fusion

    def pick(self, menu: Menu) -> int:
        if menu.kind not in KERNEL_KINDS:
            return menu.rule if self._cuts_by_rule else self._proposer.pick(menu)
        if menu.facts in self.settled:
            return self.settled[menu.facts]
        rows = self._proposer.proposals(menu, self._count)
        return rows[min(self._rank, len(rows) - 1)]


def summed(kernels: Iterable[tuple[Pick | None, float]]) -> list[tuple[Pick, float]]:
    """Each pick, with the seconds of all the kernels that came from it."""
    picks, totals = dict[int, Pick](), Counter[int]()
    for pick, seconds in kernels:
        if pick:
            picks[id(pick)] = pick
            totals.update({id(pick): seconds})
    return [(pick, totals[key]) for key, pick in picks.items()]


def _quickest(
    proposer: Proposer, count: int, timer: PlanTimer, cuts_by_rule: bool, fusion: Fusion | None
) -> tuple[list[Chooser], bool]:
    """One or two agents, and whether any cut or layout was not the rule's.

    A row may leave work to later kernels, whose time is only an estimate. So a second agent keeps
    to the rows that leave the same work as the first proposal does.
    """
    agents = [Taking(proposer, count, rank, cuts_by_rule, fusion) for rank in range(count)]
    timed = [
        (x + y.menu.later_seconds[y.row], y) for plan in timer(agents) for y, x in summed(plan)
    ]
    slowest_first = [x for _, x in sorted(timed, key=operator.itemgetter(0), reverse=True)]
    branches = {x.menu.facts: x.branch for x in agents[0].picks}
    alike = [x for x in slowest_first if branches.get(x.menu.facts, x.branch) == x.branch]
    any_branch, same_branch = (Taking(proposer, count, 0, cuts_by_rule, fusion) for _ in range(2))
    any_branch.settled = {x.menu.facts: x.row for x in slowest_first}
    same_branch.settled = {x.menu.facts: x.row for x in alike}
    found: list[Chooser] = [any_branch]
    if same_branch.settled != any_branch.settled:
        found.append(same_branch)
    cuts = (x for agent in agents for x in agent.picks if x.menu.kind not in KERNEL_KINDS)
    return found, any(cut.row != cut.menu.rule for cut in cuts)


def quickest_fusion(
    proposer: Proposer, count: int, timer: PlanTimer, graph: Graph
) -> Fusion | None:
    """Of `count` that it proposes for a prepared graph. Only the kernels that differ are timed."""
    proposals = proposer.fusions(graph)
    if (best := next(proposals)) is None:
        return None

    def seconds(fusion: Fusion | None) -> float:
        (kernels,) = timer([Taking(proposer, 1, 0, fusion=fusion)])
        return sum(own for _, own in kernels)

    least, is_better = seconds(best), False
    with contextlib.suppress(StopIteration):
        for _ in range(count - 1):
            tried = seconds(fusion := proposals.send(is_better))
            if is_better := tried < least * (1 - _LEAST_GAIN):
                best, least = fusion, tried
    return best


def measured(
    proposer: Proposer, count: int, timer: PlanTimer, fusion: Fusion | None = None
) -> Chooser:
    """An agent that takes the quickest of `count` proposals for each kernel.

    If the proposer's cuts or layouts are not the rule's, the graph is tried both ways.
    """
    agents, differs = _quickest(proposer, count, timer, False, fusion)
    if differs:
        agents += _quickest(proposer, count, timer, True, fusion)[0]
    if len(agents) == 1:
        return agents[0]
    totals = [sum(seconds for _, seconds in plan) for plan in timer(agents)]
    return agents[totals.index(min(totals))]
