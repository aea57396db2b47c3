"""Loads, checks and times a task's plans on a device.

A plan is right if its results are those of the rule's plan. Its time is the sum of its kernels',
each timed alone, on arrays that move from launch to launch so that large ones miss the L2 cache.
"""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np

from ...compiler import Rule, Target
from ...compiler.graph.nodes import INPUT, Node
from ...compiler.scheduling.learned.chooser import Chooser, Pick
from ...files import cache_folder
from ...grammar.kernels import lower_kernel
from ...grammar.kernels.lowering import ENTRY
from ...ptx_kernels import loops
from ...ptx_kernels.launching import ceil_div, load_kernel, round_up
from ...runtime import Device, Kernel, Module
from .tasks import Launch, planned

_TEMPLATE = Path(__file__).with_name("trials.ptx.jinja")
_ALIGNMENT, _THREADS = 1024, 256
_REPLAY_SECONDS, _MOST_LAUNCHES, _WAIT_CYCLES = 1.5e-4, 16, 500_000
_TOLERANCES = {"BF16": 2**-5, "F16": 2**-8, "tf32": 2**-8, "F32": 2**-11}  # of the largest result


def target_of(device: Device) -> Target:
    if not device.is_gpu:
        return Target(is_gpu=False)
    return Target(device.arch, device.multiprocessors, device.arch >= 90, device.max_shared)


class Lowered(NamedTuple):
    ptx: str
    grid: int
    block: int


def lowered(launch: Launch, target: Target) -> Lowered:
    return Lowered(*lower_kernel(launch.kernel, arch=target.arch, routines=loops.ROUTINES))


class Step(NamedTuple):
    launch: Launch
    kernel: Lowered
    pick: Pick | None


class Plan(NamedTuple):
    steps: list[Step]
    results: list[Node]

    @property
    def kernels(self) -> tuple[Lowered, ...]:
        return tuple(x.kernel for x in self.steps)


class WrongPlanError(RuntimeError):
    """A plan's results differ from the rule's."""


