"""Which pairs of attention count, in forms that let kernels skip tiles, and which dropout keeps."""

from collections.abc import Sequence
from typing import NamedTuple

from ..buffers import View, placed_at
from ..builder import GraphBuilder
from ..expressions import TRUE, Expr, as_index, below, constant, masked, value_of, where
from ..indices import Index, Indices, Variable
from ..types import S32
from .random import philox

BAND = 64  # held lines, whose first and last speak for all of them in a coverage's stretches
_BITS = 32
_LEAST_PACKED, _LEAST_USES = 1 << 22, 4  # scores, and those for each element of their mask


class Coverage(NamedTuple):
    """The stretches are a first streamed line and the one after the last, for a held line."""

    allowed: Expr = TRUE
    bounds: tuple[Expr, ...] = ()  # if any, the stretch outside which no pair is allowed
    interior: tuple[Expr, ...] = ()  # if any, a stretch in which every pair is
    order: Index | None = None  # If any, the stretches count positions, and this gives their lines.
    end: Index | None = None  # If any, the lines from here on are no part of the interior.

    def within(self, exists: Expr, lines: Index, is_needed: Expr, is_whole: Expr) -> "Coverage":
        """With the pairs that exist, for so many streamed lines.

        A held line has no pair unless it `is_needed`, and all of them if it `is_whole`.
        """
        start, count = constant(0, S32), value_of(lines, S32)
        if self.order is not None:  # The last block of lines may come at any position.
            bounds = self.bounds[0], where(is_needed, self.bounds[1], 0)
            interior = self.interior[0], where(is_whole, self.interior[1], 0)
            return Coverage(self.allowed & exists, bounds, interior, self.order, lines)
        end, whole_end = where(is_needed, count, 0), where(is_whole, count, 0)
        first, last = self.bounds or (start, end)
        everything = (start, whole_end if self.allowed is TRUE else start)
        whole_first, whole_last = self.interior or everything
        interior = whole_first, whole_last.min(whole_end)
        return Coverage(self.allowed & exists, (first, last.min(end)), interior)


def causal(row: Index, key: Index, group: int, rows: int, holds_keys: bool) -> Coverage:
    """Each query has `group` rows."""
    ends = (key * group, rows) if holds_keys else (0, row // group + 1)
    stretch = tuple(value_of(end, S32) for end in ends)
    return Coverage(below(key * group, row + 1), stretch, stretch)


def pays_to_pack(scores: int, mask_elements: int) -> bool:
    return scores >= max(_LEAST_PACKED, _LEAST_USES * mask_elements)


def packed(graph: GraphBuilder, allowed: Expr, variables: Sequence[Variable]) -> Coverage:
    """The same condition as bits. A model's layers share their mask, and so they share these too.

    `variables` count the batch, the heads, the held lines and the streamed ones.
    """
    sample, head, held, streamed = (variable.index for variable in variables)
    *outer, lines = (x.size if x in allowed.variables else 1 for x in variables[:3])
    count = -(-variables[3].size // _BITS)
    one = constant(1, S32)

    def bit(i: Indices) -> Expr:
        line = i[2] * _BITS + i[4]
        own = placed_at(allowed, variables, (*i[:2], i[3], line))
        return where(masked(below(line, variables[3].size), own, False), one << value_of(i[4]), 0)

    words = graph.shared(graph.reduce("add", (*outer, count, lines, _BITS), [4], bit))

    def edge(op: str, ignored: int, past: int, neutral: int) -> Expr:
        """Of the words that are not `ignored`."""

        def place(i: Indices) -> Expr:
            line = i[2] * BAND + i[4]
            word = masked(below(line, lines), words[(*i[:2], i[3], line, 0)], ignored)
            return where(word.ne(ignored), value_of((i[3] + past) * _BITS), neutral)

        space = *outer, -(-lines // BAND), count, min(lines, BAND)
        edges = graph.shared(graph.reduce(op, space, [3, 4], place))
        return edges[sample, head, held // BAND, 0, 0]

    # One shift is the same for all of a thread's scores, and the other is a constant for each.
    word = words[sample, head, streamed // _BITS, held, 0] >> value_of(streamed // 2 % 4 * 2)
    is_set = (word & one << value_of(streamed // 8 % 4 * 8 + streamed % 2)).ne(0)
    bounds = edge("min", 0, 0, count * _BITS), edge("max", 0, 1, 0)
    return Coverage(is_set, bounds, (constant(0, S32), edge("min", -1, 0, count * _BITS)))


class BlockLists(NamedTuple):
    """For each block of held lines, the blocks of streamed ones that count, as in a `BlockMask`."""

    granule: tuple[int, int]  # the held and the streamed lines of a block
    partial_counts: View  # [sample, head, held block]
    partial_blocks: View  # [sample, head, held block, position]
    full_counts: View | None  # of the blocks in which every pair is allowed
    full_blocks: View | None

    def coverage(self, allowed: Expr, variables: Sequence[Variable]) -> Coverage:
        """The partial blocks come first."""
        sample, head, held, streamed = (variable.index for variable in variables)
        height, width = self.granule
        at = sample, head, held // height
        position = value_of(streamed // width, S32)

        def listed(blocks: View, number: Expr) -> Expr:
            size = blocks.shape[3]
            return blocks[(*at, as_index(number.max(0).min(size - 1), size))].to(S32)

        partial = count = self.partial_counts[at].to(S32)
        block = listed(self.partial_blocks, position)
        if self.full_counts and self.full_blocks:
            count = partial + self.full_counts[at].to(S32)
            block = where(position < partial, block, listed(self.full_blocks, position - partial))
        blocks = -(-variables[3].size // width)
        order = as_index(block.max(0).min(blocks - 1), blocks) * width + streamed % width
        bounds = constant(0, S32), count * width
        return Coverage(allowed & (count > 0), bounds, (partial * width, count * width), order)


def dropout_threshold(rate: float) -> int:
    """A pair is kept if its 16 random bits, read as a signed number, are at least this."""
    return min(round(rate * 0x10000), 0xFFFF) - 0x8000


def kept_by_dropout(seed: Expr, rate: float, pair: Indices) -> Expr:
    """The pair is a sample, a head, a row and a key.

    One draw serves two rows and two keys that lie eight apart. The tensor cores leave those four
    scores with one thread, whether the rows or the keys go down the tile.
    """
    sample, head, row, key = pair
    high = value_of(head, S32) + (seed >> 32).to(S32)
    start, own_key = philox(value_of(sample, S32), high, seed.to(S32))
    down, across = (value_of(line // 16 * 8 + line % 8, S32) for line in (row, key))
    word = where(value_of(row // 8 % 2).eq(0), *philox(across, down + start, own_key))
    return word << value_of(key // 8 % 2 * 16) >= dropout_threshold(rate) << 16
