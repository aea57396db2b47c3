"""Programs under construction, in which each line writes a new row and notes who wrote it.

A line is a statement of `grammar/code.py`. It has no guard, so that word holds its author. Line i
writes row `inputs + i`, whether that is a register or a predicate.
"""

from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ...envs.elementwise.probes import LANES
from ...envs.elementwise.scorer import Candidate, Scorer
from ...grammar import Immediate, Predicate, Program, Register
from ...grammar.allocation import Step, allocated
from ...grammar.code import FLAGS, GUARD, NEGATED, OPCODE, RESULT, SOURCES, WIDTH
from ...grammar.program import Source
from ...grammar.vocabulary import PREDICATES, REGISTERS

AUTHOR, UNSOLVED = GUARD, -1


class Author(IntEnum):
    USER = 0  # from --start
    POLICY = 1
    ENUMERATION = 2
    SOLVER = 3  # looked up, or its constants were solved for
    FITTER = 4
    MCMC = 5
    SOURCE = 6  # lifted from the user's function

    @classmethod
    def named(cls, names: Iterable[str]) -> list["Author"]:
        return [cls.__members__.get(name.upper(), cls.USER) for name in names]


class Constant(int):
    """An operand that is an immediate. A plain int is a row."""


def line(opcode: int, author: int, *operands: int, negated: bool = False) -> list[int]:
    rows = sum(1 << at for at, x in enumerate(operands) if not isinstance(x, Constant))
    sources = [int(x) & 0xFFFFFFFF for x in (*operands, 0, 0, 0)][:4]
    return [opcode, author, 0, 0b1111 ^ rows | NEGATED * negated, *sources]


def reads(words: Sequence[int]) -> list[int]:
    """The places in a line that name rows."""
    return [SOURCES + index for index in range(3) if not words[FLAGS] >> index & 1]


def renamed(words: Sequence[int], name: Callable[[int], int]) -> list[int]:
    """A line that reads `name(row)`, which may be a constant, in place of each row."""
    new = list(words)
    for place in reads(words):
        new[place] = name(words[place])
        new[FLAGS] |= isinstance(new[place], Constant) << place - SOURCES
    return new


