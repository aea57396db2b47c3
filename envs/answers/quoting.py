"""Puts the lines that a fault names beside it."""

import re
from collections.abc import Mapping

_LINE = re.compile(r"\bline (\d+)")
_MOST_CHARACTERS = 120


def quote(text: str, number: int) -> str:
    lines = text.split("\n")
    return f"`{lines[number - 1].strip()[:_MOST_CHARACTERS] if 0 < number <= len(lines) else ''}`"


def _with_lines(fault: str, text: str, what: str) -> str:
    numbers = dict.fromkeys(map(int, _LINE.findall(fault)))
    return "; ".join([fault, *(f"line {x}{what} is {quote(text, x)}" for x in numbers if x)])


def with_ptx_lines(fault: str, ptx: str) -> str:
    """The PTX may be our own lowering, which the user has not seen."""
    return _with_lines(fault, ptx, " of the PTX")


def with_source_lines(fault: str, source: str, origins: Mapping[int, int]) -> str:
    """`origins` has the line of the source that each line of the PTX came from."""
    moved = _LINE.sub(lambda x: f"line {origins.get(int(x[1]), 0)}", fault)
    return _with_lines(moved, source, "")
