"""Random kernels under the mask."""

import random

import numpy as np

from ...grammar.kernels import Kernel
from ...runtime import Device
from ..tasks.kernel_task import KernelTask
from .drafts import PRIOR, Draft, Rules
from .reach import obstacle
from .scoring import Screen
from .writing import MAX_INSTRUCTIONS

_BATCH, _MOST_BATCHES = 512, 2000


def random_drafts(rules: Rules, rng: np.random.Generator, count: int = _BATCH) -> list[Draft]:
    """The tokens that the mask allows are drawn by the fixed prior."""
    drafts = [Draft(rules) for _ in range(count)]
    draw = random.Random(int(rng.integers(2**62))).choices
    for draft in drafts:
        while draft.allowed:
            draft.add(draw(draft.allowed, [PRIOR[token] for token in draft.allowed])[0])
    return drafts


def first_right_kernel(task: KernelTask, device: Device) -> Kernel:
    if reason := obstacle(task):
        raise ValueError(f"pass a kernel for {task.name} as `program`, since {reason}")
    rules, rng = Rules(task, MAX_INSTRUCTIONS), np.random.default_rng(0)
    screen = Screen(rules, device, rng)
    for _ in range(_MOST_BATCHES):
        for _, kernel in screen(random_drafts(rules, rng)):
            if kernel:
                return kernel
    raise ValueError(f"random search finds no kernel for {task.name}: pass one as `program`")
