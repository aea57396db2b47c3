"""Gives small kernels to the spare warps of a matmul that does not depend on them.

A block of the TMA loop has three idle warps beside its producer. While the tensor cores work,
those can cast the next layer's weights, draw a dropout mask or add up an earlier partial result.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence

from ...ptx_kernels.launching import ceil_div
from ..fusion.regions import LoopRegion
from ..fusion.work import Work, bytes_moved, first_step
from ..graph.buffers import Buffer
from ..graph.indices import Gathered
from ..graph.nodes import Map, Node, Reduce
from ..graph.terms import walk
from ..scheduling.loops import WARP, Schedule, widest_vector
from ..scheduling.matmuls.regions import SPARE_WARPS, SideJob, TmaMatmul
from ..scheduling.rule import Rule
from ..scheduling.schedules import ScheduledRegion, Schedules
from ..target import Target
from .calls import with_calls_gathered

_MOST_JOBS, _MOST_ACCESSES, _FARTHEST = 4, 8, 6  # The last counts the matmuls that a job may pass.
_REGISTERS, _MOST_INSTRUCTIONS = 16, 400  # for a thread's elements. A spare warp has 32 in all.
_ROUND_SECONDS, _INSTRUCTION_CYCLES = 0.8e-6, 1  # of a warp that has nothing else to switch to


def _is_simple(region: LoopRegion) -> bool:
    """Each thread must work alone, and on neighbouring elements, which spares the L1 cache."""
    work = region.work
    if work.band or work.runs_along_columns or len(work.accesses) > _MOST_ACCESSES:
        return False
    if any(isinstance(term, Gathered) or term.op == "checked" for term in walk(*work.roots)):
        return False  # ptxas serialises the wgmma of a kernel that calls a function.
    is_plain = all(isinstance(node, Map | Reduce) for node in region.loops) and work.passes == 1
    steps = (first_step(offset, work.row) for _, offset in work.accesses)
    return is_plain and all(step <= 2 or step == math.inf for step in steps)


@functools.lru_cache(maxsize=256)
def _schedules(work: Work) -> list[Schedule]:
    """Those for one warp, with the widest vectors first."""
    loaded = [access for access in work.reads if bytes_moved(access) > 8]
    registers = max(sum(access.buffer.type.size for access in loaded) / 4, 1)
    most = min(_REGISTERS / registers, _MOST_INSTRUCTIONS / (work.instruction_count + 1))
    widest = widest_vector(work, work.row)
    sizes = itertools.product((8, 4, 2, 1), (16, 8, 4, 2, 1))
    return [
        Schedule(False, width, unroll, WARP)
        for width, unroll in sizes
        if width <= widest and width * (unroll + len(work.collectives) / 2) <= most
    ]


def _seconds(work: Work, schedule: Schedule, warps: int, target: Target) -> float:
    elements = schedule.width * schedule.unroll
    rows = WARP * (elements if work.column.size == 1 else schedule.width)
    rounds = ceil_div(ceil_div(work.row.size, rows), warps) * schedule.steps(work)
    waits = any(offset.variables for _, offset in work.reads)
    instructions = (work.instruction_count + 1) * elements + 16
    return rounds * (_ROUND_SECONDS * waits + instructions * _INSTRUCTION_CYCLES / target.hertz)


def _operands(step: Node) -> set[Buffer]:
    region = step.region if isinstance(step, ScheduledRegion) else None
    operands = region.operands if isinstance(region, TmaMatmul) else ()
    return {tensor.buffer for tensor in operands}


class _Host:
    """A matmul, and the jobs that it has taken so far."""

    def __init__(self, step: ScheduledRegion, region: TmaMatmul) -> None:
        self.step, self._region, self._target = step, region, region.costs.tilings.target
        self._spare_seconds = 0 if region.sums else region.seconds
        self._warps = SPARE_WARPS * min(region.tiles.count, self._target.multiprocessors)
        self._jobs: dict[ScheduledRegion, SideJob] = {}
        self.operands = _operands(step)

    def _quickest(self, work: Work) -> tuple[float, Schedule]:
        times = ((_seconds(work, x, self._warps, self._target), x) for x in _schedules(work))
        return min(times, key=lambda pair: pair[0])

    def has_time(self, job: ScheduledRegion, work: Work, agent: Rule) -> bool:
        has_room = len(self._jobs) < _MOST_JOBS and job.device == self.step.device
        return has_room and agent.adopts(self._quickest(work)[0], self._spare_seconds)

    def take(self, job: ScheduledRegion, work: Work) -> None:
        seconds, schedule = self._quickest(work)
        self._spare_seconds -= seconds
        self._jobs[job] = SideJob(work, schedule)

    def finished(self) -> ScheduledRegion:
        step, count = self.step, len(self._jobs)
        if not count:
            return step
        return dataclasses.replace(
            step,
            region=dataclasses.replace(self._region, side_jobs=tuple(self._jobs.values())),
            origins=tuple(dict.fromkeys(x for each in (step, *self._jobs) for x in each.origins)),
            description=f"{step.description}, {count} side job{'s' * (count > 1)}",
            bytes_moved=step.bytes_moved + sum(job.bytes_moved for job in self._jobs),
        )


def _memory(buffers: Iterable[Buffer]) -> set[Buffer]:
    return {buffer.memory for buffer in buffers}


class _Placer:
    """A job joins an earlier matmul if it can, and otherwise waits for a later one."""

    def __init__(self, steps: Sequence[Node], agent: Rule) -> None:
        self._agent = agent
        kernels = (step for step in steps if isinstance(step, ScheduledRegion))
        self._coming = [_Host(x, x.region) for x in kernels if isinstance(x.region, TmaMatmul)]
        self._placed: list[Node | _Host] = []
        self._written_at: dict[Buffer, int] = {}
        self._first_open = 0  # No job moves before this step, which follows a call.
        self._waiting: dict[ScheduledRegion, tuple[Work, int]] = {}  # with the hosts passed
        # A job must not part two matmuls with a common operand, since those can share a launch.
        self._near: dict[Buffer, set[Buffer]] = {}  # the operands of its writer and its readers
        for step in steps:
            for buffer in (*step.inputs, *step.outputs):
                self._near.setdefault(buffer, set()).update(_operands(step))

    def _note(self, step: Node, at: int) -> None:
        self._written_at |= dict.fromkeys(_memory(step.outputs), at)

    def _joins(self, job: ScheduledRegion, work: Work, at: int, ends: Iterable[Buffer]) -> bool:
        """`ends` are the job's arrays on the side of the host."""
        host = self._placed[at]
        if not isinstance(host, _Host) or any(host.operands & self._near[x] for x in ends):
            return False
        if is_taken := host.has_time(job, work, self._agent):
            host.take(job, work)
            self._note(job, at)
        return is_taken

    def _sources_waiting(self, step: Node) -> list[ScheduledRegion]:
        """Those that must run before it. If it waits itself, those behind it come later."""
        read, written = _memory(step.inputs), _memory(step.outputs)
        return [
            job
            for job in itertools.takewhile(lambda job: job is not step, self._waiting)
            if not read.isdisjoint(job.outputs) or written & _memory(job.inputs)
        ]

    def _run(self, step: Node) -> None:
        sources = self._sources_waiting(step)
        self._waiting.pop(step, None)  # pyright: ignore[reportArgumentType, reportCallIssue]
        for job in sources:
            if job in self._waiting:
                self._run(job)
        self._note(step, len(self._placed))
        self._placed.append(step)

    def _run_all(self) -> None:
        while self._waiting:
            self._run(next(iter(self._waiting)))

    def _add_job(self, job: ScheduledRegion, work: Work) -> None:
        after = (self._written_at.get(buffer, -1) + 1 for buffer in _memory(job.inputs))
        places = range(max([self._first_open, *after]), len(self._placed))
        hosts = [at for at in reversed(places) if isinstance(self._placed[at], _Host)]
        for at in () if self._sources_waiting(job) else hosts[:_FARTHEST]:
            if self._joins(job, work, at, job.outputs):
                return
        if any(host.has_time(job, work, self._agent) for host in self._coming[:_FARTHEST]):
            self._waiting[job] = work, 0
        else:
            self._run(job)

    def _add_host(self, host: _Host) -> None:
        self._run(host.step)
        at = len(self._placed) - 1
        self._placed[at] = host
        ready = [job for job in self._waiting if not self._sources_waiting(job)]
        for job in ready:
            work, passed = self._waiting[job]
            if self._joins(job, work, at, job.inputs):
                del self._waiting[job]
            elif passed == _FARTHEST:
                self._run(job)
            else:
                self._waiting[job] = work, passed + 1

    def add(self, step: Node) -> None:
        region = step.region if isinstance(step, ScheduledRegion) else None
        if not isinstance(step, ScheduledRegion):
            self._run_all()
            self._run(step)
            self._first_open = len(self._placed)
        elif isinstance(region, TmaMatmul):
            self._add_host(self._coming.pop(0))
        elif isinstance(region, LoopRegion) and _is_simple(region) and _schedules(region.work):
            self._add_job(step, region.work)
        else:
            self._run(step)

    def finished(self) -> list[Node]:
        self._run_all()
        return [step.finished() if isinstance(step, _Host) else step for step in self._placed]


def with_side_jobs(schedules: Schedules, agent: Rule) -> Schedules:
    if not agent.fuses() or not any(map(_operands, schedules.steps)):
        return schedules
    steps = with_calls_gathered(schedules.steps)
    placer = _Placer(steps, agent)
    for step in steps:
        placer.add(step)
    return schedules.with_steps(placer.finished())
