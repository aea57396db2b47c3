"""What a wrapper calls besides its own kernels. Its source sees each name in this module."""

import functools
from collections.abc import Callable, Sequence
from math import inf, nan
from typing import Any

import torch
from torch._C._dynamo import guards

from ...ptx_kernels.conv import Convolution, Geometry, add_convolution
from ...ptx_kernels.conv.algorithms import FAST_PATH, ORDINARY, why_not
from ...ptx_kernels.gemm.product import Product, add_product
from ...ptx_kernels.maps import Ending, Maps
from ..bridge.calls import NATIVE
from ..tensors import Call

__all__ = ["inf", "nan"]

Tensor = torch.Tensor
view_of = guards._reinterpret_tensor  # pyright: ignore[reportAttributeAccessIssue]


def allocator(device: str) -> Callable[..., Tensor]:
    """It takes a shape, strides and a type. The quick one knows only the current card."""
    if device != "cpu" and torch.cuda.device_count() == 1:
        return guards._empty_strided_cuda  # pyright: ignore[reportAttributeAccessIssue]
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


def stream_getter(device: str) -> Callable[[], int]:
    if device == "cpu":
        return int
    return functools.partial(torch._C._cuda_getCurrentRawStream, torch.device(device).index)  # pyright: ignore[reportAttributeAccessIssue]


def conformed(x: Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """PyTorch's real result may lie otherwise than its fake one did."""
    x = x.resolve_conj().resolve_neg()
    if x.shape != shape:
        raise RuntimeError(f"PyTorch announced the shape {shape}, and gave {tuple(x.shape)}")
    if x.stride() == strides and not x.data_ptr() % 16:
        return x
    return x.new_empty_strided(shape, strides).copy_(x)


def moved(x: Tensor, **options: Any) -> Tensor:
    return torch.ops.aten._to_copy(x, **options)


def unchanged(x: Tensor) -> Tensor:
    return x


def seed(device: torch.device) -> Tensor:
    return torch.randint(-(2**63), 2**63 - 1, (), device=device)


def _precision(x: Tensor, narrow: bool) -> str:
    """cuDNN's own flag is on by default, though it often computes in float32 all the same."""
    allows_tf32 = narrow or torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allows_tf32 and x.is_cuda and x.dtype == torch.float32 else NATIVE[x.dtype]


def product(a: Tensor, a_transposed: bool, b: Tensor, b_transposed: bool, narrow: bool) -> Tensor:
    """`narrow` operands hold bfloat16 values. The result is at least float32."""
    shape = (
        *a.shape[:-2],
        a.shape[-1 if a_transposed else -2],
        b.shape[-2 if b_transposed else -1],
    )
    call, out = Call(a), a.new_empty(shape, dtype=torch.promote_types(a.dtype, torch.float32))
    left, right, result = (call.array(x).reshape(-1, *x.shape[-2:]) for x in (a, b, out))
    precision = _precision(a, narrow)
    described = Product(left, right, result, precision, not a_transposed, b_transposed)
    add_product(call.launches, described)
    call.run()
    return out


def convolution(x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    *rest, narrow = settings
    geometry = Geometry.of(tuple(x.shape), tuple(weight.shape), *map(_hashable, rest))
    call, out = Call(x), x.new_empty(geometry.result_shape)
    precision = _precision(x, narrow)
    if precision not in ORDINARY and why_not(FAST_PATH, geometry, precision):
        precision = NATIVE[x.dtype]
    given, weights, result = (Maps(call.array(y)) for y in (x, weight, out))
    conv = Convolution(geometry, given, weights, result, precision, Ending())
    add_convolution(
        call.launches, conv, "direct" if why_not(FAST_PATH, geometry, precision) else FAST_PATH
    )
    call.run()
    return out


def _hashable(x: Sequence[int] | int) -> Any:
    return x if isinstance(x, int) else tuple(x)
