"""Convolutions and their gradients. With enough channels they are matmuls, and else direct sums."""

import itertools
import math
from collections.abc import Sequence

from ..buffers import Shape, View
from ..builder import Body
from ..expressions import Expr
from ..indices import Indices, delinearize, dense_strides, linearize
from ..problems import Contraction, Window
from .depthwise import DirectConvolution
from .matmul import LEAST_MULTIPLICATIONS, batched_matmul

_LEAST_PAIRS = 8  # of a group's inputs and outputs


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


class Convolution(DirectConvolution):
    """It uses a matmul where there are enough channels."""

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

    def strided_side(self, wide: View, shape: Shape, channels_last: bool) -> Body:
        if not self._is_matmul(shape):
            return super().strided_side(wide, shape, channels_last)
        return self._matmul(wide, shape, channels_last, self.weight.__getitem__, False)

    def wide_side(self, strided: View, shape: Shape, channels_last: bool) -> Body:
        if not self._is_matmul(strided.shape):
            return super().wide_side(strided, shape, channels_last)
        return self._matmul(strided, shape, channels_last, self._transposed_weight, True)

    def weight_gradient(self, wide: View, strided: View) -> Body:
        """A matmul for each group, whose k counts the batch and their places."""
        if not self._is_matmul(strided.shape):
            return super().weight_gradient(wide, strided)
        over, taps = (strided.shape[0], *strided.shape[2:]), math.prod(self.taps)
        sizes = wide.shape[2:], strided.shape[2:], self.taps, *self.settings
        windows = tuple(itertools.starmap(Window, zip(*sizes, strict=True)))

        def by_group(side: View, count: int) -> Body:
            """It takes the group, the channel in that, and k."""

            def body(i: Indices) -> Expr:
                sample, *at = delinearize(i[2], over)
                return side[(sample, i[0] * count + i[1], *at)]

            return body

        gradient = by_group(strided, self.outputs)
        if all(window.is_pointwise for window in windows):
            sizes = self.groups, self.outputs, self.inputs, math.prod(over)
            given = by_group(wide, self.inputs)
            result = batched_matmul(self._graph, gradient, given, sizes, self._precision)
            return lambda i: result[i[0] // self.outputs, i[0] % self.outputs, i[1]]
        rows = taps * self.inputs
        matrix = Window(rows, rows)
        problem = Contraction(
            self.groups, 1, math.prod(over), self.outputs, (matrix,), self._precision
        )
        convolution = Contraction(
            wide.shape[0], self.groups, self.inputs, self.outputs, windows, self._precision
        )
        result = self._graph.contraction(
            problem, wide.__getitem__, gradient, dense_strides(problem.shape), convolution
        )
        steps = dense_strides((*self.taps, self.inputs))
        return lambda i: result[
            i[0] // self.outputs, i[0] % self.outputs, linearize((*i[2:], i[1]), steps)
        ]
