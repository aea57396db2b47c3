"""Pooling over 1 to 3 axes, and its gradients."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....compiler.graph.centred import matches
from ....compiler.graph.expressions import (
    TRUE,
    Expr,
    below,
    checked_index,
    constant,
    masked,
    value_of,
    where,
    within,
)
from ....compiler.graph.indices import Index, Indices, delinearize, dense_strides, linearize
from ....compiler.graph.nodes import Body, View
from ....compiler.graph.types import S32
from .indexing import scattered
from .table import COMPOSITES, RULES, Site

_UNROLLED_TAPS = 32


class Windows(NamedTuple):
    """`tap` takes a result's indices and a window's, and gives the input's, and if they exist."""

    taps: tuple[int, ...]
    tap: Callable[[Indices], tuple[Indices, Expr]]
    divisor: Body  # of an average

    def reduce(self, site: Site, op: str, shape: Sequence[int], body: Body) -> Body:
        axes = range(len(shape), len(shape) + len(self.taps))
        found = site.graph.reduce(op, (*shape, *self.taps), axes, body, _UNROLLED_TAPS)
        return lambda i: found[(*i[: len(shape)], *[0] * len(self.taps))]


def each_axis(values: Any, rank: int) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return values * rank if len(values) == 1 else values


def _product(factors: Any) -> Expr:
    return functools.reduce(Expr.__mul__, factors)


def _sliding(
    x: View, rank: int, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1,
    with_padding: bool = False,
) -> Windows:  # fmt: skip
    size, stride, padding, dilation = (
        each_axis(y, rank) for y in (size, stride or size, padding, dilation)
    )
    lengths = x.shape[-rank:]

    def tap(i: Indices) -> tuple[Indices, Expr]:
        parts = zip(i[-2 * rank : -rank], i[-rank:], stride, dilation, padding, strict=True)
        at = [out * step + n * gap - pad for out, n, step, gap, pad in parts]
        return (*i[: -2 * rank], *at), functools.reduce(Expr.__and__, map(within, at, lengths))

    def covered(out: Index, taps: int, step: int, pad: int, length: int) -> Expr:
        start, margin = value_of(out * step - pad, S32), pad * with_padding
        return (start + taps).min(length + margin) - start.max(-margin)

    return Windows(
        tuple(size),
        tap,
        lambda i: _product(map(covered, i[-rank:], size, stride, padding, lengths)),
    )


