"""The closest wrong programs that a policy has written, kept as places to start from."""

import numpy as np

from ...envs import SynthesisBatch
from ...envs.elementwise.scorer import Scorer
from ...grammar import Program

_KEPT = 3  # of each length
_ALIKE = 0.002  # Programs whose closeness differs by less count as one.
_EXAMINED = 16  # in a step


class Openings:
    """A program is kept, without its dead code, only if it is closer than every shorter one."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer, self._longest = scorer, scorer.rules.max_length - 1
        self.episodes = SynthesisBatch(scorer, max(1, self._longest) * _KEPT)
        self._closeness = np.zeros((max(1, self._longest), _KEPT))
        self.programs: dict[int, Program] = {}

    def collect(self, batch: SynthesisBatch, improved: np.ndarray) -> None:
        closeness = batch.closeness[improved]
        known = (abs(closeness[:, None] - self._closeness.ravel()) < _ALIKE / 100).any(1)
        worthy = improved[(closeness > self._closeness[0].min()) & ~known]
        for index in worthy[np.argsort(-batch.closeness[worthy])][:_EXAMINED].tolist():
            candidate, score = batch.candidate(index), float(batch.closeness[index])
            if self._place(len(candidate.code), score) is not None:
                self.add(self._scorer.program(candidate), score)

    def _place(self, length: int, closeness: float) -> int | None:
        if not 0 < length <= self._longest:
            return None
        peers, shorter = self._closeness[length - 1], self._closeness[: length - 1]
        if closeness < max(peers.min(), shorter.max(initial=0)) + _ALIKE:
            return None
        if abs(peers - closeness).min() < _ALIKE:
            return None
        return (length - 1) * _KEPT + int(peers.argmin())

    def add(self, program: Program, closeness: float) -> None:
        place = self._place(len(program), closeness)
        if place is not None:
            self.programs.pop(place, None)
            self._closeness.flat[place] = closeness
            if self.episodes.begin_with(place, program):
                self.programs[place] = program

    def clear(self) -> None:
        self.programs.clear()
        self._closeness[:] = 0

    @property
    def closeness(self) -> float:
        return float(self._closeness.max())

    def scored(self) -> list[tuple[str, float]]:
        return [
            (str(x), float(self._closeness.flat[at])) for at, x in sorted(self.programs.items())
        ]

    def hand_out(
        self, batch: SynthesisBatch, episodes: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Starts episodes from openings, more often from the closer and the shorter ones."""
        places = np.array(list(self.programs))
        weights = self._closeness.flat[places] ** 2 / (1 + places // _KEPT)
        batch.copy_from(
            self.episodes, rng.choice(places, len(episodes), p=weights / weights.sum()), episodes
        )
