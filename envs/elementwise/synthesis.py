"""The Gymnasium environment `Synthesis-v1`."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable
from typing import Any, cast

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from ...grammar import TABLE, Instruction, Program
from ...grammar.mask import MAX_LENGTH
from ...runtime import Device, open_device
from ..environment import RenderModeError, TaskEnv, check_version
from ..tasks.loading import TaskLike
from .batch import Outcome, SynthesisBatch
from .checker import CandidateChecker
from .observations import observation_space, observe
from .scorer import Scorer

Observation = dict[str, np.ndarray]
_FROZEN_TABLE = TABLE[:93]  # Later rows reach this id only through `instructions`.
# Stock policies keep a module for each key, and PyTorch's modules have a method named `values`.
_KEYS = {"values": "bits"}


class SynthesisEnv(TaskEnv[Observation]):
    """An agent writes a straight-line program for a task, one token at a time.

    ## Actions
    An index into `tokens`. `action_masks()`, also `info["action_mask"]`, says which are allowed.
    A token that is the only choice, such as a comma, is written for the agent. `0x` is followed by
    eight digit tokens, or by two in a `LOP3.LUT` table, and so spells any immediate.

    ## Observations
    A dictionary of flat arrays, of the same shapes for every task:

    | Key | Shape before flattening | Holds |
    |---|---|---|
    | `bits` | 39, 32 | the bits of R0 to R31 and P0 to P6 on each probe |
    | `targets` | 8, 32 | the bits of each output on each probe |
    | `registers` | 32, 5 | (kind + 1) / 4, whether it was read, closeness, probes passed, shape |
    | `program` | 24, 11 | opcode + 1, guard, result, negation, 3 rows + 1, 3 immediates, table |
    | `cursor` | 9 | length, slot, digits due, registers, predicates, `@`, `!`, ended, closeness |

    ## Rewards
    Each statement earns what it adds to the best closeness so far, so no step earns less than
    stopping. Every register counts, and not only the last. The return is that closeness, below 1,
    for a wrong program, and `2 + 8 / (8 + cost)` for a right one, without its dead code.

    ## Episode end
    When the program is right on the probes and on 4,096 held-out inputs, after `max_instructions`,
    on `END`, or on a token that the mask forbids.

    ## Arguments
    `grammar` is the path of a `.lark` file, `instructions` are more rows for the table, and `arch`
    narrows the mask. `reward` maps an `Outcome` to the whole return, which is then paid at the end.
    With `score_every_episode`, every finished program is compiled and verified, and on a GPU its
    cost is measured, so that a seed no longer fixes the reward.
    `reset(options={"task": ...})` changes the task.
    """

    metadata = {"render_modes": ["ansi", "human"], "render_fps": 4}  # noqa: RUF012

    def __init__(
        self,
        task: TaskLike = "floor-average",
        *,
        device: str | Device = "auto",
        arch: int | str | None = None,
        grammar: str | os.PathLike[str] | None = None,
        instructions: Iterable[Instruction] = (),
        reward: Callable[[Outcome], float] | None = None,
        max_instructions: int = MAX_LENGTH,
        score_every_episode: bool = False,
        render_mode: str | None = "ansi",
        version: int = 1,
    ) -> None:
        check_version("Synthesis", version)
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise RenderModeError(f"render_mode must be 'ansi' or 'human', not {render_mode!r}")
        self._scorer_for = functools.partial(
            Scorer,
            device=open_device(device),
            arch=arch,
            grammar=grammar,
            instructions=tuple(instructions),
            max_instructions=max_instructions,
            table=_FROZEN_TABLE,
        )
        self.render_mode, self._reward, self._checks = render_mode, reward, score_every_episode
        self._checker = None
        self._take(task)
        self.tokens = tuple(word.text for word in self.scorer.words)
        self.action_space = gymnasium.spaces.Discrete(len(self.tokens))
        parts = [(_KEYS.get(name, name), space) for name, space in observation_space().items()]
        self.observation_space = cast(gymnasium.Space[Observation], gymnasium.spaces.Dict(parts))

    def _take(self, task: TaskLike) -> None:
        self.scorer = scorer = self._scorer_for(task)
        self.close()
        self.task, self._checker = scorer.task, CandidateChecker(scorer) if self._checks else None
        judge = (check := self._checker) and (lambda x: check(x).cost)
        self._batch = SynthesisBatch(scorer, 1, self._reward, judge)

    def _shared(self) -> list[Any]:
        parts = ("task", "device", "language", "words", "rules", "model", "screen", "interpret")
        return [self._scorer_for, self._checker, *map(vars(self.scorer).get, parts)]

    def __setattr__(self, name: str, value: Any) -> None:
        # `make` sets the spec after the constructor, and only we know if rewards come from a clock.
        if isinstance(value, EnvSpec) and self._checker and self.scorer.device.is_gpu:
            value = dataclasses.replace(value, nondeterministic=True)
        super().__setattr__(name, value)

    @property
    def program(self) -> Program:
        return self._batch.program(0)

    def action_masks(self) -> np.ndarray:
        return self._batch.action_masks()[0]

    def _observe(self) -> Observation:
        return {_KEYS.get(name, name): part[0] for name, part in observe(self._batch).items()}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        self._begin(seed, options)
        if seed is not None or options and "task" in options:
            self.scorer.seed(self.np_random)
        self._batch.restart()
        if self.render_mode == "human":
            self.render()
        return self._observe(), {"action_mask": self.action_masks()}

    def step(self, action: np.int64 | int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        step = self._batch.step(np.array([action]).reshape(1))
        closeness, finished = float(self._batch.closeness[0]), bool(step.finished[0])
        info: dict[str, Any] = {"action_mask": self.action_masks(), "closeness": closeness}
        if finished:
            best = self.scorer.program(self._batch.candidate(0))
            info |= {"is_success": closeness == 1, "program": str(best), "cost": best.cost}
        if self.render_mode == "human" and len(step.wrote):
            self.render()
        return self._observe(), float(step.rewards[0]), finished, False, info

    def render(self) -> Any:
        """The program so far. Its RET names the registers that have come closest."""
        text = f"// {self.task.name}: closeness {self._batch.closeness[0]:.3f}\n{self.program}"
        if self.render_mode == "human":
            print(text)
            return None
        return text

    def close(self) -> None:
        if self._checker:
            self._checker.close()
