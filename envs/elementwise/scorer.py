"""Everything that a search needs to score candidates for one task, short of compiling them."""

import copy
import os
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...files import read_text
from ...grammar import TABLE, Instruction, Kind, Language, Program, SassError
from ...grammar.code import OPCODE, ROWS, WIDTH, decode, in_rows, prune
from ...grammar.mask import MAX_INPUTS, MAX_LENGTH, rules_for
from ...grammar.table import FROM_SCRATCH, parse_arch
from ...grammar.vocabulary import REGISTERS, spelling, vocabulary
from ...runtime import Device, open_device
from ..speed.costs import CostModel
from ..tasks.bans import is_banned, usable_instructions
from ..tasks.inputs import edge_inputs, random_inputs
from ..tasks.loading import TaskLike, find_task
from .probes import LANES, Probes, make_probes, varied
from .screen import Interpreter, Screen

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
    """Scores candidate programs on 32 test inputs, the probes, and then on held-out inputs.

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
        costs: Mapping[str, float] | None = None,
        table: Sequence[Instruction] = FROM_SCRATCH,
    ) -> None:
        self.task, self.device = find_task(task), open_device(device)
        self.grammar = None if grammar is None else read_text(Path(grammar))
        self.language = Language(self.grammar, instructions, table)
        self.arch = self.device.arch if arch is None else parse_arch(arch)
        if self.device.is_gpu and self.arch > self.device.arch:
            raise ValueError(
                f"{self.device.name} is sm_{self.device.arch}, and cannot run sm_{self.arch}"
            )
        self._measured = costs or {}
        self._length = max_instructions
        if len(self.task.inputs) > MAX_INPUTS:  # Each input has a register of its own.
            self._length = min(max_instructions, REGISTERS - len(self.task.inputs))
        self._use(usable := usable_instructions(self.task, self.language.instructions, self.arch))
        self.screen = Screen(self.device, self.language.instructions, usable)
        self.floating = np.array([type_.kind == Kind.F32 for type_ in self.task.outputs])
        self.seed(np.random.default_rng(0))

    def _use(self, usable: Sequence[Instruction]) -> None:
        rows, kinds = self.language.instructions, [type_.kind for type_ in self.task.inputs]
        self.words = vocabulary(rows)
        self.rules = rules_for(self.language, kinds, usable, self._length)
        self.is_test = self.rules.slots[:, 0] == Kind.PREDICATE  # by opcode: it writes a predicate
        self.model = model = CostModel(rows, self._measured)
        self.costs, self.cycles = np.array(model.costs, float), model.cycles
        self._opcodes = {row.name: index for index, row in enumerate(rows) if row in usable}
        self._writable: dict[tuple[int, int], bool] = {}

    def with_rows(self, rows: Collection[Instruction]) -> "Scorer":
        """A scorer of the same task with the whole table, which may use just these rows."""
        other = copy.copy(self)
        if self.language.instructions != TABLE or self.grammar:
            other.grammar, other.language = None, Language()
            vars(other).pop("interpret", None)
            other.screen = Screen(self.device, TABLE, [x for x in TABLE if x.arch <= self.arch])
        other._length = MAX_LENGTH
        other._use([x for x in rows if x.arch <= self.arch and not is_banned(self.task, x)])
        return other

    @cached_property
    def interpret(self) -> Interpreter:
        return Interpreter(self.device, self.language.instructions)

    def seed(self, rng: np.random.Generator) -> None:
        """Draws new inputs, and forgets all that earlier candidates showed."""
        edges = rng.permutation(edge_inputs(self.task, rng), axis=1)[:, : HELD_OUT // 4]
        drawn = HELD_OUT - edges.shape[1]
        words = np.hstack([random_inputs(self.task, rng, drawn), edges])
        self.hold_out(make_probes(self.task, words), rng, drawn)

    def hold_out(
        self, probes: Probes, rng: np.random.Generator, typical: int | None = None
    ) -> None:
        """The probes come from the first `typical` of them."""
        self.held_out, self._typical = probes, probes.take(slice(typical))
        self.probes = self.held_out.take(varied(self._typical, rng))
        self._known: dict[bytes, bool] = {}
        self._counterexamples = 0

    def wanted(self, probes: Probes, output: int) -> np.ndarray:
        """The values to aim at, before they are rounded."""
        return self.task.expected(probes.inputs)[output]

    def allowance(self, probes: Probes, output: int) -> np.ndarray | None:
        """The error allowed on each, unless that is the task's tolerance."""
        return None

    def redraw(self, rng: np.random.Generator) -> None:
        """Takes other probes, but keeps the counterexamples."""
        kept = min(self._counterexamples, LANES // 4)
        for part, new in zip(
            self.probes, self._typical.take(varied(self._typical, rng)), strict=True
        ):
            part[..., kept:] = new[..., kept:]
        # Solvers start at the end, and words with well-mixed bits rule a guess out soonest.
        words = np.vstack([self.probes.inputs, self.probes.targets])[:, LANES // 4 :]
        order = LANES // 4 + np.argsort(np.bitwise_count(words ^ words >> 1).sum(0), kind="stable")
        for part in self.probes:
            part[..., LANES // 4 :] = part[..., order]

    def candidate(self, code: np.ndarray, results: np.ndarray) -> Candidate:
        code, results = prune(code, results.astype(np.int64), len(self.task.inputs))
        return Candidate(code, results, float(self.costs[code[:, OPCODE]].sum()))

    def program(self, candidate: Candidate) -> Program:
        return decode(candidate.code, candidate.results.tolist(), self.language.instructions)

    def opcode(self, name: str) -> int:
        """An instruction's row in the table, or -1 if this search may not use it."""
        return self._opcodes.get(name, -1)

    def can_write(self, opcode: int, flags: int) -> bool:
        """Whether the grammar has an instruction with immediates where the flags say."""
        if self.grammar is not None and (opcode, flags) not in self._writable:
            row, numbers = self.language.instructions[opcode], [x.text for x in self.words]
            result = REGISTERS * (row.result == Kind.PREDICATE)
            sources = [REGISTERS * (kind == Kind.PREDICATE) for kind in (*row.sources, *[0] * 4)]
            code = np.array([[opcode, 0, result, flags, *sources[:4]]])
            states = np.arange(len(self.rules.following))
            for token in spelling(decode(code, [], self.language.instructions).statements[0]):
                if not token.startswith("_"):
                    states = self.rules.following[states, numbers.index(token)]
                    states = states[states >= 0]
            self._writable[opcode, flags] = len(states) > 0
        return bool(self.rules.enabled[opcode]) and self._writable.get((opcode, flags), True)

    def is_grammatical(self, candidate: Candidate) -> bool:
        """Whether an edited grammar accepts a program that was not written under the mask."""
        try:
            if self.grammar is not None:
                self.language.parse(str(Program(self.program(candidate).statements)))
        except SassError:
            return False
        return True

    def passed(self, candidate: Candidate, probes: Probes) -> np.ndarray:
        """Booleans of shape [output, probe]."""
        choices = np.repeat(candidate.results, 2).reshape(1, -1, 2)
        lengths = np.array([len(candidate.code)])
        masks = self.screen.run(candidate.code[None], lengths, choices, probes)[1][0].copy()
        return np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little") != 0

    def largest_error(self, candidate: Candidate) -> float:
        """The largest absolute difference from the reference, on the held-out inputs."""
        inputs, (count, _) = self.held_out.inputs, candidate.code.shape
        file = np.zeros((HELD_OUT // LANES, ROWS, LANES), np.uint32)
        file[:, : len(inputs)] = inputs.reshape(len(inputs), -1, LANES).swapaxes(0, 1)
        statements = in_rows(candidate.code, ROWS * np.arange(len(file))[:, None])
        self.interpret(statements.reshape(-1, WIDTH), file, np.array([0, len(file) * count]))
        parts = zip(self.task.outputs, candidate.results, self.task.expected(inputs), strict=True)
        with np.errstate(invalid="ignore"):
            errors = [abs(x.values(file[:, row].ravel()) - y * 1.0) for x, row, y in parts]
        return min(max(float(np.nanmax(x, initial=0)) for x in errors), sys.float_info.max)

    def holds(self, candidate: Candidate, outputs: Sequence[int] = ()) -> bool:
        """Whether a candidate that passed the probes passes the held-out inputs too.

        With `outputs`, only those count.
        """
        key = candidate.key + bytes(outputs)
        if key not in self._known:
            if len(self._known) > _REMEMBERED:
                self._known = {key: False for key, right in self._known.items() if not right}
            passed = self.passed(candidate, self.held_out)[list(outputs) or slice(None)]
            failures = np.flatnonzero(~passed.all(0))
            self._known[key] = not len(failures)
            if len(failures):
                self._add_probe(self.held_out.take(failures[:1]))
        return self._known[key]

    def reject(self, candidate: Candidate, counterexample: Iterable[int] | None) -> None:
        """Takes note that verification found a candidate wrong."""
        self._known = {key: False for key, right in self._known.items() if not right}
        self._known[candidate.key] = False
        if counterexample is not None:
            probe = make_probes(self.task, np.array(list(counterexample), np.uint32)[:, None])
            for part, new in zip(self.held_out, probe, strict=True):
                part[..., self._counterexamples % part.shape[-1]] = new[..., 0]
            self._add_probe(probe)

    def _add_probe(self, probe: Probes) -> None:
        # A quarter of the probes give way in turn, so that the rest stay typical.
        lane = self._counterexamples % (LANES // 4)
        self._counterexamples += 1
        for part, new in zip(self.probes, probe, strict=True):
            part[..., lane] = new[..., 0]
