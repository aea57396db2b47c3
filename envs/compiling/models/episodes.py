"""The environment `CompileModel-v0`."""

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from gymnasium import spaces

from ....compiler import Replay, Rule
from ....compiler.deciding.agents import Deciding, Pass, plan_of
from ....compiler.deciding.decisions import ACTIONS, OBSERVATION, observation
from ....compiler.deciding.survey import Survey
from ....compiler.executable.assembly import Usage
from ....compiler.pipeline import Compiler, Plan, prepared
from ....compiler.scheduling.learned.networks import SHIPPED
from ...environment import TaskEnv
from ...tasks.types import TaskError
from ..episodes import WRONG, check_arguments
from ..trials import WrongPlanError
from .library import ModelTask, load_tasks
from .outlines import model_outlines_for
from .whole_graph import LARGEST, WholeGraph, graph_space

if TYPE_CHECKING:
    from .running import ModelTrials

_LEAST_SHARE = 0.05  # of the rule's time, however the effects add up


def find_model_task(task: Any) -> ModelTask:
    if isinstance(task, str) and not task.endswith(".py"):
        if task not in load_tasks():
            example = next(iter(load_tasks()))
            raise TaskError(f"unknown task {task!r}: use a name such as {example}, or a .py file")
        return load_tasks()[task]
    from .own import own_task  # Only this needs PyTorch.

    return own_task(task)


