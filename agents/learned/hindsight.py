"""Solved examples for free: any random program solves the task that it happens to compute."""

import hashlib
import itertools
import os
from collections.abc import Iterator

import numpy as np

from ...envs import F32, SUITES, U32, F16x2, Scorer, Task
from ...envs.elementwise.probes import LANES, Probes, make_probes, varied
from ...envs.tasks.inputs import random_inputs
from ...envs.tasks.types import WordType
from ...grammar import mask
from ...grammar.code import BLANK, FLAGS, GUARD, NEGATED, RESULT, ROWS, SOURCES, in_rows, prune
from ...grammar.vocabulary import REGISTERS
from ...runtime import Device
from .episodes import HORIZON, Episodes, Observation, Tokens

# The signatures to train on, each as often as it stands here.
SIGNATURES: list[list[WordType]] = [[U32()] * count for count in (1, 1, 1, 2, 2, 2, 3, 3, 4)]
SIGNATURES += [[F32(-4, 4)], [F32(-4, 4)] * 2, [F16x2(-4, 4)]]
_DRAWN = 1 << 14


def _built_in_probes(inputs: int) -> Iterator[Probes]:
    """Each output of each built-in task with this many inputs, with those in every order."""
    rng = np.random.default_rng(0)
    for task in itertools.chain(*SUITES.values()):
        if len(task.inputs) == inputs:
            probes = make_probes(task, random_inputs(task, rng, 1024))
            probes = probes.take(varied(probes, rng))
            for order in itertools.permutations(range(inputs)):
                yield probes._replace(inputs=probes.inputs[list(order)])


class Hindsight:
    """Random programs of one signature, without dead code, and no two that behave alike.

    A program is left out if any of its registers gives an output of a built-in task.
    """

    def __init__(
        self, types: list[WordType], device: Device, grammar: str | os.PathLike[str] | None
    ) -> None:
        task = Task(lambda *x: x[0], types, types[:1])
        self.scorer = Scorer(task, device=device, grammar=grammar, max_instructions=HORIZON + 2)
        self._inputs, self._tokens = len(types), Tokens(self.scorer)
        self._excluded = list(_built_in_probes(len(types)))
        self._seen: set[bytes] = set()

    def _draw(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        drawn, lengths = mask.sample(self.scorer.rules, _DRAWN, rng)
        ends = np.minimum(lengths, rng.integers(3, HORIZON + 3, _DRAWN))
        codes = np.full((_DRAWN, HORIZON, len(BLANK)), BLANK, np.uint32)
        kept = np.zeros(_DRAWN, int)
        for index in np.flatnonzero(ends).tolist():
            code = drawn[index, : ends[index]]
            if code[-1, RESULT] < REGISTERS:
                code = prune(code, code[-1:, RESULT].astype(np.int64), self._inputs)[0]
                if len(code) <= HORIZON:
                    codes[index, : len(code)], kept[index] = code, len(code)
        constant = codes[..., FLAGS, None] >> np.arange(3) & 1 == 1
        sources = codes[..., SOURCES : SOURCES + 3]
        plain = (~constant | np.isin(sources, self._tokens.bits)).all((1, 2))
        plain &= ~(codes[..., GUARD] | codes[..., FLAGS] & NEGATED).any(1)
        for row in range(self._inputs):
            plain &= (~constant & (sources == row)).any((1, 2))
        order = np.flatnonzero(plain & (kept > 1))
        order = order[np.argsort(kept[order], kind="stable")]
        return codes[order], kept[order]

    def _run(self, codes: np.ndarray, lengths: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """The values that each statement writes."""
        file, index = np.zeros((len(codes), ROWS, LANES), np.uint32), np.arange(len(codes))
        file[:, : self._inputs] = inputs
        statements = in_rows(codes, ROWS * index[:, None])[np.arange(HORIZON) < lengths[:, None]]
        self.scorer.interpret(statements, file, np.append(0, lengths.cumsum()))
        return file[index[:, None], codes[..., RESULT]]

    def programs(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The code and lengths of some programs that have not come before."""
        codes, lengths = self._draw(rng)
        probes, kept = self.scorer.probes, np.zeros(len(codes), bool)
        given = [x.tobytes() for x in probes.inputs]
        for index, values in enumerate(
            self._run(codes, lengths, probes.inputs) if kept.size else ()
        ):
            values = values[: lengths[index]]
            distinct = len({*given, *map(bytes, values)}) == len(given) + len(values)
            behaviour = hashlib.blake2b(values[-1].tobytes(), digest_size=8).digest()
            if distinct and behaviour not in self._seen and np.ptp(values, axis=1).all():
                self._seen.add(behaviour)
                kept[index] = True
        codes, lengths = codes[kept], lengths[kept]
        innocent = ~self.solve_built_in(codes, lengths)
        return codes[innocent], lengths[innocent]

    def solve_built_in(self, codes: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        written = codes[..., RESULT]
        last = np.where(written < REGISTERS, written, 0).max(1, initial=self._inputs)
        choices, solves = np.stack([np.full_like(last, self._inputs), last], 1), last < 0
        for probes in self._excluded if len(codes) else ():
            for_each = np.repeat(choices[:, None], len(probes.targets), 1)
            passed = self.scorer.screen.run(codes, lengths, for_each, probes)[1]
            solves |= (passed == 2**32 - 1).any((1, 2))
        return solves

    def examples(self, rng: np.random.Generator) -> tuple[Observation, np.ndarray] | None:
        """What the policy would see while writing new programs, and each token that it should."""
        codes, lengths = self.programs(rng)
        if not len(codes):
            return None
        pool = self.scorer.held_out.inputs[:, :3072]  # The rest are edge cases.
        inputs = (
            pool[:, rng.integers(pool.shape[1], size=(len(codes), LANES))].swapaxes(0, 1).copy()
        )
        targets = self._run(codes, lengths, inputs)[np.arange(len(codes)), lengths - 1]
        episodes, seen, tokens = Episodes(self.scorer, inputs, targets, lengths), [], []
        while len((step := episodes.observe())[0]):
            active, observation = step
            wanted = episodes.dictated(active, codes)
            legal = observation.allowed[np.arange(len(active)), wanted]
            seen.append(Observation(*(part[legal] for part in observation)))
            tokens.append(wanted[legal])
            episodes.step(active, wanted)
        return Observation(*map(np.concatenate, zip(*seen, strict=True))), np.concatenate(tokens)
