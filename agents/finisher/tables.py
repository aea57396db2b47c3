"""Finds results that are a small table of the input's bits, which PRMT can look up."""

import itertools

import numpy as np

from ...envs.elementwise.scorer import Scorer
from ..common.drafts import Author, Constant, Draft, line

_ENTRIES = 8  # bytes that PRMT chooses among


def _table(index: np.ndarray, byte: np.ndarray) -> np.ndarray | None:
    """The bits of a byte that the index decides, unless all are constants or copies."""
    ones, zeros = np.zeros((2, _ENTRIES), np.uint8)
    np.bitwise_or.at(ones, index, byte)
    np.bitwise_or.at(zeros, index, ~byte)
    table = ones & ~np.bitwise_or.reduce(ones & zeros)
    columns = np.packbits(np.unpackbits(table[None], axis=0), axis=1).ravel().tolist()
    return table if {min(x, 255 - x) for x in columns} - {0, 0x0F, 0x33, 0x55} else None


def table_opening(scorer: Scorer, output: int) -> Draft | None:
    """Looks up each table that the output has, for four neighbouring nibbles at once."""
    empty, lines = Draft.empty(scorer), []
    targets = scorer.held_out.targets[output].copy().view(np.uint8).reshape(-1, 4)

    def add(name: str, *operands: int) -> int:
        lines.append(line(scorer.opcode(name), Author.SOLVER, *operands))
        return empty.inputs + len(lines) - 1

    if min(map(scorer.opcode, ("SHR.U32", "LOP.AND", "PRMT"))) < 0:
        return None
    found = set()
    for (row, words), shift in itertools.product(
        enumerate(scorer.held_out.inputs), range(0, 32, 4)
    ):
        for byte in targets.T:
            if (table := _table(words >> shift & _ENTRIES - 1, byte)) is not None:
                found.add((row, shift // 16 * 16, *table.view(np.uint32).tolist()))
    for row, shift, low, high in sorted(found)[:4]:
        nibbles = add("SHR.U32", row, Constant(shift)) if shift else row
        add("PRMT", Constant(low), add("LOP.AND", nibbles, Constant(0x7777)), Constant(high))
    return Draft.of(empty.inputs, lines, empty.results) if lines else None
