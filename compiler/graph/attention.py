"""Attention and its gradients, which never store the scores (Dao and others, 2022).

All three are one kind of node. A block holds some lines and streams the others past them. For each
pair of lines it computes scores, turns those into weights, and sums the streamed lines by them.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from . import functions as f
from .expressions import TRUE, Expr, apply, below, constant, where
from .indices import ZERO, Index, Indices, Variable, dense_strides, flat
from .nodes import ATTENTION, PART, Body, Graph, Shape, View
from .products import PRECISIONS
from .types import BOOL, Type

_FEWEST_BLOCKS, _BLOCK_ROWS, _SHORTEST_PART = 256, 64, 128


class Attention(NamedTuple):
    """A node's body has the pairs that give scores, the weights, the summed operands and places.

    With an `exponent`, the one weight is a logit. The node then gives the sum by the softmax of
    `exponent` times that, the largest of those products, and the softmax's denominator.
    """

    images: int
    heads: int
    held: int
    streamed: int
    depths: tuple[int, ...]  # of each score's pair
    widths: tuple[int, ...]  # of each summed operand
    precision: str
    scales: tuple[float, ...] = (1,)  # of the sums
    exponent: float = 0
    parts: int = 1  # into which the streamed lines are cut, each with results of its own
    first: Index = ZERO  # A held line gives no weight to streamed lines before this,
    last: Index | None = None  # or after this.

    @property
    def variables(self) -> tuple[Variable, ...]:
        names, sizes = ("image", "head", "held", "streamed", "part"), (*self[:4], self.parts)
        return tuple(map(Variable, names, sizes))

    @property
    def type(self) -> Type:
        """Of the sums."""
        return PRECISIONS[self.precision].held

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
        images, heads, keys, _ = self.keys.shape
        return images, heads, self.queries.shape[2] * self._group, keys

    def _query(self, form: Attention, row: Index) -> Indices:
        image, head = (x.index for x in form.variables[:2])
        return image, head * self._group + row % self._group, row // self._group

    def _logit(self, score: Expr, query: Indices, key: Index) -> Expr:
        if self.mask is not None:
            given = self.mask[(*query, key)]
            is_bool = given.type is BOOL
            score = where(given, score, -math.inf) if is_bool else score + given.to(score.type)
        return where(below(key, query[2] + 1) if self.is_causal else TRUE, score, -math.inf)

    def _by_queries(self, form: Attention) -> Attention:
        return form._replace(
            last=form.variables[2].index // self._group if self.is_causal else None
        )

    def attended(self, graph: Graph, strides: Shape) -> tuple[View | Body, ...]:
        """The result, and for each query the largest logit and the softmax's denominator."""
        images, heads, rows, keys = self._sizes
        wanted = _FEWEST_BLOCKS // (images * heads * -(-rows // _BLOCK_ROWS))
        parts = 1 if self.is_causal else max(1, min(wanted, keys // _SHORTEST_PART))
        # If it can wait, the scale joins the factor that the exponential needs anyway.
        waits = self.scale > 0 and (self.mask is None or self.mask.type is BOOL)
        sizes = *self._sizes, self.keys.shape[3:], self.values.shape[3:], self.precision
        form = self._by_queries(Attention(*sizes, exponent=self.scale if waits else 1, parts=parts))
        image, head, row, key, part = (x.index for x in form.variables)
        query, line = self._query(form, row), (image, head, key)
        logit = self._logit(form.score(0) * (1 if waits else self.scale), query, key)
        shape = self.queries.shape[:3]
        layouts = [(self.values.type, (*shape, *form.widths), strides)]
        layouts += [(form.type, (*shape, 1), dense_strides((*shape, 1)))] * 2
        if parts > 1:
            shapes = [(parts, *x) for _, x, _ in layouts]
            layouts, at = [(form.type, x, dense_strides(x)) for x in shapes], (part, *query)
        else:
            at = query
        operands = [(_line(self.queries, query), _line(self.keys, line))], [logit]
        found = _node(graph, form, *operands, [_line(self.values, line)], layouts, at)
        return _joined(graph, form, *found) if parts > 1 else found

    def gradients(
        self, graph: Graph, gradient: View, results: Sequence[View], strides: Sequence[Shape]
    ) -> tuple[View, ...]:
        """Of the queries, the keys and the values. `results` are those of `attended`."""
        (result, largest, total), type = results, PRECISIONS[self.precision].held
        mean = graph.reduce("add", result.shape, [3], lambda i: gradient[i] * result[i])
        inverse = graph.map(total.shape, lambda i: inverse_or_zero(total[i]))
        images, heads, rows, keys = self._sizes
        depths = self.keys.shape[3], self.values.shape[3]
        inputs = self.queries, self.keys, self.values
        layouts = [(x.type, x.shape, y) for x, y in zip(inputs, strides, strict=True)]

        def terms(form: Attention, row: Index, key: Index) -> tuple[list[Expr], ...]:
            query, line = self._query(form, row), (*(x.index for x in form.variables[:2]), key)
            logit = self._logit(form.score(0) * self.scale, query, key)
            share = form.exp(logit - largest[(*query, 0)]) * inverse[(*query, 0)]
            return (
                [_line(x, query) for x in (self.queries, gradient)],
                [_line(x, line) for x in (self.keys, self.values)],
                [share * (form.score(1) - mean[(*query, 0)].to(type)), share],
            )

        form = Attention(*self._sizes, depths, depths[:1], self.precision, (self.scale,))
        held, streamed = (x.index for x in form.variables[2:4])
        own, others, weights = terms(form, held, streamed)
        operands = list(zip(own, others, strict=True)), weights[:1], others[:1]
        first = _node(
            graph, self._by_queries(form), *operands, layouts[:1], self._query(form, held)
        )

        form = Attention(images, heads, keys, rows, depths, depths, self.precision, (self.scale, 1))
        image, head, held, streamed, _ = (x.index for x in form.variables)
        others, own, weights = terms(form, streamed, held)
        form = form._replace(first=held * self._group * self.is_causal)
        operands = list(zip(own, others, strict=True)), weights, others
        return first + _node(graph, form, *operands, layouts[1:], (image, head, held))


def _line(x: View, at: Indices) -> Expr:
    return x[(*at, coordinate(x.shape[3]).index)]


def inverse_or_zero(total: Expr) -> Expr:
    return where(total.eq(0), total, 1 / total)


def _node(
    graph: Graph,
    form: Attention,
    pairs: Sequence[tuple[Expr, Expr]],
    weights: Sequence[Expr],
    summed: Sequence[Expr],
    layouts: Sequence[tuple[Type, Shape, Shape]],
    at: Indices,
) -> tuple[View, ...]:
    places = [flat((*at, coordinate(shape[-1]).index), steps) for _, shape, steps in layouts]
    body = Expr("operands", form.type, *map(tuple, (pairs, weights, summed, places)))
    node = graph.add(ATTENTION, form.type, body=body, detail=form)
    return tuple(graph.add(PART, x, shape=y, strides=z, base=node).view for x, y, z in layouts)


def _joined(
    graph: Graph, form: Attention, results: View, largests: View, totals: View
) -> tuple[Body, ...]:
    """Of the parts, in a fixed order. Each element finds its row's sums, so one kernel does all."""
    largest = graph.reduce("max", results.shape, [0], largests.__getitem__)

    def share(i: Indices) -> Expr:
        return totals[i] * f.exp(largests[i] - largest[i])

    total = graph.reduce("add", results.shape, [0], share)
    result = graph.reduce("add", results.shape, [0], lambda i: results[i] * share(i))
    bodies: list[Callable[[Indices], Expr]] = [
        lambda i: result[i] * inverse_or_zero(total[i]),
        largest.__getitem__,
        total.__getitem__,
    ]
    return tuple(lambda i, body=body: body((ZERO, *i)) for body in bodies)
