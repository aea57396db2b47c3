"""The baseline: programs drawn under the mask, from the distribution that PPO starts with."""

import numpy as np

from ..envs.closeness import NEAR_MISS
from ..envs.probes import LANES
from ..grammar import mask
from ..grammar.code import RESULT
from ..grammar.vocabulary import REGISTERS
from .search import Search


class RandomAgent:
    def __init__(self, search: Search) -> None:
        self.search, self.scorer = search, search.scorer
        self._count = 8 if search.settings.score_every_episode else 1 << 15
        # Compiled now, so that it does not count as searching.
        codes, _ = mask.sample(self.scorer.rules, 1, search.rng)
        self.scorer.candidate(codes[0, :0], np.zeros(1, np.int64))

    def run(self) -> None:
        search, scorer, inputs = self.search, self.scorer, len(self.scorer.task.inputs)
        while search.goes_on():
            codes, lengths = mask.sample(scorer.rules, self._count, search.rng)
            written = codes[..., RESULT] * (np.arange(codes.shape[1]) < lengths[:, None])
            last = np.where(written < REGISTERS, written, 0).max(1)
            choices = np.empty((self._count, len(scorer.task.outputs), 2), np.uint32)
            choices[..., 0], choices[..., 1] = np.minimum(inputs, last)[:, None], last[:, None]
            rows, passed = scorer.screen.run(codes, lengths, choices, scorer.probes)
            share = np.bitwise_count(passed[..., 0]).mean(1) / LANES * (last > 0)
            search.progress.episodes += self._count
            search.progress.steps += int(lengths.sum())
            every = search.settings.score_every_episode
            for index in {share.argmax(), *np.flatnonzero(last > 0 if every else share == 1)[:256]}:
                candidate = scorer.candidate(codes[index, : lengths[index]], rows[index, :, 0])
                search.near(candidate, NEAR_MISS * float(share[index]))
                if every and search.goes_on():
                    search.consider(candidate)
                elif share[index] == 1 and scorer.holds(candidate):
                    search.offer(candidate)
            search.report(float(share.mean()))

    def state(self) -> dict[str, np.ndarray]:
        return {}

    def restore(self, state: dict[str, np.ndarray]) -> None:
        """It learns nothing."""
