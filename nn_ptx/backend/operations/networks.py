"""Softmax and the norms. Other layers and losses go through PyTorch's decompositions."""

from collections.abc import Sequence
from typing import Any

import torch

from ....compiler.graph import functions as f
from ....compiler.graph.centred import centred
from ....compiler.graph.expressions import Expr, fma
from ....compiler.graph.indices import Indices
from ....compiler.graph.nodes import Body, View
from .reductions import moments, reduced, then
from .table import Site, axes_of, composes, lowers


def _exponentials(site: Site, x: View, dim: int, kind: str) -> tuple[View, Body, View]:
    """The largest, each element's exponential about it, and their sum."""
    largest = reduced(site, "max", x, axes_of(x, dim), lambda i: x[i].widened)

    def term(i: Indices) -> Expr:
        return centred(kind, largest[i], x[i])

    return largest, term, reduced(site, "add", x, axes_of(x, dim), term)


@lowers("_softmax")
def _softmax(site: Site, x: View, dim: int, _half_to_float: bool) -> Body:
    _, term, total = _exponentials(site, x, dim, "quick_exp" if site.type.bits == 16 else "exp")
    return lambda i: term(i) * (1 / total[i])


@lowers("_log_softmax")
def _log_softmax(site: Site, x: View, dim: int, _half_to_float: bool) -> Body:
    # The quick exponential is inexact only for terms that add little to the sum.
    largest, _, total = _exponentials(site, x, dim, "quick_exp")
    logarithm = then(site, total, f.log)
    return lambda i: x[i] - largest[i] - logarithm[i]


def _scaled(site: Site, x: Expr, weight: View | None, bias: View | None, at: Any) -> Expr:
    scale, shift = (y and y[at].to(x.type) for y in (weight, bias))
    if scale is None or shift is None:
        return x * scale if scale is not None else x if shift is None else x + shift
    return fma(x, scale, shift)


def _statistics(site: Site, x: View, axes: Sequence[int], eps: float) -> tuple[View, View]:
    variance, mean = moments(site, x, axes)
    return mean, then(site, variance, lambda y: 1 / f.sqrt(y + eps))


@lowers("native_layer_norm")
def _layer_norm(site: Site, x: View, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    mean, inverse = _statistics(site, x, range(len(x.shape))[-len(shape) :], eps)
    return lambda i: _scaled(site, (x[i] - mean[i]) * inverse[i], weight, bias, i), mean, inverse


@lowers("native_group_norm")
def _group_norm(site: Site, x: View, weight: Any, bias: Any, *sizes: Any) -> Any:
    batch, channels, _, groups, eps = sizes
    each, (first, step, *rest) = max(channels // groups, 1), x.strides
    shape = (batch, groups, channels // groups, *x.shape[2:])
    grouped = View(x.node, shape, (first, step * each, step, *rest), x.offset)
    mean, inverse = _statistics(site, grouped, range(2, len(shape)), eps)

    def body(i: Indices) -> Expr:
        group = (i[0], i[1] // each, *i[1:])
        return _scaled(site, (x[i] - mean[group]) * inverse[group], weight, bias, i[1:2])

    return body, mean, inverse


@lowers("_native_batch_norm_legit_no_training")
def _batch_norm(site: Site, x: View, weight: Any, bias: Any, *statistics: Any) -> Any:
    mean, variance, _, eps = statistics
    inverse = then(site, variance, lambda y: 1 / f.sqrt(y.to(site.type.compute_type) + eps))

    def body(i: Indices) -> Expr:
        centred = x[i] - mean[i[1:2]].to(site.type.compute_type)
        return _scaled(site, centred * inverse[i[1:2]], weight, bias, i[1:2])

    return body, mean.__getitem__, inverse.__getitem__


@composes("_cdist_forward")
def _distances(a: torch.Tensor, b: torch.Tensor, p: float, _mode: Any) -> torch.Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)
