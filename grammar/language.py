"""A Lark grammar together with an instruction table."""

import difflib
import hashlib
import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from lark import Lark, Token
from lark.exceptions import LarkError, UnexpectedInput

from .immediates import immediate_bits
from .program import Immediate, Predicate, Program, Register, SassError, Source, Statement
from .table import FAMILIES, TABLE, Instruction, Kind
from .text import without_mark

GRAMMAR = Path(__file__).with_name("sass.lark")
MAX_PROGRAM_CHARACTERS = 1 << 18
MAX_REGISTER = 254
_KERNEL_OPCODES = "LOAD STORE BARRIER ADDRESS ASSERT ATOMIC COLLECTIVE COPY USE".split()
_DESCRIPTIONS = dict.fromkeys((*FAMILIES.values(), *_KERNEL_OPCODES), "an opcode")
_DESCRIPTIONS |= {"REGISTER": "a register", "ZERO": "RZ", "IMMEDIATE": "a number"}
_DESCRIPTIONS |= {"PREDICATE": "a predicate", "TRUE": "PT", "$END": "the end"}
_DESCRIPTIONS |= {"ROLE": "'INPUT' or 'OUTPUT'", "TYPE": "a type such as F32", "WHEN": "'@'"}
_DESCRIPTIONS |= {"FOR": "'FOR'", "INDEX": "an index such as I0", "WHOLE": "a whole number"}
_DESCRIPTIONS |= {"NAME": "the name of an array or a dimension", "SETTINGS": "settings in JSON"}


@cache
def parser_of(grammar: str, instructions: tuple[Any, ...], strict: bool) -> Lark:
    """Each instruction has a `name`, an `alias`, and the `family` that is its terminal."""

    def terminals(_: object, name: str) -> tuple[str, str]:
        if name != "table.lark":
            raise OSError(name)
        lines = []
        for family in FAMILIES.values():
            names = [
                x for row in instructions if row.family == family for x in (row.name, row.alias)
            ]
            lines.append(rf"{family}: /({'|'.join(map(re.escape, filter(None, names)))})(?![\w.])/")
        return name, "\n".join(lines)

    try:
        return Lark(
            grammar, parser="lalr", strict=strict, keep_all_tokens=True, import_paths=[terminals]
        )
    except (LarkError, OSError, re.error) as error:
        raise SassError(f"the grammar is not usable: {' '.join(str(error).split())}") from None


def syntax_error(parser: Lark, found: str, accepted: set[str], opcodes: Iterable[str]) -> str:
    """In plain words. `found` is empty at the end of the text."""
    names = {_DESCRIPTIONS.get(x) or repr(parser.get_terminal(x).pattern.value) for x in accepted}
    message = f"expected {' or '.join(sorted(names))}, found {found and repr(found) or 'the end'}"
    close = difflib.get_close_matches(found.upper(), opcodes, 1)
    return message + (f" (did you mean {close[0]}?)" if close and "an opcode" in names else "")


def checked_text(text: str) -> str:
    if len(text) > MAX_PROGRAM_CHARACTERS:
        raise SassError(f"the program is longer than {MAX_PROGRAM_CHARACTERS:,} characters")
    return without_mark(text)


class Language:
    """Parses programs. `grammar` is a `.lark` file's text; `instructions` extend the table."""

    def __init__(
        self,
        grammar: str | None = None,
        instructions: Iterable[Instruction] = (),
        table: Sequence[Instruction] = TABLE,
    ) -> None:
        self.instructions = (*table, *instructions)
        self._rows = {x: row for row in self.instructions for x in (row.name, row.alias) if x}
        if len({row.name for row in self.instructions}) < len(self.instructions):
            raise SassError("an added instruction has the name of another")
        # The check for conflicts takes a second, so a test makes it for our own grammar.
        text = GRAMMAR.read_text() if grammar is None else grammar
        self.digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        self.parser = parser_of(text, self.instructions, strict=grammar is not None)

    def parse(self, text: str) -> Program:
        text = checked_text(text)
        reader, tokens = self.parser.parse_interactive(text), []
        try:
            for token in reader.lexer_thread.lex(reader.parser_state):
                reader.feed_token(token)
                tokens.append(token)
        except UnexpectedInput as error:
            word = re.compile(r"[\w.]{1,40}|.", re.DOTALL).match(text, error.pos_in_stream or 0)
            found = word[0] if word else ""
            raise self._unexpected(found, reader.accepts(), error.line, error.column) from None
        if "$END" not in (accepted := reader.accepts()):
            line, column = (tokens[-1].end_line, tokens[-1].end_column) if tokens else (1, 1)
            raise self._unexpected("", accepted, line, column)
        return self._program(tokens)

    def _unexpected(
        self, found: str, accepted: set[str], line: int | None, column: int | None
    ) -> SassError:
        return SassError(syntax_error(self.parser, found, accepted, self._rows), line, column)

    def _program(self, tokens: Sequence[Token]) -> Program:
        """Reads the tokens and not the tree, so that a grammar may name its rules as it likes."""
        statements, results, words = [], (), []
        for token in tokens:
            if token not in (",", ";"):
                words.append(token)
            elif token == ";" and words:
                if words[0] == "RET":
                    results = tuple(map(_register, words[1:]))
                else:
                    statements.append(self._statement(words))
                words = []
        if words:
            raise SassError("expected ';'", words[-1].end_line, words[-1].end_column)
        return Program(tuple(statements), results)

    def _statement(self, words: list[Token]) -> Statement:
        first, rest = words[0], words[::-1]

        def operand(kind: Kind) -> Source:
            negated = bool(rest) and rest[-1] == "!" and bool(rest.pop())
            if not rest:
                raise SassError("an operand is missing", first.line, first.column)
            return _operand(rest.pop(), kind, negated)

        guard = operand(Kind.PREDICATE) if first == "@" and rest.pop() else None
        row = self._rows.get(rest.pop() if rest else "")
        if row is None:
            raise SassError("expected an opcode of the table", first.line, first.column)
        result, *sources = map(operand, (row.result, *row.sources))
        if rest or isinstance(result, Immediate):
            raise SassError(f"the operands do not fit {row.name}", first.line, first.column)
        assert guard is None or isinstance(guard, Predicate)
        return Statement(row, result, tuple(sources), guard, first.line)


def _register(token: Token) -> Register:
    if not re.fullmatch(r"R\d{1,3}", token) or int(token[1:]) > MAX_REGISTER:
        message = f"expected a register from R0 to R{MAX_REGISTER}, found {token[:40]!r}"
        raise SassError(message, token.line, token.column)
    return Register(int(token[1:]))


def _operand(token: Token, kind: Kind, negated: bool) -> Source:
    if kind == Kind.PREDICATE:
        if not re.fullmatch("P[0-6T]", token):
            raise SassError(f"expected a predicate, found {token[:40]!r}", token.line, token.column)
        return Predicate(None if token == "PT" else int(token[1]), negated)
    if token.startswith("R"):
        return Immediate(0) if token == "RZ" else _register(token)
    try:
        return Immediate(immediate_bits(token, kind))
    except ValueError as error:
        raise SassError(str(error), token.line, token.column) from None
