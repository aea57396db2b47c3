"""Loads, checks and times a task's plans on a device.

A plan is right if its results are those of the rule's plan. Its time is the sum of its kernels',
each timed alone, on arrays that move from launch to launch so that large ones miss the L2 cache.
"""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np

from ...compiler import Target
from ...compiler.executable.executable import Array, Executable, Launch, arrays_in
from ...compiler.executable.runner import Runner
from ...compiler.graph.graph import Graph
from ...compiler.scheduling.learned.chooser import Chooser, Pick
from ...compiler.scheduling.schedules import ScheduledRegion
from ...files import cache_folder
from ...grammar.kernels.entries import Lowered
from ...ptx_kernels.launching import ceil_div, load_kernel, round_up
from ...runtime import Device, Module, prepared
from ...runtime.timing import Timer, Work
from .tasks import compiler_for, graph_of

_TEMPLATE = Path(__file__).with_name("trials.ptx.jinja")
_ALIGNMENT, _THREADS = 1024, 256
_REPLAY_SECONDS, _MOST_LAUNCHES, _WAIT_CYCLES = 1.5e-4, 16, 500_000
_INTEGERS = ("U8", "S16", "S32", "S64")
_TOLERANCES = {"BF16": 2**-5, "F16": 2**-8, "tf32": 2**-8, "F32": 2**-11}  # of the largest result


def target_of(device: Device) -> Target:
    if not device.is_gpu:
        return Target(is_gpu=False)
    return Target(device.arch, device.multiprocessors, device.arch >= 90, device.max_shared)


class Step(NamedTuple):
    launch: Launch
    scheduled: ScheduledRegion
    pick: Pick | None
    are_indices: tuple[bool, ...]  # for each argument. Noise would be out of range.

    @property
    def kernel(self) -> Lowered:
        return Lowered(self.launch.kernel.ptx, self.launch.kernel.grid, self.launch.kernel.block)


class Plan(NamedTuple):
    executable: Executable
    steps: list[Step]

    @property
    def kernels(self) -> tuple[Lowered, ...]:
        return tuple(step.kernel for step in self.steps)

    @property
    def results(self) -> list[Array]:
        return list(map(self.executable.array, arrays_in(self.executable.outputs)))


class WrongPlanError(RuntimeError):
    """A plan's results differ from the rule's."""


