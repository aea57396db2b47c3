"""A batch of episodes as Stable-Baselines3 wants it."""

from typing import Any

import numpy as np
from gymnasium import spaces

from ...envs import SynthesisBatch
from ...envs.elementwise.observations import PROGRAM_FEATURES, REGISTER_FEATURES, observe
from ...envs.elementwise.scorer import Candidate
from ..common.maskable import WholeBatch
from ..common.search import Search
from .openings import Openings

_FROM_OPENINGS = 0.5


class SearchVecEnv(WholeBatch):
    """The policy sees the cursor, the program and how each register relates to the target.

    A search wants one right program and not a good average, and a rare discovery moves a policy
    very little. So half of the episodes start from the best openings that the policy has written.
    """

    def __init__(self, search: Search, count: int) -> None:
        every = search.settings.score_every_episode
        self.search = search
        self.batch = SynthesisBatch(
            search.scorer, count, search.reward, self._cost if every else None
        )
        self.length = search.scorer.rules.max_length
        self.registers = len(search.scorer.task.inputs) + self.length
        self.returns: list[float] = []  # of the episodes that began empty
        self.openings = Openings(search.scorer)
        self._counts = np.ones(count, bool)
        self._from_scratch = np.ones(count, bool)
        self._earned = np.zeros(count)
        self._infos: list[dict[str, Any]] = [{}] * count
        shape = self._observe().shape[1:]
        actions = spaces.Discrete(len(search.scorer.words))
        super().__init__(count, spaces.Box(-np.inf, np.inf, shape, np.float32), actions)

    def _cost(self, candidate: Candidate) -> float | None:
        if not self.search.goes_on():
            return None
        self.search.consider(candidate)
        return self.search.checker(candidate).cost

    def _observe(self) -> np.ndarray:
        parts = observe(self.batch, ("cursor", "registers", "program"))
        program = parts["program"][:, : self.length * PROGRAM_FEATURES].reshape(
            self.batch.count, self.length, -1
        )
        # Immediates are folded into a few buckets, which the policy embeds.
        buckets = (program[..., 7:10].view(np.uint32) % 251 % 61).astype(np.int32) + 40
        operands = np.where(program[..., 4:7] > 0, program[..., 4:7], buckets)
        tokens = np.concatenate([program[..., :1], operands], 2).reshape(self.batch.count, -1)
        registers = parts["registers"][:, : self.registers * REGISTER_FEATURES]
        return np.hstack([parts["cursor"], registers, tokens], dtype=np.float32)

    def reset(self) -> np.ndarray:
        self.batch.restart()
        self._earned[:] = 0
        return self._observe()

    def forget(self) -> None:
        """Drops the openings, and ignores the episodes under way, which would bring them back."""
        self.openings.clear()
        self._counts[:] = False

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        batch, search = self.batch, self.search
        rewards, finished, wrote, right = batch.step(self.actions)
        self._earned += rewards
        self.openings.collect(
            batch, wrote[((rewards > 0) & (batch.closeness < 1) & self._counts)[wrote]]
        )
        for candidate in sorted(right.values(), key=lambda candidate: candidate.cost)[:4]:
            search.offer(candidate)
        best = int(np.where(batch.closeness < 1, batch.closeness, 0).argmax())
        if search.progress.best_closeness < batch.closeness[best] < 1:
            search.near(batch.candidate(best), float(batch.closeness[best]))
        search.progress.steps += batch.count
        search.progress.episodes += search.spend(int(finished.sum()))
        self.returns += self._earned[finished & self._from_scratch].tolist()
        self._earned[finished] = 0
        batch.restart(finished)
        self._from_scratch |= finished
        self._counts |= finished
        if self.openings.programs:
            chosen = np.flatnonzero(finished & (search.rng.random(batch.count) < _FROM_OPENINGS))
            self.openings.hand_out(batch, chosen, search.rng)
            self._from_scratch[chosen] = False
        return self._observe(), rewards.astype(np.float32), finished, self._infos

    def action_masks(self) -> np.ndarray:
        return self.batch.action_masks()