class CompileModelEnv(TaskEnv[Any]):
    """An episode decides how a whole model, or a training step, is fused and laid out.

    **Actions.** Each makes one decision, for all the layers that look alike: to store a value or
    compute it again, to move a convolution's channels, or to shorten a matmul's epilogue. Action 0
    is the rule's, and so is one that the mask forbids. `Compile-v0`'s policy picks the schedules.

    **Observations.** The decision, the nodes before and after it, and its nearest decisions with
    their actions so far. With `graph=True` that is under "decision", beside the whole "graph".

    **Rewards.** They add up to log2 of the speed-up over the rule's decisions. With
    `timer="model"` each step gets its own share, from the cost model in `folder`. With
    `timer="device"` the last step loads, checks and times the PTX, and a wrong plan gets -8.
    A `reward` function gets each pass's `Plan` at the last step, and takes the place of both.

    **Episode end.** After the last decision of the last pass. Then `info` has the `plan`.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["ansi"], "render_fps": 1}  # pyright: ignore[reportIncompatibleVariableOverride]

    def __init__(
        self,
        split: str = "train",
        task: Any = None,
        timer: str = "model",
        device: str = "auto",
        reward: Callable[[Sequence[Plan]], float] | None = None,
        graph: bool = False,
        folder: str | os.PathLike[str] = SHIPPED,
        render_mode: str | None = None,
    ) -> None:
        check_arguments(split, timer, render_mode)
        if reward is not None and not callable(reward):
            raise ValueError(f"reward must be a function of the plans, not {reward!r}")
        self.render_mode, self._reward, self._folder = render_mode, reward, Path(folder)
        self._device, self._shows_graph = device if timer == "device" else None, graph
        self.outlines = model_outlines_for(self._folder)
        self.tasks = [x for x in load_tasks().values() if x.split == split]
        self.tasks = self.tasks if task is None else [find_model_task(task)]
        self.action_space = spaces.Discrete(ACTIONS)
        self.observation_space = spaces.Box(0, LARGEST, (OBSERVATION,), np.float32)
        if graph:
            both = {"decision": self.observation_space, "graph": graph_space()}
            self.observation_space = spaces.Dict(both)
        self.task, self._trials = self.tasks[0], None
        self._passes: Sequence[Pass] = ()
        self._actions: list[list[int]] = []  # by pass
        self._seconds = self._rule_seconds = 0.0

    def _take(self, task: Any) -> None:
        self.task = task if isinstance(task, ModelTask) else find_model_task(task)

    def _shared(self) -> list[Any]:
        return [self.outlines, self.tasks, self.task, self._trials, self._reward, self._passes]

    @property
    def _is_estimated(self) -> bool:
        return not self._device and not self._reward

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """The option "task" holds for one episode. Otherwise one is drawn."""
        self._begin(seed, options)
        if "task" not in (options or ()):
            self.task = self.tasks[self.np_random.integers(len(self.tasks))]
        if self._is_estimated:
            self._passes = outlines = self.outlines[self.task]
            self._seconds = self._rule_seconds = sum(outline.rule_seconds for outline in outlines)
        else:
            self._passes = _surveys(self.task, self._folder)
        self._actions = [[] for _ in self._passes]
        return self._observation(), {"task": self.task.name}

    @property
    def _open_pass(self) -> int | None:
        pairs = enumerate(zip(self._passes, self._actions, strict=True))
        return next((n for n, (each, made) in pairs if len(made) < len(each.decisions)), None)

    def _observation(self) -> Any:
        number, shown = self._open_pass, np.zeros(OBSERVATION, np.float32)
        if number is not None:
            shown = observation(self._passes[number].decisions, self._actions[number])
        if not self._shows_graph:
            return shown
        number = -1 if number is None else number
        whole = _whole_graphs(self.task, self._folder)[number]
        return {"decision": shown, "graph": whole.after(self._actions[number])}

    def action_masks(self) -> np.ndarray:
        if (number := self._open_pass) is None:
            return np.arange(ACTIONS) == 0
        return self._passes[number].decisions[len(self._actions[number])].mask

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward, action = 0.0, int(action)
        if (number := self._open_pass) is not None:
            earlier = self._actions[number]
            action = action if action in self._passes[number].decisions[len(earlier)].actions else 0
            if self._is_estimated and action:
                before = self._estimate
                self._seconds += self.outlines[self.task][number].added(earlier, action)
                reward = math.log2(before / self._estimate)
            earlier.append(action)
        if self._open_pass is not None:
            return self._observation(), reward, False, False, {}
        info: dict[str, Any] = {"task": self.task.name, "plan": self.plan}
        if self._is_estimated:
            info |= {"seconds": self._estimate, "rule_seconds": self._rule_seconds}
        else:
            reward = self._final_reward(info)
        return self._observation(), reward, True, False, info

    @property
    def _estimate(self) -> float:
        return max(self._seconds, _LEAST_SHARE * self._rule_seconds)

    def _final_reward(self, info: dict[str, Any]) -> float:
        if not self._device:
            assert self._reward
            return float(self._reward(self.compiled()))
        try:
            plans, own, rule = self._trials_here().measure(self._agent)
        except WrongPlanError as error:
            info["error"] = str(error)
            return WRONG
        info |= {"seconds": own, "rule_seconds": rule}
        return float(self._reward(plans)) if self._reward else math.log2(rule / own)

    def _trials_here(self) -> "ModelTrials":
        from .running import ModelTrials

        if self._trials is None or self._trials.task is not self.task:
            self._trials = None  # The card may have no room for two models.
            self._trials = ModelTrials(self.task, self._device or "", Deciding(self._folder))
        return self._trials

    @property
    def plan(self) -> dict[str, Any]:
        """The actions so far, and the rule's for the rest. `ptxgym.compiler.Replay` takes it."""
        return plan_of(self.task.name, self._passes, self._actions)

    @property
    def _agent(self) -> Rule:
        return Replay(self.plan, self._folder)

    def compiled(self) -> list[Plan]:
        """Each pass, through all the compiler's stages, for the cost model's card."""
        compiler = Compiler(self.outlines.targets, Usage(in_cuda_graph=True))
        return [compiler.plan(graph, self._agent) for graph in self.task.graphs("cpu")]

    def replay(self, plan: Mapping[str, Any] | str | os.PathLike[str]) -> tuple[float, Any]:
        """Plays a saved plan's episode again. Returns its return, and its last `info`."""
        agent = Replay(plan, self._folder)
        named = (task for task in self.tasks if task.name == agent.task)
        self.reset(options={"task": next(named, agent.task)})
        actions = [action for each in self._passes for action in agent.actions_in(each)]
        steps = [self.step(action) for action in actions or [0]]
        return sum(step[1] for step in steps), steps[-1][-1]

    def render(self) -> str:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Each pass's launches."""
        return "\n\n".join(str(plan.executable) for plan in self.compiled())


@functools.lru_cache(maxsize=16)
def _surveys(task: ModelTask, folder: Path) -> list[Survey]:
    targets = model_outlines_for(folder).targets
    return [Survey(prepared(graph, Rule(), targets)) for graph in task.graphs("cpu")]


@functools.lru_cache(maxsize=256)
def _whole_graphs(task: ModelTask, folder: Path) -> list[WholeGraph]:
    return list(map(WholeGraph, _surveys(task, folder)))