class _Region:
    """Device memory that is handed out in turn."""

    def __init__(self, device: Device, size: int) -> None:
        self.array, self.used = device.zeros(size // 4, np.uint32), 0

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
            self.zeros = _Region(device, unit)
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

    def differences(self, like: Array, found: int, expected: int) -> float:
        """The largest, as a share of the largest expected value. It poisons what was found."""
        self.peaks.write(0)
        self.each(like.type, math.prod(like.shape), found, expected, self.peaks)
        gap, size = self.peaks.numpy().tolist()
        return gap / size if 0 < size < math.inf else math.inf


_workbench = functools.cache(_Workbench)


class _Host:
    """Its tensors are addresses. `places` has some, and the others come from `region`."""

    address = staticmethod(int)
    view = staticmethod(lambda address, *_: address)  # A task returns whole arrays.

    def __init__(self, places: dict[Array, int], region: _Region) -> None:
        self._places, self._region = places, region

    def allocator(self, array: Array) -> Callable[[], int]:
        return lambda: self._places.get(array) or self._region.take(array.nbytes)

    def stream_getter(self, device: str) -> Callable[[], int]:
        return int


class Trials:
    """Remembers the `seconds` of each kernel that it has timed."""

    def __init__(self, task: str, device: Device, graph: Graph | None = None) -> None:
        self.task, self.device, self.target = task, device, target_of(device)
        self.seconds: dict[Lowered, float] = {}
        self._bench, self._modules, self._right = _workbench(device), dict[str, Module](), set()
        self._graph = graph or graph_of(task, self.target)
        self._index_types = _INTEGERS if graph else ()  # A generated graph keeps its own in range.
        self._compiler, self.largest_error = compiler_for(self.target), 0.0

    @functools.cached_property
    def by_rule(self) -> Plan:
        return self.plan(Chooser())

    def plan(self, agent: Chooser) -> Plan:
        plan = self._compiler.plan(self._graph, agent)
        scheduled = (kernel.scheduled for kernel in plan.kernels.kernels)
        launches = [step for step in plan.executable.steps if isinstance(step, Launch)]
        arrays = (map(plan.executable.array, launch.arrays) for launch in launches)
        indices = (tuple(array.type in self._index_types for array in own) for own in arrays)
        steps = map(Step, launches, scheduled, agent.behind(plan.schedules), indices)
        return Plan(plan.executable, list(steps))

    def total(self, plan: Plan) -> float:
        return sum(map(self.seconds.__getitem__, plan.kernels))

    def measure(self, plans: Sequence[Plan]) -> list[float]:
        """Checks each new plan, and times each new kernel. Raises `WrongPlanError`."""
        new = {x.kernels: x for x in plans if x.kernels not in self._right}
        self._load(step for plan in (self.by_rule, *new.values()) for step in plan.steps)
        with self._bench.turn() if new else contextlib.nullcontext():
            self._check(new.values())
        self.time(step for plan in new.values() for step in plan.steps)
        return [*map(self.total, plans)]

    def time(self, steps: Iterable[Step]) -> None:
        """Times each new kernel, and checks nothing."""
        if new := {step.kernel: step for step in steps if step.kernel not in self.seconds}:
            self._load(new.values())
            times = self.again((step, step.kernel.grid) for step in new.values())
            self.seconds.update(zip(new, times, strict=True))

    def _load(self, steps: Iterable[Step]) -> None:
        for ptx in dict.fromkeys(step.kernel.ptx for step in steps):
            if ptx not in self._modules:
                self._modules[ptx] = self.device.load(ptx)

    def again(self, steps: Iterable[tuple[Step, int]]) -> list[float]:
        """Times kernels that have been measured, each with so many of its blocks."""
        with self._bench.turn():
            return [*itertools.starmap(self._timed, steps)]

    def close(self) -> None:
        """Unloading would disturb another process's timing."""
        with self._bench.turn():
            self._modules.clear()

    def _loaded(self, step: Step, grid: int) -> prepared.Launch:
        kernel = step.launch.kernel
        shape = kernel.shape._replace(grid=grid)
        return prepared.on_device(self.device, self._modules[kernel.ptx], shape, kernel.sizes)

    def _run(self, plan: Plan, region: _Region) -> list[int]:
        """Returns the addresses of its results, which are in `region`."""
        bench, executable = self._bench, plan.executable
        bench.noise.used = bench.made.used = region.used = 0
        host = _Host({array: region.take(array.nbytes) for array in plan.results}, bench.made)
        inputs = executable.arrays[: executable.num_inputs]
        launches = [self._loaded(step, step.kernel.grid) for step in plan.steps]
        run = Runner(executable, host, launches)  # pyright: ignore[reportArgumentType]  # no calls
        return run([array and bench.noise.take(array.nbytes) for array in inputs])

    def _check(self, plans: Iterable[Plan]) -> None:
        bench, expected = self._bench, None
        for plan in plans:
            if expected is None:
                expected = self._run(self.by_rule, bench.expected)
                bench.made.used = 0
                for result, theirs in zip(plan.results, expected, strict=True):
                    bench.differences(result, bench.made.take(result.nbytes), theirs)
            kernels = plan.executable.kernels
            kinds = [array.type for array in plan.executable.arrays if array]
            kinds += [kernel.precision for kernel in kernels]
            tolerance = max(_TOLERANCES.get(kind, 0) for kind in kinds)
            for found in zip(plan.results, self._run(plan, bench.made), expected, strict=True):
                if not (error := bench.differences(*found)) <= tolerance:
                    about = "; ".join(kernel.schedule for kernel in kernels)
                    raise WrongPlanError(f"{self.task} is off by {error:.2g} with {about}")
                self.largest_error = max(self.largest_error, error)
            self._right.add(plan.kernels)

    def _timed(self, step: Step, grid: int) -> float:
        """The least of three replays, since other work on the machine can only add to them."""
        bench, device, kernel = self._bench, self.device, step.launch.kernel
        share = grid / kernel.grid
        guess = 2e-6 + share * max(kernel.bytes_moved / 3e12, kernel.multiplications / 2e14)
        calls = min(math.ceil(_REPLAY_SECONDS / guess), _MOST_LAUNCHES) if device.is_gpu else 1
        regions = [
            bench.made if n in step.launch.writes else bench.zeros if is_index else bench.noise
            for n, is_index in zip(step.launch.arrays, step.are_indices, strict=True)
        ]
        launch, sizes = self._loaded(step, grid), [size or 0 for size in kernel.sizes]

        def work() -> None:
            arrays = zip(regions, sizes, strict=True)
            launch(0, *(region.take(size, math.ceil(size * share)) for region, size in arrays))

        def captured(sample: Work) -> Work:
            """The card then waits, so that the host gets ahead of the timed replays."""
            (replay := device.graph(sample))()
            if device.is_gpu:
                load_kernel(device, _TEMPLATE, job="wait")(_WAIT_CYCLES, grid=1, block=1)
            return replay

        timer = Timer(device.record, warm_up=0, samples=3, calls=calls, statistic=min)
        return timer.seconds(work, captured)
