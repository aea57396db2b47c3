"""The tokens that an agent chooses among, and the automaton that the grammar makes of them."""

import re
from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from lark import Lark, Token

from .immediates import immediate_bits
from .program import Immediate, SassError, Source, Statement
from .table import Instruction, Kind

REGISTERS, PREDICATES = 32, 7
MAX_STATES = 20_000
# Numbers that any program may want. All others are spelled, a hexadecimal digit at a time.
_WORDS = ("1", "-1", "2", "3", "4", "8", "16", "24", "31", "32", "0xff", "0xffff", "0x80000000")
_FLOATS = ("1.0", "-1.0", "0.5", "-0.5", "2.0", "-2.0", "0.25", "3.0")
_SMALL = ("1", "-1", "1.0", "0.5")
_BASE_CHANGES = ("1.442695", "-1.442695", "0.6931472")  # EX2 and LG2 work in base 2


class Role(IntEnum):
    OPCODE = 0
    REGISTER = 1
    PREDICATE = 2
    ZERO = 3
    WORD = 4
    FLOAT = 5
    SPELL = 6  # `0x`: digits follow
    DIGIT = 7
    GUARD = 8
    NOT = 9
    MARK = 10
    END = 11


class Word(NamedTuple):
    text: str
    role: Role
    value: int = 0  # a row of the table or of the register file, or a number's bits


def vocabulary(instructions: Sequence[Instruction]) -> tuple[Word, ...]:
    """Opcodes come last, so that added instructions renumber nothing."""
    return (
        Word("END", Role.END),
        *(Word(mark, Role.MARK) for mark in ",;"),
        *(Word("@", Role.GUARD), Word("!", Role.NOT)),
        *(Word(f"R{index}", Role.REGISTER, index) for index in range(REGISTERS)),
        *(Word(f"P{index}", Role.PREDICATE, REGISTERS + index) for index in range(PREDICATES)),
        Word("RZ", Role.ZERO),
        *(Word(text, Role.WORD, immediate_bits(text, Kind.WORD)) for text in _WORDS),
        *(
            Word(text, Role.FLOAT, immediate_bits(text, Kind.F32))
            for text in _FLOATS + _BASE_CHANGES
        ),
        Word("0x", Role.SPELL),
        *(Word(f"_{digit:x}", Role.DIGIT, digit) for digit in range(16)),
        *(Word(row.name, Role.OPCODE, index) for index, row in enumerate(instructions)),
    )


def prior(words: Sequence[Word]) -> np.ndarray:
    """How often a search tries each token before it has learnt anything.

    Registers come before constants, and small constants before others. There are many comparisons,
    so each has a small share.
    """
    weights = {
        Role.REGISTER: 32,
        Role.OPCODE: 8,
        Role.GUARD: 8,
        Role.FLOAT: 4,
        Role.END: 1,
        Role.SPELL: 1,
    }
    usual = (2 if "SET" in word.text else weights.get(word.role, 2) for word in words)
    return np.where([word.text in _SMALL for word in words], 12, list(usual))


def spelling(statement: Statement) -> list[str]:
    """A statement's tokens, marks included, with every immediate in digits."""

    def operand(value: Source, kind: Kind) -> list[str]:
        if isinstance(value, Immediate):
            return ["0x", *(f"_{x}" for x in f"{value.bits:0{2 if kind == Kind.TABLE else 8}x}")]
        return re.findall(r"!|\w+", str(value))

    row = statement.instruction
    tokens = ["@", *operand(statement.guard, Kind.PREDICATE)] if statement.guard else []
    tokens += [row.name, str(statement.result)]
    for source, kind in zip(statement.sources, row.sources, strict=True):
        tokens += [",", *operand(source, kind)]
    return [*tokens, ";"]


def terminals_of(parser: Lark, word: Word) -> list[str]:
    """The grammar's terminals that a token can be."""
    if word.role in (Role.END, Role.DIGIT):
        return ["$END"] * (word.role == Role.END)
    text = "0x12" if word.role == Role.SPELL else word.text
    return [x.name for x in parser.terminals if re.fullmatch(x.pattern.to_regexp(), text)]


@cache
def automaton(parser: Lark, words: tuple[Word, ...]) -> np.ndarray:
    """For each state and token, the next state, or -1 where the grammar forbids the token.

    A state is a stack of the parser. The rows of its LALR table would allow too much.
    """
    terminals = [terminals_of(parser, word) for word in words]
    readers: list[Any] = [parser.parse_interactive("")]
    states, rows = {tuple(readers[0].parser_state.state_stack): 0}, []
    for reader in readers:
        following = {}
        for terminal in sorted(reader.accepts()):
            if terminal == "$END":
                following[terminal] = len(rows)
                continue
            after = reader.copy()
            after.feed_token(Token(terminal, ""))
            stack = tuple(after.parser_state.state_stack)
            following[terminal] = states.setdefault(stack, len(states))
            if len(states) > len(readers):
                readers.append(after)
            if len(states) > MAX_STATES or len(stack) > 200:
                raise SassError("the grammar nests without end: repeat with * or left recursion")
        rows.append([next((following[x] for x in xs if x in following), -1) for xs in terminals])
    return np.array(rows, np.int32)
