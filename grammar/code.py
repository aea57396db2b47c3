"""Programs as arrays of integers, which is how searches and the screen hold them.

A statement is eight words: the opcode's row in the table, the guard, the result, flags, and four
sources. Registers and then predicates are rows of one register file. The guard is 0, or twice its
predicate's row, plus 1 if it is negated. Flag i marks source i as an immediate, and NEGATED marks
the third source as a negated predicate.
"""

from collections.abc import Sequence

import numba
import numpy as np

from .program import Immediate, Predicate, Program, Register, Source, Statement
from .table import Instruction
from .vocabulary import PREDICATES, REGISTERS

OPCODE, GUARD, RESULT, FLAGS, SOURCES = range(5)
WIDTH, NEGATED = 8, 16
ROWS = REGISTERS + PREDICATES
BLANK = (0, 0, 0, 0b1111, 0, 0, 0, 0)  # Unused sources are immediates, so they read no register.


def _named(row: int, negated: bool = False) -> Register | Predicate:
    return Register(row) if row < REGISTERS else Predicate(row - REGISTERS, negated)


def decode(
    code: np.ndarray, results: Sequence[int], instructions: Sequence[Instruction]
) -> Program:
    statements = []
    for opcode, guard, result, flags, *values in code.tolist():
        row = instructions[opcode]
        sources: list[Source] = [
            Immediate(value) if flags >> index & 1 else _named(value, bool(flags & NEGATED))
            for index, value in enumerate(values[: len(row.sources)])
        ]
        condition = Predicate(guard // 2 - REGISTERS, bool(guard % 2)) if guard else None
        statements.append(Statement(row, _named(result), tuple(sources), condition))
    return Program(tuple(statements), tuple(Register(int(row)) for row in results))


@numba.njit(cache=True)
def prune(code: np.ndarray, results: np.ndarray, inputs: int) -> tuple[np.ndarray, np.ndarray]:
    """Drops the statements that the results do not need, and numbers the registers afresh."""
    needed, kept = np.zeros(ROWS, np.bool_), np.zeros(len(code), np.bool_)
    for row in results:
        needed[row] = True
    for index in range(len(code) - 1, -1, -1):
        statement = code[index]
        kept[index] = needed[statement[RESULT]]
        if kept[index]:
            needed[statement[GUARD] // 2] = True
            for source in range(4):
                if not statement[FLAGS] >> source & 1:
                    needed[statement[SOURCES + source]] = True
    pruned, names = code[kept], np.arange(ROWS)
    register, predicate = inputs, REGISTERS
    for statement in pruned:
        for source in range(4):
            if not statement[FLAGS] >> source & 1:
                statement[SOURCES + source] = names[statement[SOURCES + source]]
        if statement[GUARD]:
            statement[GUARD] = 2 * names[statement[GUARD] // 2] + statement[GUARD] % 2
        elif statement[RESULT] < REGISTERS:
            names[statement[RESULT]], register = register, register + 1
        else:
            names[statement[RESULT]], predicate = predicate, predicate + 1
        statement[RESULT] = names[statement[RESULT]]
    return pruned, names[results]


def in_rows(code: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Unguarded statements with their registers moved up by `rows`, to share one register file."""
    moves = np.zeros_like(code)
    moves[..., RESULT] = 1
    moves[..., SOURCES:] = ~code[..., FLAGS, None] >> np.arange(4, dtype=np.uint32) & 1
    return code + moves * rows.astype(np.uint32)[..., None]


def _row(operand: Register | Predicate) -> int:
    return operand.index if isinstance(operand, Register) else REGISTERS + (operand.index or 0)


def encode(program: Program, instructions: Sequence[Instruction]) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of `decode`, for programs that were written under the mask."""
    code = np.tile(np.array(BLANK, np.uint32), (len(program), 1))
    for words, statement in zip(code, program.statements, strict=True):
        operands = (statement.result, statement.guard, *statement.sources)
        if any(isinstance(x, Register) and x.index >= REGISTERS for x in operands):
            raise ValueError(f"{statement} uses a register that the screen does not have")
        words[OPCODE] = instructions.index(statement.instruction)
        words[RESULT] = _row(statement.result)
        words[GUARD] = 2 * _row(statement.guard) + statement.guard.negated if statement.guard else 0
        for index, source in enumerate(statement.sources):
            words[SOURCES + index] = source.bits if isinstance(source, Immediate) else _row(source)
            if not isinstance(source, Immediate):
                words[FLAGS] ^= 1 << index | NEGATED * (
                    isinstance(source, Predicate) and source.negated
                )
    return code, np.array([register.index for register in program.results])
