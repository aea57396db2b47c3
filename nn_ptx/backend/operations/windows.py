"""Pooling over 1 to 3 axes and its gradients, and those interpolations that need rules."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....compiler.graph.buffers import View
from ....compiler.graph.builder import Body
from ....compiler.graph.expressions import Expr, constant, value_of, where
from ....compiler.graph.indices import Indices, dense_strides, linearize
from ....compiler.graph.operators import pooling
from ....compiler.graph.operators.interpolation import (
    CUBIC,
    LINEAR,
    NEAREST,
    NEAREST_EXACT,
    Resampling,
    interpolation_gradient,
)
from ....compiler.graph.operators.pooling import Pooling, adaptive, sliding
from ....compiler.graph.types import F32, S32
from .table import COMPOSITES, RULES, Site


def _averaging(
    x: View, rank: int, size: Any, stride: Any = (), padding: Any = 0, *more: Any
) -> Pooling:
    _, with_padding, divisor = (*more, *(False, True, None)[len(more) :])
    windows = sliding(x, rank, size, stride, padding, 1, bool(with_padding))
    return windows._replace(divisor=lambda _: constant(divisor, S32)) if divisor else windows


def _average_gradient(site: Site, gradient: View, x: View, windows: Pooling) -> Body:
    def share(_: Indices, result: Indices) -> Expr:
        return gradient[result] / windows.divisor(result).to(site.type.compute_type)

    return pooling.gradient(site.graph, x, windows, gradient.shape, share)


def _average(site: Site, x: View, windows: Pooling) -> Body:
    return pooling.average(site.graph, x, windows, site.shape)


def _maximum(site: Site, x: View, windows: Pooling) -> tuple[Body, Body]:
    return pooling.maximum(site.graph, x, windows, site.shape)


def _maximum_gradient(site: Site, gradient: View, x: View, chosen: View, windows: Pooling) -> Body:
    plane = x.shape[-len(windows.taps) :]

    def share(own: Indices, result: Indices) -> Expr:
        position = value_of(linearize(own[-len(plane) :], dense_strides(plane)))
        is_chosen = chosen[result].to(position.type).eq(position) & site.exists(result)
        return where(is_chosen, gradient[result], 0)

    return pooling.gradient(site.graph, x, windows, gradient.shape, share)


def _register(n: int) -> None:
    rules: dict[str, Callable[..., Any]] = {
        "avg_pool{}d": lambda site, x, *rest: _average(site, x, _averaging(x, n, *rest)),
        "avg_pool{}d_backward": lambda site, y, x, *rest: _average_gradient(
            site, y, x, _averaging(x, n, *rest)
        ),
        "_adaptive_avg_pool{}d": lambda site, x, _: _average(site, x, adaptive(x, site.shape[-n:])),
        "_adaptive_avg_pool{}d_backward": lambda site, y, x: _average_gradient(
            site, y, x, adaptive(x, y.shape[-n:])
        ),
        "max_pool{}d_with_indices": lambda site, x, *rest: _maximum(
            site, x, sliding(x, n, *rest[:4])
        ),
        "adaptive_max_pool{}d": lambda site, x, _: _maximum(site, x, adaptive(x, site.shape[-n:])),
        "max_pool{}d_with_indices_backward": lambda site, y, x, *rest: _maximum_gradient(
            site, y, x, rest[-1], sliding(x, n, *rest[:4])
        ),
        "adaptive_max_pool{}d_backward": lambda site, y, x, chosen: _maximum_gradient(
            site, y, x, chosen, adaptive(x, y.shape[-n:])
        ),
    }
    RULES.update({name.format(n): rule for name, rule in rules.items()})


_register(2)
_register(3)


def _scale(length: int, count: int, given: float | None, corners: bool) -> float:
    """How far apart an interpolation's results lie in its input."""
    if corners:
        return (length - 1) / max(count - 1, 1) * (count > 1)
    return 1 / given if given and given > 0 else length / count


def _interpolation_gradient(
    kind: str, site: Site, gradient: View, counts: Any, shape: Any, *settings: Any
) -> View:
    """The settings are whether corners are aligned, unless it takes the nearest, and the scales."""
    is_nearest = kind in (NEAREST, NEAREST_EXACT)
    corners, *scales = (False, *settings) if is_nearest else settings
    type = F32 if is_nearest else site.type.compute_type
    ways = []
    for length, count, given in itertools.zip_longest(shape[2:], counts, scales):
        scale = _scale(length, count, given, corners)
        before = 0 if corners or kind == NEAREST else 0.5
        ways.append(
            Resampling(kind, length, count, scale, before, 0 if is_nearest else before, type)
        )
    return interpolation_gradient(site.graph, gradient, ways)


INTERPOLATIONS = {f"upsample_nearest{n}d": NEAREST for n in (1, 2, 3)}
INTERPOLATIONS |= {f"_upsample_nearest_exact{n}d": NEAREST_EXACT for n in (1, 2, 3)}
INTERPOLATIONS |= {f"upsample_{x}": LINEAR for x in ("linear1d", "bilinear2d", "trilinear3d")}
INTERPOLATIONS["upsample_bicubic2d"] = CUBIC
for _name, _kind in INTERPOLATIONS.items():
    RULES[f"{_name}_backward"] = functools.partial(_interpolation_gradient, _kind)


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
        scale = _scale(length, count, given, corners)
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