def _adaptive(x: View, shape: Sequence[int]) -> Windows:
    rank, lengths = len(shape), x.shape[-len(shape) :]

    def bounds(out: Index, length: int, count: int) -> tuple[Index, Index]:
        return out * length // count, (out * length + length + count - 1) // count

    def tap(i: Indices) -> tuple[Indices, Expr]:
        spans = list(map(bounds, i[-2 * rank : -rank], lengths, shape))
        at = [start + n for (start, _), n in zip(spans, i[-rank:], strict=True)]
        inside = (below(index, end) for index, (_, end) in zip(at, spans, strict=True))
        return (*i[: -2 * rank], *at), functools.reduce(Expr.__and__, inside)

    def count(i: Indices) -> Expr:
        return _product(value_of(b - a, S32) for a, b in map(bounds, i[-rank:], lengths, shape))

    taps = (n // m + 2 * bool(n % m) if m else 0 for n, m in zip(lengths, shape, strict=True))
    return Windows(tuple(taps), tap, count)


def _averaging(
    x: View, rank: int, size: Any, stride: Any = (), padding: Any = 0, *more: Any
) -> Windows:
    _, with_padding, divisor = (*more, *(False, True, None)[len(more) :])
    windows = _sliding(x, rank, size, stride, padding, 1, bool(with_padding))
    return windows._replace(divisor=lambda _: constant(divisor, S32)) if divisor else windows


def _average(site: Site, x: View, windows: Windows) -> Body:
    def term(i: Indices) -> Expr:
        at, inside = windows.tap(i)
        return masked(inside, x[at])

    total = windows.reduce(site, "add", site.shape, term)
    return lambda i: total(i) / windows.divisor(i).to(site.type.compute_type)


def _average_gradient(site: Site, gradient: View, windows: Windows) -> View:
    def update(i: Indices) -> tuple[Indices, Expr, Expr]:
        (at, inside), own = windows.tap(i), i[: len(gradient.shape)]
        return at, gradient[own] / windows.divisor(own).to(site.type.compute_type), inside

    space = (*gradient.shape, *windows.taps)
    return scattered(site, "add", lambda _: constant(0, site.type), space, update)


def _maximum(site: Site, x: View, windows: Windows) -> tuple[Body, Body]:
    rank = len(windows.taps)

    def term(i: Indices) -> Expr:
        at, inside = windows.tap(i)
        return masked(inside, x[at], x.type.limits[0])

    def position(i: Indices) -> Expr:
        """Of the first maximum, or less than 0 by that of the last NaN."""
        (at, inside), value = windows.tap(i), term(i)
        own = value_of(linearize(at[-rank:], dense_strides(x.shape[-rank:])))
        return where(
            inside & matches(value, best(i)), where(value.ne(value), ~own, own), own.type.limits[1]
        )

    best = windows.reduce(site, "max", site.shape, term)
    first = windows.reduce(site, "min", site.shape, position)
    return best, lambda i: where(first(i) < 0, ~first(i), first(i))


def _maximum_gradient(rank: int, site: Site, gradient: View, x: View, *given: Any) -> View:
    def update(i: Indices) -> tuple[Indices, Expr, Expr]:
        at = checked_index(given[-1][i], math.prod(x.shape[-rank:]))
        return (*i[:-rank], *delinearize(at, x.shape[-rank:])), gradient[i], TRUE

    return scattered(site, "add", lambda _: constant(0, site.type), gradient.shape, update)


def _register(n: int) -> None:
    rules: dict[str, Callable[..., Any]] = {
        "avg_pool{}d": lambda site, x, *rest: _average(site, x, _averaging(x, n, *rest)),
        "avg_pool{}d_backward": lambda site, y, x, *rest: _average_gradient(
            site, y, _averaging(x, n, *rest)
        ),
        "_adaptive_avg_pool{}d": lambda site, x, _: _average(
            site, x, _adaptive(x, site.shape[-n:])
        ),
        "_adaptive_avg_pool{}d_backward": lambda site, y, x: _average_gradient(
            site, y, _adaptive(x, y.shape[-n:])
        ),
        "max_pool{}d_with_indices": lambda site, x, *rest: _maximum(
            site, x, _sliding(x, n, *rest[:4])
        ),
        "adaptive_max_pool{}d": lambda site, x, _: _maximum(site, x, _adaptive(x, site.shape[-n:])),
        "max_pool{}d_with_indices_backward": functools.partial(_maximum_gradient, n),
        "adaptive_max_pool{}d_backward": functools.partial(_maximum_gradient, n),
    }
    RULES.update({name.format(n): rule for name, rule in rules.items()})


_register(2)
_register(3)


def _triangle(x: Tensor) -> Tensor:
    return (1 - x).clamp(min=0)


def _cubic(x: Tensor) -> Tensor:
    """Keys's filter, with a = -0.5."""
    near, far = (1.5 * x - 2.5) * x * x + 1, ((x - 5) * x + 8) * x * -0.5 + 2
    return torch.where(x < 1, near, far * (x < 2))


def _smoothed(shape: Any, radius: int, x: Tensor, size: Any, corners: bool, *scales: Any) -> Tensor:
    """Interpolation with antialiasing, one axis after the other."""
    if not x.is_floating_point():
        return NotImplemented
    for axis, count, given in zip((3, 2), size[::-1], (*scales, None, None)[1::-1], strict=True):
        length = x.shape[axis]
        scale = 1 / given if given else length / count
        scale = (length - 1) / max(count - 1, 1) * (count > 1) if corners else scale
        stretch, wide = max(scale, 1), {"dtype": torch.float64, "device": x.device}
        centres = (torch.arange(count, **wide)[:, None] + 0.5) * scale
        taps = (centres - radius * stretch + 0.5).floor() + torch.arange(
            2 * math.ceil(radius * stretch) + 1, **wide
        )
        inside = (taps >= 0) & (taps < (centres + radius * stretch + 0.5).floor().clamp(max=length))
        weights = shape(((taps + 0.5 - centres) / stretch).abs()) * inside
        weights = (weights / weights.sum(1, keepdim=True)).to(
            torch.promote_types(x.dtype, torch.float32)
        )
        taken = x.movedim(axis, -1)[..., taps.clamp(0, length - 1).long()]
        x = (taken * weights).where(inside, 0).sum(-1).movedim(-1, axis)
    return x


COMPOSITES["_upsample_bilinear2d_aa.default"] = functools.partial(_smoothed, _triangle, 1)
COMPOSITES["_upsample_bicubic2d_aa.default"] = functools.partial(_smoothed, _cubic, 2)
