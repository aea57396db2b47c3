"""The Gymnasium environment `Kernel-v1`."""

from typing import Any

import gymnasium
import numpy as np

from ...ptx_kernels.launching import shared_device
from ...runtime import Device
from ..environment import TaskEnv, check_version
from ..tasks.loading import find_kernel_task
from .drafts import FEATURES, TOKENS, Draft, Rules
from .scoring import Screen

MAX_INSTRUCTIONS = 10


class KernelEnv(TaskEnv[np.ndarray]):
    """An agent writes a kernel for a `KernelTask`, token by token, a thread for each result.

    ## Actions
    An index into `tokens`. `array N` is the task's Nth input, and `size N` the Nth different axis
    among its inputs. `action_masks()` allows what the grammar accepts, registers that hold a value,
    and only subscripts that stay within their axis at every size. Loops are counted, one deep, and
    load only what depends on their index. An instruction's first source is the newest unread value.
    A token that is the only choice is written for the agent, as are the thread coordinates.
    `-INF` and `INF` are for a `MOV`. `dimension N`, the task's Nth dimension, is for a subscript
    such as `I1 + d`.

    ## Observations
    A vector: the last three tokens, how often each token was chosen, what wrote each register and
    whether it has been read since, the share of instructions left, and whether a loop is open.

    ## Rewards
    At the end, on 32 results at small sizes, for the register that comes closest: up to 8/9 by the
    halvings of the squared error, or `2 + 8 / (8 + instructions)` if it is right, on one-signed
    data too.

    ## Episode end
    On `STG`, after `max_instructions`, or with a reward of 0 on a token that the mask forbids.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 4}  # noqa: RUF012
    tokens = TOKENS

    def __init__(
        self,
        task: Any = "matmul-4x4",
        *,
        device: str | Device = "auto",
        max_instructions: int = MAX_INSTRUCTIONS,
        render_mode: str | None = "ansi",
        version: int = 1,
    ) -> None:
        check_version("Kernel", version)
        self.render_mode, self._device = render_mode, shared_device(device)
        self._max_instructions = max_instructions
        self._take(task)
        self.action_space = gymnasium.spaces.Discrete(len(self.tokens))
        self.observation_space = gymnasium.spaces.Box(0, 1, (FEATURES,), np.float32)

    def _take(self, task: Any) -> None:
        rules = Rules(find_kernel_task(task), self._max_instructions)
        self._screen = Screen(rules, self._device, np.random.default_rng(0))
        self.task, self._rules, self._draft = rules.task, rules, Draft(rules)

    def _shared(self) -> list[Any]:
        return [self.task, self._device, self._rules, self._screen]

    def action_masks(self) -> np.ndarray:
        mask = np.zeros(len(TOKENS), bool)
        mask[self._draft.allowed or 0] = True  # A mask must never be empty.
        return mask

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        self._begin(seed, options)
        self._draft = Draft(self._rules)
        return self._draft.features.copy(), {"action_mask": self.action_masks()}

    def step(self, action: np.int64 | int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        draft, reward, legal = self._draft, 0.0, int(action) in self._draft.allowed
        if legal:
            draft.add(int(action))
        info: dict[str, Any] = {"action_mask": self.action_masks()}
        if legal and not draft.allowed:
            ((reward, kernel),) = self._screen([draft])
            whole = kernel or draft.kernel(draft.visible[-1:] * len(self.task.outputs))
            info |= {"is_success": kernel is not None, "program": str(whole)}
        return draft.features.copy(), reward, not (legal and draft.allowed), False, info

    def render(self) -> Any:
        return " ".join(self._draft.text)
