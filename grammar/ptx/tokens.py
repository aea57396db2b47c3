"""Splits PTX into tokens, and walks along them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

from .syntax import PtxError

MAX_PTX_CHARACTERS = 16 << 20
MAX_STATEMENTS, MAX_TOKENS = 250_000, 5_000_000  # A run of blanks counts as a token.
MAX_NESTING = 64

_TOKEN = re.compile(
    r"""(?P<blank>\s+|//[^\n]*|/\*.*?\*/)
    |(?P<number>0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}|0[xX][0-9a-fA-F]+U?|0[bB][01]+U?
        |\d+\.\d*(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.\d+(?:[eE][-+]?\d+)?(?!\w)|\d+U?)
    |(?P<directive>\.\w+(?:::\w+)*)
    |(?P<name>[A-Za-z_$][\w$]*|%[\w$]+)
    |(?P<string>"[^"\n]*")
    |(?P<mark><<|>>|<=|>=|==|!=|&&|\|\||/(?!\*)|[-+*%&|^~!<>=?:;,@(){}\[\]])
    |(?P<stray>.)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)


class Token(NamedTuple):
    kind: str
    text: str
    line: int


def _scan(text: str) -> Iterator[Token]:
    line = 1
    for match in _TOKEN.finditer(text):
        kind, found = match.lastgroup or "", match.group()
        if kind == "blank":
            line += found.count("\n")
        elif kind == "stray":
            cause = "a comment is not closed" if found == "/" else f"unexpected character {found!r}"
            raise PtxError(cause, line)
        else:
            yield Token(kind, found, line)
    while True:
        yield Token("end", "", line)


class Tokens:
    def __init__(self, text: str) -> None:
        if len(text) > MAX_PTX_CHARACTERS:
            raise PtxError(f"the PTX is longer than the limit of {MAX_PTX_CHARACTERS:,} characters")
        if text.count(";") > MAX_STATEMENTS:
            raise PtxError(f"the PTX has more than the limit of {MAX_STATEMENTS:,} statements")
        # Counting is much quicker than parsing, so a refusal does not wait for that.
        if text[MAX_TOKENS:] and next(islice(_TOKEN.finditer(text), MAX_TOKENS, None), None):
            raise PtxError(f"the PTX has more than the limit of {MAX_TOKENS:,} tokens")
        self._rest = _scan(text)
        self._depth = 0
        self.next = next(self._rest)

    def take(self) -> Token:
        token, self.next = self.next, next(self._rest)
        return token

    def accept(self, text: str) -> bool:
        found = self.next.text == text
        if found:
            self.take()
        return found

    def expect(self, text: str) -> None:
        if not self.accept(text):
            raise self.unexpected(repr(text))

    def expect_kind(self, kind: str) -> str:
        if self.next.kind != kind:
            raise self.unexpected(f"a {kind}")
        return self.take().text

    def unexpected(self, wanted: str) -> PtxError:
        found = repr(self.next.text[:40]) if self.next.text else "the end of the text"
        return PtxError(f"expected {wanted}, found {found}", self.next.line)

    def skip_braces(self) -> None:
        self.expect("{")
        depth = 1
        while depth:
            if self.next.kind == "end":
                raise self.unexpected("'}'")
            depth += {"{": 1, "}": -1}.get(self.take().text, 0)

    @contextmanager
    def nested(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise PtxError(f"nested deeper than the limit of {MAX_NESTING}", self.next.line)
        yield
        self._depth -= 1
