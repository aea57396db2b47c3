"""Layers in the compiler's own graph, as the PyTorch backend would trace them, at random sizes."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

from ...compiler.graph import functions as f
from ...compiler.graph.buffers import View
from ...compiler.graph.builder import GraphBuilder
from ...compiler.graph.centred import centred
from ...compiler.graph.expressions import Expr, fma, where
from ...compiler.graph.indices import Index, Indices, delinearize, dense_strides, linearize
from ...compiler.graph.operators.matmul import _oriented
from ...compiler.graph.operators.movement import padded
from ...compiler.graph.problems import Contraction, Window, exact_precision
from ...compiler.graph.types import BF16, F16, F32, Type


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

    def map(
        self, function: Callable[..., Expr], x: View, *others: View, type: Type | None = None
    ) -> View:
        def body(i: Indices) -> Expr:
            return function(*(y[i].widened for y in (x, *others))).to(type or self.type)

        return self.graph.map(x.shape, body, dense_strides(x.shape, x.order))

    def per_channel(self, x: View) -> View:
        return self.input(x.shape[1], *[1] * len(x.shape[2:]))

    def activation(self, x: View) -> View:
        is_quick = self.type.bits == 16
        sigmoid, tanh = (f.quick_sigmoid, f.quick_tanh) if is_quick else (f.sigmoid, f.tanh)
        share = f.quick_normal_share if is_quick else f.normal_share
        functions = [
            *[lambda x: x.max(0)] * 2,
            lambda x: where(x > 0, x, x * 0.01),
            lambda x: x * (x + 3).max(0).min(6) * (1 / 6),
            lambda x: x * sigmoid(x),
            lambda x: x * share(x),
            lambda x: x * tanh(f.log1p(f.exp(x))),
            *(sigmoid, tanh),
        ]
        return self.map(self.rng.choice(functions), x)

    def reduce(
        self,
        op: str,
        x: View,
        axes: Sequence[int],
        term: Callable[..., Expr] | None = None,
        *others: View,
    ) -> View:
        def body(i: Indices) -> Expr:
            return term(*(y[i].widened for y in (x, *others))) if term else x[i].widened

        return self.graph.reduce(op, x.shape, axes, body)

    def mean(self, x: View, axes: Sequence[int], *term: Any) -> View:
        count = math.prod(x.shape[axis] for axis in axes)
        return self.map(lambda y: y / count, self.reduce("add", x, axes, *term), type=F32)

    def exponentials(self, x: View, axis: int, kind: str) -> tuple[View, View]:
        largest = self.reduce("max", x, [axis])
        return largest, self.reduce("add", x, [axis], lambda y, top: centred(kind, top, y), largest)

    def softmax(self, x: View, axis: int) -> View:
        """Times the row's length, so that float16 keeps its digits."""
        kind = "quick_exp" if self.type.bits == 16 else "exp"
        return self.map(
            lambda y, top, total: centred(kind, top, y) * (x.shape[axis] / total),
            x,
            *self.exponentials(x, axis, kind),
        )

    def normalised(self, x: View, axes: Sequence[int], scale: View, shift: View) -> View:
        mean = self.mean(x, axes)
        variance = self.mean(x, axes, lambda y, centre: centred("square", centre, y), mean)
        inverse = self.map(lambda y: 1 / f.sqrt(y + 1e-5), variance, type=F32)
        return self.map(
            lambda y, m, r, a, b: fma((y - m) * r, a, b), x, mean, inverse, scale, shift
        )

    def layer_norm(self, x: View) -> View:
        return self.normalised(x, [len(x.shape) - 1], *(self.input(x.shape[-1]) for _ in "ab"))

    def rms_norm(self, x: View) -> View:
        squares = self.mean(x, [len(x.shape) - 1], lambda y: y * y)
        inverse = self.map(lambda y: 1 / f.sqrt(y + 1e-6), squares, type=F32)
        return self.map(lambda y, r, w: y * r * w, x, inverse, self.input(x.shape[-1]))

    def _windows(
        self, x: View, taps: int, stride: int, padding: int, dilation: int = 1
    ) -> list[Window]:
        reach = 2 * padding - (taps - 1) * dilation - 1
        return [
            Window(n, (n + reach) // stride + 1, taps, stride, padding, dilation)
            for n in x.shape[2:]
        ]

    def pool(self, x: View, taps: int, stride: int, padding: int = 0) -> View:
        op, rank = self.rng.choice(["max", "add"]), len(x.shape)
        shape = (*x.shape[:2], *(y.length for y in self._windows(x, taps, stride, padding)))

        def term(i: Indices) -> Expr:
            at = (y * stride + tap - padding for y, tap in zip(i[2:rank], i[rank:], strict=True))
            return padded(x, (*i[:2], *at), -math.inf if op == "max" else 0)

        space = (*shape, *[taps] * (rank - 2))
        found = self.graph.reduce(op, space, range(rank, len(space)), term, 32)
        scale = taps ** (2 - rank) if op == "add" else 1
        return self.graph.map(
            shape,
            lambda i: (found[(*i, *[0] * (rank - 2))] * scale).to(self.type),
            dense_strides(shape, x.order),
        )

    def depthwise(self, x: View, taps: int, stride: int) -> View:
        windows, padding = self._windows(x, taps, stride, taps // 2), taps // 2
        shape, window = (*x.shape[:2], *(y.length for y in windows)), [taps] * len(windows)
        weights = self.input(x.shape[1], *window)

        def body(i: Indices) -> Expr:
            total = None
            for n in range(math.prod(window)):
                tap = delinearize(Index((), n), window)
                at = (y * stride + own - padding for y, own in zip(i[2:], tap, strict=True))
                a, b = padded(x, (*i[:2], *at)), weights[(i[1], *tap)]
                total = a * b if total is None else fma(a, b, total)
            return total.to(self.type)  # pyright: ignore[reportOptionalMemberAccess]

        return self.graph.map(shape, body, dense_strides(shape, x.order))

    def precision(self, allows_tf32: bool) -> str:
        return "tf32" if self.type is F32 and allows_tf32 else exact_precision(self.type)

    def product(self, a: View, b: View) -> View:
        """Each is [batch, line, k]. The result is scaled, so that values stay near 1."""
        found = _oriented(self.graph, a, b, self.precision(self.allows_tf32))
        shape, scale = (*a.shape[:2], b.shape[1]), a.shape[2] ** -0.5
        return self.graph.map(shape, lambda i: (found[i] * scale).to(self.type))

    def linear(self, x: View, outputs: int) -> View:
        """Of [1, rows, inputs]."""
        weights = self.input(1, outputs, x.shape[2], order=(0, 2, 1) if self.chance(0.2) else None)
        y = self.product(x, weights)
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
        padding, rank = (taps - 1) // 2 * dilation * self.chance(0.7), len(x.shape)
        windows = self._windows(x, taps, stride, padding, dilation)
        if transposed:
            more = (taps - 1) * dilation + 1 - 2 * padding
            windows = [y._replace(length=(y.size - 1) * stride + more) for y in windows]
        lengths, channels = [y.length for y in windows], x.shape[1] // groups
        is_joined = taps == stride == 1
        if is_joined:
            windows = [Window(*[math.prod(lengths)] * 2)]
        precision = self.precision(self.allows_tf32 or self.chance(0.8))
        problem = Contraction(
            x.shape[0], groups, channels, filters, tuple(windows), precision, transposed
        )
        is_last = x.strides[1] == 1
        shape = (x.shape[0], groups * filters, *lengths)
        weights = self.input(
            shape[1],
            channels,
            *[taps] * len(windows),
            order=channels_last(len(problem.shape)) if is_last else None,
        )
        found = self.graph.contraction(
            problem,
            lambda i: x[(*i[:2], *delinearize(i[2], lengths)) if is_joined else i],
            lambda i: weights[i[1:]],
            dense_strides(problem.shape, channels_last(len(problem.shape)) if is_last else None),
        )
        bias, scale = self.input(shape[1]), (channels * taps ** (rank - 2)) ** -0.5

        def body(i: Indices) -> Expr:
            at = (*i[:2], linearize(i[2:], dense_strides(lengths))) if is_joined else i
            return fma(found[at], scale, bias[i[1:2]].widened).to(self.type)

        return self.graph.map(shape, body, dense_strides(shape, x.order))

    def shuffled(self, x: View) -> View:
        """With its axes in another order."""
        order = list(range(len(x.shape)))
        while order == sorted(order):
            self.rng.shuffle(order)
        return x.permuted(order)
