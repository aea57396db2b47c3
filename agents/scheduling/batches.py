"""The process that times batches of tasks."""

import contextlib
import math
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ...compiler import Schedule, Work
from ...compiler.deciding.agents import Policy
from ...compiler.deciding.estimates import share_of
from ...compiler.fusion.work import bytes_moved
from ...compiler.graph.indices import Variable
from ...compiler.graph.terms import substitution
from ...compiler.scheduling.learned.estimated import Estimates
from ...compiler.scheduling.learned.measuring import summed
from ...compiler.scheduling.learned.policy import SchedulingPolicy
from ...compiler.scheduling.learned.works import WorkFacts, rows_in_block
from ...envs.compiling.models.library import ModelTask, load_tasks
from ...envs.compiling.timings import TIMINGS_FILE, Timing, Timings
from ...envs.compiling.trials import Plan, Step, Trials, WrongPlanError, target_of
from ...files import write_text
from ...runtime import Device
from ..sweep.serving import open_once, serve
from .explorers import Explorer, Follower, drawn_excerpts

FAULTS = "faults.txt"


@dataclass(frozen=True)
class Batch:
    """A job for a sweep's workers."""

    folder: str
    tasks: list[str]
    plans: int  # for each task
    until: float  # after which it does not begin, by the clock
    learned: list[str]  # the files of a policy and a cost model, whose proposals are timed
    model_seconds: float  # that a whole model gets
    module: ClassVar[str] = __spec__.name  # pyright: ignore[reportOptionalMemberAccess]
    threads: int = 1

    def with_paths(self, change: Callable[[str], str]) -> "Batch":
        return replace(self, learned=[*map(change, self.learned)])


def _is_prefix(work: Work, rows: int) -> bool:
    """Whether its first rows lie at the start of its largest array."""
    offset = max(work.accesses, key=bytes_moved).offset
    reached = substitution({work.row: Variable("row", rows).index})(offset).high
    return reached <= 1.3 * offset.high * rows / work.row.size


def _shorter(step: Step, shares: np.ndarray) -> Iterator[tuple[Any, int]]:
    """The first blocks of a map or a reduction are the same kernel for fewer rows."""
    if step.pick and isinstance(facts := step.pick.menu.facts, WorkFacts):
        schedule, work = Schedule.of(step.pick.choice), step.scheduled.subject
        assert isinstance(work, Work)
        held = rows_in_block(facts, schedule)
        for rows in {math.ceil(facts.rows * x) for x in shares} - {facts.rows}:
            fewer, blocks = facts.of_first(rows), -(-rows // held)
            is_exact = blocks * held <= 1.03 * rows and _is_prefix(work, rows)
            if is_exact and fewer.bytes_read + fewer.bytes_written >= 1 << 17:
                yield (fewer, step.pick.choice), blocks * schedule.cluster


def whole_timings(trials: Trials, plan: Plan) -> Iterator[Timing]:
    """Of each pick whose kernels have been timed."""
    steps = [step for step in plan.steps if step.kernel in trials.seconds]
    shares = defaultdict[int, list[int]](list)
    for step in (step for step in steps if share_of(step.scheduled)):
        shares[id(step.pick)].append(share_of(step.scheduled))
    for pick, seconds in summed((step.pick, trials.seconds[step.kernel]) for step in steps):
        if set(own := shares[id(pick)]) == {1}:  # Two matmuls in one kernel are unlike either.
            yield Timing(trials.task, pick.menu.facts, pick.choice, seconds / len(own))


def timings_of(trials: Trials, plans: list[Plan], shares: np.ndarray) -> list[Timing]:
    """Also times shorter runs of the kernels that have been timed."""
    whole = {(x.facts, x.choice): x for plan in plans for x in whole_timings(trials, plan)}
    steps = (step for plan in plans for step in plan.steps if step.kernel in trials.seconds)
    partial = {key: (step, grid) for step in steps for key, grid in _shorter(step, shares)}
    shorter = zip(partial, trials.again(partial.values()), strict=True)
    return [*whole.values(), *(Timing(trials.task, x, y, own, False) for (x, y), own in shorter)]


def _shares(rng: np.random.Generator) -> np.ndarray:
    return 2 ** -rng.uniform([0.5, 1.5, 2.5, 4], [1.5, 2.5, 4, 6])


def _of_graph(task: str, agent: Explorer, batch: Batch, device: Device) -> list[Timing]:
    with contextlib.closing(Trials(task, device)) as trials:
        plans = [trials.plan(agent) for _ in range(batch.plans)]
        trials.measure(plans)
        return timings_of(trials, plans, _shares(agent.rng))


def is_worth_timing(step: Step) -> bool:
    """The cost model has no network for some kernels, and indices of 0 make a gather too fast."""
    facts = step.pick and step.pick.menu.facts
    return bool(facts) and not isinstance(facts, Estimates) and not getattr(facts, "gathers", 0)


def _of_model(task: ModelTask, agent: Explorer, batch: Batch, device: Device) -> Iterator[Timing]:
    """Times one excerpt after another. Noise is no valid input for one, so nothing is checked."""
    end = None
    policy = Policy(Path(batch.learned[0]).parent) if batch.learned else None
    for graph, fusion in drawn_excerpts(task, target_of(device), agent.rng, policy):
        agent.told, end = fusion, end or min(time.time() + batch.model_seconds, batch.until)
        with contextlib.closing(Trials(task.name, device, graph)) as trials:
            plans = [trials.plan(agent) for _ in range(-(-batch.plans // 2))]
            with contextlib.suppress(MemoryError):
                trials.time(x for plan in plans for x in plan.steps if is_worth_timing(x))
                yield from timings_of(trials, plans, _shares(agent.rng)[:2])
        if time.time() > end:
            return


def _timed(task: str, batch: Batch, device: Device) -> list[Timing]:
    rng = np.random.default_rng(zlib.crc32(f"{task} {Path(batch.folder).parent.name}".encode()))
    folder = Path(batch.learned[0]).parent if batch.learned else None
    agent = Follower(rng, SchedulingPolicy(folder)) if folder else Explorer(rng)
    if model := load_tasks().get(task):
        # A model is of full size, which the CPU device could not run in time.
        return list(_of_model(model, agent, batch, device)) if device.is_gpu else []
    return _of_graph(task, agent, batch, device)


def run_batch(fields: dict[str, Any], location: str) -> None:
    batch, rows, faults = Batch(**fields), [], []
    if time.time() > batch.until:
        return
    device = open_once(location, threads=1)
    for task in batch.tasks:
        try:
            rows += _timed(task, batch, device)
        except (WrongPlanError, MemoryError) as error:
            faults.append(f"{error}\n")
    write_text(Path(batch.folder, FAULTS), "".join(faults))
    Timings(device.name, target_of(device), rows).save(Path(batch.folder, TIMINGS_FILE))


if __name__ == "__main__":
    serve(run_batch)
