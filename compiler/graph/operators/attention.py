"""Attention that never stores its scores (Dao and others, 2022).

A block holds some lines and streams the others past them. For each pair of lines it computes
scores, turns those into weights, and sums the streamed lines by them. Its gradients are nodes of
the same kind.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import functions as f
from ..buffers import Buffer, Shape, View
from ..builder import Body, GraphBuilder
from ..expressions import TRUE, Expr, below, constant, where
from ..indices import ZERO, Index, Indices, dense_strides, linearize
from ..nodes import Attention
from ..padding import Digit
from ..problems import PRECISIONS, AttentionProblem, coordinate
from ..types import BOOL, Type
from .masks import BAND, BlockLists, Coverage, causal, kept_by_dropout, packed, pays_to_pack

Layout = tuple[Type, Shape, Shape]  # with the strides
Slope = tuple[Indices, Expr]  # an element of an array, and what a pair adds to its gradient


def factors(scale: float, modifies: bool) -> tuple[float, float]:
    """If it can wait, the scale joins the factor that the exponential needs anyway."""
    return (1, scale) if scale > 0 and not modifies else (scale, 1)


class ScoreFunction(NamedTuple):
    """It takes a scaled score and its pair: a sample, a head of queries, a query and a key."""

    logit: Callable[[Expr, Indices], Expr]
    # From the logit's gradient too, that of the score and those of the arrays that are learned.
    slopes: Callable[[Expr, Indices, Expr], tuple[Expr, Sequence[Slope]]]


def _adding(bias: View) -> ScoreFunction:
    return ScoreFunction(
        logit=lambda score, pair: score + bias[pair].to(score.type),
        slopes=lambda _, pair, slope: (slope, [(bias[pair].arguments[1], slope)]),
    )


class Heads(NamedTuple):
    """Each operand is [sample, head, line, coordinate]. Several heads of queries may share keys.

    The queries of such heads count as rows of one head, if it `is_grouped`.
    A row that is wholly masked gives zeros.
    """

    queries: View
    keys: View
    values: View
    mask: View | None  # is added, or says which pairs count
    is_causal: bool
    scale: float
    precision: str
    query_lines: Digit | None = None  # how many exist, if that varies
    key_lines: Digit | None = None
    dropout: tuple[Expr, float] | None = None  # the seed and the rate
    score_function: ScoreFunction | None = None
    mask_function: Body | None = None  # of a pair
    blocks: BlockLists | None = None  # of keys, for each block of queries
    blocks_by_keys: BlockLists | None = None
    is_grouped: bool = True

    @property
    def group(self) -> int:
        """The heads of queries that a node's head has."""
        return self.queries.shape[1] // self.keys.shape[1] if self.is_grouped else 1

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The batch, heads, rows and keys of a node."""
        batch, heads, queries, _ = self.queries.shape
        return batch, heads // self.group, queries * self.group, self.keys.shape[2]

    def query(self, sample: Index, head: Index, row: Index) -> Indices:
        return sample, head * self.group + row % self.group, row // self.group

    def key(self, sample: Index, head: Index, key: Index) -> Indices:
        return sample, head // (self.sizes[1] // self.keys.shape[1]), key

    @property
    def function(self) -> ScoreFunction | None:
        is_added = self.mask and self.mask.type is not BOOL
        return _adding(self.mask) if self.mask and is_added else self.score_function

    @property
    def factors(self) -> tuple[float, float]:
        """Of a score, and of the logit's distance from the largest."""
        return factors(self.scale, bool(self.function))

    def logit(self, score: Expr, pair: Indices) -> Expr:
        score *= self.factors[0]
        return self.function.logit(score, pair) if self.function else score

    def dropped(self, x: Expr, point: Indices) -> Expr:
        """Zero if dropout takes a node's pair. What is left is still to be multiplied by `gain`."""
        return where(kept_by_dropout(*self.dropout, point), x, 0) if self.dropout else x

    @property
    def gain(self) -> float:
        rate = self.dropout[1] if self.dropout else 0
        return 1 / (1 - rate) if rate < 1 else 0

    def allows(self, pair: Indices) -> Expr:
        if self.is_causal:
            return below(pair[3], pair[2] + 1)
        if self.mask and self.mask.type is BOOL:
            return self.mask[pair]
        return self.mask_function(pair) if self.mask_function else TRUE

    def covering(
        self, graph: GraphBuilder, problem: AttentionProblem, holds_keys: bool
    ) -> dict[str, Any]:
        """A node's problem, and its fields that say which pairs count."""
        exists = is_held = is_needed = TRUE
        streamed = None
        if self.query_lines and self.key_lines:
            rows = Digit(self.sizes[2], self.query_lines.extent * self.group)
            held, streamed = (self.key_lines, rows) if holds_keys else (rows, self.key_lines)
            held_line, streamed_line = (variable.index for variable in problem.variables[2:4])
            # No sum goes over the held queries, so those need no mask.
            is_held = held.holds(held_line) if holds_keys else TRUE
            exists = is_held & streamed.holds(streamed_line)
            is_needed = held.holds(held_line // BAND * BAND)
        coverage = self._by_mask(graph, problem, holds_keys, exists)
        # Only a mask makes blocks differ in length. Padding shortens them all alike.
        skips = {"skips_first" if holds_keys else "skips_last": bool(coverage.bounds)}
        if streamed and (exists is not TRUE or is_needed is not TRUE):
            coverage = coverage.within(exists, streamed.extent, is_needed, is_held)
        return {"problem": problem._replace(**skips), **coverage._asdict()}

    def _by_mask(
        self, graph: GraphBuilder, problem: AttentionProblem, holds_keys: bool, exists: Expr
    ) -> Coverage:
        sample, head, row, key = point_of(problem, holds_keys)
        if self.is_causal:
            return causal(row, key, self.group, self.sizes[2], holds_keys)
        allowed = self.allows((*self.query(sample, head, row), key))
        if lists := self.blocks_by_keys if holds_keys else self.blocks:
            return lists.coverage(allowed, problem.variables[:4])
        if not self.mask or allowed is TRUE or problem.splits > 1:
            return Coverage(allowed)
        if not pays_to_pack(math.prod(self.sizes), self.mask.buffer.storage_size):
            return Coverage(allowed)
        return packed(graph, allowed & exists, problem.variables[:4])

    def attended(self, graph: GraphBuilder, strides: Shape) -> tuple[View | Body, ...]:
        """The result, and for each query the largest logit and the softmax's denominator."""
        if 16 % self.group and self.queries.shape[2] > BAND // 2 and not self.dropout:
            # A warp's 16 rows would end within a query, and TMA could not move those.
            return self._replace(is_grouped=False).attended(graph, strides)
        sizes = *self.sizes, self.keys.shape[3:], self.values.shape[3:], self.precision
        problem = AttentionProblem(*sizes, scales=(self.gain,), exponent=self.factors[1])
        if self.blocks:
            problem = problem._replace(granule=self.blocks.granule)
        elif not self.is_causal:
            problem = with_splits(problem)
        covering = self.covering(graph, problem, holds_keys=False)
        point = sample, head, row, key = point_of(problem, holds_keys=False)
        query, own_key = self.query(sample, head, row), self.key(sample, head, key)
        shape = self.queries.shape[:3]
        layouts = [(self.values.type, (*shape, *problem.widths), strides)]
        layouts += [(problem.type, (*shape, 1), dense_strides((*shape, 1)))] * 2
        node = graph.add(
            Attention,
            pairs=((line_of(self.queries, query), line_of(self.keys, own_key)),),
            weights=(self.logit(problem.score(0), (*query, key)),),
            after_softmax=self.dropped(problem.share, point),
            summed=(line_of(self.values, own_key),),
            **covering,
            **results_of(graph, problem, layouts, query),
        )
        return whole_results(graph, node)


def point_of(problem: AttentionProblem, holds_keys: bool) -> Indices:
    """A node's sample, head, row and key."""
    sample, head, held, streamed, _ = (variable.index for variable in problem.variables)
    return (sample, head, streamed, held) if holds_keys else (sample, head, held, streamed)


def line_of(x: View, at: Indices) -> Expr:
    return x[(*at, coordinate(x.shape[3]).index)]


def inverse_or_zero(total: Expr) -> Expr:
    return where(total.eq(0), total, 1 / total)


def with_splits(problem: AttentionProblem, is_uneven: bool = False) -> AttentionProblem:
    """If its blocks would be too few to fill a card, the streamed lines are split among more."""
    # Without a softmax a block is larger, and its partial sums cost more.
    block_lines, wanted, shortest = (64, 256, 128) if problem.exponent else (128, 132, 512)
    blocks = problem.batch * problem.heads * -(-problem.q_len // block_lines)
    splits = min((2 if is_uneven else 1) * wanted // blocks, problem.kv_len // shortest)
    if splits <= 1 and not (problem.exponent or is_uneven) and max(problem.widths) <= 128:

        def lines_in_turn(count: int) -> float:
            """Splitting can also fill the last wave. Partial sums cost as much as some lines do."""
            each = problem.kv_len / count + (shortest if count > 1 else 0)
            return -(-blocks * count // wanted) * each * (1.1 if count > 1 else 1)

        splits = min(range(1, 5), key=lines_in_turn)
    return problem._replace(splits=max(splits, 1))


def results_of(
    graph: GraphBuilder, problem: AttentionProblem, layouts: Sequence[Layout], at: Indices
) -> dict[str, Any]:
    """A node's buffers, and the places in them of one held line. Each split has its own part."""
    if problem.splits > 1:
        shapes = [(problem.splits, *shape) for _, shape, _ in layouts]
        layouts = [(problem.type, shape, dense_strides(shape)) for shape in shapes]
        at = problem.variables[4].index, *at
    places = (linearize((*at, coordinate(shape[-1]).index), steps) for _, shape, steps in layouts)
    return {"results": tuple(graph.buffer(*layout) for layout in layouts), "places": tuple(places)}


def whole_results(graph: GraphBuilder, node: Attention) -> tuple[View | Body, ...]:
    """With the splits combined, in a fixed order."""
    views = tuple(buffer.view for buffer in node.results)
    if node.problem.splits == 1:
        return views
    if node.problem.exponent:
        bodies = _combined(graph, node.problem, *views)
    else:
        bodies = [graph.reduce("add", x.shape, [0], x.__getitem__).__getitem__ for x in views]
    return tuple(lambda i, body=body: body((ZERO, *i)) for body in bodies)


def _combined(
    graph: GraphBuilder, problem: AttentionProblem, results: View, largests: View, totals: View
) -> list[Body]:
    """Each element finds its row's sums, so it is one kernel."""
    largest = graph.reduce("max", results.shape, [0], largests.__getitem__)

    def share(i: Indices) -> Expr:
        return totals[i] * f.exp((largests[i] - largest[i]) * problem.exponent)

    total = graph.reduce("add", results.shape, [0], share)
    result = graph.reduce("add", results.shape, [0], lambda i: results[i] * share(i))
    return [lambda i: result[i] * inverse_or_zero(total[i]), largest.__getitem__, total.__getitem__]


def row_sums(
    graph: GraphBuilder, problem: AttentionProblem, term: Expr, **fields: Any
) -> tuple[Attention, Body]:
    """Sums a function of two 16-bit scores over each held line's pairs, nearly as float32 would.

    The tensor cores round a weight to 16 bits, so a second weight takes what that leaves.
    The result takes a sample, a head and a line.
    """
    type, width = PRECISIONS[problem.precision], 8
    problem = problem._replace(widths=(width, width), scales=(1, 1), sums_others=True)
    shape = problem.batch, problem.heads, problem.q_len, width
    layouts = [(problem.type, shape, dense_strides(shape))] * 2
    node = graph.add(
        Attention,
        problem=problem,
        weights=(term, term - term.to(type)),
        summed=(constant(1, type),) * 2,
        **results_of(graph, problem, layouts, point_of(problem, holds_keys=False)[:3]),
        **fields,
    )
    rounded, rest = (buffer.view for buffer in node.results)
    return node, lambda i: rounded[(*i[:3], 0)] + rest[(*i[:3], 0)]


def zeros_to_add_to(graph: GraphBuilder, type: Type, shape: Shape) -> Buffer:
    zeros = graph.map(shape, lambda _: constant(0, type))
    return graph.buffer(type, shape, base=zeros.buffer)
