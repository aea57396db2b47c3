"""Convolutions with too few channels in a group for a matmul, as plain sums."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from ..buffers import Shape, View
from ..builder import Body, GraphBuilder
from ..expressions import Expr, all_of, fma, masked, value_of, where, within
from ..indices import ZERO, Indices, delinearize, dense_strides, linearize
from .movement import padded
from .pooling import Sliding, each_axis

_MOST_UNROLLED, _CHAIN = 81, 7
_MOST_SUMS = 9  # in one kernel
_RUNS = (4, 7, 6, 5, 3, 2, 1)  # the first that divides a row is taken


def _dot(pairs: Iterable[tuple[Expr, Expr]]) -> Expr:
    (a, b), *rest = pairs
    total = a * b
    for a, b in rest:
        total = fma(a, b, total) if total.type.is_float else total + a * b
    return total


class DirectConvolution:
    """The two sides of a convolution are the wide one, which it pads, and the strided one."""

    def __init__(
        self,
        graph: GraphBuilder,
        weight: View,
        settings: Sequence[Any],
        groups: int,
        precision: str,
    ) -> None:
        """`settings` are the stride, the padding and the dilation."""
        self._graph, self._precision = graph, precision
        self.weight, self.taps, self.groups = weight, weight.shape[2:], groups
        self.outputs, self.inputs = weight.shape[0] // groups, weight.shape[1]  # of one group
        self.settings = [each_axis(setting, len(self.taps)) for setting in settings]

    def _wide(self, wide: View, sample: Any, outer: Any, inner: Any, at: Any, taps: Any) -> Expr:
        parts = zip(at, taps, *self.settings, strict=True)
        places = (x * step + tap * gap - pad for x, tap, step, pad, gap in parts)
        return padded(wide, (sample, outer // self.outputs * self.inputs + inner, *places))

    def _sum(self, shape: Sequence[int], over: Sequence[int], factors: Any) -> Body:
        """Of the products of two factors. A short one is written out, in chains of FMAs."""
        count, rank = math.prod(over), len(shape)
        if self.weight.type.is_float and 0 < count <= _MOST_UNROLLED:

            def body(i: Indices) -> Expr:
                terms = [factors(i, delinearize(ZERO + n, over)) for n in range(count)]
                chains = (_dot(terms[n : n + _CHAIN]) for n in range(0, count, _CHAIN))
                return functools.reduce(Expr.__add__, chains)

            return body
        axes = range(rank, rank + len(over))
        total = self._graph.reduce(
            "add", (*shape, *over), axes, lambda i: Expr.__mul__(*factors(i[:rank], i[rank:]))
        )
        return lambda i: total[(*i, *[0] * len(over))]

    def _transposed_weight(self, i: Indices) -> Expr:
        """By the wide side's channel, the strided side's within its group, and the taps."""
        outer = i[0] // self.inputs * self.outputs + i[1]
        return self.weight[(outer, i[0] % self.inputs, *i[2:])]

    def strided_side(self, wide: View, shape: Shape, channels_last: bool) -> Body:
        def factors(i: Indices, r: Indices) -> tuple[Expr, Expr]:
            return self._wide(wide, i[0], i[1], r[0], i[2:], r[1:]), self.weight[(i[1], *r)]

        return self._sum(shape, (self.inputs, *self.taps), factors)

    def wide_side(self, strided: View, shape: Shape, channels_last: bool) -> Body:
        axes = list(map(Sliding, self.taps, *self.settings))

        def factors(i: Indices, r: Indices) -> tuple[Expr, Expr]:
            outer = i[1] // self.inputs * self.outputs + r[0]
            places, taps, are_taps = zip(*map(Sliding.cover, axes, i[2:], r[1:]), strict=True)
            is_tap = all_of(are_taps)
            weight = masked(is_tap, self._transposed_weight((i[1], r[0], *taps)))
            inside = all_of([is_tap, *map(within, places, strided.shape[2:])])
            return masked(inside, strided[(i[0], outer, *places)]), weight

        return self._sum(shape, (self.outputs, *(axis.covers for axis in axes)), factors)

    def weight_gradient(self, wide: View, strided: View) -> Body:
        """The last taps each have a sum of their own, and those sums share their loads.

        If the channels are last, a term also takes a run of neighbours, which share more.
        """
        shape, width = self.weight.shape, strided.shape[-1]
        few = (n for n in range(len(self.taps), 0, -1) if math.prod(shape[-n:]) <= _MOST_SUMS)
        rank = len(shape) - next(few, 0)
        kept, apart = shape[:rank], shape[rank:]
        has_runs = apart and apart[-1] > 1 and strided.strides[1] == 1
        run = next(n for n in _RUNS if not width % n) if has_runs else 1
        over = strided.shape[0], *strided.shape[2:-1], width // run

        def summed(taps: Indices) -> View:
            def term(i: Indices) -> Expr:
                (outer, inner, *own), (sample, *at, last) = i[:rank], i[rank:]
                points = [(*at, last * run + n) for n in range(run)]
                values = (self._wide(wide, sample, outer, inner, x, (*own, *taps)) for x in points)
                return _dot(
                    zip(values, (strided[(sample, outer, *x)] for x in points), strict=True)
                )

            space = *kept, *over
            return self._graph.reduce("add", space, range(rank, len(space)), term)

        sums = [summed(delinearize(ZERO + n, apart)) for n in range(math.prod(apart))]

        def body(i: Indices) -> Expr:
            number = value_of(linearize(i[rank:], dense_strides(apart)))
            chosen, *others = (total[(*i[:rank], *[0] * len(over))] for total in sums)
            for n, other in enumerate(others, 1):
                chosen = where(number.eq(n), other, chosen)
            return chosen

        return body