class Draft(NamedTuple):
    inputs: int
    lines: np.ndarray
    results: tuple[int, ...]  # a row for each output, or UNSOLVED

    @classmethod
    def of(
        cls, inputs: int, lines: Sequence[Sequence[int]] | np.ndarray, results: Iterable[int]
    ) -> "Draft":
        array = np.array(lines, np.uint32).reshape(-1, WIDTH)
        array[:, RESULT] = inputs + np.arange(len(array))
        return cls(inputs, array, tuple(results))

    @classmethod
    def empty(cls, scorer: Scorer) -> "Draft":
        return cls.of(len(scorer.task.inputs), [], [UNSOLVED] * len(scorer.task.outputs))

    @property
    def rows(self) -> int:
        return self.inputs + len(self.lines)

    @property
    def unsolved(self) -> list[int]:
        return [output for output, row in enumerate(self.results) if row == UNSOLVED]

    @property
    def authors(self) -> tuple[str, ...]:
        return tuple(Author(x).name.lower() for x in self.lines[:, AUTHOR].tolist())

    @property
    def key(self) -> bytes:
        """The same for drafts that differ only in their authors."""
        return np.delete(self.lines, AUTHOR, 1).tobytes() + np.array(self.results).tobytes()

    def operands(self, row: int) -> list[int]:
        """All four of a row's line, as rows and constants. A negated selection has them swapped."""
        words = self.lines[row - self.inputs].tolist()
        found: list[int] = [
            Constant(x) if words[FLAGS] >> at & 1 else x for at, x in enumerate(words[SOURCES:])
        ]
        return [found[1], found[0], *found[2:]] if words[FLAGS] & NEGATED else found

    def program(self, scorer: Scorer) -> tuple[Program, tuple[str, ...]]:
        """A trimmed draft of any length, and the author of each statement."""
        steps, authors = [], self.authors
        for row, opcode in enumerate(self.lines[:, OPCODE].tolist(), self.inputs):
            instruction = scorer.language.instructions[opcode]
            operands = (
                Immediate(int(x)) if isinstance(x, Constant) else x for x in self.operands(row)
            )
            steps.append(Step(instruction, tuple(operands)[: len(instruction.sources)]))
        program, origins = allocated(steps, self.inputs, self.results)
        return program, tuple(authors[at] for at in origins)

    def cost(self, scorer: Scorer) -> float:
        """In estimated cycles."""
        return scorer.cycles(self.lines[:, OPCODE].tolist())

    def values(self, scorer: Scorer) -> np.ndarray:
        """Every row, on the probes."""
        values = np.zeros((self.rows, LANES), np.uint32)
        values[: self.inputs] = scorer.probes.inputs
        scorer.interpret(self.lines, values, np.array([0, len(self.lines)]))
        return values

    def giving(self, output: int, row: int) -> "Draft":
        return self._replace(results=(*self.results[:output], row, *self.results[output + 1 :]))

    def trimmed(self, *kept: int) -> "Draft":
        """Only the lines that the results and the `kept` rows need, and none of them twice."""
        names = {row: row for row in (UNSOLVED, *range(self.inputs))}
        lines, known = [], {}

        def visit(row: int) -> int:
            if row not in names:
                words = self.lines[row - self.inputs].tolist()
                for place in reads(words):
                    words[place] = visit(words[place])
                names[row] = known.setdefault(
                    (words[OPCODE], *words[FLAGS:]), self.inputs + len(lines)
                )
                lines.extend([words] * (names[row] == self.inputs + len(lines)))
            return names[row]

        results = [visit(row) for row in (*self.results, *kept)][: len(self.results)]
        return Draft.of(self.inputs, lines, results)

    def joined(self, other: "Draft") -> "Draft":
        """This and then the other, whose results count where it has them."""

        def moved(row: int) -> int:
            return row + len(self.lines) * (row >= self.inputs)

        lines = [renamed(words, moved) for words in other.lines.tolist()]
        pairs = zip(self.results, other.results, strict=True)
        results = [ours if theirs == UNSOLVED else moved(theirs) for ours, theirs in pairs]
        return Draft.of(self.inputs, self.lines.tolist() + lines, results)

    def candidate(self, scorer: Scorer) -> Candidate | None:
        """A trimmed draft with registers and predicates, or None if there are too few of them."""
        names, counts = list(range(self.inputs)), [self.inputs, REGISTERS]
        lines = self.lines.tolist()
        for words in lines:
            for place in reads(words):
                words[place] = names[words[place]]
            file = int(scorer.is_test[words[OPCODE]])
            words[GUARD], words[RESULT] = 0, counts[file]
            names.append(counts[file])
            counts[file] += 1
        if not 0 < len(lines) <= scorer.rules.max_length or counts[1] > REGISTERS + PREDICATES:
            return None
        results = np.array([names[max(row, 0)] for row in self.results])
        cost = float(scorer.costs[self.lines[:, OPCODE]].sum())
        return Candidate(np.array(lines, np.uint32), results, cost)


def draft_of(scorer: Scorer, program: Program, authors: Iterable[int]) -> Draft:
    """A guard becomes a selection. The program must be one that can be lowered."""
    table, inputs = scorer.language.instructions, len(scorer.task.inputs)
    opcodes = {row.name: index for index, row in enumerate(table)}
    rows: dict[Source, int] = {Register(index): index for index in range(inputs)}
    lines: list[list[int]] = []

    def add(name: str, author: int, *sources: Source | int) -> int:
        negated = isinstance(sources[-1], Predicate) and sources[-1].negated
        operands = [x if isinstance(x, int) else operand(x, author) for x in sources]
        lines.append(line(opcodes[name], author, *operands, negated=negated))
        return inputs + len(lines) - 1

    def operand(source: Source, author: int) -> int:
        if isinstance(source, Immediate):
            return Constant(source.bits)
        if isinstance(source, Predicate) and source.index is None:
            return add("ISETP.EQ", author, 0, 0)
        return rows[Predicate(source.index) if isinstance(source, Predicate) else source]

    for statement, author in zip(program.statements, authors, strict=False):
        row = add(statement.instruction.name, author, *statement.sources)
        old = rows.get(statement.result, Constant(0))
        if statement.guard and isinstance(statement.result, Predicate):
            new, old = (
                x if isinstance(x, Constant) else add("SEL", author, Constant(1), Constant(0), x)
                for x in (row, old)
            )
            row = add(
                "ISETP.NE", author, add("SEL", author, new, old, statement.guard), Constant(0)
            )
        elif statement.guard:
            row = add("SEL", author, row, old, statement.guard)
        rows[statement.result] = row
    results = program.outputs(len(scorer.task.outputs))
    return Draft.of(inputs, lines, [rows[register] for register in results])
