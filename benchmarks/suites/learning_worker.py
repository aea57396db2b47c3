"""The process that lets every method schedule one test graph, with one seed."""

import functools
import hashlib
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...agents.scheduling import searches
from ...compiler.scheduling.learned.chooser import Chooser, Pick
from ...compiler.scheduling.learned.measuring import Kernels, Taking, measured
from ...compiler.scheduling.learned.policy import Proposer, SchedulingPolicy, Search
from ...envs.compiling.outlines import outlines_for
from ...envs.compiling.timings import Timings
from ...envs.compiling.trials import Plan, Step, Trials
from ...runtime import Device, open_device
from ..harness.workers import Outcome, serve

_GENERATION, _FAVOURITES, _RETIMED, _RETIMINGS = 8, 120, 3, 3
Steps = list[Step]


@dataclass(frozen=True)
class Contest:
    """One graph and one seed, with what every method needs."""

    task: str
    seed: int
    seeds: int
    policy: str  # a file, as are the next two
    costs: str
    timings: str
    tries: dict[str, list[int]]  # the numbers of measurements at which methods are scored
    least: int  # of the kernels that it times


def _parts(plan: Plan) -> list[tuple[str, Steps]]:
    """The kernels of each pick. Parts with the same key can stand in for each other."""
    found: dict[int, tuple[str, Steps]] = {}
    for step in plan.steps:
        pick = step.pick
        about = (pick.menu.facts, pick.branch) if pick else step.kernel
        key = hashlib.sha256(repr(about).encode()).hexdigest()[:12]
        found.setdefault(id(pick or step), (key, []))[1].append(step)
    return [*found.values()]


@functools.cache
def _nearest(path: str) -> Proposer:
    return searches.Nearest(Timings.load(Path(path)))


