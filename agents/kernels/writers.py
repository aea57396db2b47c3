"""PPO and random search, which write a kernel from nothing. Each yields what passes the screen."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from ...envs.kernels.drafts import FEATURES, PRIOR, TOKENS, Draft
from ...envs.kernels.sampling import random_drafts
from ...envs.kernels.scoring import Score, Screen
from ..common.maskable import WholeBatch, ppo_around
from ..common.policy_files import KERNEL_WRITER, read_policy, set_weights, write_policy
from ..common.torch_tools import one_thread

_EPISODES, _STEPS = 256, 24
_PATIENCE = 40  # updates without a better episode, after which it starts afresh
_KEPT, _FROM_OPENINGS = 32, 0.5


def write_randomly(screen: Screen, rng: np.random.Generator) -> Iterator[list[Score]]:
    while True:
        yield screen(random_drafts(screen.rules, rng))


class _Episodes(WholeBatch):
    """Episodes of Kernel-v1, scored together. Half start from part of one of the best so far."""

    def __init__(self, screen: Screen, rng: np.random.Generator) -> None:
        self._screen, self._rng = screen, rng
        self.scores: list[Score] = []
        self.best: dict[float, list[int]] = {}  # the shortest tokens for each of the best rewards
        self._episodes = [self._new() for _ in range(_EPISODES)]
        observations = spaces.Box(0, 1, (FEATURES,), np.float32)
        super().__init__(_EPISODES, observations, spaces.Discrete(len(TOKENS)))

    def _new(self) -> tuple[Draft, list[int]]:
        draft, tokens, rng = Draft(self._screen.rules), [], self._rng
        if self.best and rng.random() < _FROM_OPENINGS:
            ranked = sorted(self.best, reverse=True)
            whole = self.best[ranked[int(rng.random() ** 2 * len(ranked))]]
            tokens = whole[: int(rng.random() * len(whole))]
            for token in tokens:
                draft.add(token)
        return draft, tokens

    def reset(self) -> np.ndarray:
        return np.stack([draft.features for draft, _ in self._episodes])

    def step_wait(self) -> Any:
        for (draft, tokens), token in zip(self._episodes, self.actions.tolist(), strict=True):
            draft.add(token)
            tokens.append(token)
        done = np.array([not draft.allowed for draft, _ in self._episodes])
        rows, rewards = np.flatnonzero(done), np.zeros(_EPISODES, np.float32)
        scores = self._screen([self._episodes[row][0] for row in rows])
        for row, score in zip(rows, scores, strict=True):
            tokens, rewards[row], key = self._episodes[row][1], score.reward, round(score.reward, 4)
            if key and len(tokens) <= len(self.best.get(key, tokens)):
                self.best[key] = tokens
                if len(self.best) > _KEPT:
                    del self.best[min(self.best)]
            self._episodes[row] = self._new()
        self.scores += scores
        return self.reset(), rewards, done, [{} for _ in done]

    def action_masks(self) -> np.ndarray:
        masks = np.zeros((_EPISODES, len(TOKENS)), bool)
        for row, (draft, _tokens) in enumerate(self._episodes):
            masks[row, draft.allowed] = True
        return masks


def write_with_ppo(
    screen: Screen, rng: np.random.Generator, start: Path | None = None, out: Path | None = None
) -> Iterator[list[Score]]:
    """It begins with the policy in `start`, and saves its own in `out` after each update."""
    weights = start and read_policy(start, KERNEL_WRITER, TOKENS)
    while True:
        env = _Episodes(screen, rng)
        settings = {"learning_rate": 2e-3, "n_epochs": 2, "policy_kwargs": {"net_arch": [64]}}
        with one_thread():
            model = ppo_around(PRIOR, env, _STEPS, rng, **settings)
        if start and weights is not None:
            set_weights(model.policy, weights, start)
        level, idle = 0.0, 0
        while idle < _PATIENCE:
            with one_thread():
                model.learn(_EPISODES * _STEPS, log_interval=None, reset_num_timesteps=False)  # pyright: ignore[reportArgumentType]
            if out:
                write_policy(out, KERNEL_WRITER, TOKENS, model.policy)
            scores, env.scores = env.scores, []
            yield scores
            reached = max(env.best, default=0)
            level, idle = (reached, 0) if reached > level + 0.02 else (level, idle + 1)
