"""Runs whole drafts on the task's inputs, and finds how far each of their values may move."""

import numpy as np

from ...envs.elementwise.probes import LANES, Probes, make_probes, within_windows
from ...envs.elementwise.scorer import Scorer
from ...envs.tasks.inputs import edge_inputs, random_inputs
from ...envs.tasks.types import FloatType
from ...grammar.code import WIDTH, in_rows
from ..common.drafts import Draft

_COUNT, _QUICK = 8192, 256
_HALVINGS, _EXPONENTS = 12, (-60.0, 30.0)  # of the search for the largest change to a float


class Values:
    """Every row of a draft, on some of the samples."""

    def __init__(self, scorer: Scorer, draft: Draft, probes: Probes) -> None:
        self._scorer, self.draft, self.probes = scorer, draft, probes
        warps = probes.inputs.shape[1] // LANES
        self._file = np.zeros((warps, draft.rows, LANES), np.uint32)
        self._file[:, : draft.inputs] = probes.inputs.reshape(-1, warps, LANES).swapaxes(0, 1)
        self._statements = in_rows(draft.lines, draft.rows * np.arange(warps)[:, None])
        self._run(self._file, 0)

    def _run(self, file: np.ndarray, first: int) -> None:
        statements = self._statements[:, first:].reshape(-1, WIDTH)
        self._scorer.interpret(statements, file, np.array([0, len(statements)]))

    def __getitem__(self, row: int) -> np.ndarray:
        return self._file[:, row].ravel()

    def passed(self, row: int | None = None, instead: np.ndarray | None = None) -> np.ndarray:
        """On which samples all results are right, also if a row has other values instead."""
        file = self._file
        if row is not None and instead is not None:
            file = file.copy()
            file[:, row] = instead.reshape(-1, LANES)
            self._run(file, row - self.draft.inputs + 1)
        results = (
            file[:, list(self.draft.results)].swapaxes(0, 1).reshape(len(self.draft.results), -1)
        )
        return np.asarray(within_windows(results, self.probes.windows).all(0))

    def bits_that_matter(self, row: int) -> int:
        flipped = (self.passed(row, self[row] ^ np.uint32(1 << bit)) for bit in range(32))
        return sum(int(not passed.all()) << bit for bit, passed in enumerate(flipped))

    def samples_that_matter(self, row: int, rng: np.random.Generator) -> np.ndarray:
        """Where a selection drops a value, it may be anything."""
        noise = rng.integers(2**32, size=len(self[row]), dtype=np.uint32)
        return ~np.all([self.passed(row, x) for x in (noise, ~noise, ~self[row], self[row] ^ 1)], 0)

    def room(self, row: int, type_: FloatType) -> tuple[np.ndarray, np.ndarray]:
        """The ranks of the least and the greatest float that a row could hold, on each sample."""
        own, ends = type_.values(self[row]), []
        for sign in (-1, 1):
            reached = own.copy()
            for element in np.eye(2) if type_.shape else (1,):
                low, high = (np.full(len(own), x) for x in _EXPONENTS)
                for _ in range(_HALVINGS):
                    middle = (low + high) / 2
                    moved = own + sign * np.multiply.outer(2**middle, element)
                    passed = self.passed(row, type_.words(moved))
                    low, high = np.where(passed, middle, low), np.where(passed, high, middle)
                reached += sign * np.multiply.outer(
                    np.where(low > _EXPONENTS[0], 2**low, 0), element
                )
            ends.append(type_.rank(type_.encode(reached)))
        return ends[0], ends[1]


class Samples:
    """The first few are tried first, and an input that fails a draft joins those."""

    def __init__(self, scorer: Scorer, rng: np.random.Generator) -> None:
        edges = rng.permutation(edge_inputs(scorer.task, rng), axis=1)[:, : _COUNT // 4]
        words = np.hstack([random_inputs(scorer.task, rng, _COUNT - edges.shape[1]), edges])
        order = rng.permutation(_COUNT)
        self._scorer, self._probes = scorer, make_probes(scorer.task, words[:, order])
        self._typical, self._added = self._probes.take(np.flatnonzero(order < _COUNT // 2)), 0

    def values(self, draft: Draft, count: int = _COUNT) -> Values:
        return Values(self._scorer, draft, self._probes.take(slice(count)))

    def typical_values(self, draft: Draft) -> Values:
        """Without the edge cases."""
        return Values(self._scorer, draft, self._typical)

    def hold(self, draft: Draft) -> bool:
        if not self.values(draft, _QUICK).passed().all():
            return False
        failures = np.flatnonzero(~self.values(draft).passed())
        if len(failures):
            self._put_first(self._probes.take(failures[:1]), int(failures[0]))
        return not len(failures)

    def add(self, counterexample: tuple[int, ...]) -> None:
        probe = make_probes(self._scorer.task, np.array(counterexample, np.uint32)[:, None])
        self._put_first(probe, _COUNT - 1 - self._added % (_COUNT // 2))

    def _put_first(self, probe: Probes, vacated: int) -> None:
        """The sample that was there moves to `vacated`."""
        place, self._added = self._added % _QUICK, self._added + 1
        for part, new in zip(self._probes, probe, strict=True):
            part[..., vacated], part[..., place] = part[..., place], new[..., 0]
