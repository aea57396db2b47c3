"""Softmax and the norms. Other layers and losses go through PyTorch's decompositions."""

from typing import Any

import torch

from ....compiler.graph import functions as f
from ....compiler.graph.buffers import View
from ....compiler.graph.builder import Body
from ....compiler.graph.expressions import Expr
from ....compiler.graph.indices import Indices
from ....compiler.graph.operators.reductions import (
    exponentials,
    log_softmax,
    norm_statistics,
    probability,
    scaled,
    softmax,
)
from .table import Site, axes_of, composes, lowers


@lowers("_softmax")
def _softmax(site: Site, x: View, dim: int, _half_to_float: bool) -> Body:
    return softmax(site.graph, x, axes_of(x, dim), is_quick=site.type.bits == 16)


@lowers("ptxgym.softmax_statistics")
def _statistics(site: Site, x: View) -> Any:
    return exponentials(site.graph, x, axes_of(x, -1), is_quick=x.type.bits == 16)


@lowers("ptxgym.probabilities")
def _probabilities(site: Site, x: View, largest: View, total: View, _: Any) -> Body:
    return probability(x, largest, total, is_quick=x.type.bits == 16)


@lowers("_log_softmax")
def _log_softmax(site: Site, x: View, dim: int, _half_to_float: bool) -> Body:
    return log_softmax(site.graph, x, axes_of(x, dim))


@lowers("native_layer_norm")
def _layer_norm(site: Site, x: View, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    mean, inverse = norm_statistics(site.graph, x, range(len(x.shape))[-len(shape) :], eps)
    return lambda i: scaled((x[i] - mean[i]) * inverse[i], weight, bias, i), mean, inverse


@lowers("native_group_norm")
def _group_norm(site: Site, x: View, weight: Any, bias: Any, *sizes: Any) -> Any:
    batch, channels, _, groups, eps = sizes
    each = max(channels // groups, 1)
    (first, step, *rest) = x.strides
    shape = (batch, groups, channels // groups, *x.shape[2:])
    grouped = View(x.buffer, shape, (first, step * each, step, *rest), x.offset)
    mean, inverse = norm_statistics(site.graph, grouped, range(2, len(shape)), eps)

    def body(i: Indices) -> Expr:
        group = (i[0], i[1] // each, *i[1:])
        return scaled((x[i] - mean[group]) * inverse[group], weight, bias, i[1:2])

    return body, mean, inverse


@lowers("_native_batch_norm_legit_no_training")
def _batch_norm(site: Site, x: View, weight: Any, bias: Any, *statistics: Any) -> Any:
    mean, variance, _, eps = statistics
    inverse = site.graph.then(variance, lambda y: 1 / f.sqrt(y.to(site.type.compute_type) + eps))

    def body(i: Indices) -> Expr:
        centred = x[i] - mean[i[1:2]].to(site.type.compute_type)
        return scaled(centred * inverse[i[1:2]], weight, bias, i[1:2])

    return body, mean.__getitem__, inverse.__getitem__


@composes("_cdist_forward")
def _distances(a: torch.Tensor, b: torch.Tensor, p: float, _mode: Any) -> torch.Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


@composes("soft_margin_loss_backward")
def _margin_slope(gradient: Any, x: torch.Tensor, target: torch.Tensor, reduction: int) -> Any:
    """PyTorch's decomposition subtracts a sigmoid from 1, which loses a small slope."""
    wide = torch.promote_types(x.dtype, torch.float32)
    signs = -target.to(wide)
    slope = signs * (signs * x).sigmoid() * gradient
    return (slope / x.numel() if reduction == 1 else slope).to(x.dtype)
