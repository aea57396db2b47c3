"""Keeps results in autograd's graph, so that a backward pass fails, and does not give zeros."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Callable[[], Tensor], source: Tensor) -> Tensor:
        if (tensor := result()) is source:
            ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError("PTX layers are for inference, and have no gradients")


def without_gradient(result: Tensor, source: Tensor) -> Tensor:
    """`source` needs a gradient. If it is the result itself, it has been changed in place."""
    return _NoGradient.apply(lambda: source if result is source else result.detach(), source)
