"""The process that times batches of tasks."""

import math
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ...compiler import Schedule, Work
from ...compiler.fusion.work import bytes_moved
from ...compiler.graph.indices import Variable
from ...compiler.graph.terms import substitution
from ...compiler.scheduling.learned.measuring import summed
from ...compiler.scheduling.learned.policy import Policy
from ...compiler.scheduling.learned.works import WorkFacts, rows_in_block
from ...envs.compiling.timings import TIMINGS_FILE, Timing, Timings
from ...envs.compiling.trials import Plan, Step, Trials, WrongPlanError, target_of
from ...files import write_text
from ...runtime import Device
from ..sweep.serving import open_once, serve
from .explorers import Explorer, Follower

FAULTS = "faults.txt"


@dataclass(frozen=True)
class Batch:
    """A job for a sweep's workers."""

    folder: str
    tasks: list[str]
    plans: int  # for each task
    until: float  # after which it does not begin, by the clock
    learned: list[str]  # the files of a policy and a cost model, whose proposals are timed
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
        schedule = Schedule.of(step.pick.choice)
        held = rows_in_block(facts, schedule)
        for rows in {math.ceil(facts.rows * x) for x in shares} - {facts.rows}:
            fewer, blocks = facts.of_first(rows), -(-rows // held)
            is_exact = blocks * held <= 1.03 * rows and _is_prefix(step.subject, rows)
            if is_exact and fewer.bytes_read + fewer.bytes_written >= 1 << 17:
                yield (fewer, step.pick.choice), blocks * schedule.cluster


def timings_of(trials: Trials, plans: list[Plan], shares: np.ndarray) -> list[Timing]:
    trials.measure(plans)
    whole, partial = {}, {}
    for plan in plans:
        picks = summed((x.pick, trials.seconds[x.kernel]) for x in plan.steps)
        whole |= {(pick.menu.facts, pick.choice): seconds for pick, seconds in picks}
        for step in plan.steps:
            partial |= {key: (step, grid) for key, grid in _shorter(step, shares)}
    shorter = zip(partial, trials.again(partial.values()), strict=True)
    found = [Timing(trials.task, x, y, seconds) for (x, y), seconds in whole.items()]
    return found + [Timing(trials.task, x, y, seconds, False) for (x, y), seconds in shorter]


def _timed(task: str, batch: Batch, device: Device) -> list[Timing]:
    rng = np.random.default_rng(zlib.crc32(f"{task} {Path(batch.folder).parent.name}".encode()))
    agent = Follower(rng, Policy(Path(batch.learned[0]).parent)) if batch.learned else Explorer(rng)
    trials = Trials(task, device)
    try:
        plans = [trials.plan(agent) for _ in range(batch.plans)]
        return timings_of(trials, plans, 2 ** -rng.uniform([0.5, 1.5, 2.5, 4], [1.5, 2.5, 4, 6]))
    finally:
        trials.close()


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
