"""Products and convolutions. Large ones call the hand-written kernels; the rest are reductions."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ....compiler.graph.expressions import TRUE, Expr, below, masked, within
from ....compiler.graph.indices import Indices, dense_strides
from ....compiler.graph.nodes import Body, View, permuted
from ....compiler.graph.types import BF16, Type
from .movement import padded
from .table import Site, composes, lowers
from .windows import each_axis

_LARGE = 1 << 22  # multiplications


def _dense(site: Site, x: View, type: Type) -> View:
    fits = x.type is type and x.strides == dense_strides(x.shape)
    return x if fits else site.graph.map(x.shape, lambda i: x[i].to(type))


def _stored_type(x: View) -> Type:
    """The hand-written kernels have no bfloat16, and tf32 holds every one."""
    return x.type.held if x.type is BF16 else x.type


@lowers("mm bmm")
def _product(site: Site, a: View, b: View, *_: Any) -> Body:
    (*batch, m, k), n = a.shape, b.shape[-1]
    if a.type.is_float and math.prod(a.shape) * n >= _LARGE and min(m, n) > 4:
        swap, operands = [*range(len(batch)), len(batch) + 1, len(batch)], []
        for x in (a, b):
            transposed = x.strides[-2] < x.strides[-1]
            operands += [
                _dense(site, permuted(x, swap) if transposed else x, _stored_type(x)),
                transposed,
            ]
        return site.call(
            "product", (*batch, m, n), a.type.held, *operands, a.type is BF16
        ).__getitem__

    def term(i: Indices) -> Expr:
        *outer, row, column, step = i
        return a[(*outer, row, step)] * b[(*outer, step, column)]

    total = site.graph.reduce("add", (*batch, m, n, k), [len(a.shape)], term)
    return lambda i: total[(*i, 0)]


@lowers("addmm baddbmm")
def _added(site: Site, x: View, a: View, b: View, beta: float = 1, alpha: float = 1) -> Body:
    product = _product(site, a, b)
    return lambda i: product(i) * alpha + x[i] * beta if beta else product(i) * alpha


@composes("addbmm")
def _addbmm(x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **scales: Any) -> torch.Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales)


class _Geometry:
    """The two sides of a convolution are the wide one, which it pads, and the strided one."""

    def __init__(self, weight: View, stride: Any, padding: Any, dilation: Any, groups: int) -> None:
        self.weight, self.taps, self.groups = weight, weight.shape[2:], groups
        self.outputs, self.inputs = weight.shape[0] // groups, weight.shape[1]  # of one group
        self.settings = [each_axis(x, len(self.taps)) for x in (stride, padding, dilation)]

    def _wide(self, wide: View, image: Any, outer: Any, inner: Any, at: Any, taps: Any) -> Expr:
        parts = zip(at, taps, *self.settings, strict=True)
        places = (x * step + tap * gap - pad for x, tap, step, pad, gap in parts)
        return padded(wide, (image, outer // self.outputs * self.inputs + inner, *places))

    def _sum(self, site: Site, shape: Sequence[int], over: Sequence[int], term: Any) -> Body:
        axes, rank = range(len(shape), len(shape) + len(over)), len(shape)
        total = site.graph.reduce("add", (*shape, *over), axes, lambda i: term(i[:rank], i[rank:]))
        return lambda i: total[(*i, *[0] * len(over))]

    def strided_side(self, site: Site, wide: View, shape: Sequence[int]) -> Body:
        work = math.prod((*shape, self.inputs, *self.taps))
        if wide.type.is_float and len(self.taps) == 2 and work >= _LARGE and self.inputs > 1:
            type = _stored_type(wide)
            arrays = (_dense(site, x, type) for x in (wide, self.weight))
            settings = (*self.settings, self.groups, wide.type is BF16)
            return site.call("convolution", shape, type, *arrays, *settings).__getitem__

        def term(i: Indices, r: Indices) -> Expr:
            return self._wide(wide, i[0], i[1], r[0], i[2:], r[1:]) * self.weight[(i[1], *r)]

        return self._sum(site, shape, (self.inputs, *self.taps), term)

    def wide_side(self, site: Site, strided: View, shape: Sequence[int]) -> Body:
        def term(i: Indices, r: Indices) -> Expr:
            outer, inside, places = i[1] // self.inputs * self.outputs + r[0], TRUE, []
            for x, tap, size, step, pad, gap in zip(
                i[2:], r[1:], strided.shape[2:], *self.settings, strict=True
            ):
                at = x + pad - tap * gap
                inside &= within(at, size * step) & below(at % step, 1)
                places.append(at // step)
            weight = self.weight[(outer, i[1] % self.inputs, *r[1:])]
            return masked(inside, strided[(i[0], outer, *places)] * weight)

        return self._sum(site, shape, (self.outputs, *self.taps), term)

    def weight_gradient(self, site: Site, wide: View, strided: View) -> Body:
        def term(i: Indices, r: Indices) -> Expr:
            return self._wide(wide, r[0], i[0], i[1], r[1:], i[2:]) * strided[(r[0], i[0], *r[1:])]

        return self._sum(site, self.weight.shape, (strided.shape[0], *strided.shape[2:]), term)


@lowers("convolution")
def _convolution(site: Site, x: View, weight: View, bias: View | None, *settings: Any) -> Body:
    stride, padding, dilation, transposed, _, groups = settings
    geometry = _Geometry(weight, stride, padding, dilation, groups)
    total = (geometry.wide_side if transposed else geometry.strided_side)(site, x, site.shape)
    return (lambda i: total(i) + bias[i[1:2]]) if bias else total


@lowers("convolution_backward")
def _gradients(site: Site, gradient: View, x: View, weight: View, _: Any, *settings: Any) -> Any:
    stride, padding, dilation, transposed, _, groups, wanted = settings
    geometry = _Geometry(weight, stride, padding, dilation, groups)
    side = geometry.strided_side if transposed else geometry.wide_side
    others = [0, *range(2, len(x.shape))]
    makers = (
        functools.partial(side, site, gradient, x.shape),
        functools.partial(
            geometry.weight_gradient, site, *(x, gradient)[:: -1 if transposed else 1]
        ),
        functools.partial(site.graph.reduce, "add", gradient.shape, others, gradient.__getitem__),
    )
    return [make() if needed else None for make, needed in zip(makers, wanted, strict=True)]
