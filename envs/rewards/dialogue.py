"""`KernelChat-v0`: a language model answers, reads the verdict, and tries again."""

import string
from typing import Any

from gymnasium import spaces

from ...runtime import Device
from ...runtime.checks import check_count
from ..answers.reply import MAX_REPLY_CHARACTERS
from ..environment import TaskEnv
from ..problems.loading import find_kernel_problem
from .judge import TIME_LIMIT
from .pool import local_judges


def _printable(text: str) -> str:
    escaped = text.encode("ascii", "backslashreplace").decode()
    return "".join(x if x in string.printable else " " for x in escaped)[:MAX_REPLY_CHARACTERS]


class KernelChatEnv(TaskEnv[str]):
    """A language model writes kernels for a task over several turns, with feedback after each.

    Actions: a whole reply, as `envs.score` takes it. Any text is allowed.

    Observations: first the task's prompt, and then the verdict on the last reply.

    Rewards: by how much a reply's reward exceeds the best so far. So an episode's return is that of
    its best reply, and another try never costs anything.

    Episode end: after `turns` replies.
    """

    def __init__(
        self,
        task: Any = "matmul",
        device: str | Device = "auto",
        turns: int = 4,
        time_limit: float = TIME_LIMIT,
    ) -> None:
        check_count("turns", turns)
        self._take(task)
        (self._judge,), self._turns = local_judges(device, 1, time_limit), turns
        texts: Any = spaces.Text(MAX_REPLY_CHARACTERS, min_length=0, charset=string.printable)
        self.action_space = self.observation_space = texts
        self._turn, self._best = 0, 0.0

    def _take(self, task: Any) -> None:
        self.task = find_kernel_problem(task)

    def _shared(self) -> list[Any]:
        return [self.task, self._judge]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        self._begin(seed, options)
        self._turn, self._best = 0, 0.0
        return _printable(self.task.describe()), {}

    def step(self, action: Any) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if not isinstance(action, str):
            raise TypeError(f"an action is a text, not {type(action).__name__}")
        verdict = self._judge(self.task, action)
        gain = max(0.0, verdict.reward - self._best)
        self._turn, self._best = self._turn + 1, max(self._best, verdict.reward)
        return _printable(str(verdict)), gain, self._turn >= self._turns, False, verdict.as_json()

    def close(self) -> None:
        self._judge.close()
