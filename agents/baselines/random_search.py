"""A baseline: programs drawn under the mask, from a fixed prior."""

import numpy as np

from ...grammar import mask
from ..common.search import Agent, Search


class RandomAgent(Agent):
    def __init__(self, search: Search) -> None:
        self.search, self.scorer = search, search.scorer
        self._count = 8 if search.settings.score_every_episode else 1 << 15
        # Compiled now, so that it does not count as searching.
        codes, _ = mask.sample(self.scorer.rules, 1, search.rng)
        self.scorer.candidate(codes[0, :0], np.zeros(1, np.int64))

    def run(self) -> None:
        search = self.search
        while search.goes_on():
            shares = search.screen(*mask.sample(self.scorer.rules, self._count, search.rng))
            search.report(float(shares.mean()))
