"""A plan's time, by the cost model."""

from collections.abc import Iterator
from typing import Any

from ..fusion.regions import LoopRegion
from ..graph.graph import Graph
from ..pipeline import fuse_prepared, schedule
from ..scheduling.learned.chooser import Chooser, Pick
from ..scheduling.learned.networks import CostModel
from ..scheduling.matmuls.regions import TiledMatmul
from ..scheduling.schedules import ScheduledRegion, Schedules
from ..target import Target, Targets


def share_of(step: ScheduledRegion) -> int:
    """How many times a kernel does what its pick stands for. One that only serves it has 0."""
    if isinstance(step.region, LoopRegion):
        return int(not step.region.serves)
    return step.region.matmuls if isinstance(step.region, TiledMatmul) else 1


def kernels_in(
    schedules: Schedules, agent: Chooser
) -> Iterator[tuple[ScheduledRegion, Pick | None]]:
    """Of the agent's latest plan."""
    steps = (step for step in schedules.steps if isinstance(step, ScheduledRegion))
    return zip(steps, agent.behind(schedules), strict=True)


class Estimator:
    """It remembers each kernel's time. What PyTorch runs counts for nothing."""

    def __init__(self, costs: CostModel) -> None:
        self._costs, self._known = costs, dict[Any, float]()

    def kernel(self, step: ScheduledRegion, pick: Pick | None) -> float:
        """A kernel that was left to the rule gets its launch and its bytes."""
        if not pick:
            return Target.launch_seconds + step.bytes_moved / Target.bytes_a_second
        if (key := (pick.menu.facts, pick.row)) not in self._known:
            self._known[key] = float(self._costs.seconds(pick.menu, [pick.row]).mean())
        return self._known[key] * share_of(step)

    def seconds(self, graph: Graph, agent: Chooser, targets: Targets) -> float:
        """Of a prepared graph."""
        agent.begin()
        schedules = schedule(fuse_prepared(graph, agent, targets), agent, targets)
        return sum(self.kernel(*kernel) for kernel in kernels_in(schedules, agent))
