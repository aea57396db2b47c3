"""Checks and times kernels at a task's sizes, on arrays that stay on the device.

It needs no worker process: lowering has proved that a kernel stays in bounds and ends.
"""

import statistics
from pathlib import Path

import numpy as np

from ...grammar.kernels import Lowered
from ...grammar.kernels.lowering import ENTRY
from ...ptx_kernels.launching import ceil_div, load_kernel
from ...runtime import Device
from .task import KernelTask
from .verifier import GUARD, POISON, guarded

_WORTH_REPEATING, _SPAN = 0.02, 1e-3  # seconds


class Stopwatch:
    def __init__(self, task: KernelTask, device: Device) -> None:
        self.device, inputs = device, task.draw(np.random.default_rng(), task.sizes)
        self.expected = task.expected(inputs, task.sizes)
        self._tolerances = [task.tolerance(x) for x in self.expected]
        self._answers = [device.to_device(guarded(x)) for x in self.expected]
        self._outputs = [device.to_device(np.full(x.size, POISON)) for x in self._answers]
        self.inputs = [device.to_device(x) for x in inputs]
        self.outputs = [x[GUARD:-GUARD].view(np.float32) for x in self._outputs]
        self._compare = load_kernel(device, Path(__file__).with_name("compare.ptx.jinja"))
        self._wrong = device.zeros(1, np.uint32)

    def is_right(self) -> bool:
        """Whether the outputs are right and their guard zones whole. It poisons them again."""
        self._wrong.write(0)
        for found, answer, tolerance in zip(
            self._outputs, self._answers, self._tolerances, strict=True
        ):
            arguments = found, answer, self._wrong, found.size, tolerance, int(POISON)
            self._compare(*arguments, grid=ceil_div(found.size, 256), block=256)
        return not self._wrong.numpy()[0]

    def seconds(self, lowered: Lowered, entry: str = ENTRY) -> float | None:
        """None if the kernel is wrong. The time is a median, from the device's events."""
        kernel, device = self.device.load(lowered.ptx).kernel(entry), self.device

        def launch(count: int = 1) -> None:
            for _ in range(count):
                kernel(*self.inputs, *self.outputs, grid=lowered.grid, block=lowered.block)

        (first,) = device.time(launch, 1, warm_up=0)
        if not self.is_right():
            return None
        if first > _WORTH_REPEATING:
            return first
        count = max(1, min(int(_SPAN / first), 20))
        seconds = statistics.median(device.time(device.graph(lambda: launch(count)), 5, warm_up=1))
        return seconds / count if self.is_right() else None
