"""Matrix products and attention. Those with a short side, or of integers, are reductions."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ....compiler.graph.expressions import Expr
from ....compiler.graph.indices import Indices
from ....compiler.graph.nodes import Body, View, permuted
from ....compiler.graph.operators.attention import Heads
from ....compiler.graph.operators.matmul import exact_precision, matmul
from ....compiler.graph.types import F32
from .table import Site, composes, lowers

LEAST_MULTIPLICATIONS, _LEAST_SIDE = 1 << 15, 3


def precision_of(site: Site, x: View, flag: str) -> str:
    allows_tf32 = x.type is F32 and site.result.is_cuda and site.settings.allows_tf32(flag)
    return "tf32" if allows_tf32 else exact_precision(x.type)


def _with_batch(x: View) -> View:
    return x if x.shape[2:] else View(x.node, (1, *x.shape), (0, *x.strides), x.offset)


@lowers("mm bmm")
def _product(site: Site, a: View, b: View, *_: Any) -> Body:
    (*outer, m, k), n = a.shape, b.shape[-1]
    is_large = math.prod(a.shape) * n >= LEAST_MULTIPLICATIONS and m * n * k >= 512
    if a.type.is_float and is_large and min(m, n, k) >= _LEAST_SIDE:
        left, right = _with_batch(a), permuted(_with_batch(b), (0, 2, 1))
        found = matmul(site.graph, left, right, precision_of(site, a, "matmul"))
        return lambda i: found[(*[0] * (not outer), *i)]

    def term(i: Indices) -> Expr:
        *batch, row, column, step = i
        return a[(*batch, row, step)] * b[(*batch, step, column)]

    total = site.graph.reduce("add", (*outer, m, n, k), [len(a.shape)], term)
    return lambda i: total[(*i, 0)]


@lowers("addmm baddbmm")
def _added(site: Site, x: View, a: View, b: View, beta: float = 1, alpha: float = 1) -> Body:
    found = _product(site, a, b)
    return lambda i: found(i) * alpha + x[i] * beta if beta else found(i) * alpha


def _heads(inputs: Sequence[View], *settings: Any) -> Heads:
    type = inputs[0].type  # PyTorch's own kernels ignore the tf32 flags here too.
    return Heads(*inputs, *settings, exact_precision(type))  # pyright: ignore[reportCallIssue]


@lowers("ptxgym.attention")
def _attention(site: Site, *given: Any) -> Any:
    return _heads(given[:3], *given[3:]).attended(site.graph, site.result.stride())


@lowers("ptxgym.attention_backward")
def _attention_gradients(site: Site, gradient: View, inputs: Any, results: Any, *rest: Any) -> Any:
    strides = [x.stride() for x in site.results]
    return _heads(inputs, *rest).gradients(site.graph, gradient, results, strides)


@composes("addbmm")
def _addbmm(x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **scales: Any) -> torch.Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales)
