"""The layers other than convolution, with the arguments of `torch.nn.functional`."""

import math
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from ...ptx_kernels.gemm import Product, add_product
from ...ptx_kernels.maps import Pooling, add_copy, add_ending, add_pooling, converted
from ...ptx_kernels.rows import add_softmax
from .calls import (
    NATIVE,
    READABLE,
    Call,
    as_maps,
    autocast,
    cast,
    check_same_type,
    copy_into,
    empty_maps,
    has_channels_last,
    inference_only,
    is_float,
    is_marked_planar,
    left_to_pytorch,
    make_ending,
    marked,
    suggests_channels_last,
)

Tensor = torch.Tensor


class Addition(NamedTuple):
    """How the model wrote it, which decides the sum's type and layout."""

    residual_first: bool = False
    in_place: bool = False


PLAIN = Addition()


def elementwise(
    input: Any,
    norm: tuple[Any, ...] | None = None,
    residual: Any = None,
    relu: bool = False,
    addition: Addition = PLAIN,
) -> Any:
    """A batch norm, an addition and a ReLU, in that order. Each is optional."""
    if residual is None:
        if is_float(input) or norm:
            return _ended(input, norm, None, relu, input)
        left_to_pytorch("a ReLU", input)
        return torch.relu(input)
    if is_float(input) and fits(residual, input.shape, input.dtype, suggests_channels_last(input)):
        if input.is_contiguous() or has_channels_last(input):
            return _ended(input, norm, residual, relu, input)
    input = elementwise(input, norm) if norm else input
    first, second = (residual, input) if addition.residual_first else (input, residual)
    return _sum(first, second, relu, addition.in_place)


def fits(residual: Any, shape: Any, dtype: torch.dtype, channels_last: bool) -> bool:
    """Whether adding it changes nothing of a result's shape, type and layout."""
    return (
        is_float(residual)
        and (residual.shape, residual.dtype) == (shape, dtype)
        and bool(shape)  # A scalar may be on another device.
        and (residual.is_contiguous() or has_channels_last(residual))
        and suggests_channels_last(residual) == channels_last
    )


def _sum(first: Any, second: Any, relu: bool, in_place: bool) -> Any:
    both = first, second
    if not (
        all(isinstance(x, Tensor) and x.dtype in READABLE for x in both)
        and (is_float(first) or is_float(second) and not in_place)
    ):
        left_to_pytorch("a sum", *both)
        first, second = map(as_in_pytorch, both)
        is_tensor = in_place and isinstance(first, Tensor)
        total = first.clone().add_(second) if is_tensor else first + second
        return elementwise(total, relu=True) if relu else total
    dtype, place = torch.result_type(*both), max(both, key=lambda x: x.is_cuda).device
    a, b = torch.broadcast_tensors(*(cast(x if x.ndim else x.to(place), dtype) for x in both))
    if in_place and a.shape != first.shape:
        raise ValueError(f"a sum of shape {tuple(a.shape)} does not fit {tuple(first.shape)}")
    whole = [x for x in both if x.shape == a.shape and 0 not in x.stride()]
    model = whole[0] if whole else torch.empty(a.shape, device="meta")
    return _ended(a, None, b, relu, model, first.dtype if in_place else dtype)


