"""What our environments share: a change of task on `reset`, and copies in mid-episode."""

import copy
import warnings
from typing import Any, Self, TypeVar

import gymnasium
import numpy as np

Observation = TypeVar("Observation")


class RenderModeError(ValueError, TypeError):
    """Stable-Baselines3 asks for "rgb_array" first, and takes a `TypeError` for a no."""


def check_version(name: str, version: int) -> None:
    if version != 1:
        raise ValueError(f"there is no {name}-v{version}: use {name}-v1, which is the default")


class TaskEnv(gymnasium.Env[Observation, np.int64]):
    """Its spaces are the same for every task."""

    def _take(self, task: Any) -> None:
        """Sets itself up for a task. If that fails, it stays as it was."""
        raise NotImplementedError

    def _shared(self) -> list[Any]:
        """What a copy need not have its own of, such as loaded kernels."""
        raise NotImplementedError

    def _begin(self, seed: int | None, options: dict[str, Any] | None) -> None:
        super().reset(seed=seed)
        if unknown := [name for name in options or () if name != "task"]:
            warnings.warn(f"reset has no option {unknown[0]!r}: it takes 'task'", stacklevel=3)
        if options and "task" in options:
            self._take(options["task"])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo |= {id(x): x for x in self._shared()}
        memo[id(self)] = other = object.__new__(type(self))
        vars(other).update(copy.deepcopy(vars(self), memo))
        return other
