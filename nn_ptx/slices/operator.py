"""`detect_slices` and `pool_slices`, registered with `torch.library` under `ptxgym`."""

import math
from typing import Any

import torch
from torch import Tensor

from ...ptx_kernels.slices.launchers import Slices
from ..tensors import Call


def _launch(method: str, x: Tensor, positions: Tensor, scale: float, *tensors: Any) -> None:
    call = Call(x)
    arrays = [tuple(map(call.array, t)) if isinstance(t, tuple) else call.array(t) for t in tensors]
    getattr(Slices(call.launches, call.array(x), call.array(positions), scale), method)(*arrays)
    call.run()


def _results(x: Tensor, *shapes: Any) -> Any:
    """Sums over nothing are zero, and no kernel runs for them."""
    return tuple((x.new_empty if x.numel() else x.new_zeros)(shape) for shape in shapes)


def _detected(x: Tensor, positions: Tensor, scale: float, num_classes: int) -> Any:
    _check(x, positions, scale, num_classes)
    return _results(x, x.shape, (*positions.shape, num_classes), (*positions.shape, 4), x.shape[:4])


def _pooled(x: Tensor, positions: Tensor, scale: float) -> Any:
    _check(x, positions, scale)
    return _results(x, (*positions.shape, x.shape[4]), x.shape[:4])


@torch.library.custom_op("ptxgym::detect_slices", mutates_args=())
def _detect(
    x: Tensor, positions: Tensor, scale: float, num_classes: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    out, logits, boxes, weights = results = _detected(x, positions, scale, num_classes)
    if x.numel():
        _launch("forward", x, positions.to(x.dtype), scale, weights, out, logits, boxes)
    return results


@torch.library.custom_op("ptxgym::pool_slices", mutates_args=())
def _pool(x: Tensor, positions: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    pooled, weights = results = _pooled(x, positions, scale)
    if x.numel():
        _launch("pool", x, positions.to(x.dtype), scale, weights, pooled)
    return results


@torch.library.custom_op("ptxgym::slices_backward", mutates_args=())
def _backward(
    x: Tensor,
    positions: Tensor,
    weights: Tensor,
    scale: float,
    grad: Tensor | None,
    grad_logits: Tensor | None,
    grad_boxes: Tensor | None,
) -> tuple[Tensor, Tensor]:
    dx, dp = _results(x, x.shape, positions.shape)
    if x.numel():
        grads = grad, grad_logits, grad_boxes
        _launch("backward", x, positions.to(x.dtype), scale, weights, grads, dx, dp)
    return dx, dp


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:2], output[-1])
    ctx.mark_non_differentiable(output[-1])
    ctx.set_materialize_grads(False)  # An unused `out` then costs no array of zeros.
    ctx.scale, ctx.others = inputs[2], len(inputs) - 2


def _gradients(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    given = (*grads[:-1], None, None)[:3]
    return *_backward(*ctx.saved_tensors, ctx.scale, *given), *[None] * ctx.others


_detect.register_fake(_detected)
_pool.register_fake(_pooled)
_backward.register_fake(lambda x, positions, *_: _results(x, x.shape, positions.shape))
_detect.register_autograd(_gradients, setup_context=_remember)
_pool.register_autograd(_gradients, setup_context=_remember)


def _check(x: Any, positions: Any, scale: Any, num_classes: Any = 1) -> None:
    if not (isinstance(x, Tensor) and isinstance(positions, Tensor)):
        raise TypeError(f"x and positions must be tensors, not {type(x)} and {type(positions)}")
    if x.dtype not in (torch.float32, torch.float64) or positions.is_complex():
        raise TypeError(f"x must be float32 or float64, not {x.dtype}, and the positions real")
    if x.ndim != 5:
        raise ValueError(f"x must have 5 dimensions [B, H, S, L, D], not {tuple(x.shape)}")
    if positions.shape != (x.shape[0], x.shape[2]):
        wanted = x.shape[0], x.shape[2]
        raise ValueError(
            f"positions must have shape [B, S] = {wanted}, not {tuple(positions.shape)}"
        )
    if positions.device != x.device:
        raise ValueError(f"x is on the device {x.device}, and positions on {positions.device}")
    if not isinstance(num_classes, int | torch.SymInt) or num_classes < 1:
        raise ValueError(f"num_classes must be a whole number of at least 1, not {num_classes!r}")
    if isinstance(scale, Tensor) and scale.requires_grad:
        raise ValueError("scale is a constant, and can have no gradient")
    if not torch.compiler.is_compiling() and not math.fabs(scale) <= torch.finfo(x.dtype).max:
        raise ValueError(f"scale must be a finite {x.dtype}, not {scale}")


def detect_slices(
    x: Tensor, positions: Tensor, scale: float, num_classes: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each slice attends over its tokens by position. Returns out, logits and boxes.

    x is [B, H, S, L, D] and positions [B, S]. With e the sinusoidal embedding of the position,
    out[i] = softmax(scale * <x, e>)[i] * x[i]. With T the sum of out over H, L and D,
    logits[c] = (c + 1) * T and boxes[k] = (k + 1) * T.
    """
    num_classes = num_classes if isinstance(num_classes, int | float) else num_classes.__index__()
    _check(x, positions, scale, num_classes)
    return _detect(x, positions, float(scale), num_classes)[:3]


def pool_slices(x: Tensor, positions: Tensor, scale: float) -> Tensor:
    """The `out` of `detect_slices` summed over H and L, as [B, S, D], without ever storing it."""
    _check(x, positions, scale)
    return _pool(x, positions, float(scale))[0]
