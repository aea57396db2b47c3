"""Convolutions and their gradients. With enough channels they are matmuls, and else direct sums."""

import itertools
import math
from collections.abc import Sequence

from ..buffers import Shape, View
from ..builder import Body
from ..expressions import Expr, all_of, below, masked
from ..indices import ZERO, Index, Indices, delinearize, dense_strides, linearize
from ..problems import PRECISIONS, Contraction, Window
from .depthwise import DirectConvolution
from .matmul import LEAST_MULTIPLICATIONS, batched_matmul

_LEAST_PAIRS = 8  # of a group's inputs and outputs
_FEW_CHANNELS = 32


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


def _at_row(image: View, row: Index, channel: Index) -> Expr:
    """A row counts the samples and their places."""
    sample, *at = delinearize(row, (image.shape[0], *image.shape[2:]))
    return image[(sample, channel, *at)]


class Convolution(DirectConvolution):
    """It uses a matmul where there are enough channels."""

    def _is_matmul(self, strided_shape: Sequence[int]) -> bool:
        work = math.prod((*strided_shape, self.inputs, *self.taps))
        is_dense = self.inputs * self.outputs >= _LEAST_PAIRS
        return self.weight.type.is_float and is_dense and work >= LEAST_MULTIPLICATIONS

    def _windows(self, sizes: Shape, lengths: Shape) -> tuple[Window, ...]:
        return tuple(map(Window, sizes, lengths, self.taps, *self.settings))

    def _matmul(
        self, x: View, shape: Shape, channels_last: bool, b: Body, transposed: bool
    ) -> Body:
        sizes, lengths = x.shape[2:], shape[2:]
        windows, counts = zip(*_merged(self._windows(sizes, lengths)), strict=True)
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

    @property
    def _cuts_patches(self) -> bool:
        """Whether its windows tile an image of few channels, which makes it a plain matmul."""
        stride, padding, dilation = map(tuple, self.settings)
        are_tiles = stride == self.taps and not any(padding) and set(dilation) == {1}
        return are_tiles and self.groups == 1 and self.inputs < _FEW_CHANNELS <= self._patch_size

    @property
    def _patch_size(self) -> int:
        return self.inputs * math.prod(self.taps)

    @property
    def _patch_strides(self) -> Shape:
        """Of a channel and the taps, in the order in which the weights lie."""
        return dense_strides(self.weight.shape[1:], [x - 1 for x in self.weight.order if x])

    def _in_patch(self, number: Index) -> Indices:
        return delinearize(number, self.weight.shape[1:], self._patch_strides)

    def _patch(self, wide: View, over: Shape, row: Index, number: Index) -> Expr:
        sample, *at = delinearize(row, over)
        channel, *taps = self._in_patch(number)
        return self._wide(wide, sample, ZERO, channel, at, taps)

    def _of_patches(self, a: Body, b: Body, rows: int, columns: int, k: int) -> View:
        """Each side takes a line and k."""
        sides = (lambda i: a(i[1:])), (lambda i: b(i[1:]))
        return batched_matmul(self._graph, *sides, (1, rows, columns, k), self._precision)

    def _from_patches(self, wide: View, shape: Shape) -> Body:
        over = shape[0], *shape[2:]
        result = self._of_patches(
            lambda i: self._patch(wide, over, *i),
            lambda i: self.weight[(i[0], *self._in_patch(i[1]))],
            *(math.prod(over), self.outputs, self._patch_size),
        )
        return lambda i: result[0, linearize((i[0], *i[2:]), dense_strides(over)), i[1]]

    def _into_patches(self, strided: View) -> Body:
        over = strided.shape[0], *strided.shape[2:]
        result = self._of_patches(
            lambda i: _at_row(strided, *i),
            lambda i: self.weight[(i[1], *self._in_patch(i[0]))],
            *(math.prod(over), self._patch_size, self.outputs),
        )

        def body(i: Indices) -> Expr:
            places = [x // size for x, size in zip(i[2:], self.taps, strict=True)]
            taps = [x % size for x, size in zip(i[2:], self.taps, strict=True)]
            inside = all_of(map(below, places, over[1:]))
            row = linearize((i[0], *places), dense_strides(over))
            return masked(inside, result[0, row, linearize((i[1], *taps), self._patch_strides)])

        return body

    def _patches_gradient(self, wide: View, strided: View) -> Body:
        over = strided.shape[0], *strided.shape[2:]
        result = self._of_patches(
            lambda i: _at_row(strided, i[1], i[0]),
            lambda i: self._patch(wide, over, i[1], i[0]),
            *(self.outputs, self._patch_size, math.prod(over)),
        )
        return lambda i: result[0, i[0], linearize(i[1:], self._patch_strides)]

    def strided_side(self, wide: View, shape: Shape, channels_last: bool) -> Body:
        if not self._is_matmul(shape):
            return super().strided_side(wide, shape, channels_last)
        if self._cuts_patches:
            return self._from_patches(wide, shape)
        return self._matmul(wide, shape, channels_last, self.weight.__getitem__, False)

    def wide_side(self, strided: View, shape: Shape, channels_last: bool) -> Body:
        if not self._is_matmul(strided.shape):
            return super().wide_side(strided, shape, channels_last)
        if self._cuts_patches:
            return self._into_patches(strided)
        return self._matmul(strided, shape, channels_last, self._transposed_weight, True)

    def _pointwise_gradient(self, wide: View, strided: View) -> Body:
        """With the channels first, a matmul for each sample saves copying both sides."""
        batch, places = wide.shape[0], math.prod(wide.shape[2:])
        copied = places * (self.inputs + self.outputs) * wide.type.size
        are_first = wide.strides[1] == strided.strides[1] == places and not places % 8
        apart = batch if are_first and 4 * self.inputs * self.outputs < copied else 1
        k = batch * places // apart

        def side(image: View, count: int) -> Body:
            def body(i: Indices) -> Expr:
                sample, group = delinearize(i[0], (apart, self.groups))
                return _at_row(image, sample * k + i[2], group * count + i[1])

            return body

        sides = side(strided, self.outputs), side(wide, self.inputs)
        sizes = apart * self.groups, self.outputs, self.inputs, k
        parts = batched_matmul(self._graph, *sides, sizes, self._precision)

        def term(i: Indices) -> Expr:
            return parts[i[0] * self.groups + i[1] // self.outputs, i[1] % self.outputs, i[2]]

        if apart == 1:
            return lambda i: term((ZERO, *i))
        total = self._graph.reduce("add", (apart, *self.weight.shape[:2]), [0], term)
        return lambda i: total[0, i[0], i[1]]

    def weight_gradient(self, wide: View, strided: View) -> Body:
        """A matmul for each group, whose k counts the batch and their places."""
        if not self._is_matmul(strided.shape):
            return super().weight_gradient(wide, strided)
        if self._cuts_patches:
            return self._patches_gradient(wide, strided)
        over, taps = (strided.shape[0], *strided.shape[2:]), math.prod(self.taps)
        windows = self._windows(wide.shape[2:], strided.shape[2:])
        if all(window.is_pointwise for window in windows):
            return self._pointwise_gradient(wide, strided)

        bundle = self._bundled_groups
        groups, inputs, outputs = self.groups // bundle, self.inputs * bundle, self.outputs * bundle

        def gradient(i: Indices) -> Expr:
            return _at_row(strided, i[2], i[0] * outputs + i[1])

        matrix = Window(taps * inputs, taps * inputs)
        problem = Contraction(groups, 1, math.prod(over), outputs, (matrix,), self._precision)
        convolution = Contraction(wide.shape[0], groups, inputs, outputs, windows, self._precision)
        result = self._graph.contraction(
            problem, wide.__getitem__, gradient, dense_strides(problem.shape), convolution
        )

        def element(i: Indices) -> Expr:
            channel = i[0] % outputs // self.outputs * self.inputs + i[1]
            row = linearize((*i[2:], channel), dense_strides((*self.taps, inputs)))
            return result[i[0] // outputs, i[0] % outputs, row]

        return element

    @property
    def _bundled_groups(self) -> int:
        """Narrow groups share a weight gradient's tile, of which only the diagonal is kept."""
        most = 128 // PRECISIONS[self._precision].size // max(self.inputs, self.outputs)
        if self._precision in ("split", "f64"):
            return 1
        return max(count for count in range(1, max(most, 1) + 1) if not self.groups % count)
