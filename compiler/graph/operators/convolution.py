"""Convolutions and their gradients. With enough channels they are matmuls, and else direct sums."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from ..buffers import Shape, View
from ..builder import Body, GraphBuilder
from ..expressions import TRUE, Expr, below, fma, masked, within
from ..indices import ZERO, Indices, delinearize, dense_strides, linearize
from ..problems import Contraction, Window
from .matmul import LEAST_MULTIPLICATIONS, batched_matmul
from .movement import padded
from .pooling import each_axis

_LEAST_PAIRS = 8  # of a group's inputs and outputs
_MOST_UNROLLED, _CHAIN = 81, 7


def _merged(windows: Sequence[Window]) -> list[tuple[Window, int]]:
    """An axis with no taps joins the one before it. Each comes with its number of axes."""
    merged: list[tuple[Window, int]] = []
    for window in windows:
        if merged and window.is_pointwise and merged[-1][0].stride == 1:
            (size, length, taps, _, padding, dilation), count = merged.pop()
            n = window.size
            merged.append(
                (Window(size * n, length * n, taps, 1, padding * n, dilation * n), count + 1)
            )
        else:
            merged.append((window, 1))
    return merged


class Convolution:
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

    def _is_matmul(self, strided_shape: Sequence[int]) -> bool:
        work = math.prod((*strided_shape, self.inputs, *self.taps))
        is_dense = self.inputs * self.outputs >= _LEAST_PAIRS
        return self.weight.type.is_float and is_dense and work >= LEAST_MULTIPLICATIONS

    def _matmul(
        self, x: View, shape: Shape, channels_last: bool, b: Body, transposed: bool
    ) -> Body:
        sizes, lengths = x.shape[2:], shape[2:]
        each = itertools.starmap(
            Window, zip(sizes, lengths, self.taps, *self.settings, strict=True)
        )
        windows, counts = zip(*_merged(list(each)), strict=True)
        ends = [0, *itertools.accumulate(counts)]
        parts = [slice(*pair) for pair in itertools.pairwise(ends)]

        def apart(indices: Indices, shape: Sequence[int]) -> Indices:
            return tuple(
                y for x, n in zip(indices, parts, strict=True) for y in delinearize(x, shape[n])
            )

        channels, filters = (self.inputs, self.outputs)[:: -1 if transposed else 1]
        problem = Contraction(
            x.shape[0], self.groups, channels, filters, windows, self._precision, transposed
        )
        rank = len(problem.shape)
        strides = dense_strides(problem.shape, [0, *range(2, rank), 1] if channels_last else None)
        sides = (
            (lambda i: x[(*i[:2], *apart(i[2:], sizes))]),
            (lambda i: b((*i[1:3], *apart(i[3:], self.taps)))),
        )
        result = self._graph.contraction(problem, *sides, strides)
        return lambda i: result[
            (*i[:2], *(linearize(i[2:][n], dense_strides(lengths[n])) for n in parts))
        ]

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

    def strided_side(self, wide: View, shape: Shape, channels_last: bool) -> Body:
        if self._is_matmul(shape):
            return self._matmul(wide, shape, channels_last, self.weight.__getitem__, False)

        def factors(i: Indices, r: Indices) -> tuple[Expr, Expr]:
            return self._wide(wide, i[0], i[1], r[0], i[2:], r[1:]), self.weight[(i[1], *r)]

        return self._sum(shape, (self.inputs, *self.taps), factors)

    def wide_side(self, strided: View, shape: Shape, channels_last: bool) -> Body:
        def weight(i: Indices) -> Expr:
            outer = i[0] // self.inputs * self.outputs + i[1]
            return self.weight[(outer, i[0] % self.inputs, *i[2:])]

        if self._is_matmul(strided.shape):
            return self._matmul(strided, shape, channels_last, weight, True)

        def factors(i: Indices, r: Indices) -> tuple[Expr, Expr]:
            outer, inside, places = i[1] // self.inputs * self.outputs + r[0], TRUE, []
            for x, tap, size, step, pad, gap in zip(
                i[2:], r[1:], strided.shape[2:], *self.settings, strict=True
            ):
                at = x + pad - tap * gap
                inside &= within(at, size * step) & below(at % step, 1)
                places.append(at // step)
            return masked(inside, strided[(i[0], outer, *places)]), weight((i[1], *r))

        return self._sum(shape, (self.outputs, *self.taps), factors)

    def weight_gradient(self, wide: View, strided: View) -> Body:
        """A matmul for each group, whose k counts the batch and their places."""
        over, window = (strided.shape[0], *strided.shape[2:]), self.weight.shape[1:]

        def factors(i: Indices, r: Indices) -> tuple[Expr, Expr]:
            return self._wide(wide, r[0], i[0], i[1], r[1:], i[2:]), strided[(r[0], i[0], *r[1:])]

        if not self._is_matmul(strided.shape):
            return self._sum(self.weight.shape, over, factors)

        def a(i: Indices) -> Expr:
            return factors(
                (i[0] * self.outputs, *delinearize(i[1], window)), delinearize(i[2], over)
            )[0]

        def b(i: Indices) -> Expr:
            return factors(
                (i[0] * self.outputs + i[1], *[ZERO] * len(window)), delinearize(i[2], over)
            )[1]

        sizes = self.groups, math.prod(window), self.outputs, math.prod(over)
        result = batched_matmul(self._graph, a, b, sizes, self._precision)
        steps = dense_strides(window)
        return lambda i: result[i[0] // self.outputs, linearize(i[1:], steps), i[0] % self.outputs]
