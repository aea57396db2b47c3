"""Layers at random sizes, from the operators that the PyTorch backend uses too."""

import math
import random
from collections.abc import Callable, Sequence

from ...compiler.graph import functions as f
from ...compiler.graph.buffers import View
from ...compiler.graph.builder import Body, GraphBuilder
from ...compiler.graph.expressions import Expr, fma, where
from ...compiler.graph.indices import dense_strides
from ...compiler.graph.operators import pooling, reductions
from ...compiler.graph.operators.activations import ACTIVATIONS
from ...compiler.graph.operators.convolution import Convolution
from ...compiler.graph.operators.matmul import matmul
from ...compiler.graph.problems import exact_precision
from ...compiler.graph.types import BF16, F16, F32, Type

Term = Callable[..., Expr]  # of one element of each of some arrays


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


class Layers:
    """Builds one graph. A `small` one is for the CPU device."""

    def __init__(self, rng: random.Random, small: bool) -> None:
        self.graph, self.rng, self.small = GraphBuilder(), rng, small
        self.type = rng.choice([BF16, BF16, F16, F32, F32, F32])
        self.allows_tf32 = self.chance(0.5)
        low, high = (10, 13) if small else (16, 28 - math.log2(self.type.size))
        self.elements = 2 ** (low + (high - low) * rng.random() ** 0.6)  # of the largest array

    def chance(self, share: float) -> bool:
        return self.rng.random() < share

    def size(self, low: int, high: int) -> int:
        """A power of two, a round number or an awkward one."""
        low, high = (min(low, 8), min(high, 40)) if self.small else (low, high)
        x, style = math.exp(self.rng.uniform(math.log(low), math.log(high))), self.rng.random()
        step = 2 ** (round(math.log2(x)) - (0 if style < 0.4 else 3 if style < 0.7 else 99))
        return max(round(round(x / step) * step), 1) if step >= 1 else round(x)

    def leading(self, *rest: int, most: int = 1 << 40) -> int:
        """Fills the graph's elements. It is never 1 or 7 times a power of two above 2.

        So no generated graph is one of the benchmarks' cases.
        """
        x = min(max(round(self.elements / math.prod(rest)), 1), most)
        if self.chance(0.6):
            x -= x % (1 << max(x.bit_length() - 4, 0))
        twos = x & -x
        return x + max(twos // 4, 1) if x > 2 and x // twos in (1, 7) else x

    def input(
        self, *shape: int, order: Sequence[int] | None = None, type: Type | None = None
    ) -> View:
        return self.graph.input(type or self.type, shape, dense_strides(shape, order))

    def rows(self, low: int = 16, high: int = 1 << 17) -> View:
        columns = self.size(low, high)
        return self.input(self.leading(columns), columns)

    def images(self, low: int = 3, high: int = 512, rank: int = 0) -> View:
        rank = rank or self.rng.choice([1, 2, 2, 2, 2, 3, 3])
        side = self.size(*{1: (256, 1 << 17), 2: (7, 512), 3: (8, 96)}[rank])
        first = [self.size(4, 40)] * (rank > 2)
        shape = self.size(low, high), *first, *[side] * min(rank, 2)
        order = channels_last(rank + 2) if self.chance(0.15 if self.type is F32 else 0.6) else None
        return self.input(self.leading(*shape, most=250), *shape, order=order)

    def like(
        self, x: View, body: Body, shape: Sequence[int] = (), type: Type | None = None
    ) -> View:
        """A map with its axes in the order of x's."""
        shape = shape or x.shape
        strides = dense_strides(shape, x.order)
        return self.graph.map(shape, lambda i: body(i).to(type or self.type), strides)

    def map(self, term: Term, x: View, *others: View, type: Type | None = None) -> View:
        return self.like(x, _body(term, x, *others), type=type)

    def reduce(self, op: str, x: View, axes: Sequence[int], term: Term | None = None) -> View:
        return reductions.reduced(self.graph, op, x, axes, _body(term, x))

    def mean(self, x: View, axes: Sequence[int], term: Term | None = None, *others: View) -> View:
        return reductions.mean(self.graph, x, axes, _body(term, x, *others))

    def per_channel(self, x: View) -> View:
        return self.input(x.shape[1], *[1] * len(x.shape[2:]))

    def activation(self, x: View) -> View:
        names = "silu", "gelu", "mish", "sigmoid", "tanh"
        functions = [
            *[lambda y: y.max(0)] * 2,
            lambda y: where(y > 0, y, y * 0.01),
            lambda y: y * (y + 3).max(0).min(6) * (1 / 6),
            *(ACTIVATIONS[name][self.type.bits == 16] for name in names),
        ]
        return self.map(self.rng.choice(functions), x)

    def softmax(self, x: View, axis: int) -> View:
        """Times the row's length, so that float16 keeps its digits."""
        share = reductions.softmax(self.graph, x, [axis], is_quick=self.type.bits == 16)
        return self.like(x, lambda i: share(i) * x.shape[axis])

    def normalised(self, x: View, axes: Sequence[int], scale: View, shift: View) -> View:
        mean, inverse = reductions.norm_statistics(self.graph, x, axes, 1e-5)
        return self.like(
            x, lambda i: reductions.scaled((x[i] - mean[i]) * inverse[i], scale, shift, i)
        )

    def layer_norm(self, x: View) -> View:
        return self.normalised(x, [len(x.shape) - 1], *(self.input(x.shape[-1]) for _ in "ab"))

    def rms_norm(self, x: View) -> View:
        squares = self.mean(x, [len(x.shape) - 1], lambda y: y * y)
        inverse = self.graph.then(squares, lambda y: 1 / f.sqrt(y + 1e-6))
        return self.map(lambda y, r, w: y * r * w, x, inverse, self.input(x.shape[-1]))

    def pool(self, x: View, taps: int, stride: int, padding: int = 0) -> View:
        shape = *x.shape[:2], *_lengths(x, taps, stride, padding)
        windows = pooling.sliding(x, len(shape) - 2, taps, stride, padding, with_padding=True)
        if self.rng.choice([True, False]):
            return self.like(x, pooling.maximum(self.graph, x, windows, shape)[0], shape)
        return self.like(x, pooling.average(self.graph, x, windows, shape), shape)

    def depthwise(self, x: View, taps: int, stride: int) -> View:
        channels, settings = x.shape[1], (stride, taps // 2, 1)
        weights = self.input(channels, 1, *[taps] * len(x.shape[2:]))
        layer = Convolution(self.graph, weights, settings, channels, exact_precision(self.type))
        shape = *x.shape[:2], *_lengths(x, taps, *settings)
        return self.like(x, layer.strided_side(x, shape, False), shape)

    def precision(self, allows_tf32: bool) -> str:
        return "tf32" if self.type is F32 and allows_tf32 else exact_precision(self.type)

    def matmul(self, a: View, b: View) -> View:
        """Each is [batch, line, k]. The result is scaled, so that values stay near 1."""
        total = matmul(self.graph, a, b.permuted((0, 2, 1)), self.precision(self.allows_tf32))
        shape, scale = (*a.shape[:2], b.shape[1]), a.shape[2] ** -0.5
        return self.graph.map(shape, lambda i: (total(i) * scale).to(self.type))

    def linear(self, x: View, outputs: int) -> View:
        """Of [1, rows, inputs]."""
        weights = self.input(1, outputs, x.shape[2], order=(0, 2, 1) if self.chance(0.2) else None)
        y = self.matmul(x, weights)
        return self.map(Expr.__add__, y, self.input(outputs)) if self.chance(0.6) else y

    def convolution(
        self,
        x: View,
        filters: int,
        taps: int,
        stride: int = 1,
        groups: int = 1,
        transposed: bool = False,
    ) -> View:
        dilation = 2 if taps == 3 and stride == 1 and self.chance(0.08) else 1
        padding = (taps - 1) // 2 * dilation * self.chance(0.7)
        settings = stride, padding, dilation
        precision = self.precision(self.allows_tf32 or self.chance(0.8))
        channels, window = x.shape[1] // groups, [taps] * len(x.shape[2:])
        sides = (x.shape[1], filters) if transposed else (groups * filters, channels)
        is_last = x.strides[1] == 1
        weights = self.input(
            *sides, *window, order=channels_last(len(x.shape)) if is_last else None
        )
        layer = Convolution(self.graph, weights, settings, groups, precision)
        shape = x.shape[0], groups * filters, *_lengths(x, taps, *settings, transposed)
        total = (layer.wide_side if transposed else layer.strided_side)(x, shape, is_last)
        bias, scale = self.input(shape[1]), (channels * math.prod(window)) ** -0.5
        return self.like(x, lambda i: fma(total(i), scale, bias[i[1:2]].widened), shape)

    def shuffled(self, x: View) -> View:
        """With its axes in another order."""
        order = list(range(len(x.shape)))
        while order == sorted(order):
            self.rng.shuffle(order)
        return x.permuted(order)


def _body(term: Term | None, *views: View) -> Body:
    return lambda i: term(*(view[i].widened for view in views)) if term else views[0][i].widened


def _lengths(
    x: View, taps: int, stride: int, padding: int, dilation: int = 1, transposed: bool = False
) -> list[int]:
    lost = (taps - 1) * dilation - 2 * padding
    if transposed:
        return [(size - 1) * stride + lost + 1 for size in x.shape[2:]]
    return [(size - lost - 1) // stride + 1 for size in x.shape[2:]]
