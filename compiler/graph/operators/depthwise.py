"""Convolutions with too few channels in a group for a matmul, as plain sums."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from ..buffers import Shape, View
from ..builder import Body, GraphBuilder
from ..expressions import TRUE, Expr, below, fma, masked, within
from ..indices import ZERO, Indices, delinearize
from .movement import padded
from .pooling import each_axis

_MOST_UNROLLED, _CHAIN = 81, 7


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
                chains = []
                for (a, b), *rest in (terms[n : n + _CHAIN] for n in range(0, count, _CHAIN)):
                    chains.append(
                        functools.reduce(lambda total, x: fma(x[0], x[1], total), rest, a * b)
                    )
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
        def factors(i: Indices, r: Indices) -> tuple[Expr, Expr]:
            outer, inside, places = i[1] // self.inputs * self.outputs + r[0], TRUE, []
            for x, tap, size, step, pad, gap in zip(
                i[2:], r[1:], strided.shape[2:], *self.settings, strict=True
            ):
                at = x + pad - tap * gap
                inside &= within(at, size * step) & below(at % step, 1)
                places.append(at // step)
            value = masked(inside, strided[(i[0], outer, *places)])
            return value, self._transposed_weight((i[1], *r))

        return self._sum(shape, (self.outputs, *self.taps), factors)

    def weight_gradient(self, wide: View, strided: View) -> Body:
        def factors(i: Indices, r: Indices) -> tuple[Expr, Expr]:
            return self._wide(wide, r[0], i[0], i[1], r[1:], i[2:]), strided[(r[0], i[0], *r[1:])]

        return self._sum(self.weight.shape, (strided.shape[0], *strided.shape[2:]), factors)
