"""Reads a kernel's text, and tells which tokens the grammar allows next."""

import functools
import math
import re
from pathlib import Path
from typing import Any

from lark import Lark, Token, Transformer, v_args
from lark.exceptions import UnexpectedInput, VisitError

from ..language import checked_text, parser_of, syntax_error
from ..program import SassError
from .opcodes import OPCODES
from .program import (
    ARGUMENT,
    BARRIER,
    GLOBAL,
    LETTERS,
    LOADS,
    STORES,
    Affine,
    Array,
    Guard,
    Kernel,
    Loop,
    Place,
    Statement,
)

GRAMMAR = Path(__file__).with_name("kernel.lark")
MAX_DEPTH = 32


@functools.cache
def _parser() -> Lark:
    return parser_of(GRAMMAR.read_text(encoding="utf-8"), tuple(OPCODES.values()), strict=False)


def _kept(children: tuple[Any, ...]) -> list[Any]:
    return [
        x
        for x in children
        if not (isinstance(x, Token) and x.type != "SETTINGS" and x in ",;[](){}@<*/+")
    ]


@v_args(inline=True)
class _Builder(Transformer):
    def term(self, *parts: Token) -> Affine:
        if parts[-1].type == "WHOLE":
            return Affine((), int(parts[0]))
        factor, name = (int(parts[0]), parts[2:]) if parts[0].type == "WHOLE" else (1, parts)
        return Affine.named("".join(name).replace(",", ", ")) * factor

    def affine(self, *parts: Any) -> Affine:
        signed = zip(("+", *parts), parts, strict=False)
        terms = (x * (-1 if sign == "-" else 1) for sign, x in signed if isinstance(x, Affine))
        return sum(terms, Affine())

    def subscripts(self, *parts: Any) -> tuple[Affine, ...]:
        return tuple(_kept(parts))

    def element(self, name: Token, subscripts: tuple[Affine, ...] = ()) -> Place:
        return Place(str(name), subscripts)

    register = element

    def shared(self, _keyword: Token, name: Token, sizes: tuple[Affine, ...], _end: Token) -> Place:
        return Place(str(name), sizes)

    def array(self, role: Token, *parts: Token) -> Array:
        type, name, size, *notes = map(str, _kept(parts))
        space, start = str(role) if role in LETTERS else GLOBAL, int(notes[1]) if notes[1:] else 0
        is_output = role not in ("INPUT", ARGUMENT)
        return Array(
            name, type, int(size), is_output, len(notes) != 1, space, start, role == ARGUMENT
        )

    def predicate(self, name: Token, subscripts: tuple[Affine, ...] = ()) -> Place:
        return Place(name[1:], subscripts)

    def guard(self, *parts: Any) -> Guard:
        return Guard(*_kept(parts))

    def instruction(self, opcode: Token, *parts: Any) -> Statement:
        name, operands = str(opcode), _kept(parts)
        if name.endswith("."):
            name += operands.pop(0)
        for n, x in enumerate(operands):
            if isinstance(x, Token):
                type = OPCODES[name].types[n] if name in OPCODES else "p"
                operands[n] = str(x) if x.type == "SETTINGS" else _immediate(x, type)
        return Statement(name, tuple(operands))

    def statement(self, *parts: Any) -> Statement:
        *guards, found = _kept(parts)
        predicate = guards.pop(0) if guards and isinstance(guards[0], Place) else None
        return Statement(found.opcode, found.operands, tuple(guards), predicate)

    def loop(self, keyword: Token, *parts: Any) -> Loop:
        index, extent, *body = _kept(parts)
        divisor = int(body.pop(0)) if body and isinstance(body[0], Token) else 1
        return Loop(keyword[4:], str(index), extent, tuple(body), divisor)

    def start(self, *parts: Any) -> Kernel:
        arrays = tuple(x for x in parts if isinstance(x, Array))
        shared = tuple(x for x in parts if isinstance(x, Place))
        return Kernel(parts[len(arrays) + len(shared) :], shared, arrays)


def _immediate(text: Token, type: str) -> float:
    if type in "fd":
        return math.nan if text == "NAN" else float(text)  # The one NaN equals itself in a tuple.
    if not re.fullmatch(r"[-+]?\d+", text) or abs(int(text)) >> {"p": 1, "i": 32, "l": 64}[type]:
        raise SassError(f"{text} is not a whole number that fits here", text.line)
    return int(text)


def parse_kernel(text: str) -> Kernel:
    """Reads a kernel from its text. Raises `SassError` with the line if it cannot."""
    text, depth = checked_text(text), 0
    reader = _parser().parse_interactive(text)
    try:
        for token in reader.iter_parse():
            depth += (token == "{") - (token == "}")
            if depth > MAX_DEPTH:
                raise SassError(f"loops nest deeper than the limit of {MAX_DEPTH}", token.line)
        tree = reader.feed_eof()
    except UnexpectedInput as error:
        ended = getattr(error, "token", None) == ""
        found = "" if ended else text[error.pos_in_stream or 0 :].split()[0][:40]
        opcodes = (*OPCODES, *LOADS, *STORES, BARRIER)
        line = text.count("\n") + 1 if ended else error.line
        raise SassError(syntax_error(_parser(), found, reader.accepts(), opcodes), line) from None
    try:
        return _Builder().transform(tree)
    except VisitError as error:
        raise error.orig_exc from None


class Prefix:
    """A place in the grammar. There is one for each stack of the parser, so answers are kept."""

    def __init__(self, reader: Any, known: dict[tuple[int, ...], "Prefix"]) -> None:
        self._reader, self._known = reader, known
        self._next: dict[str, Prefix | None] = {}

    def after(self, text: str) -> "Prefix | None":
        """None if the grammar does not allow these words next, which spaces separate."""
        if text not in self._next:
            self._next[text] = self._follow(text)
        return self._next[text]

    def _follow(self, text: str) -> "Prefix | None":
        reader = self._reader.copy(deepcopy_values=False)
        for word in text.split():
            accepted = (_parser().get_terminal(x) for x in reader.accepts() if x != "$END")
            fitting = [x for x in accepted if re.fullmatch(x.pattern.to_regexp(), word)]
            if not fitting:
                return None
            reader.feed_token(Token(max(fitting, key=lambda x: x.priority).name, word))
        stack = tuple(reader.parser_state.state_stack)
        return self._known.setdefault(stack, Prefix(reader, self._known))


@functools.cache
def empty_prefix() -> Prefix:
    return Prefix(_parser().parse_interactive(""), {})
