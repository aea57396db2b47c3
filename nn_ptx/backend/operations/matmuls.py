"""Matmuls, convolutions and attention."""

from collections.abc import Sequence
from typing import Any

import torch

from ....compiler.graph.buffers import Shape, View
from ....compiler.graph.builder import Body
from ....compiler.graph.operators.attention import Heads
from ....compiler.graph.operators.attention_gradients import Gradients
from ....compiler.graph.operators.convolution import Convolution
from ....compiler.graph.operators.matmul import matmul
from ....compiler.graph.problems import exact_precision
from ....compiler.graph.types import F32
from .table import Site, composes, lowers


def _precision(site: Site, x: View, operation: str) -> str:
    if x.type is F32 and site.options.precision:
        return {"fp16": "f16", "tf32": "tf32"}.get(site.options.precision, "split")
    allows_tf32 = x.type is F32 and site.result.is_cuda and site.settings.allows_tf32(operation)
    return "tf32" if allows_tf32 else exact_precision(x.type)


@lowers("mm bmm")
def _matmul(site: Site, a: View, b: View, *_: Any) -> Body:
    return matmul(site.graph, a, b, _precision(site, a, "matmul"))


@torch.library.custom_op("ptxgym::exact_bmm", mutates_args=())
def _exact_bmm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Only `verify` runs this body."""
    return a.bmm(b)


_exact_bmm.register_fake(torch.bmm)
_exact_bmm.register_autograd(
    lambda ctx, gradient: (
        _exact_bmm(gradient, ctx.saved_tensors[1].mT),
        _exact_bmm(ctx.saved_tensors[0].mT, gradient),
    ),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def exact_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Of equal batches of matrices. It never uses TF32."""
    return _exact_bmm(a.flatten(0, -3), b.flatten(0, -3)).unflatten(0, a.shape[:-2])


@lowers("ptxgym.exact_bmm")
def _exact(site: Site, a: View, b: View) -> Body:
    return matmul(site.graph, a, b, exact_precision(a.type))


@lowers("addmm baddbmm")
def _added(site: Site, x: View, a: View, b: View, beta: float = 1, alpha: float = 1) -> Body:
    product = _matmul(site, a, b)
    return lambda i: product(i) * alpha + x[i] * beta if beta else product(i) * alpha


@composes("addbmm")
def _addbmm(x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **scales: Any) -> torch.Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales)


def _layout(result: torch.Tensor) -> tuple[Shape, bool]:
    """Its shape, and whether its channels are last."""
    return tuple(result.shape), result.stride(1) == 1 and result.shape[1] > 1


@lowers("convolution")
def _convolution(site: Site, x: View, weight: View, bias: View | None, *rest: Any) -> Body:
    *settings, transposed, _, groups = rest
    layer = Convolution(site.graph, weight, settings, groups, _precision(site, x, "conv"))
    total = (layer.wide_side if transposed else layer.strided_side)(x, *_layout(site.result))
    return (lambda i: total(i) + bias[i[1:2]]) if bias else total


@lowers("convolution_backward")
def _gradients(site: Site, gradient: View, x: View, weight: View, _: Any, *rest: Any) -> Any:
    *settings, transposed, _, groups, wanted = rest
    layer = Convolution(site.graph, weight, settings, groups, _precision(site, x, "conv"))
    side = layer.strided_side if transposed else layer.wide_side
    wide, strided = (gradient, x) if transposed else (x, gradient)
    places = [0, *range(2, len(x.shape))]
    return [
        side(gradient, *_layout(site.results[0])) if wanted[0] else None,
        layer.weight_gradient(wide, strided) if wanted[1] else None,
        site.graph.reduce("add", gradient.shape, places, gradient.__getitem__)
        if wanted[2]
        else None,
    ]


def heads_of(
    site: Site,
    inputs: Sequence[View],
    mask: View | None,
    is_causal: bool,
    scale: float,
    rate: float = 0,
    seed: View | None = None,
) -> Heads:
    precision = exact_precision(inputs[0].type)  # PyTorch's own kernels ignore the tf32 flags too.
    lines = [digits[0] for digits in site.padding.axes] if site.padding else ()
    heads = Heads(*inputs, mask, is_causal, scale, precision, *lines)  # pyright: ignore[reportCallIssue]
    return heads._replace(dropout=(seed[()], rate)) if seed else heads


@lowers("ptxgym.attention")
def _attention(site: Site, *given: Any) -> Any:
    return heads_of(site, given[:3], *given[3:]).attended(site.graph, site.result.stride())


@lowers("ptxgym.attention_backward")
def _attention_gradients(site: Site, gradient: View, inputs: Any, results: Any, *rest: Any) -> Any:
    *settings, learns_mask = rest
    heads = heads_of(site, inputs, *settings)
    learned = [(heads.mask.type, heads.mask.shape)] if heads.mask and learns_mask else []
    gradients = Gradients(
        heads, site.graph, gradient, results, learned, site.settings.deterministic
    )
    return gradients.all([result.stride() for result in site.results])
