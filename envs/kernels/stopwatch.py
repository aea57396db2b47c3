"""Checks and times kernels at a task's sizes, on arrays that stay on the device.

It needs no worker process: lowering has proved that a kernel stays in bounds and ends.
"""

from pathlib import Path

import numpy as np

from ...grammar.kernels import Lowered
from ...grammar.kernels.lowering import ENTRY
from ...ptx_kernels.launching import ceil_div, load_kernel
from ...runtime import Device
from ...runtime.timing import Timer
from ..checking.kernel_verifier import GUARD, guarded
from ..tasks.kernel_task import KernelTask

_WORTH_REPEATING, _SPAN = 0.02, 1e-3  # seconds
POISON = np.uint32(0x7FC0DEAD)  # A kernel reads this NaN, so it is not the checking mode's own.


class Stopwatch:
    def __init__(self, task: KernelTask, device: Device) -> None:
        self.device, rng, sizes = device, np.random.default_rng(), task.sizes
        inputs = task.draw(rng, sizes)
        self._comparison = task.comparison(inputs, sizes, task.tolerance_at(sizes), rng)
        self.expected, self._atol = self._comparison.expected, task.atol
        with np.errstate(over="ignore"):
            self._answers = [
                device.to_device(guarded(x.astype(np.float32), POISON)) for x in self.expected
            ]
        self._allowances = [device.zeros(x.size) for x in self._answers]
        self._outputs = [device.to_device(np.full(x.size, POISON)) for x in self._answers]
        self.inputs = [device.to_device(x) for x in inputs]
        self.outputs = [x[GUARD:-GUARD].view(np.float32) for x in self._outputs]
        self._compare = load_kernel(device, Path(__file__).with_name("compare.ptx.jinja"))
        self._doubts = device.zeros(1, np.uint32)

    def is_right(self) -> bool:
        """Whether the outputs are right and their guard zones whole. It poisons them again."""
        right = True
        for number in range(len(self._outputs)):
            right = right and (not self._count_doubts(number, False) or self._look_closer(number))
            self._count_doubts(number, True)
        return right

    def _count_doubts(self, number: int, then_poison: bool) -> int:
        self._doubts.write(0)
        found, arrays = self._outputs[number], (self._answers[number], self._allowances[number])
        arguments = found, *arrays, self._doubts, found.size, int(POISON), int(then_poison)
        self._compare(*arguments, grid=ceil_div(found.size, 256), block=256)
        return int(self._doubts.numpy()[0])

    def _look_closer(self, number: int) -> bool:
        """On the host, which works out wider allowances where results have a right to them."""
        words, comparison = self._outputs[number].numpy(), self._comparison
        inside = words[GUARD:-GUARD]
        if (inside == POISON).any() or (np.r_[words[:GUARD], words[-GUARD:]] != POISON).any():
            return False
        wrong = comparison.wrong(number, inside.view("f4").reshape(self.expected[number].shape))
        allowances = np.minimum(comparison.allowances[number] + self._atol, 3e38)
        self._allowances[number].write(np.pad(allowances.ravel(), GUARD).astype(np.float32))
        return not wrong.any()

    def seconds(self, lowered: Lowered) -> float | None:
        """None if the kernel is wrong. The time is a median, from the device's events."""
        kernel, device = self.device.load(lowered.ptx).kernel(ENTRY), self.device

        def launch() -> None:
            kernel(*self.inputs, *self.outputs, grid=lowered.grid, block=lowered.block)

        first = Timer(device.record, warm_up=0).seconds(launch)
        if not self.is_right():
            return None
        if first > _WORTH_REPEATING:
            return first
        calls = max(1, min(int(_SPAN / first), 20))
        seconds = Timer(device.record, samples=5, calls=calls).seconds(launch, device.graph)
        return seconds if self.is_right() else None
