"""The gradient of an interpolation. Along one axis after another, each input gathers its shares."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..buffers import View
from ..builder import GraphBuilder
from ..expressions import Expr, apply, constant, masked, value_of, where, within
from ..indices import Index, Indices, with_index
from ..types import Type

NEAREST, NEAREST_EXACT, LINEAR, CUBIC = "nearest", "nearest_exact", "linear", "cubic"
_SHARPNESS = -0.75  # of the cubic filter
_UNROLLED_TAPS = 12


def cubic_weights(t: Expr) -> list[Expr]:
    """Of the four elements around a point that lies so far beyond the second."""

    def near(x: Expr) -> Expr:
        return ((x * (_SHARPNESS + 2) - (_SHARPNESS + 3)) * x) * x + 1

    def far(x: Expr) -> Expr:
        return ((x * _SHARPNESS - 5 * _SHARPNESS) * x + 8 * _SHARPNESS) * x - 4 * _SHARPNESS

    return [far(t + 1), near(t), near(1 - t), far(2 - t)]


class Resampling(NamedTuple):
    """Along one axis. Result n lies at `(n + before) * scale - after` in the input."""

    kind: str
    length: int  # of the input
    new_length: int
    scale: float
    before: float
    after: float
    type: Type  # in which that is computed

    def weight(self, element: Index, result: Index) -> Expr:
        point = (value_of(result).to(self.type) + self.before) * self.scale - self.after
        point = point.max(0) if self.kind == LINEAR else point
        left = apply("floor", point)
        beyond = point - left
        taps = {0: constant(1, self.type)}
        if self.kind == LINEAR:
            taps = {0: 1 - beyond, 1: beyond}
        elif self.kind == CUBIC:
            taps = dict(enumerate(cubic_weights(beyond), -1))
        own = value_of(element).to(self.type)
        shares = (
            where((left + n).max(0).min(self.length - 1).eq(own), x, 0) for n, x in taps.items()
        )
        return where(within(result, self.new_length), functools.reduce(Expr.__add__, shares), 0)

    def reach(self) -> range:
        """How far from `n * new_length // length` the results lie that element n goes into."""
        number = np.dtype(f"f{self.type.size}").type
        scale, before, after = map(number, (self.scale, self.before, self.after))
        results = np.arange(self.new_length)
        points = (results.astype(number) + before) * scale - after
        last = np.ceil(points) if self.kind in (LINEAR, CUBIC) else np.floor(points)
        ends = np.array([np.floor(points) - (self.kind == CUBIC), last + (self.kind == CUBIC)])
        elements = ends.astype(int).clip(0, self.length - 1)
        distances = results - elements * self.new_length // self.length
        return range(int(distances.min()), int(distances.max()) + 1)


def _gathered(graph: GraphBuilder, gradient: View, axis: int, way: Resampling) -> View:
    reach, type = way.reach(), gradient.type.compute_type

    def result(element: Index, tap: Index) -> Index:
        return element * way.new_length // way.length + tap + reach.start

    weights = graph.map(
        (len(reach), way.length), lambda i: way.weight(i[1], result(i[1], i[0])).to(type)
    )

    def term(i: Indices) -> Expr:
        """An infinity must not spread to the neighbours that have no share in it."""
        at, weight = result(i[axis], i[-1]), weights[i[-1], i[axis]]
        value = masked(within(at, way.new_length), gradient[with_index(i[:-1], axis, at)])
        return where(weight.ne(0), value * weight, 0)

    shape = with_index(gradient.shape, axis, way.length)
    order = [*gradient.order, len(shape)]
    total = graph.reduce("add", (*shape, len(reach)), [len(shape)], term, _UNROLLED_TAPS, order)
    return View(total.buffer, shape, total.strides[:-1])


def interpolation_gradient(graph: GraphBuilder, gradient: View, ways: Sequence[Resampling]) -> View:
    """`ways` are those of the last axes."""
    for axis, way in enumerate(ways, len(gradient.shape) - len(ways)):
        gradient = _gathered(graph, gradient, axis, way)
    return gradient
