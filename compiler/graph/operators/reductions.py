"""Means, variances, softmax, norms and the positions of extremes. Results keep their axes."""

import math
from collections.abc import Sequence

from .. import functions as f
from ..buffers import Buffer, View
from ..builder import UNROLLED_TERMS, Body, GraphBuilder
from ..centred import centred
from ..expressions import Expr, fma, value_of
from ..indices import Indices, dense_strides, linearize
from ..nodes import Map, Matmul
from ..types import BOOL, U8


def count_of(x: View, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _may_be_scores(graph: GraphBuilder, x: Buffer) -> bool:
    """Whether it follows from a batch of matmuls, element by element."""
    seen, waiting = {x}, [x]
    while waiting:
        node = graph.producers.get(waiting.pop())
        if isinstance(node, Matmul) and node.problem.is_plain_matmul and node.problem.batch > 1:
            return True
        given = node.inputs if isinstance(node, Map) else ()
        waiting += (alike := {y for y in given if y.storage_size == x.storage_size} - seen)
        seen |= alike
    return False


def reduced(graph: GraphBuilder, op: str, x: View, axes: Sequence[int], term: Body) -> View:
    """Combines a term for each element of x. Booleans count as bytes."""

    def number(i: Indices) -> Expr:
        value = term(i)
        return value.to(U8) if value.type is BOOL else value

    # A short row of scores stays a reduction, since fusion finds attention by those.
    is_short_row = [*axes] == [len(x.shape) - 1] and 1 < x.shape[-1] <= UNROLLED_TERMS
    unrolled = 0 if is_short_row and _may_be_scores(graph, x.buffer) else UNROLLED_TERMS
    return graph.reduce(op, x.shape, axes, number, unrolled)


def mean(graph: GraphBuilder, x: View, axes: Sequence[int], term: Body) -> View:
    return graph.then(reduced(graph, "add", x, axes, term), lambda total: total / count_of(x, axes))


def moments(
    graph: GraphBuilder, x: View, axes: Sequence[int], correction: float = 0, is_exact: bool = False
) -> tuple[View, View]:
    """The variance and the mean. Summing distances from the mean keeps the variance stable.

    If it `is_exact`, it also corrects for the mean's rounding, which a norm subtracts anyway.
    """
    centre = mean(graph, x, axes, x.__getitem__)
    count = count_of(x, axes)
    squares = reduced(graph, "add", x, axes, lambda i: centred("square", centre[i], x[i]))
    divisor = max(count - correction, 0)
    if not is_exact:
        return graph.then(squares, lambda total: total / divisor), centre
    missed = reduced(graph, "add", x, axes, lambda i: centred("distance", centre[i], x[i]))

    def variance(i: Indices) -> Expr:
        return (squares[i] - missed[i] * missed[i] / max(count, 1)).max(0) / divisor

    return graph.map(squares.shape, variance), centre


def norm_statistics(
    graph: GraphBuilder, x: View, axes: Sequence[int], eps: float
) -> tuple[View, View]:
    """The mean, and the inverse of the standard deviation."""
    variance, centre = moments(graph, x, axes)
    return centre, graph.then(variance, lambda value: 1 / f.sqrt(value + eps))


def scaled(x: Expr, weight: View | None, bias: View | None, at: Indices) -> Expr:
    """A norm's affine step."""
    scale = None if weight is None else weight[at].to(x.type)
    shift = None if bias is None else bias[at].to(x.type)
    if scale is None:
        return x if shift is None else x + shift
    return x * scale if shift is None else fma(x, scale, shift)


def _exponential(x: Expr, largest: Expr, is_quick: bool) -> Expr:
    return centred("quick_exp" if is_quick else "exp", largest, x)


def exponentials(
    graph: GraphBuilder, x: View, axes: Sequence[int], is_quick: bool
) -> tuple[View, View]:
    """The largest, and the sum of the elements' exponentials about it."""
    largest = reduced(graph, "max", x, axes, lambda i: x[i].widened)
    return largest, reduced(
        graph, "add", x, axes, lambda i: _exponential(x[i], largest[i], is_quick)
    )


def probability(x: View, largest: View, total: View, is_quick: bool) -> Body:
    return lambda i: _exponential(x[i], largest[i], is_quick) * (1 / total[i])


def softmax(graph: GraphBuilder, x: View, axes: Sequence[int], is_quick: bool) -> Body:
    return probability(x, *exponentials(graph, x, axes, is_quick), is_quick)


def log_softmax(graph: GraphBuilder, x: View, axes: Sequence[int]) -> Body:
    # The quick exponential is inexact only for terms that add little to the sum.
    largest, total = exponentials(graph, x, axes, is_quick=True)
    logarithm = graph.then(total, f.log)
    return lambda i: x[i] - largest[i] - logarithm[i]


def extreme(graph: GraphBuilder, op: str, x: View, axes: Sequence[int]) -> tuple[View, View]:
    """The maximum or the minimum, and its first position, or that of a NaN."""
    best = reduced(graph, op, x, axes, x.__getitem__)
    type = value_of(count_of(x, axes)).type

    def position(i: Indices) -> Expr:
        own = linearize([i[axis] for axis in axes], dense_strides([x.shape[axis] for axis in axes]))
        return centred(op, best[i], x[i].to(best.type), value_of(own, type))

    return best, reduced(graph, "min", x, axes, position)