@inference_only
def _ended(
    x: Tensor,
    norm: tuple[Any, ...] | None,
    residual: Tensor | None,
    relu: bool,
    model: Tensor,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The result is laid out as `model`."""
    call, wanted = Call(x), torch.empty_like(model, device="meta")
    out = empty_maps(x, x.shape, has_channels_last(wanted))
    result, given = as_maps(call, out), as_maps(call, x)
    ending = make_ending(call, result, None, norm, residual, relu)
    given = converted(call.launches, given, given.array.dtype, result.channels_last)
    add_ending(call.launches, given.array, result, ending)
    call.run()
    if not (norm or wanted.is_contiguous() or has_channels_last(wanted)):
        return copy_into(torch.empty_like(wanted, dtype=dtype or x.dtype, device=x.device), out)
    return marked(cast(out, dtype or x.dtype), is_marked_planar(model))


@inference_only
def _copy_planar(x: Tensor) -> Tensor:
    call, out = Call(x), empty_maps(x, x.shape, False)
    add_copy(call.launches, as_maps(call, x), as_maps(call, out))
    call.run()
    return cast(out, x.dtype)


def as_in_pytorch(input: Any) -> Any:
    """In the layout that PyTorch would have given it, on which views depend."""
    return _copy_planar(input) if is_marked_planar(input) else input


def view(input: Tensor, *shape: Any, **options: Any) -> Tensor:
    """Unlike PyTorch's, it also takes maps whose channels are last."""
    try:
        return input.view(*shape, **options)
    except RuntimeError:
        if not (has_channels_last(input) and is_float(input)):
            raise
        return _copy_planar(input).view(*shape, **options)


def store(target: Any, result: Any) -> Any:
    """Ends an operation in place, whose target may have other names and views."""
    if not isinstance(target, Tensor):
        return result
    if any(size > 1 and not step for size, step in zip(target.shape, target.stride(), strict=True)):
        raise ValueError("a broadcast tensor cannot be changed in place")
    return inference_only(copy_into)(target, result) if is_float(target) else target.copy_(result)


@inference_only
def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    relu: bool = False,
    precision: str | None = None,
) -> Tensor:
    input, weight, bias = autocast(input, weight, bias)
    check_same_type(input, weight)
    if (
        not is_float(input)
        or weight.ndim != 2
        or bias is not None
        and bias.shape != weight.shape[:1]
    ):
        left_to_pytorch("a linear layer", input, weight, bias)
        out = functional.linear(input, weight, bias)
        return out.relu() if relu else out
    call, (outputs, inputs) = Call(input), weight.shape
    if input.shape[-1:] != (inputs,):
        raise ValueError(f"the input has shape {tuple(input.shape)}, and the layer takes {inputs}")
    shape, rows = torch.Size((*input.shape[:-1], outputs)), math.prod(input.shape[:-1])
    out = empty_maps(input, shape, False)
    a, b, c = (
        call.array(x).reshape(1, count, x.shape[-1])
        for x, count in ((input, rows), (weight, outputs), (out, rows))
    )
    options = {"b_along_k": True, "bias": call.array(bias), "relu": relu}
    add_product(call.launches, Product(a, b, c, precision or NATIVE[input.dtype], **options))
    call.run()
    return cast(out, input.dtype)


@inference_only
def softmax(input: Tensor, dim: int) -> Tensor:
    if input.is_cuda and torch.is_autocast_enabled("cuda"):
        input = cast(input, torch.promote_types(input.dtype, torch.float32))
    call, moved = Call(input), input.movedim(dim, -1)
    out = empty_maps(input, moved.shape, False)
    add_softmax(call.launches, *(call.array(x).reshape(x.shape or 1) for x in (moved, out)))
    call.run()
    if not input.ndim or dim % input.ndim == input.ndim - 1:
        return cast(out, input.dtype)
    return copy_into(input.new_empty(input.shape), out.movedim(-1, dim))


@inference_only
def _pool(x: Tensor, pooling: Pooling) -> Tensor:
    if x.ndim not in (3, 4):
        raise ValueError(f"pooling takes ([images,] channels, height, width), not {tuple(x.shape)}")
    if x.dtype in READABLE and not is_float(x):  # Float64 holds them whole, up to 2^53.
        left_to_pytorch("the rounding of a pool", x)
        return _pool(cast(x, torch.float64), pooling).to(x.dtype)
    call, last = Call(x), x.ndim == 4 and (has_channels_last(x) or suggests_channels_last(x))
    maps = as_maps(call, x if x.ndim == 4 else x[None])
    maps = converted(call.launches, maps, maps.array.dtype, last)
    out = empty_maps(x, pooling.result_shape(maps.shape), last)
    add_pooling(call.launches, pooling, maps, as_maps(call, out))
    call.run()
    return marked(cast(out if x.ndim == 4 else out.squeeze_(0), x.dtype), is_marked_planar(x))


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
    """Over two axes, as a global average pool."""
    moved = input.movedim(tuple(sorted(axis % input.ndim for axis in dim)), (-2, -1))
    rest, axes = moved.shape[:-2], {axis % input.ndim for axis in dim}
    maps = moved if input.ndim == 4 else moved.reshape(1, rest.numel(), *moved.shape[-2:])
    kept = [1 if axis in axes else size for axis, size in enumerate(input.shape)]
    return adaptive_avg_pool2d(maps, 1).view(kept if keepdim else rest)
