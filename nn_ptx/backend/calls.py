"""What a wrapper calls besides its own kernels. Its source sees each name in this module."""

import functools
from collections.abc import Callable
from math import inf, nan
from typing import Any

import torch
from torch._C._dynamo import guards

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


def materialised(x: Tensor) -> Tensor:
    """Autograd hands on tensors that are negated or conjugated only in name, or have no memory."""
    return x.clone() if x.is_neg() or x.is_conj() or x._is_zerotensor() else x


def conformed(
    x: Any, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, is_indexed: bool
) -> Any:
    """PyTorch's real result may lie otherwise than its fake one did.

    One that is only handed on, such as an RNN's workspace, may have any size, or be missing.
    """
    if x is None or (x.shape, x.dtype) != (shape, dtype):
        if not is_indexed:
            return x
        given = x if x is None else f"{x.dtype} {list(x.shape)}"
        raise RuntimeError(f"PyTorch announced {dtype} {list(shape)}, and gave {given}")
    x = materialised(x)
    if x.stride() == strides and not x.data_ptr() % 16:
        return x
    return x.new_empty_strided(shape, strides).copy_(x)


def lstm_layer(*arguments: Any) -> Any:
    """oneDNN fills the workspace for the backward pass only while gradients are enabled."""
    with torch.enable_grad(), torch._C._AutoDispatchBelowAutograd():
        return torch.ops.aten.mkldnn_rnn_layer(*arguments)


def moved(x: Tensor, **options: Any) -> Tensor:
    return torch.ops.aten._to_copy(x, **options)


def unchanged(x: Tensor) -> Tensor:
    return x


def seed(device: torch.device) -> Tensor:
    return torch.randint(-(2**63), 2**63 - 1, (), device=device)