class _Region:
    """Device memory that is handed out in turn."""

    def __init__(self, device: Device, size: int) -> None:
        self.array, self.used = device.empty(size // 4, np.uint32), 0

    def take(self, size: int, advance: int | None = None) -> int:
        """With `advance`, it moves on by only so much, and starts again at the end."""
        if self.used + size > self.array.nbytes:
            if advance is None or size > self.array.nbytes:
                raise MemoryError("a plan's arrays do not fit in the memory for trials")
            self.used = 0
        start = self.used
        self.used += round_up(size if advance is None else advance, _ALIGNMENT)
        return self.array.pointer + start


class _Workbench:
    """A process's memory on a device. Processes that share a card take turns."""

    def __init__(self, device: Device) -> None:
        card = f"{os.environ.get('CUDA_VISIBLE_DEVICES', '')}{device.location}".encode().hex()[-64:]
        (folder := cache_folder()).mkdir(parents=True, exist_ok=True)
        self.device, self._lock = device, filelock.FileLock(folder / f"timing-{card}.lock")
        unit = 1 << (28 if device.is_gpu else 21)
        with self.turn():
            self.noise, self.made, self.expected = (_Region(device, x * unit) for x in (4, 5, 3))
            self.peaks = device.zeros(2, np.float32)
            self.each("fill", self.noise.array.size, self.noise.array)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        with (
            self._lock.acquire(poll_interval=0.002)
            if self.device.is_gpu
            else contextlib.nullcontext()
        ):
            yield
            self.device.synchronize()

    def each(self, job: str, count: int, *arguments: object) -> None:
        kernel = load_kernel(self.device, _TEMPLATE, job=job)
        kernel(*arguments, count, grid=ceil_div(count, _THREADS), block=_THREADS)

    def differences(self, like: Node, found: int, expected: int) -> float:
        """The largest, as a share of the largest expected value. It poisons what was found."""
        self.peaks.write(0)
        self.each(like.type.name, like.storage_size, found, expected, self.peaks)
        gap, size = self.peaks.numpy().tolist()
        return gap / size if 0 < size < math.inf else math.inf


_workbench = functools.cache(_Workbench)


def _bytes(node: Node) -> int:
    return node.storage_size * node.type.size


class Trials:
    """Remembers the `seconds` of each kernel that it has timed."""

    def __init__(self, task: str, device: Device) -> None:
        self.task, self.device, self.target = task, device, target_of(device)
        self.seconds: dict[Lowered, float] = {}
        self._bench, self._modules, self._right = _workbench(device), dict[str, Module](), set()
        self._lowered: dict[str, Lowered] = {}
        self.by_rule, self.largest_error = self.plan(Chooser()), 0.0

    def plan(self, agent: Rule) -> Plan:
        launches, results = planned(self.task, agent, self.target)
        steps = []
        for launch in launches:
            if (text := str(launch.kernel)) not in self._lowered:
                self._lowered[text] = lowered(launch, self.target)
            pick = agent.behind(launch) if isinstance(agent, Chooser) else None
            steps.append(Step(launch, self._lowered[text], pick))
        return Plan(steps, results)

    def total(self, plan: Plan) -> float:
        return sum(map(self.seconds.__getitem__, plan.kernels))

    def measure(self, plans: Sequence[Plan]) -> list[float]:
        """Checks each new plan, and times each new kernel. Raises `WrongPlanError`."""
        new = {x.kernels: x for x in plans if x.kernels not in self._right}
        for kernel in (x for plan in (self.by_rule, *new.values()) for x in plan.kernels):
            if kernel.ptx not in self._modules:
                self._modules[kernel.ptx] = self.device.load(kernel.ptx)
        with self._bench.turn() if new else contextlib.nullcontext():
            self._check(new.values())
            for step in (x for plan in new.values() for x in plan.steps):
                if step.kernel not in self.seconds:
                    self.seconds[step.kernel] = self._timed(step, step.kernel.grid)
        return [*map(self.total, plans)]

    def again(self, steps: Iterable[tuple[Step, int]]) -> list[float]:
        """Times kernels that have been measured, each with so many of its blocks."""
        with self._bench.turn():
            return [*itertools.starmap(self._timed, steps)]

    def close(self) -> None:
        """Unloading would disturb another process's timing."""
        with self._bench.turn():
            self._modules.clear()

    def _kernel(self, step: Step) -> Kernel:
        return self._modules[step.kernel.ptx].kernel(ENTRY)

    def _launch(self, kernel: Kernel, step: Step, pointers: Sequence[int], grid: int) -> None:
        arrays, shared = step.launch.arrays, step.launch.kernel.shared_bytes
        maps = (self.device.encode_map(x, pointers[arrays.index(y)]) for y, x in step.launch.maps)
        kernel(*maps, *pointers, grid=grid, block=step.kernel.block, shared=shared)

    def _run(self, plan: Plan, region: _Region) -> list[int]:
        """Returns the addresses of its results, which are in `region`."""
        bench = self._bench
        bench.noise.used = bench.made.used = region.used = 0
        places = {x: region.take(_bytes(x)) for x in plan.results}
        arrays = dict.fromkeys(x for step in plan.steps for x in step.launch.arrays)
        for array in sorted(arrays.keys() - places.keys(), key=lambda x: x.rank):
            places[array] = (bench.noise if array.kind == INPUT else bench.made).take(_bytes(array))
        for step in plan.steps:
            pointers = [places[x] for x in step.launch.arrays]
            self._launch(self._kernel(step), step, pointers, step.kernel.grid)
        return [places[x] for x in plan.results]

    def _check(self, plans: Iterable[Plan]) -> None:
        bench, expected = self._bench, None
        for plan in plans:
            if expected is None:
                expected = self._run(self.by_rule, bench.expected)
                bench.made.used = 0
                for result, theirs in zip(plan.results, expected, strict=True):
                    bench.differences(result, bench.made.take(_bytes(result)), theirs)
            arrays = (x.type.name for step in plan.steps for x in step.launch.arrays)
            kinds = (*arrays, *(x.launch.precision for x in plan.steps))
            tolerance = max(_TOLERANCES.get(x, 0) for x in kinds)
            for found in zip(plan.results, self._run(plan, bench.made), expected, strict=True):
                if not (error := bench.differences(*found)) <= tolerance:
                    about = "; ".join(x.launch.schedule for x in plan.steps)
                    raise WrongPlanError(f"{self.task} is off by {error:.2g} with {about}")
                self.largest_error = max(self.largest_error, error)
            self._right.add(plan.kernels)

    def _timed(self, step: Step, grid: int) -> float:
        """The least of three replays, since other work on the machine can only add to them."""
        bench, device, kernel, launch = self._bench, self.device, self._kernel(step), step.launch
        share = grid / step.kernel.grid
        guess = 2e-6 + share * max(launch.bytes_moved / 3e12, launch.multiplications / 2e14)
        count = min(math.ceil(_REPLAY_SECONDS / guess), _MOST_LAUNCHES) if device.is_gpu else 1
        described = zip(launch.arrays, launch.kernel.arrays, strict=False)
        regions = [(bench.made if y.is_output else bench.noise, _bytes(x)) for x, y in described]

        def launches() -> None:
            for _ in range(count):
                pointers = [x.take(size, math.ceil(size * share)) for x, size in regions]
                self._launch(kernel, step, pointers, grid)

        (replay := device.graph(launches))()
        if device.is_gpu:
            load_kernel(device, _TEMPLATE, job="wait")(_WAIT_CYCLES, grid=1, block=1)
        return min(device.time(replay, repeats=3, warm_up=0)) / count
