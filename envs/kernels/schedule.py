"""The Gymnasium environment `Schedule-v0`."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from ...grammar.kernels import Kernel, Shapes, lower_kernel, parse_kernel, rewrites
from ...grammar.kernels.checks import block_size, check, unrolled_size
from ...grammar.kernels.program import GRID, UNROLLED, statements
from ...grammar.program import SassError
from ...ptx_kernels.launching import shared_device
from ...runtime import Device, LaunchError, PtxError
from ..environment import TaskEnv
from ..tasks.loading import find_kernel_task
from .sampling import first_right_kernel
from .stopwatch import Stopwatch

_INDICES, _LOADS, _FACTORS, _PADDINGS = 8, 4, (2, 4, 8, 16, 32), (0, 1, 4)
_BY_FACTOR = ("split", "unroll", "bind", "tile", "vectorise")
_KINDS = ("", GRID, "THREAD", "SPREAD", *UNROLLED)
_MOST_REGISTERS, _MOST_INSTRUCTIONS = 192, 3000


class Action(NamedTuple):
    """A rewrite, the loop or load that it applies to, and its factor."""

    rewrite: str
    subject: int = 0  # the number of an index, or for `stage` of an LDG
    amount: int = 0  # a factor, or for `stage` the padding

    def __str__(self) -> str:
        if self.rewrite == "stop":
            return "stop"
        subject = f"{'LDG ' if self.rewrite == 'stage' else 'I'}{self.subject}"
        return f"{self.rewrite} {subject}" + f" by {self.amount}" * bool(self.amount)


ACTIONS = (
    Action("stop"),
    *(
        Action(name, n, factor)
        for name in _BY_FACTOR
        for n in range(_INDICES)
        for factor in _FACTORS
    ),
    *(Action("reorder", n) for n in range(_INDICES)),
    *(Action("stage", n, padding) for n in range(_LOADS) for padding in _PADDINGS),
)


def _registers(kernel: Kernel) -> int:
    counts = {}
    for statement, around in statements(kernel.body):
        if register := statement.written:
            loops = (x for x in around if x.kind in UNROLLED and register.mentions(x.index))
            counts[register.name] = math.prod(loop.count({}) for loop in loops)
    return sum(counts.values())


def apply(
    kernel: Kernel, action: Action, shapes: Shapes, sizes: Mapping[str, int]
) -> Kernel | None:
    """None if the rewrite does not apply, or its result would not fit on a GPU."""
    name, subject, amount = action
    index = f"I{subject}"
    loops = (loop for loop in kernel.loops if loop.index == index)
    if name == "stage":
        result = rewrites.stage(kernel, shapes, subject, amount)
    elif name == "reorder":
        result = rewrites.reorder(kernel, index)
    elif name != "stop" and any(2 * loop.count(sizes) > amount for loop in loops):
        result = getattr(rewrites, name)(kernel, index, amount)
    else:
        return None
    if result is None or _registers(result) > _MOST_REGISTERS:
        return None
    if unrolled_size(result, sizes) > _MOST_INSTRUCTIONS:
        return None
    try:
        check(result, shapes, sizes)
    except SassError:
        return None
    return result


class ScheduleEnv(TaskEnv[np.ndarray]):
    """An agent makes a right kernel faster, by rewrites that keep its meaning.

    ## Actions
    An index into `actions`: stop; split, unroll, bind, tile or vectorise a loop by a factor;
    reorder it with the loop inside; or stage an LDG through shared memory. `action_masks()` allows
    those that apply and leave a kernel that fits on a GPU.

    ## Observations
    A vector: for each of the first eight indices its kind and the logarithm of its count, and then
    the logarithms of the threads, registers, shared arrays, instructions and the speed-up so far.

    ## Rewards
    log2 of the step's speed-up. Each kernel is checked first, and then timed with the device's
    events. `info["device"]` names the device: on the CPU device, these are not a GPU's times.

    ## Episode end
    On stop, after `max_rewrites`, or on an action that the mask forbids.

    ## Arguments
    `program` is the kernel to start from, or its text. Without one, random search writes it.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 4}  # noqa: RUF012
    actions = ACTIONS

    def __init__(
        self,
        task: Any = "matmul",
        program: Kernel | str | None = None,
        *,
        device: str | Device = "auto",
        max_rewrites: int = 12,
        render_mode: str | None = "ansi",
    ) -> None:
        self.device, self.render_mode = shared_device(device), render_mode
        self.max_rewrites, self._steps = max_rewrites, 0
        self._take(task, program)
        self.action_space = gymnasium.spaces.Discrete(len(ACTIONS))
        self.observation_space = gymnasium.spaces.Box(-1, 1, self._observe().shape, np.float32)

    def _take(self, task: Any, program: Kernel | str | None = None) -> None:
        task = find_kernel_task(task)
        program = first_right_kernel(task, self.device) if program is None else program
        start = parse_kernel(program) if isinstance(program, str) else program
        check(start, task.shapes, task.sizes)
        self.stopwatch = Stopwatch(task, self.device)
        self.task, self.start, self.kernel = task, start, start
        self.times: dict[Kernel, float | None] = {}
        if (seconds := self.seconds(start)) is None:
            raise ValueError(f"the kernel to start from is wrong for {task.name}")
        self.first_seconds = self._seconds = seconds

    def _shared(self) -> list[Any]:
        return [self.task, self.device, self.stopwatch, self.times, self.start, self.kernel]

    def apply(self, kernel: Kernel, action: Action) -> Kernel | None:
        return apply(kernel, action, self.task.shapes, self.task.sizes)

    def seconds(self, kernel: Kernel) -> float | None:
        """None if it is wrong or cannot be launched. Each kernel is measured once."""
        if kernel not in self.times:
            try:
                lowered = lower_kernel(kernel, self.task.shapes, self.task.sizes)
                self.times[kernel] = self.stopwatch.seconds(lowered)
            except (LaunchError, PtxError):
                self.times[kernel] = None
        return self.times[kernel]

    def action_masks(self) -> np.ndarray:
        return np.array([True, *(self.apply(self.kernel, x) is not None for x in ACTIONS[1:])])

    def _observe(self) -> np.ndarray:
        kernel, sizes, loops = self.kernel, self.task.sizes, np.zeros((_INDICES, len(_KINDS) + 1))
        for loop in kernel.loops:
            if (number := int(loop.index[1:])) < _INDICES:
                loops[number, [_KINDS.index(loop.kind), -1]] = 1, math.log2(loop.count(sizes)) / 32
        totals = (
            block_size(kernel, sizes),
            _registers(kernel),
            len(kernel.shared),
            unrolled_size(kernel, sizes),
        )
        logarithms = np.log2([*np.add(totals, 1), self.first_seconds / self._seconds]) / 16
        return np.r_[loops.ravel(), logarithms].clip(-1, 1).astype(np.float32)

    def _info(self) -> dict[str, Any]:
        return {
            "action_mask": self.action_masks(),
            "seconds": self._seconds,
            "device": self.device.name,
        }

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        self._begin(seed, options)
        self.kernel, self._seconds, self._steps = self.start, self.first_seconds, 0
        return self._observe(), self._info()

    def step(self, action: np.int64 | int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        kernel = (
            self.apply(self.kernel, ACTIONS[int(action)]) if 0 <= action < len(ACTIONS) else None
        )
        seconds = kernel and self.seconds(kernel)
        if not (kernel and seconds):
            return self._observe(), 0.0, True, False, self._info()
        reward, self.kernel, self._seconds = math.log2(self._seconds / seconds), kernel, seconds
        self._steps += 1
        return self._observe(), reward, self._steps >= self.max_rewrites, False, self._info()

    def render(self) -> Any:
        return str(self.kernel)
