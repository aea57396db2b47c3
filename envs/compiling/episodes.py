"""The environment `Compile-v0`."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from ...compiler.scheduling.learned.chooser import Pick, Scripted
from ...compiler.scheduling.learned.menus import ACTIONS, KERNEL_KINDS, OBSERVATION, Narrowing
from ...compiler.scheduling.learned.networks import COSTS_FILE, SHIPPED, CostModel
from ...compiler.scheduling.learned.policy import loaded
from ...runtime import Device, open_device
from ...runtime.checks import check_choice
from ..environment import RenderModeError, TaskEnv
from .outlines import Fork, outlines_for
from .tasks import SPLITS, kind_of, planned
from .trials import Trials, WrongPlanError, target_of

WRONG = -8.0  # the return of a plan whose results are wrong
_LARGEST = 64.0  # of an observation's logarithms


def check_arguments(split: str, timer: str, render_mode: str | None) -> None:
    check_choice("split", split, SPLITS)
    check_choice("timer", timer, ("model", "device"))
    if render_mode not in (None, "ansi"):
        raise RenderModeError(f"unknown render_mode {render_mode!r}: use ansi")


class CompileEnv(TaskEnv[np.ndarray]):
    """An episode compiles one generated graph.

    **Actions.** Each fixes one field of the present choice: a cut, a layout, or a field of a
    kernel's schedule. An action that the mask forbids counts as the first that it allows.

    **Observations.** The kind of choice, the field, facts about the kernel, and for each action
    figures about the schedule that it most likely leads to. The task's name is never in them.

    **Rewards.** The last step gives log2 of the plan's speed-up over the rule's. With
    `timer="model"`, a member of the cost model in `folder` is drawn for each episode. With
    `timer="device"`, the PTX is loaded, checked and timed, and a wrong plan gets -8.

    **Episode end.** When every kernel has a schedule.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["ansi"], "render_fps": 1}  # pyright: ignore[reportIncompatibleVariableOverride]

    def __init__(
        self,
        split: str = "train",
        timer: str = "model",
        task: str | None = None,
        device: str | Device = "auto",
        folder: str | os.PathLike[str] = SHIPPED,
        repeats: int = 3,
        render_mode: str | None = None,
    ) -> None:
        check_arguments(split, timer, render_mode)
        if type(repeats) is not int or repeats < 1:
            raise ValueError(f"repeats must be 1 or more, not {repeats!r}")
        self.tasks, self.render_mode = SPLITS[split], render_mode
        self._repeats, self._left = repeats, 0
        self.device, self.costs, path = None, None, Path(folder, COSTS_FILE).absolute()
        if timer == "device":
            self.device = open_device(device)
            target = target_of(self.device)
        else:
            self.costs = loaded(CostModel, path)
            target = self.costs.target
        self.outlines = outlines_for(target, path.parent)
        self.action_space = spaces.Discrete(ACTIONS)
        self.observation_space = spaces.Box(-1, _LARGEST, (OBSERVATION,), np.float32)
        if task is not None:
            kind_of(task)
            self.tasks = (task,)
        self.task, self.member, self.picks = self.tasks[0], 0, list[Pick]()
        self.fork: Fork | None = None
        self.state: Narrowing | None = None

    def _take(self, task: Any) -> None:
        kind_of(task)
        self.task = task

    def _shared(self) -> list[Any]:
        return [self.outlines, self.costs, self.fork, self.state, *self.picks]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """The option "task" holds for one episode. Otherwise one is drawn from the split.

        Without a seed, a drawn task stays for `repeats` episodes, which share its menus.
        """
        self._begin(seed, options)
        if "task" in (options or ()):
            self._left = 0
        elif seed is None and self._left:
            self._left -= 1
        else:
            self.task = self.tasks[self.np_random.integers(len(self.tasks))]
            self._left = self._repeats - 1
        self.member = int(self.np_random.integers(self.costs.members)) if self.costs else 0
        self.picks, self.fork = [], self.outlines[self.task]
        self.state = self.fork and Narrowing(self.outlines.menu(self.fork))
        return self._settled(), {"task": self.task}

    def _settled(self) -> np.ndarray:
        """Goes on to the next choice that is open, and returns its observation."""
        while self.fork and self.state and self.state.is_settled:
            self.picks.append(pick := Pick(self.state.menu, self.state.row))
            self.fork = self.fork.next(*pick)
            self.state = self.fork and Narrowing(self.outlines.menu(self.fork))
        return self.state.observation() if self.state else np.zeros(OBSERVATION, np.float32)

    def action_masks(self) -> np.ndarray:
        return self.state.mask if self.state else np.arange(ACTIONS) == 0

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        mask, action = self.action_masks(), int(action)
        if self.state:
            is_allowed = 0 <= action < ACTIONS and mask[action]
            self.state = self.state.after(action if is_allowed else int(mask.argmax()))
        observation = self._settled()
        if self.state:
            return observation, 0.0, False, False, {}
        try:
            own, rule = self._times()
        except WrongPlanError as error:
            return observation, WRONG, True, False, {"task": self.task, "error": str(error)}
        about = {"task": self.task, "seconds": own, "rule_seconds": rule}
        return observation, math.log2(rule / own) if own else 0.0, True, False, about

    @property
    def agent(self) -> Scripted:
        """Makes the episode's choices so far, and the rule's for the rest."""
        return Scripted(self.picks)

    def _times(self) -> list[float]:
        if self.device:
            trials = Trials(self.task, self.device)
            return trials.measure([trials.plan(self.agent), trials.by_rule])
        by_rule = self.outlines.by_rule(self.task, self.picks)
        return [self.predicted(self.picks), self.predicted(by_rule)]

    def predicted(self, picks: Iterable[Pick], is_whole: bool = True) -> float:
        """In seconds, by this episode's member of the cost model.

        A whole plan includes the work that its last kernel leaves, if that is a model's excerpt.
        """
        assert self.costs
        member = slice(self.member, self.member + 1)
        kernels = [pick for pick in picks if pick.menu.kind in KERNEL_KINDS]
        own = (self.costs.seconds(menu, slice(row, row + 1), member) for menu, row in kernels)
        left = (menu.later_seconds[row] for menu, row in kernels[-1:] if is_whole)
        return sum(seconds.item() for seconds in own) + float(sum(left))

    def render(self) -> str:  # pyright: ignore[reportIncompatibleMethodOverride]
        """The PTX of each kernel."""
        kernels = planned(self.task, self.agent, self.outlines.target).executable.kernels
        return "\n".join(f"// {kernel.schedule}\n{kernel.ptx}" for kernel in kernels)
