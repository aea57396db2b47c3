"""Everything that a search needs to judge candidates for one task, short of compiling them."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..files import read_text
from ..grammar import Instruction, Kind, Language, Program
from ..grammar.code import OPCODE, decode, prune
from ..grammar.mask import MAX_LENGTH, rules_for
from ..grammar.table import parse_arch
from ..grammar.vocabulary import vocabulary
from ..runtime import Device, open_device
from .bans import usable_instructions
from .inputs import edge_inputs, random_inputs
from .loading import TaskLike, find_task
from .probes import LANES, Probes, make_probes, varied
from .screen import Screen

HELD_OUT = 4096
_REMEMBERED = 200_000


class Candidate(NamedTuple):
    """A program without dead code."""

    code: np.ndarray
    results: np.ndarray
    cost: float

    @property
    def key(self) -> bytes:
        return self.code.tobytes() + self.results.tobytes()


class Scorer:
    """Candidates meet a warp of probes first, and those that pass meet held-out inputs.

    An input on which a candidate fails later takes the place of a probe.
    """

    def __init__(
        self,
        task: TaskLike,
        *,
        device: str | Device = "auto",
        arch: int | str | None = None,
        grammar: str | os.PathLike[str] | None = None,
        instructions: Iterable[Instruction] = (),
        max_instructions: int = MAX_LENGTH,
    ) -> None:
        self.task, self.device = find_task(task), open_device(device)
        self.language = Language(
            None if grammar is None else read_text(Path(grammar)), instructions
        )
        self.arch = self.device.arch if arch is None else parse_arch(arch)
        if self.device.is_gpu and self.arch > self.device.arch:
            raise ValueError(
                f"{self.device.name} is sm_{self.device.arch}, and cannot run sm_{self.arch}"
            )
        rows = self.language.instructions
        usable = usable_instructions(self.task, rows, self.arch)
        kinds = [type_.kind for type_ in self.task.inputs]
        self.words = vocabulary(rows)
        self.rules = rules_for(self.language, kinds, usable, max_instructions)
        self.screen = Screen(self.device, rows, usable)
        self.floating = np.array([type_.kind == Kind.F32 for type_ in self.task.outputs])
        self._costs = np.array([row.cost for row in rows], float)
        self.seed(np.random.default_rng(0))

    def seed(self, rng: np.random.Generator) -> None:
        """Draws new inputs, and forgets all that earlier candidates showed."""
        edges = rng.permutation(edge_inputs(self.task, rng), axis=1)[:, : HELD_OUT // 4]
        drawn = HELD_OUT - edges.shape[1]
        self._held_out = make_probes(
            self.task, np.hstack([random_inputs(self.task, rng, drawn), edges])
        )
        self.probes = self._held_out.take(varied(self._held_out.take(slice(drawn)), rng))
        self._known: dict[bytes, bool] = {}
        self._counterexamples = 0

    def candidate(self, code: np.ndarray, results: np.ndarray) -> Candidate:
        code, results = prune(code, results.astype(np.int64), len(self.task.inputs))
        return Candidate(code, results, float(self._costs[code[:, OPCODE]].sum()))

    def program(self, candidate: Candidate) -> Program:
        return decode(candidate.code, candidate.results.tolist(), self.language.instructions)

    def holds(self, candidate: Candidate) -> bool:
        """Whether a candidate that passed the probes passes the held-out inputs too."""
        key = candidate.key
        if key not in self._known:
            if len(self._known) > _REMEMBERED:
                self._known = {key: False for key, right in self._known.items() if not right}
            choices = np.repeat(candidate.results, 2).reshape(1, -1, 2)
            lengths = np.array([len(candidate.code)])
            _, passed = self.screen.run(candidate.code[None], lengths, choices, self._held_out)
            missed = ~np.bitwise_and.reduce(passed[0])
            failures = np.flatnonzero(np.unpackbits(missed.view(np.uint8), bitorder="little"))
            self._known[key] = not len(failures)
            if len(failures):
                self._add_probe(self._held_out.take(failures[:1]))
        return self._known[key]

    def reject(self, candidate: Candidate, counterexample: Iterable[int] | None) -> None:
        """Takes note that verification found a candidate wrong."""
        self._known = {key: False for key, right in self._known.items() if not right}
        self._known[candidate.key] = False
        if counterexample is not None:
            probe = make_probes(self.task, np.array(list(counterexample), np.uint32)[:, None])
            for part, new in zip(self._held_out, probe, strict=True):
                part[..., self._counterexamples % HELD_OUT] = new[..., 0]
            self._add_probe(probe)

    def _add_probe(self, probe: Probes) -> None:
        # A quarter of the probes give way in turn, so that the rest stay typical.
        lane = self._counterexamples % (LANES // 4)
        self._counterexamples += 1
        for part, new in zip(self.probes, probe, strict=True):
            part[..., lane] = new[..., 0]
