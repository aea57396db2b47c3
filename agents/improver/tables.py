"""Finds a word whose four bytes are one table of four nibbles, and looks them up together."""

from collections.abc import Iterator

import numpy as np

from ...envs.elementwise.scorer import Scorer
from ..common.drafts import Author, Constant, Draft, line
from .graphs import spliced
from .samples import Values

_ENTRIES = 16
_NEEDED = ("SHR.U32", "LOP.AND", "LOP3.LUT", "PRMT")


def _table(word: np.ndarray, bytes_: np.ndarray, first: int, step: int) -> list[int] | None:
    """Its four words, if byte k is its entry for nibble `first + k * step`."""
    indices = np.stack([word >> 4 * (first + at * step) & _ENTRIES - 1 for at in range(4)], 1)
    table = np.zeros(_ENTRIES, np.uint8)
    table[indices] = bytes_
    return table.view(np.uint32).tolist() if (table[indices] == bytes_).all() else None


def _lookup(scorer: Scorer, table: list[int], first: int, step: int) -> Draft:
    lines: list[list[int]] = []

    def add(name: str, *operands: int) -> int:
        lines.append(line(scorer.opcode(name), Author.SOLVER, *operands))
        return len(lines)

    nibbles = add("SHR.U32", 0, Constant(4 * first)) if first else 0
    if step == 2:
        shifted = add("SHR.U32", nibbles, Constant(4))
        pairs = add("LOP3.LUT", nibbles, shifted, Constant(0x0F0F0F0F), Constant(0xE4))
        nibbles = add("PRMT", pairs, Constant(0x20), Constant(0))
    low_bits = add("LOP.AND", nibbles, Constant(0x7777))
    low, high = (
        add("PRMT", Constant(table[at]), low_bits, Constant(table[at + 1])) for at in (0, 2)
    )
    top_bits = add("SHR.U32", nibbles, Constant(1))
    choice = add("LOP3.LUT", top_bits, Constant(0x4444), Constant(0x3210), Constant(0xEA))
    result = add("PRMT", low, choice, high)
    return Draft.of(1, lines, [result])


def lookups(scorer: Scorer, values: Values, row: int) -> Iterator[Draft]:
    bytes_ = values[row].copy().view(np.uint8).reshape(-1, 4)
    if min(map(scorer.opcode, _NEEDED)) < 0 or len(np.unique(bytes_)) > _ENTRIES:
        return
    for source in range(values.draft.inputs):
        for first, step in ((0, 1), (4, 1), (0, 2), (1, 2)):
            if table := _table(values[source], bytes_, first, step):
                yield spliced(
                    scorer, values.draft, row, [source], _lookup(scorer, table, first, step)
                )
