"""What the layers share: maps as tensors, and the refusal of gradients."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ...ptx_kernels.maps import Ending, Maps, Norm, add_fold
from ...ptx_kernels.maps.layouts import Shape
from ..tensors import Call

NATIVE = {torch.float16: "fp16", torch.float32: "fp32", torch.float64: "fp64"}


def has_channels_last(x: torch.Tensor) -> bool:
    dense = x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last)
    return dense and not x.is_contiguous()


def as_maps(call: Call, x: torch.Tensor) -> Maps:
    """Any other rank counts as images, channels, and one row of all the rest."""
    if has_channels_last(x):
        return Maps(call.array(x.permute(0, 2, 3, 1)), channels_last=True)
    shape = x.shape if x.ndim == 4 else (*(*x.shape, 1, 1)[:2], 1, x.shape[2:].numel())
    return Maps(call.array(x).reshape(tuple(shape)))


def empty_maps(like: torch.Tensor, shape: Shape, channels_last: bool) -> torch.Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def make_ending(
    call: Call,
    out: Maps,
    bias: torch.Tensor | None,
    norm: tuple[Any, ...] | None,
    residual: torch.Tensor | None,
    relu: bool,
) -> Ending:
    """`norm` is a batch norm's mean, variance, weight, bias and eps."""
    scale, shift = None, call.array(bias)
    if norm:
        mean, variance, gamma, beta = map(call.array, norm[:4])
        statistics = Norm(mean, variance, gamma, beta, norm[4])
        scale, shift = add_fold(call.launches, statistics, shift, out.array.dtype)
    return Ending(scale, shift, None if residual is None else as_maps(call, residual), relu)


def check_same_type(x: torch.Tensor, weight: torch.Tensor) -> None:
    if x.dtype != weight.dtype:
        raise TypeError(f"the input is {x.dtype}, and the weight is {weight.dtype}")


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], torch.Tensor], *_: torch.Tensor) -> torch.Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError("PTX layers are for inference, and have no gradients")


def inference_only(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """The result stays part of autograd's graph, so that a backward pass fails and is not zero."""

    @functools.wraps(function)
    def guarded(*arguments: Any, **options: Any) -> Any:
        given = (*arguments, *options.values())
        values = (x for item in given for x in (item if isinstance(item, tuple) else [item]))
        tensors = [x for x in values if isinstance(x, torch.Tensor)]
        return _NoGradient.apply(lambda: function(*arguments, **options), *tensors)

    return guarded
