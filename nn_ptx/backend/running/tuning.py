"""Times the kernels of the plans that a measured search tries, on copies of a call's inputs."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ....compiler.executable.assembly import Usage
from ....compiler.executable.executable import CompiledKernel, Executable
from ....compiler.executable.loading import loaded
from ....compiler.graph.graph import Graph
from ....compiler.pipeline import Compiler
from ....compiler.scheduling.learned.chooser import Chooser
from ....compiler.scheduling.learned.measuring import Kernels, PlanTimer
from ....compiler.target import Targets
from ....grammar.kernels.program import ATOMIC
from ....runtime.prepared import Launch
from ..trees import copies
from . import timing

Around = Callable[[CompiledKernel, Launch], Launch]
_Loader = Callable[[Executable, Around], Callable[..., Any]]
_Key = tuple[str, int, Sequence[int]]
_LARGE_BYTES, _RUNS = 8 << 20, 3


def _key(kernel: CompiledKernel) -> _Key:
    return kernel.ptx, kernel.grid, kernel.numbers


def _is_timed_in_loop(kernel: CompiledKernel) -> bool:
    """A small kernel is shorter than an event's noise, and in a real call it overlaps others.

    In a loop, a large one would find its weights in L2. A scatter must add only once, since its
    sums may serve as indices.
    """
    is_scatter = f"{ATOMIC}." in kernel.sass and not kernel.multiplications
    return kernel.bytes_moved < _LARGE_BYTES and not is_scatter


def plan_timer(graph: Graph, targets: Targets, given: Sequence[Any], load: _Loader) -> PlanTimer:
    """It runs each plan that has a new kernel."""
    planner = Compiler(targets, Usage(is_timed=True))
    seconds: dict[_Key, float] = {}

    def measure(executable: Executable) -> None:
        samples = defaultdict[_Key, list[Callable[[], float]]](list)

        def timed(kernel: CompiledKernel, launch: Launch, stream: int, *pointers: int) -> None:
            work = partial(launch, stream, *pointers)
            if (key := _key(kernel)) in seconds:
                work()
            elif _is_timed_in_loop(kernel):
                seconds[key] = timing.kernel_seconds(kernel.device, launch, pointers)
            else:
                samples[key].append(timing.timed_launch(kernel.device, work))

        run = load(executable, lambda kernel, launch: partial(timed, kernel, launch))
        with timing.card_lock, torch.random.fork_rng([x for x in targets if x != "cpu"]):
            run(copies(given))
            for _ in range(_RUNS - 1) if samples else ():
                run(copies(given))
            for key, reads in samples.items():
                seconds[key] = statistics.median(read() for read in reads)

    def times_of(executable: Executable) -> list[float]:
        keys = list(map(_key, executable.kernels))
        if set(keys) - seconds.keys():
            measure(executable)
        return [seconds[key] for key in keys]

    def timer(agents: Sequence[Chooser]) -> list[Kernels]:
        plans = [planner.plan(graph, agent) for agent in agents]
        on_gpu = [x for plan in plans for x in plan.executable.kernels if x.device != "cpu"]
        _held = loaded(on_gpu)  # They assemble side by side, and stay loaded while they are timed.
        return [
            list(zip(agent.behind(plan.schedules), times_of(plan.executable), strict=True))
            for agent, plan in zip(agents, plans, strict=True)
        ]

    return timer
