"""The process that traces one model, has every agent plan it, and then checks and times them."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import filelock
import torch
from torch.fx import GraphModule

from ...compiler import Policy, Rule, Search
from ...compiler.deciding.greedy import ClockedPolicy, Greedy
from ...nn_ptx.backend import Options, accuracy, entry
from ...nn_ptx.backend.caching import Cacheable, Uncached
from ...nn_ptx.backend.compiled import Compiled
from ...nn_ptx.backend.explaining import recording
from ...nn_ptx.backend.running import timing
from ...nn_ptx.backend.tracing.storages import skip_idle_dropouts
from ..cases.models import Case, case_of, exact_results
from ..harness.results import row
from ..harness.workers import Outcome, keep_to, own_device, serve
from .agents import POLICIES
from .models_worker import call_times, check

_ROUND_SECONDS = 0.05


class _Contest:
    """A model that is traced once. Each call runs the plans of the `current` agent."""

    def __init__(self, case: Case) -> None:
        self.case, self.current = case, Options(strict=case.is_strict)
        self._forward = torch.compile(
            case.forward, backend=self._backend, fullgraph=True, dynamic=False
        )

    def _switching(self, first: Cacheable) -> Cacheable:
        assert isinstance(first, Compiled)
        by_options = functools.cache(first.with_options)
        return Uncached(lambda inputs: by_options(self.current)(inputs), first.writes)

    def _backend(self, graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        switching = self._switching

        class Switching(entry.Tracing):
            def forward(self, module: GraphModule, examples: Sequence[Any]) -> Cacheable:
                return switching(super().forward(module, examples))

            def backward(self, module: GraphModule, examples: Sequence[Any]) -> Cacheable:
                return switching(super().backward(module, examples))

        skip_idle_dropouts(graph)
        return Switching(graph, inputs, self.current, is_cached=False).run

    def way(self, agent: Rule, measurements: int = 0) -> Callable[[], Any]:
        options = dataclasses.replace(self.current, agent=agent, measurements=measurements)

        def forward() -> Any:
            self.current = options
            return self._forward()

        return forward

    def plan_of(self, way: Callable[[], Any]) -> tuple[str, ...]:
        """It compiles the way, and returns its PTX."""
        with recording() as ran:
            self.case.start()
            self.case.call(way)
        return tuple(kernel.ptx for program, _ in ran for kernel in program.kernels)


def _steps(
    device: torch.device, name: str, core: int, measurements: int, lock: str
) -> Iterator[Outcome]:
    keep_to(core, core + 1)
    torch.compile(lambda x: x + 1, backend=entry.compile_graph)(torch.ones(8, device=device))
    contest, clocked = _Contest(case := case_of(name, device)), ClockedPolicy()
    ways, start = {"ppo-0": contest.way(clocked)}, time.perf_counter()
    plans = {"ppo-0": contest.plan_of(ways["ppo-0"])}
    found = {"compile_seconds": time.perf_counter() - start, "agent_seconds": clocked.seconds}
    agents = {f"ppo-{n}": Policy(model_weights=x) for n, x in enumerate(POLICIES) if n}
    agents |= {"rule": Rule(), "search": Search(), "greedy": Greedy(seconds=clocked.seconds)}
    ways |= {key: contest.way(agent) for key, agent in agents.items()}
    plans |= {key: contest.plan_of(way) for key, way in ways.items() if key not in plans}
    keep_to()  # The cores that other models have left free can assemble what is to be measured.
    if measurements:
        timing.card_lock = filelock.FileLock(lock)
        ways["tuned"] = contest.way(Policy(), measurements)
        plans["tuned"] = contest.plan_of(ways["tuned"])
    firsts = {plan: key for key, plan in reversed(plans.items())}  # Equal plans are timed once.
    # Without dropout it is another graph, for which a measured search would start again.
    checked = [ways[key] for key in firsts.values() if key != "tuned" or not case.has_dropout]
    for way in checked if case.has_dropout else ():
        case.results(way)
    case.model.zero_grad()
    torch.cuda.empty_cache()
    yield found
    exact = exact_results(name, device)
    eager, errors = case.results(case.forward), []
    for way in checked:
        check(ours := case.results(way), eager, exact)
        errors.append(accuracy.relative_error(ours[0], exact[0]))
    times = call_times(case, {key: ways[key] for key in firsts.values()}, _ROUND_SECONDS)
    times = {key: times[firsts[plan]] for key, plan in plans.items()}
    seeds = [times.pop(f"ppo-{n}") for n in range(len(POLICIES))]
    times |= {"ppo": statistics.geometric_mean(seeds), "best": min(*seeds, *times.values())}
    more = {"seconds_by_agent": times, "seconds_by_seed": seeds}
    yield row(name, times["ppo"], "rule", times["rule"], max(errors), **more)


if __name__ == "__main__":
    serve(functools.partial(_steps, own_device()))
