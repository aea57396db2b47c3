"""Pooling over 1 to 3 axes, and its gradients."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....compiler.graph.buffers import View
from ....compiler.graph.builder import Body
from ....compiler.graph.expressions import (
    Expr,
    checked_index,
    constant,
)
from ....compiler.graph.indices import Indices, delinearize
from ....compiler.graph.operators import pooling
from ....compiler.graph.operators.pooling import Pooling, adaptive, sliding
from ....compiler.graph.types import S32
from .indexing import scattered
from .table import COMPOSITES, RULES, Site


def _averaging(
    x: View, rank: int, size: Any, stride: Any = (), padding: Any = 0, *more: Any
) -> Pooling:
    _, with_padding, divisor = (*more, *(False, True, None)[len(more) :])
    windows = sliding(x, rank, size, stride, padding, 1, bool(with_padding))
    return windows._replace(divisor=lambda _: constant(divisor, S32)) if divisor else windows


def _average_gradient(site: Site, gradient: View, windows: Pooling) -> View:
    def update(i: Indices) -> tuple[Indices, Expr, Expr]:
        (at, inside) = windows.tap(i)
        own = i[: len(gradient.shape)]
        return at, gradient[own] / windows.divisor(own).to(site.type.compute_type), inside

    space = (*gradient.shape, *windows.taps)
    return scattered(site, "add", lambda _: constant(0, site.type), space, update)


def _average(site: Site, x: View, windows: Pooling) -> Body:
    return pooling.average(site.graph, x, windows, site.shape)


def _maximum(site: Site, x: View, windows: Pooling) -> tuple[Body, Body]:
    return pooling.maximum(site.graph, x, windows, site.shape)


def _maximum_gradient(rank: int, site: Site, gradient: View, x: View, *given: Any) -> View:
    def update(i: Indices) -> tuple[Indices, Expr, Expr]:
        at = checked_index(given[-1][i], math.prod(x.shape[-rank:]))
        return (*i[:-rank], *delinearize(at, x.shape[-rank:])), gradient[i], site.exists(i)

    return scattered(site, "add", lambda _: constant(0, site.type), gradient.shape, update)


def _register(n: int) -> None:
    rules: dict[str, Callable[..., Any]] = {
        "avg_pool{}d": lambda site, x, *rest: _average(site, x, _averaging(x, n, *rest)),
        "avg_pool{}d_backward": lambda site, y, x, *rest: _average_gradient(
            site, y, _averaging(x, n, *rest)
        ),
        "_adaptive_avg_pool{}d": lambda site, x, _: _average(site, x, adaptive(x, site.shape[-n:])),
        "_adaptive_avg_pool{}d_backward": lambda site, y, x: _average_gradient(
            site, y, adaptive(x, y.shape[-n:])
        ),
        "max_pool{}d_with_indices": lambda site, x, *rest: _maximum(
            site, x, sliding(x, n, *rest[:4])
        ),
        "adaptive_max_pool{}d": lambda site, x, _: _maximum(site, x, adaptive(x, site.shape[-n:])),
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
        stretch = max(scale, 1)
        wide = {"dtype": torch.float64, "device": x.device}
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
