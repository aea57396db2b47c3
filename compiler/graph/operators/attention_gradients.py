"""The gradients of attention, which compute the scores again.

One node holds the keys, and gives their gradient and the values'. Its twin holds the queries.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .. import functions as f
from ..buffers import Buffer, Shape, View, indices_of
from ..builder import Body, GraphBuilder
from ..expressions import Expr, apply, fma, where
from ..indices import ZERO, Index, Indices, dense_strides, linearize
from ..nodes import Attention
from ..problems import PRECISIONS, AttentionProblem
from ..types import Type
from .attention import (
    Heads,
    Slope,
    inverse_or_zero,
    line_of,
    point_of,
    results_of,
    row_sums,
    whole_results,
    with_splits,
    zeros_to_add_to,
)

FEW_KEYS = 32


@dataclass
class Gradients:
    heads: Heads
    graph: GraphBuilder
    gradient: View  # of the result
    results: Sequence[View]  # those of `Heads.attended`
    learned: Sequence[tuple[Type, Shape]] = ()  # one for each slope of the score function
    repeats: bool = False  # whether each run must give the same bits
    logarithm_gradient: View | None = None  # of the logarithm of each query's sum of exponentials

    @property
    def _is_exact(self) -> bool:
        """A score function can make the largest logit so large that a logarithm is lost on it."""
        return PRECISIONS[self.heads.precision].bits > 16 or bool(self.heads.function)

    def _of_row(self, x: View, i: Indices) -> Expr:
        """Each row's numbers are stored in the order in which the kernels go through the rows."""
        return x[(*self.heads.query(*i[:3]), i[3])]

    @cached_property
    def _statistics(self) -> list[View]:
        """What turns a row's logits into probabilities."""
        _, largest, total = self.results

        def offset(i: Indices) -> Expr:
            factor, own_total = self.heads.factors[1] * f.LOG2_E, self._of_row(total, i)
            power = fma(self._of_row(largest, i), -factor, -f.log2(own_total))
            return where(own_total.eq(0), -math.inf, power)

        def centre(i: Indices) -> Expr:
            return where(self._of_row(total, i).eq(0), math.inf, self._of_row(largest, i))

        exact = [centre, lambda i: inverse_or_zero(self._of_row(total, i))]
        shape = *self.heads.sizes[:3], 1
        return [self.graph.map(shape, body) for body in (exact if self._is_exact else [offset])]

    def _probability(self, problem: AttentionProblem, score: Expr, point: Indices) -> Expr:
        heads = self.heads
        own = [x[(*point[:3], 0)] for x in self._statistics]
        if not self._is_exact:
            return apply("quickexp2", fma(score, heads.scale * f.LOG2_E, own[0]))
        logit = heads.logit(score, (*heads.query(*point[:3]), point[3]))
        return problem.exp(logit - own[0], heads.factors[1]) * own[1]

    @cached_property
    def _mean(self) -> View:
        """Of each row, the mean of its probabilities' gradients, before dropout's gain."""
        heads, result = self.heads, self.results[0]
        if heads.sizes[3] <= FEW_KEYS and result.type.bits == 16 and not heads.blocks:
            mean = self._exact_mean()
        else:
            space = *heads.sizes[:3], result.shape[3]

            def term(i: Indices) -> Expr:
                return self._of_row(self.gradient, i) * self._of_row(result, i)

            mean = self.graph.reduce("add", space, [3], term)
            if heads.dropout:
                mean = self.graph.then(mean, lambda total: total * (1 - heads.dropout[1]))  # pyright: ignore[reportOptionalSubscript]
        if not (extra := self.logarithm_gradient):
            return mean
        return self.graph.map(mean.shape, lambda i: mean[i] - self._of_row(extra, i))

    def _exact_mean(self) -> View:
        """With few keys the gradients cancel, and the result's rounding would show in the rest."""
        heads, problem = self.heads, self._problem(holds_keys=False)
        point = point_of(problem, holds_keys=False)
        share = self._probability(problem, problem.score(0), point)
        term = share * heads.dropped(problem.score(1), point)
        _, total = row_sums(self.graph, term=term, **self._scoring(problem, holds_keys=False))
        return self.graph.map((*heads.sizes[:3], 1), total)

    def _problem(self, holds_keys: bool) -> AttentionProblem:
        heads = self.heads
        batch, count, rows, keys = heads.sizes
        depths = heads.keys.shape[3], heads.values.shape[3]
        scales = heads.scale * heads.gain, heads.gain
        if holds_keys:
            sizes = batch, count, keys, rows, depths, depths, heads.precision, scales
        else:
            sizes = batch, count, rows, keys, depths, depths[:1], heads.precision, scales[:1]
        problem = AttentionProblem(*sizes)
        if lists := heads.blocks_by_keys if holds_keys else heads.blocks:
            return problem._replace(granule=lists.granule)
        return with_splits(problem, heads.is_causal) if holds_keys else problem

    def _scoring(self, problem: AttentionProblem, holds_keys: bool) -> dict[str, Any]:
        """The fields that give a node its two scores, for the pairs that count."""
        heads = self.heads
        sample, head, row, key = point_of(problem, holds_keys)
        query = heads.query(sample, head, row)
        lines = [[line_of(x, query) for x in (heads.queries, self.gradient)]]
        lines += [[line_of(x, heads.key(sample, head, key)) for x in (heads.keys, heads.values)]]
        return heads.covering(self.graph, problem, holds_keys) | {
            "pairs": tuple(zip(*lines[:: -1 if holds_keys else 1], strict=True)),
            "statistics": tuple(view.buffer for view in self._statistics),
        }

    def _fields(
        self, problem: AttentionProblem, holds_keys: bool
    ) -> tuple[dict[str, Any], Sequence[Slope]]:
        """Those that both nodes have, and the slopes of what is learned."""
        heads = self.heads
        point = sample, head, row, key = point_of(problem, holds_keys)
        query = heads.query(sample, head, row)
        share = self._probability(problem, problem.score(0), point)
        mean = self._mean[sample, head, row, 0].to(problem.type)
        slope, slopes = share * (heads.dropped(problem.score(1), point) - mean), ()
        if PRECISIONS[heads.precision].bits > 16 and not self.logarithm_gradient:
            # With a row's only key, the difference would be nothing but two sums' roundings.
            slope = where(share.eq(1), 0, slope)
        if heads.function:
            score = problem.score(0) * heads.scale
            slope, slopes = heads.function.slopes(score, (*query, key), slope)
        fields, count = self._scoring(problem, holds_keys), len(problem.widths)
        fields["weights"] = (slope, heads.dropped(share, point))[:count]
        fields["summed"] = tuple(streamed for _, streamed in fields["pairs"][:count])
        return fields, slopes

    def _export(
        self, like: tuple[Type, Shape], slope: Slope, node: dict[str, Any]
    ) -> tuple[Buffer, Index, Expr]:
        heads, (at, value) = self.heads, slope
        sample, head, row, key = point_of(node["problem"], holds_keys=True)
        pair = *heads.query(sample, head, row), key
        type, shape = like
        if self.repeats:  # Each pair gets an element of its own, and `_learned` adds those up.
            at, shape = pair, (*heads.queries.shape[:3], heads.sizes[3])
        place = linearize(at, dense_strides(shape))
        if at == pair and shape == like[1] and not node["bounds"]:
            return self.graph.buffer(type, shape), place, value * heads.gain
        return zeros_to_add_to(self.graph, value.type, shape), place, value * heads.gain

    def _learned(self, like: tuple[Type, Shape], exported: Buffer) -> View:
        if exported.shape == like[1]:
            return exported.view
        axes = [axis for axis, size in enumerate(like[1]) if size == 1]
        return self.graph.reduce("add", exported.shape, axes, exported.view.__getitem__)

    def _by_queries(self, strides: Shape) -> View:
        queries, problem = self.heads.queries, self._problem(holds_keys=False)
        at = self.heads.query(*point_of(problem, holds_keys=False)[:3])
        fields = self._fields(problem, holds_keys=False)[0]
        fields |= results_of(self.graph, problem, [(queries.type, queries.shape, strides)], at)
        return self.graph.add(Attention, **fields).results[0].view

    def _by_keys(self, strides: Sequence[Shape], twin: View) -> list[View | Body]:
        heads, graph, problem = self.heads, self.graph, self._problem(holds_keys=True)
        sample, head, _, key = point_of(problem, holds_keys=True)
        inputs = heads.keys, heads.values
        layouts = [(x.type, x.shape, y) for x, y in zip(inputs, strides, strict=True)]
        sharers = problem.heads // heads.keys.shape[1]
        if sharers > 1:  # Each head of queries has a part of its own.
            shapes = [(problem.batch, problem.heads, *x.shape[2:]) for x in inputs]
            layouts = [(problem.type, shape, dense_strides(shape)) for shape in shapes]
        fields, slopes = self._fields(problem, holds_keys=True)
        learned = zip(self.learned, slopes, strict=bool(self.learned))
        fields["exports"] = tuple(self._export(*pair, fields) for pair in learned)
        if not self.repeats:
            i = indices_of(twin.shape)
            lines = i[0], i[1] // heads.group, i[2] * heads.group + i[1] % heads.group, i[3]
            fields |= {"twin": twin.buffer, "twin_lines": lines}
        fields |= results_of(graph, problem, layouts, (sample, head, key))
        node = graph.add(Attention, **fields)
        results = [*whole_results(graph, node)]
        if sharers > 1:
            results = [_summed_heads(graph, part.view, sharers) for part in node.results]
        exported = (buffer for buffer, _, _ in node.exports)
        return [*results, *map(self._learned, self.learned, exported)]

    def all(self, strides: Sequence[Shape]) -> list[View | Body]:
        """Of the queries, the keys and the values, with those strides, and of what is learned."""
        of_queries = self._by_queries(strides[0])
        return [of_queries, *self._by_keys(strides[1:3], of_queries)]


def _summed_heads(graph: GraphBuilder, parts: View, sharers: int) -> Body:
    batch, heads, *rest = parts.shape
    space = sharers, batch, heads // sharers, *rest
    total = graph.reduce("add", space, [0], lambda i: parts[i[1], i[2] * sharers + i[0], *i[3:]])
    return lambda i: total[(ZERO, *i)]