class _Arena:
    def __init__(self, contest: Contest, trials: Trials) -> None:
        self.contest, self.trials, self.plans = contest, trials, list[Plan]()
        self.rng = np.random.default_rng([contest.seed, *contest.task.encode()])
        self._answers: dict[int, list[Pick]] = {}

    def measured(self, agents: Iterable[Chooser]) -> list[Plan]:
        plans = []
        for agent in agents:
            plans.append(self.trials.plan(agent))
            self._answers[id(plans[-1])] = agent.picks
        self.trials.measure(plans)
        self.plans += plans
        return plans

    def seconds(self, steps: Steps) -> float:
        return sum(self.trials.seconds[x.kernel] for x in steps)

    def ranking(self, plans: Iterable[Plan]) -> list[tuple[Plan, list[tuple[str, list[Steps]]]]]:
        """A plan of each shape, with the timed options for each of its parts, quickest first."""
        options, shapes = defaultdict[str, dict[Any, Steps]](dict), {}
        for plan in plans:
            shapes.setdefault(tuple(x for x, _ in _parts(plan)), plan)
            for key, steps in _parts(plan):
                options[key][tuple(x.kernel for x in steps)] = steps
        ordered = {key: sorted(x.values(), key=self.seconds) for key, x in options.items()}
        found = ((plan, [(key, ordered[key]) for key in shape]) for shape, plan in shapes.items())
        return sorted(found, key=lambda x: sum(self.seconds(y[0]) for _, y in x[1]))

    def best(self, plans: Iterable[Plan]) -> Steps:
        """Each kernel is the quickest of its own, as it is with the backend's measurements."""
        return [x for _, options in self.ranking(plans)[0][1] for x in options[0]]

    def mutants(self, plans: list[Plan]) -> list[Plan]:
        picks = [
            *self._answers[id(self.ranking(plans)[0][0])],
            *(x.pick for x in self.best(plans) if x.pick),
        ]
        return self.measured(searches.Mutant(self.rng, picks) for _ in range(_GENERATION))

    def _timer(self, agents: Iterable[Chooser]) -> list[Kernels]:
        plans = self.measured(agents)
        return [[(x.pick, self.trials.seconds[x.kernel]) for x in y.steps] for y in plans]

    def proposed(self, proposer: Proposer, count: int) -> Steps:
        """As the backend does it."""
        return self.measured([measured(proposer, count, self._timer) if count else proposer])[
            0
        ].steps

    def entries(self) -> Iterator[tuple[str, int, Steps]]:
        """Those that draw nothing at random are shared out among the seeds."""
        contest, tries = self.contest, self.contest.tries
        folder, outlines = Path(contest.costs).parent, outlines_for(self.trials.target)
        policy = SchedulingPolicy(folder, Path(contest.policy))
        exhaustive = searches.Exhaustive(policy.costs, outlines, contest.task)
        yield "rule", 0, self.measured([Chooser()])[0].steps
        yield "ppo-alone", 0, self.proposed(searches.Likeliest(folder, Path(contest.policy)), 0)
        yield from (("ppo", n, self.proposed(policy, n)) for n in tries["proposals"])
        others = {
            "model-search": lambda: Search(folder),
            "model-search-100x": lambda: exhaustive,
            "nearest": lambda: _nearest(contest.timings),
        }
        for name in [*others][contest.seed :: contest.seeds]:
            proposer = others[name]()
            yield from ((name, n, self.proposed(proposer, n)) for n in tries["proposals"])
        plans = self.measured(searches.Uniform(self.rng) for _ in range(max(tries["random"])))
        yield from (("random", n, self.best(plans[:n])) for n in tries["random"])
        plans = [self.plans[0]]  # Evolution starts from the rule.
        while len(plans) < max(tries["evolution"]):
            plans += self.mutants(plans)
        yield from (("evolution", n, self.best(plans[:n])) for n in tries["evolution"])
        self._fill(exhaustive)

    def _fill(self, exhaustive: Proposer) -> None:
        """Looks among the cost model's favourites, and around the best plan so far."""
        contest = self.contest
        ranks = range(contest.seed, _FAVOURITES, contest.seeds)
        favourites = [Taking(exhaustive, _FAVOURITES, x) for x in ranks]
        while True:
            before, own, favourites = self.count, favourites[:_GENERATION], favourites[_GENERATION:]
            self.measured(own)
            self.mutants(self.plans)
            if self.count >= contest.least or self.count == before:
                return

    @property
    def count(self) -> int:
        return len({tuple(x.kernel for x in y) for plan in self.plans for _, y in _parts(plan)})


def _steps(device: Device, **fields: Any) -> Iterator[Outcome]:
    """Scores come from new timings of the chosen kernels, so that luck in choosing is no gain."""
    contest = Contest(**fields)
    trials = Trials(contest.task, device)
    arena = _Arena(contest, trials)
    entries, shapes = [*arena.entries()], [x for _, x in arena.ranking(arena.plans)[:_RETIMED]]
    leaders = [(key, x) for shape in shapes for key, options in shape for x in options[:_RETIMED]]
    steps = {x.kernel: x for *_, own in (*entries, *leaders) for x in own}
    repeats = max(_RETIMINGS, -(-(contest.least - arena.count) // len(steps)))
    times = trials.again((x, x.kernel.grid) for _ in range(repeats) for x in steps.values())
    trials.seconds = {x: statistics.median(times[n :: len(steps)]) for n, x in enumerate(steps)}
    trials.close()
    yield {
        "device": trials.device.name,
        "entries": [(name, n, arena.seconds(own)) for name, n, own in entries],
        "shapes": [[key for key, _ in shape] for shape in shapes],
        "parts": [(key, arena.seconds(own)) for key, own in leaders],
        "kernels": len(_parts(trials.by_rule)),
        "kinds": sorted({x.pick.menu.kind for x in trials.by_rule.steps if x.pick}),
        "different": arena.count,
        "measurements": arena.count + len(times),
        "error": trials.largest_error,
    }


if __name__ == "__main__":
    serve(functools.partial(_steps, open_device(sys.argv[1], threads=1)))
