"""Times an answer on a GPU at the problem's own sizes, where arrays may take gigabytes.

The answer's process borrows its arrays and nothing else. Each run gets fresh inputs and poisoned
outputs, and the run whose time counts is the one that is checked, so no work can be left out.
"""

import functools
import math
import statistics
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from ...runtime import Device, DeviceError, LaunchError
from ...runtime.comparison import Comparison, results_of
from ...runtime.hard_data import UNWRITTEN
from ...runtime.isolated import Isolated
from ..answers.answer import Program
from ..checking.kernel_verifier import check_output
from ..checking.wrong_elements import element
from ..problems.problem import Problem
from ..problems.source import exact_float32
from ..tasks.kernel_task import KernelTask, Sizes
from .estimating import floor_seconds

_RUNS, _SLOW_SECONDS = 5, 0.05  # A slow answer runs once after its first call.
_COMPARED, _PERIOD, _GAP = 1 << 16, 4099, 4096  # elements of an output, factors, and bytes
_MOST_IN_FLOAT64 = 1 << 28  # elements
_POISON = UNWRITTEN - (1 << 32)


class _Run(NamedTuple):
    seconds: float
    seed: int
    results: list[np.ndarray]


class Racetrack:
    """One task on one card."""

    def __init__(self, task: KernelTask, device: Device, checked: Sizes) -> None:
        if device.is_gpu and not torch.cuda.is_available():
            raise DeviceError("timing an answer needs a PyTorch with CUDA; or use the device cpu")
        self.task, self.device, self._place = task, device, torch.device(device.location)
        self._tolerance, self._rng = task.tolerance_at(checked), np.random.default_rng()

    def _inputs(self, seed: int) -> list[torch.Tensor]:
        task, generator = self.task, torch.Generator(self._place).manual_seed(seed)
        spread = 0.5 + seed % 1000 / 500  # A mean over a billion numbers would otherwise be known.

        def draw(shape: tuple[int, ...]) -> torch.Tensor:
            values = torch.randn(shape, generator=generator, device=self._place).mul_(spread)
            return values.abs_() if isinstance(task, Problem) and task.is_positive else values

        if isinstance(task, Problem):
            return task.model.tensors_from(task.sizes, draw, generator)
        if task.ranges:
            arrays = task.draw(np.random.default_rng(seed), task.sizes, spread)
            return [torch.as_tensor(x, device=self._place) for x in arrays]
        return [draw(task.shape(name, task.sizes)) for name in task.inputs]

    def _picked(self, outputs: Sequence[Any], seed: int) -> list[np.ndarray]:
        pairs = zip(outputs, self._places(seed), strict=True)
        return [
            torch.as_tensor(x).reshape(-1)[torch.from_numpy(at)].cpu().numpy() for x, at in pairs
        ]

    def _places(self, seed: int) -> list[np.ndarray]:
        """The elements of each output that are compared: random ones, and those at its ends."""
        rng, places = np.random.default_rng(seed), []
        for count in (math.prod(self.task.shape(x, self.task.sizes)) for x in self.task.outputs):
            ends = np.arange(-1024, 1024) % count
            places.append(
                np.arange(count)
                if count <= _COMPARED
                else np.r_[ends, rng.integers(count, size=_COMPARED)]
            )
        return places

    def seconds(self, worker: Isolated, program: Program) -> float:
        """Raises `LaunchError` if it is wrong. The worker has loaded the program."""
        task, layout, end = self.task, {}, _GAP
        for name, size in program.nbytes(task).items():
            layout[name] = end, size
            end += -(-size // _GAP) * _GAP + _GAP
        try:
            memory = self.device.empty(end // 4, np.int32)
        except MemoryError as error:
            if not program.scratch:  # The problem itself is too large for the card.
                raise
            raise LaunchError(f"with its scratch arrays, {error}") from None
        words, runs = torch.from_dlpack(memory), list[_Run]()

        def view(name: str) -> torch.Tensor:
            start, size = layout[name]
            return words.view(torch.uint8)[start : start + size].view(
                getattr(torch, task.dtype(name).name)
            )

        for seed in self._rng.integers(2**62, size=1 + _RUNS).tolist():
            words.fill_(_POISON)
            for name, values in zip(task.inputs, self._inputs(seed), strict=True):
                view(name).copy_(values.reshape(-1))
            self.device.synchronize()
            seconds = worker.time(self.device.lent(memory), layout, program.calls)
            for name in task.outputs:
                if (view(name).view(torch.int32) == _POISON).any():
                    raise LaunchError(f"it leaves a part of {name} unwritten")
            runs.append(_Run(seconds, seed, self._picked(list(map(view, task.outputs)), seed)))
            if runs[1:] and seconds > _SLOW_SECONDS:
                break
        memory = words = torch.empty(0)  # The reference needs the room.
        median = sorted(runs[1:], key=lambda x: x.seconds)[len(runs[1:]) // 2]
        self._check(median)
        return median.seconds

    def _check(self, run: _Run) -> None:
        task, inputs = self.task, self._inputs(run.seed)

        def reference(*factors: np.ndarray) -> tuple[np.ndarray, ...]:
            """The comparison disturbs these few factors, where it would disturb the inputs."""
            scaled = list(map(self._scaled, inputs, factors))
            if isinstance(task, Problem):
                with exact_float32():
                    outputs = task.model.on_tensors(task.sizes, scaled)
            else:
                arrays = [x.cpu().numpy().view(type(factors[0])) for x in scaled]
                outputs = results_of(task.reference, arrays)
            return tuple(self._picked(outputs, run.seed))

        ones = [np.ones(_PERIOD, np.float32)] * len(inputs)
        comparison = Comparison(reference, ones, self._tolerance, self._rng)
        comparison.atol = task.atol_for(comparison.expected)
        for number, (name, got) in enumerate(zip(task.outputs, run.results, strict=True)):
            index, fault = check_output(comparison, number, got)
            if fault:
                place = self._places(run.seed)[number][index]
                raise LaunchError(f"{element(name, task.shape(name, task.sizes), place)} {fault}")

    def _scaled(self, values: torch.Tensor, factors: np.ndarray) -> torch.Tensor:
        if not values.is_floating_point():
            return values
        given = torch.from_numpy(np.array(factors)).to(self._place)
        if self.task.elements(self.task.sizes) > _MOST_IN_FLOAT64:
            given = given.float()
        repeated = given.repeat(-(-values.numel() // _PERIOD))[: values.numel()]
        return repeated.mul_(values.reshape(-1)).reshape(values.shape)

    @functools.cached_property
    def peers(self) -> dict[str, float]:
        """Eager PyTorch and our compiler, timed as answers are. One that fails is left out."""
        task, inputs, times = self.task, self._inputs(0), {}
        if isinstance(task, Problem):
            function = task.model.bound(task.sizes, inputs)
        else:  # Dynamo translates NumPy's operations into PyTorch's.
            function = functools.partial(torch.compiler.wrap_numpy(task.reference), *inputs)

        def call(*arguments: torch.Tensor) -> Any:
            return function.func(*arguments)

        call.__code__ = call.__code__.replace()  # Dynamo compiles one code object only a few times.
        compiled = functools.partial(torch.compile, call, fullgraph=True, dynamic=False)
        eager = call if isinstance(task, Problem) else compiled(backend="eager")
        for name, peer in {
            "eager PyTorch": eager,
            "our compiler": compiled(backend="ptxgym"),
        }.items():
            work = functools.partial(peer, *function.args)
            with (
                torch.no_grad(),
                exact_float32(),
                warnings.catch_warnings(action="ignore"),
                suppress(Exception),
            ):
                seconds = [self.device.time_cold(work) for _ in range(2 + _RUNS)]
                times[name] = statistics.median(seconds[2:])
        return times or {"an H100's roofline": floor_seconds(task)}
