"""A mask of attention as bits, and the stretch of lines outside which it allows nothing.

A model's layers share their mask, and so they share these too.
"""

from collections.abc import Sequence

from ..builder import GraphBuilder
from ..expressions import Expr, below, constant, masked, value_of, where
from ..indices import Indices, Variable
from ..terms import substitution
from ..types import S32

BAND = 64  # held lines that have one stretch
_BITS = 32


def packed(
    graph: GraphBuilder, allowed: Expr, variables: Sequence[Variable]
) -> tuple[Expr, Expr, Expr]:
    """The same condition, the first streamed line that it allows, and the one after the last.

    `variables` count the batch, the heads, the held lines and the streamed ones.
    """
    sample, head, held, streamed = (variable.index for variable in variables)
    *outer, lines = (x.size if x in allowed.variables else 1 for x in variables[:3])
    count = -(-variables[3].size // _BITS)
    one = constant(1, S32)

    def bit(i: Indices) -> Expr:
        line = i[2] * _BITS + i[4]
        own = substitution(dict(zip(variables, (*i[:2], i[3], line), strict=True)))(allowed)
        return where(masked(below(line, variables[3].size), own, False), one << value_of(i[4]), 0)

    words = graph.shared(graph.reduce("add", (*outer, count, lines, _BITS), [4], bit))

    def edge(op: str, past: int, neutral: int) -> Expr:
        def place(i: Indices) -> Expr:
            line = i[2] * BAND + i[4]
            word = masked(below(line, lines), words[(*i[:2], i[3], line, 0)])
            return where(word.ne(0), value_of((i[3] + past) * _BITS), neutral)

        space = *outer, -(-lines // BAND), count, min(lines, BAND)
        return graph.shared(graph.reduce(op, space, [3, 4], place))[
            sample, head, held // BAND, 0, 0
        ]

    # One shift is the same for all of a thread's scores, and the other is a constant for each.
    word = words[sample, head, streamed // _BITS, held, 0] >> value_of(streamed // 2 % 4 * 2)
    is_set = (word & one << value_of(streamed // 8 % 4 * 8 + streamed % 2)).ne(0)
    return is_set, edge("min", 0, count * _BITS), edge("max", 1, 0)
