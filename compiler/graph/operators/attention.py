"""Attention and its gradients, which never store the scores (Dao and others, 2022).

All three are one kind of node. A block holds some lines and streams the others past them. For each
pair of lines it computes scores, turns those into weights, and sums the streamed lines by them.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from .. import functions as f
from ..buffers import Shape, View
from ..builder import Body, GraphBuilder
from ..expressions import TRUE, Expr, apply, below, fma, value_of, where
from ..indices import ZERO, Index, Indices, dense_strides, linearize
from ..nodes import Attention
from ..padding import Digit
from ..problems import PRECISIONS, AttentionProblem, coordinate
from ..types import BOOL, S32, Type
from .masks import BAND, packed

_FEWEST_BLOCKS, _BLOCK_ROWS, _SHORTEST_SPLIT = 256, 64, 128
_LEAST_PACKED, _LEAST_USES = 1 << 22, 4  # scores, and those for each element of their mask


def factors(scale: float, adds_mask: bool) -> tuple[float, float]:
    """If it can wait, the scale joins the factor that the exponential needs anyway."""
    return (1, scale) if scale > 0 and not adds_mask else (scale, 1)


class Heads(NamedTuple):
    """Each operand is [sample, head, line, coordinate]. Several heads of queries may share keys.

    The queries of such heads count as rows of one head. A row that is wholly masked gives zeros.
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

    def _allowed(
        self, graph: GraphBuilder, problem: AttentionProblem, holds_keys: bool
    ) -> tuple[Expr, ...]:
        """Whether a pair counts, and then the bounds if there are any."""
        if not self.query_lines or not self.key_lines:
            return self._unmasked(graph, problem, holds_keys, TRUE)
        rows = Digit(self._sizes[2], self.query_lines.extent * self._group)
        held, streamed = (self.key_lines, rows) if holds_keys else (rows, self.key_lines)
        # Only what is streamed needs a mask, since no sum goes over the held lines.
        exists = streamed.holds(problem.variables[3].index)
        allowed, *bounds = self._unmasked(graph, problem, holds_keys, exists)
        is_needed = held.holds(problem.variables[2].index // BAND * BAND)
        if exists is TRUE and is_needed is TRUE or problem.splits > 1:
            return allowed, *bounds
        end = where(is_needed, value_of(streamed.extent, S32), 0)
        return (allowed, bounds[0], bounds[1].min(end)) if bounds else (allowed, value_of(0), end)

    def _unmasked(
        self, graph: GraphBuilder, problem: AttentionProblem, holds_keys: bool, exists: Expr
    ) -> tuple[Expr, ...]:
        """As `_allowed`, with the bounds of the mask alone."""
        sample, head, held, streamed, _ = (variable.index for variable in problem.variables)
        row, key = (streamed, held) if holds_keys else (held, streamed)
        if self.is_causal:
            ends = (
                (key * self._group, problem.kv_len) if holds_keys else (0, row // self._group + 1)
            )
            allowed = below(key * self._group, row + 1) & exists
            return allowed, *(value_of(end, S32) for end in ends)
        if self.mask is None or self._adds:
            return (exists,)
        scores = math.prod(self._sizes)
        given = self.mask[(*self._query(sample, head, row), key)] & exists
        if problem.splits > 1 or scores < max(
            _LEAST_PACKED, _LEAST_USES * self.mask.buffer.storage_size
        ):
            return (given,)
        return packed(graph, given, problem.variables[:4])

    def _logit(self, score: Expr, query: Indices, key: Index) -> Expr:
        score *= self._factors[0]
        return (
            score + self.mask[(*query, key)].to(score.type) if self.mask and self._adds else score
        )

    def attended(self, graph: GraphBuilder, strides: Shape) -> tuple[View | Body, ...]:
        """The result, and for each query the largest logit and the softmax's denominator."""
        batch, heads, rows, keys = self._sizes
        wanted = _FEWEST_BLOCKS // (batch * heads * -(-rows // _BLOCK_ROWS))
        splits = 1 if self.is_causal else max(1, min(wanted, keys // _SHORTEST_SPLIT))
        sizes = *self._sizes, self.keys.shape[3:], self.values.shape[3:], self.precision
        problem = AttentionProblem(*sizes, exponent=self._factors[1], splits=splits)
        allowed, *bounds = self._allowed(graph, problem, holds_keys=False)
        sample, head, row, key, split = (variable.index for variable in problem.variables)
        query = self._query(sample, head, row)
        line = (sample, head, key)
        logit = self._logit(problem.score(0), query, key)
        shape = self.queries.shape[:3]
        layouts = [(self.values.type, (*shape, *problem.widths), strides)]
        layouts += [(problem.type, (*shape, 1), dense_strides((*shape, 1)))] * 2
        if splits > 1:
            shapes = [(splits, *x) for _, x, _ in layouts]
            layouts = [(problem.type, x, dense_strides(x)) for x in shapes]
            at = (split, *query)
        else:
            at = query
        node = graph.add(
            Attention,
            problem=problem._replace(skips_last=bool(bounds)),
            pairs=((_line(self.queries, query), _line(self.keys, line)),),
            weights=(where(allowed, logit, -math.inf),),
            summed=(_line(self.values, line),),
            bounds=tuple(bounds),
            **_results(graph, layouts, at),
        )
        results = tuple(buffer.view for buffer in node.results)
        return _combined(graph, problem, *results) if splits > 1 else results

    def gradients(
        self, graph: GraphBuilder, gradient: View, results: Sequence[View], strides: Sequence[Shape]
    ) -> tuple[View, ...]:
        """Of the queries, the keys and the values. `results` are those of `attended`."""
        batch, heads, rows, keys = self._sizes
        depths = self.keys.shape[3], self.values.shape[3]
        inputs, (result, largest, total) = (self.queries, self.keys, self.values), results
        layouts = [(x.type, x.shape, y) for x, y in zip(inputs, strides, strict=True)]
        by_queries = AttentionProblem(
            *self._sizes, depths, depths[:1], self.precision, (self.scale,)
        )
        by_keys = AttentionProblem(batch, heads, keys, rows, depths, depths, self.precision)

        # Each row's numbers are stored in the order in which the kernels go through the rows.
        def of_row(x: View, i: Indices) -> Expr:
            return x[(*self._query(*i[:3]), i[3])]

        space = batch, heads, rows, depths[1]
        mean = graph.reduce("add", space, [3], lambda i: of_row(gradient, i) * of_row(result, i))

        def offset(i: Indices) -> Expr:
            power = fma(of_row(largest, i), -self._factors[1] * f.LOG2_E, -f.log2(of_row(total, i)))
            return where(of_row(total, i).eq(0), 0, power)

        # An added mask can make the largest logit so large that a logarithm is lost beside it.
        is_exact = PRECISIONS[self.precision].bits > 16 or self._adds
        bodies = [partial(of_row, largest), lambda i: inverse_or_zero(of_row(total, i))]
        kept = [graph.map(mean.shape, x) for x in (bodies if is_exact else [offset])]

        def node(problem: AttentionProblem, holds_keys: bool) -> tuple[View, ...]:
            sample, head, held, streamed, _ = (variable.index for variable in problem.variables)
            row, key = (streamed, held) if holds_keys else (held, streamed)
            query = self._query(sample, head, row)
            own = [x[sample, head, row, 0] for x in kept]
            allowed, *bounds = self._allowed(graph, problem, holds_keys)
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
            skips = {"skips_first" if holds_keys else "skips_last": bool(bounds)}
            at = (layouts[1:], (sample, head, key)) if holds_keys else (layouts[:1], query)
            made = graph.add(
                Attention,
                problem=problem._replace(**skips),
                pairs=tuple(zip(first, others, strict=True)),
                weights=tuple(weights[:count]),
                summed=tuple(others[:count]),
                bounds=tuple(bounds),
                statistics=tuple(view.buffer for view in kept),
                **_results(graph, *at),
            )
            return tuple(buffer.view for buffer in made.results)

        return node(by_queries, False) + node(by_keys._replace(scales=(self.scale, 1)), True)


def _line(x: View, at: Indices) -> Expr:
    return x[(*at, coordinate(x.shape[3]).index)]


def inverse_or_zero(total: Expr) -> Expr:
    return where(total.eq(0), total, 1 / total)


def _results(
    graph: GraphBuilder, layouts: Sequence[tuple[Type, Shape, Shape]], at: Indices
) -> dict[str, Any]:
    """The buffers of a node, and the places in them of one held line's elements."""
    places = (linearize((*at, coordinate(shape[-1]).index), steps) for _, shape, steps in layouts)
    return {"results": tuple(graph.buffer(*layout) for layout in layouts), "places": tuple(places)}


def _combined(
    graph: GraphBuilder, problem: AttentionProblem, results: View, largests: View, totals: View
) -> tuple[Body, ...]:
    """Of the splits, in a fixed order. Each element finds its row's sums, so it is one kernel."""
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
