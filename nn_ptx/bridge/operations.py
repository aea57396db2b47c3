"""The layers other than convolution, with the arguments of `torch.nn.functional`."""

import math
from typing import Any

import torch

from ...ptx_kernels.gemm import Product, add_product
from ...ptx_kernels.maps import Pooling, add_copy, add_ending, add_pooling
from ...ptx_kernels.rows import add_softmax
from ..tensors import Call
from .calls import (
    NATIVE,
    as_maps,
    check_same_type,
    empty_maps,
    has_channels_last,
    inference_only,
    make_ending,
)

Tensor = torch.Tensor


def _like(x: Tensor) -> Tensor:
    layout = torch.channels_last if has_channels_last(x) else torch.contiguous_format
    return torch.empty_like(x, memory_format=layout)


@inference_only
def elementwise(
    input: Tensor,
    norm: tuple[Any, ...] | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """A batch norm, an addition and a ReLU, in that order. Each is optional."""
    if residual is not None and residual.shape != input.shape:
        input, residual = torch.broadcast_tensors(input, residual)
    call, out = Call(input), _like(input)
    result = as_maps(call, out)
    ending = make_ending(call, result, None, norm, residual, relu)
    add_ending(call.launches, as_maps(call, input).array, result, ending)
    call.run()
    return out


@inference_only
def _copy_planar(x: Tensor) -> Tensor:
    call, out = Call(x), torch.empty_like(x, memory_format=torch.contiguous_format)
    add_copy(call.launches, as_maps(call, x), as_maps(call, out))
    call.run()
    return out


def planar(input: Tensor) -> Tensor:
    """So that a view or a flatten that follows moves no data."""
    return _copy_planar(input) if has_channels_last(input) else input


@inference_only
def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    relu: bool = False,
    precision: str | None = None,
) -> Tensor:
    call, (outputs, inputs) = Call(input), weight.shape
    check_same_type(input, weight)
    if input.shape[-1:] != (inputs,):
        raise ValueError(f"the input has shape {tuple(input.shape)}, and the layer takes {inputs}")
    out, rows = input.new_empty((*input.shape[:-1], outputs)), math.prod(input.shape[:-1])
    a, b, c = (
        call.array(x).reshape(1, count, x.shape[-1])
        for x, count in ((input, rows), (weight, outputs), (out, rows))
    )
    options = {"b_along_k": True, "bias": call.array(bias), "relu": relu}
    add_product(call.launches, Product(a, b, c, precision or NATIVE[input.dtype], **options))
    call.run()
    return out


@inference_only
def softmax(input: Tensor, dim: int) -> Tensor:
    call, moved = Call(input), input.movedim(dim, -1)
    out = torch.empty_like(moved, memory_format=torch.contiguous_format)
    add_softmax(call.launches, call.array(moved), call.array(out))
    call.run()
    return out.movedim(-1, dim)


@inference_only
def _pool(x: Tensor, pooling: Pooling) -> Tensor:
    call = Call(x)
    if x.ndim not in (3, 4):
        raise ValueError(f"pooling takes ([images,] channels, height, width), not {tuple(x.shape)}")
    maps = as_maps(call, x if x.ndim == 4 else x[None])
    out = empty_maps(x, pooling.result_shape(maps.shape), maps.channels_last)
    add_pooling(call.launches, pooling, maps, as_maps(call, out))
    call.run()
    return out if x.ndim == 4 else out.squeeze_(0)


def max_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Tensor:
    return _pool(input, Pooling.sliding(True, kernel_size, stride, padding, dilation, ceil_mode))


def avg_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    rules = ceil_mode, count_include_pad, divisor_override or 0
    return _pool(input, Pooling.sliding(False, kernel_size, stride, padding, 1, *rules))


def adaptive_avg_pool2d(input: Tensor, output_size: Any) -> Tensor:
    return _pool(input, Pooling.to_size(False, output_size))


def adaptive_max_pool2d(input: Tensor, output_size: Any) -> Tensor:
    return _pool(input, Pooling.to_size(True, output_size))


def mean(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    """Over the last two axes, as a global average pool."""
    if {axis % input.ndim for axis in dim} != {input.ndim - 2, input.ndim - 1}:
        raise ValueError(f"a mean over the axes {dim} of {input.ndim} cannot run in PTX")
    pooled = adaptive_avg_pool2d(input, 1)
    return pooled if keepdim else pooled[..., 0, 0]
