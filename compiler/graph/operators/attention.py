"""Attention and its gradients, which never store the scores (Dao and others, 2022).

All three are one kind of node. A block holds some lines and streams the others past them. For each
pair of lines it computes scores, turns those into weights, and sums the streamed lines by them.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import functions as f
from ..expressions import TRUE, Expr, apply, below, constant, fma, value_of, where
from ..indices import ZERO, Index, Indices, Variable, dense_strides, linearize
from ..nodes import ATTENTION, PART, Body, Graph, Shape, View
from ..types import BOOL, S32, Type
from .masks import packed
from .matmul import PRECISIONS

_FEWEST_BLOCKS, _BLOCK_ROWS, _SHORTEST_PART = 256, 64, 128
_LEAST_PACKED, _LEAST_USES = 1 << 22, 4  # scores, and those for each element of their mask


class Attention(NamedTuple):
    """A node's body has the pairs that give scores, the weights, the summed operands and places.

    It may also have a stretch of the streamed lines, outside which a held line gives no weight.
    With an `exponent`, the one weight is a logit. The node then gives the sum by the softmax of
    `exponent` times that, the largest logit, and the softmax's denominator.
    """

    batch: int
    heads: int
    held: int
    streamed: int
    depths: tuple[int, ...]  # of each score's pair
    widths: tuple[int, ...]  # of each summed operand
    precision: str
    scales: tuple[float, ...] = (1,)  # of the sums
    exponent: float = 0
    parts: int = 1  # into which the streamed lines are cut, each with results of its own
    skips_first: bool = False  # whether later blocks are likely to start later,
    skips_last: bool = False  # or earlier ones to end earlier

    @property
    def variables(self) -> tuple[Variable, ...]:
        names, sizes = ("image", "head", "held", "streamed", "part"), (*self[:4], self.parts)
        return tuple(map(Variable, names, sizes))

    @property
    def type(self) -> Type:
        """Of the sums."""
        return PRECISIONS[self.precision].compute_type

    @property
    def multiplications(self) -> int:
        return math.prod(self[:4]) * (sum(self.depths) + sum(self.widths))

    def score(self, number: int) -> Expr:
        return Expr("score", self.type, number)

    def exp(self, x: Expr, factor: float = 1) -> Expr:
        if PRECISIONS[self.precision].bits > 16:
            return f.exp(x * factor)
        return apply("quickexp2", x * (factor / math.log(2)))


def coordinate(size: int) -> Variable:
    """Along a line of an operand."""
    return Variable("k", size)


def lowest(type: Type) -> Expr:
    """A softmax starts from it, so that a stretch of -inf adds 0 and not NaN."""
    return constant(float(np.finfo(f"f{type.size}").min), type)


def factors(scale: float, adds_mask: bool) -> tuple[float, float]:
    """If it can wait, the scale joins the factor that the exponential needs anyway."""
    return (1, scale) if scale > 0 and not adds_mask else (scale, 1)


class Heads(NamedTuple):
    """Each operand is [image, head, line, coordinate]. Several heads of queries may share keys.

    The queries of such heads count as rows of one head. A row that is wholly masked gives zeros.
    """

    queries: View
    keys: View
    values: View
    mask: View | None  # is added, or says which pairs count
    is_causal: bool
    scale: float
    precision: str

    @property
    def _group(self) -> int:
        return self.queries.shape[1] // self.keys.shape[1]

    @property
    def _sizes(self) -> tuple[int, int, int, int]:
        batch, heads, keys, _ = self.keys.shape
        return batch, heads, self.queries.shape[2] * self._group, keys

    def _query(self, sample: Index, head: Index, row: Index) -> Indices:
        return sample, head * self._group + row % self._group, row // self._group

    @property
    def _adds(self) -> bool:
        return self.mask is not None and self.mask.type is not BOOL

    @property
    def _factors(self) -> tuple[float, float]:
        """Of a score, and of the logit's distance from the largest."""
        return factors(self.scale, self._adds)

    def _allowed(self, graph: Graph, problem: Attention, holds_keys: bool) -> tuple[Expr, ...]:
        """Whether a pair counts, and then the stretch if there is one."""
        sample, head, held, streamed, _ = (x.index for x in problem.variables)
        row, key = (streamed, held) if holds_keys else (held, streamed)
        if self.is_causal:
            ends = (
                (key * self._group, problem.streamed) if holds_keys else (0, row // self._group + 1)
            )
            return below(key * self._group, row + 1), *(value_of(x, S32) for x in ends)
        if self.mask is None or self._adds:
            return (TRUE,)
        scores, given = math.prod(self._sizes), self.mask[(*self._query(sample, head, row), key)]
        if problem.parts > 1 or scores < max(
            _LEAST_PACKED, _LEAST_USES * self.mask.node.storage_size
        ):
            return (given,)
        return packed(graph, given, problem.variables[:4])

    def _logit(self, score: Expr, query: Indices, key: Index) -> Expr:
        score *= self._factors[0]
        return (
            score + self.mask[(*query, key)].to(score.type) if self.mask and self._adds else score
        )

    def attended(self, graph: Graph, strides: Shape) -> tuple[View | Body, ...]:
        """The result, and for each query the largest logit and the softmax's denominator."""
        batch, heads, rows, keys = self._sizes
        wanted = _FEWEST_BLOCKS // (batch * heads * -(-rows // _BLOCK_ROWS))
        parts = 1 if self.is_causal else max(1, min(wanted, keys // _SHORTEST_PART))
        sizes = *self._sizes, self.keys.shape[3:], self.values.shape[3:], self.precision
        problem = Attention(*sizes, exponent=self._factors[1], parts=parts)
        allowed, *stretch = self._allowed(graph, problem, holds_keys=False)
        sample, head, row, key, part = (x.index for x in problem.variables)
        query, line = self._query(sample, head, row), (sample, head, key)
        logit = self._logit(problem.score(0), query, key)
        shape = self.queries.shape[:3]
        layouts = [(self.values.type, (*shape, *problem.widths), strides)]
        layouts += [(problem.type, (*shape, 1), dense_strides((*shape, 1)))] * 2
        if parts > 1:
            shapes = [(parts, *x) for _, x, _ in layouts]
            layouts, at = [(problem.type, x, dense_strides(x)) for x in shapes], (part, *query)
        else:
            at = query
        operands = [(_line(self.queries, query), _line(self.keys, line))]
        terms = operands, [where(allowed, logit, -math.inf)], [_line(self.values, line)], stretch
        found = _node(graph, problem._replace(skips_last=bool(stretch)), terms, layouts, at)
        return _joined(graph, problem, *found) if parts > 1 else found

    def gradients(
        self, graph: Graph, gradient: View, results: Sequence[View], strides: Sequence[Shape]
    ) -> tuple[View, ...]:
        """Of the queries, the keys and the values. `results` are those of `attended`."""
        batch, heads, rows, keys = self._sizes
        depths = self.keys.shape[3], self.values.shape[3]
        inputs, (result, largest, total) = (self.queries, self.keys, self.values), results
        layouts = [(x.type, x.shape, y) for x, y in zip(inputs, strides, strict=True)]
        by_queries = Attention(*self._sizes, depths, depths[:1], self.precision, (self.scale,))
        by_keys = Attention(batch, heads, keys, rows, depths, depths, self.precision)

        # Each row's numbers are stored in the order in which the kernels go through the rows.
        def of_row(x: View, i: Indices) -> Expr:
            return x[(*self._query(*i[:3]), i[3])]

        space = batch, heads, rows, depths[1]
        mean = graph.reduce("add", space, [3], lambda i: of_row(gradient, i) * of_row(result, i))

        def offset(i: Indices) -> Expr:
            found = fma(of_row(largest, i), -self._factors[1] * f.LOG2_E, -f.log2(of_row(total, i)))
            return where(of_row(total, i).eq(0), 0, found)

        # An added mask can make the largest logit so large that a logarithm is lost beside it.
        is_exact = PRECISIONS[self.precision].bits > 16 or self._adds
        bodies = [partial(of_row, largest), lambda i: inverse_or_zero(of_row(total, i))]
        kept = [graph.map(mean.shape, x) for x in (bodies if is_exact else [offset])]

        def node(problem: Attention, holds_keys: bool) -> tuple[View, ...]:
            sample, head, held, streamed, _ = (x.index for x in problem.variables)
            row, key = (streamed, held) if holds_keys else (held, streamed)
            query, own = self._query(sample, head, row), [x[sample, head, row, 0] for x in kept]
            allowed, *stretch = self._allowed(graph, problem, holds_keys)
            if is_exact:
                logit = where(allowed, self._logit(problem.score(0), query, key), -math.inf)
                share = problem.exp(logit - own[0], self._factors[1]) * own[1]
            else:
                power = fma(problem.score(0), self.scale * f.LOG2_E, own[0])
                share = apply("quickexp2", where(allowed, power, -math.inf))
            weights = [
                share * (problem.score(1) - mean[sample, head, row, 0].to(problem.type)),
                share,
            ]
            lines = [[_line(x, query) for x in (self.queries, gradient)]]
            lines += [[_line(x, (sample, head, key)) for x in (self.keys, self.values)]]
            first, others = lines[::-1] if holds_keys else lines
            count = len(problem.widths)
            terms = [*zip(first, others, strict=True)], weights[:count], others[:count], stretch
            problem = problem._replace(skips_first=holds_keys and bool(stretch))
            problem = problem._replace(skips_last=not holds_keys and bool(stretch))
            at = (layouts[1:], (sample, head, key)) if holds_keys else (layouts[:1], query)
            return _node(graph, problem, terms, *at, kept)

        return node(by_queries, False) + node(by_keys._replace(scales=(self.scale, 1)), True)


def _line(x: View, at: Indices) -> Expr:
    return x[(*at, coordinate(x.shape[3]).index)]


def inverse_or_zero(total: Expr) -> Expr:
    return where(total.eq(0), total, 1 / total)


def _node(
    graph: Graph,
    problem: Attention,
    terms: Sequence[Sequence[Any]],
    layouts: Sequence[tuple[Type, Shape, Shape]],
    at: Indices,
    stored: Sequence[View] = (),
) -> tuple[View, ...]:
    places = [linearize((*at, coordinate(shape[-1]).index), steps) for _, shape, steps in layouts]
    body = Expr("operands", problem.type, *map(tuple, (*terms, places)))
    node = graph.add(ATTENTION, problem.type, body=body, detail=problem, views=tuple(stored))
    return tuple(graph.add(PART, x, shape=y, strides=z, base=node).view for x, y, z in layouts)


def _joined(
    graph: Graph, problem: Attention, results: View, largests: View, totals: View
) -> tuple[Body, ...]:
    """Of the parts, in a fixed order. Each element finds its row's sums, so one kernel does all."""
    largest = graph.reduce("max", results.shape, [0], largests.__getitem__)

    def share(i: Indices) -> Expr:
        return totals[i] * f.exp((largests[i] - largest[i]) * problem.exponent)

    total = graph.reduce("add", results.shape, [0], share)
    result = graph.reduce("add", results.shape, [0], lambda i: results[i] * share(i))
    bodies: list[Callable[[Indices], Expr]] = [
        lambda i: result[i] * inverse_or_zero(total[i]),
        largest.__getitem__,
        total.__getitem__,
    ]
    return tuple(lambda i, body=body: body((ZERO, *i)) for body in bodies)
