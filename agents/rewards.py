"""A reward function for TRL's trainers, with judges on this machine or on a Ray cluster."""

import contextlib
import functools
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self

from ..envs import KernelTask, Verdict
from ..envs.problems.loading import find_kernel_problem
from ..envs.rewards.judge import TIME_LIMIT, Judge
from ..envs.rewards.pool import Judging, Pool, local_judges
from ..runtime import DeviceError
from .sweep.cluster import ray_actors
from .sweep.pool import TRIES


class _Node:
    """The class of the Ray actors."""

    def __init__(self, time_limit: float, location: str, environment: Mapping[str, str]) -> None:
        os.environ.update(environment)
        self._judge, self._tasks = Judge(location, time_limit), dict[int, KernelTask]()

    def judge(self, key: int, task: KernelTask, text: str) -> Verdict:
        """Each call brings a new copy of the task, and the first has its peers' times."""
        return self._judge(self._tasks.setdefault(key, task), text)


class _Remote:
    def __init__(self, ray: Any, make_actor: Any) -> None:
        self._ray, self._make_actor, self._actor = ray, make_actor, make_actor()
        self._keys: dict[KernelTask, int] = {}

    def __call__(self, task: KernelTask, text: str) -> Verdict:
        key, cause = self._keys.setdefault(task, len(self._keys)), ""
        for _ in range(TRIES):
            try:
                return self._ray.get(self._actor.judge.remote(key, task, text))
            except self._ray.exceptions.RayActorError as error:
                # Its node went. No answer is to blame, since answers run in processes of their own.
                self._actor = self._make_actor()
                cause = str(error).strip().splitlines()[-1]
        raise DeviceError(f"no worker starts on Ray, whose nodes all need ptxgym: {cause}")

    def close(self) -> None:
        self._ray.kill(self._actor)


class KernelReward:
    """A reward function for TRL's `GRPOTrainer`, which scores each completion as `envs.score` does.

    Without a `task`, the data set's column `task` names each prompt's. `ray` is "local", "auto" or
    an address, as in a sweep. Its workers stay up until `close`, or the end of a `with`.
    """

    __name__ = "kernel_reward"  # in the trainer's logs

    def __init__(
        self,
        task: Any = None,
        device: str = "auto",
        workers: int | None = None,
        ray: str | None = None,
        time_limit: float = TIME_LIMIT,
    ) -> None:
        if workers is not None and not (isinstance(workers, int) and workers > 0):
            raise ValueError(f"workers must be a positive whole number, not {workers!r}")
        self._find = functools.cache(find_kernel_problem)
        self.task = None if task is None else self._find(task)
        with contextlib.ExitStack() as stack:
            if ray is None:
                judges: Sequence[Judging] = local_judges(device, workers, time_limit)
            else:
                found = stack.enter_context(ray_actors(ray, device, 1, workers, _Node, time_limit))
                judges = [_Remote(found.ray, found.start) for _ in range(found.wanted)]
            for judge in judges:
                stack.enter_context(contextlib.closing(judge))  # pyright: ignore[reportArgumentType]
            self.close = weakref.finalize(self, stack.pop_all().close)
        self._pool = Pool(judges)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def verdicts(
        self, completions: Sequence[Any], task: Sequence[Any] | None = None
    ) -> list[Verdict]:
        """A completion is a text, or a list of messages whose last is the answer."""
        if isinstance(completions, str):
            raise TypeError("the reward takes a list of completions; put a single one in a list")
        if not (self.task or task):
            raise ValueError("give KernelReward a task, or give the data set a column `task`")
        tasks = [self.task] * len(completions) if self.task else list(map(self._find, task or ()))
        texts = [x if isinstance(x, str) else x[-1].get("content") or "" for x in completions]
        return self._pool.verdicts(tasks, texts)

    def __call__(
        self, completions: Sequence[Any], task: Sequence[Any] | None = None, **_: Any
    ) -> list[float]:
        return [verdict.reward for verdict in self.verdicts(completions, task)]
