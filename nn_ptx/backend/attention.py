"""Keeps `scaled_dot_product_attention` whole, as an operator of ours with a gradient of its own.

PyTorch would pick one of its own kernels by device and type, or store the scores.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ...compiler.graph.operators.attention import factors
from ...compiler.graph.problems import AttentionProblem, exact_precision
from ...compiler.scheduling.sweeps import sweeps
from .operations import TYPES
from .operations.matmuls import exact_matmul
from .philox import kept_by_dropout
from .programs import target_of

_SDPA, _KEY = torch.ops.aten.scaled_dot_product_attention.default, torch._C.DispatchKey
_by_pytorch = functools.partial(_SDPA._op_dk, _KEY.CompositeImplicitAutograd)
_is_strict = contextvars.ContextVar[bool | None]("None unless our backend traces", default=None)


def _compute_type(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _exponentials(
    queries: Tensor,
    keys: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
    product: Callable[[Tensor, Tensor], Tensor] = torch.matmul,
) -> tuple[Tensor, Tensor, Tensor]:
    """The probabilities, the largest logits and the denominators."""
    wide = _compute_type(queries)
    keys = keys.to(wide).repeat_interleave(queries.shape[1] // keys.shape[1], 1)
    first, second = factors(scale, mask is not None and mask.dtype is not torch.bool)
    logits = product(queries.to(wide), keys.mT) * first
    if is_causal:
        mask = torch.ones_like(logits, dtype=torch.bool).tril()
    if mask is not None:
        logits = logits.where(mask, -math.inf) if mask.dtype is torch.bool else logits + mask
    largest = logits.detach().amax(-1, keepdim=True).clamp(torch.finfo(wide).min)
    shares = ((logits - largest) * second).exp()
    total = shares.sum(-1, keepdim=True)
    return shares / total.where(total != 0, 1), largest, total


def _dropped(x: Tensor, group: int, rate: float, seed: Tensor | None) -> Tensor:
    if seed is None:
        return x
    return x * kept_by_dropout(seed, rate, x.shape, group) * (1 / (1 - rate) if rate < 1 else 0)


@torch.library.custom_op("ptxgym::attention", mutates_args=())
def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
    rate: float = 0.0,
    seed: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the largest logits and the denominators. Only `verify` runs this body."""
    group = queries.shape[1] // keys.shape[1]
    shares, *statistics = _exponentials(queries, keys, mask, is_causal, scale)
    shares = _dropped(shares, group, rate, seed).to(queries.dtype).to(shares.dtype)
    plain = shares @ values.to(shares.dtype).repeat_interleave(group, 1), *statistics
    return tuple(x.copy_(y) for x, y in zip(_results(queries, keys, values), plain, strict=True))  # pyright: ignore[reportReturnType]


@attention.register_fake
def _results(queries: Tensor, _keys: Tensor, values: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """The result lies as the queries do, which is what PyTorch's kernels give."""
    *shape, width = *queries.shape[:3], values.shape[3]
    order = [x for x in queries.dim_order() if x != 3]
    result = queries.new_empty([*(shape[x] for x in order), width]).permute(
        *map(order.index, range(3)), 3
    )
    return result, *(queries.new_empty([*shape, 1], dtype=_compute_type(queries)) for _ in range(2))


@torch.library.custom_op("ptxgym::attention_backward", mutates_args=())
def attention_backward(
    gradient: Tensor,
    inputs: list[Tensor],
    results: list[Tensor],
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
    rate: float,
    seed: Tensor | None,
    learns_mask: bool,
) -> list[Tensor]:
    """Only `verify` runs this body."""
    queries, keys, values, gradient = (x.to(_compute_type(gradient)) for x in (*inputs, gradient))
    group = queries.shape[1] // keys.shape[1]
    shares = _exponentials(queries, keys, mask, is_causal, scale)[0]
    mean = (gradient * results[0]).sum(-1, keepdim=True)
    slopes = _dropped(gradient @ values.repeat_interleave(group, 1).mT, group, rate, seed)
    slopes, shares = shares * (slopes - mean), _dropped(shares, group, rate, seed)
    learned = [slopes.sum_to_size(mask.shape)] if mask is not None and learns_mask else []
    shares, slopes = (x.to(inputs[0].dtype).to(x.dtype) for x in (shares, slopes))
    gradients = [slopes @ keys.repeat_interleave(group, 1) * scale]
    gradients += [
        x.unflatten(1, (-1, group)).sum(2)
        for x in (slopes.mT @ queries * scale, shares.mT @ gradient)
    ]
    empty = _gradients(gradient, inputs, results, mask, learns_mask)
    return [x.copy_(y) for x, y in zip(empty, gradients + learned, strict=True)]


@attention_backward.register_fake
def _gradients(_: Tensor, inputs: list[Tensor], __: Any, mask: Any, *rest: Any) -> list[Tensor]:
    learned = [mask.new_empty(mask.shape)] if rest[-1] else []
    return [*map(torch.empty_like, inputs), *learned]


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:4], inputs[7], *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.settings = inputs[4:7]


def _backward(ctx: Any, gradient: Tensor, *_: Any) -> Any:
    *inputs, mask, seed = ctx.saved_tensors[:5]
    results, learns_mask = list(ctx.saved_tensors[5:]), ctx.needs_input_grad[3]
    gradients = attention_backward(
        gradient, inputs, results, mask, *ctx.settings, seed, learns_mask
    )
    return (*gradients, *[None] * 5)[: len(ctx.needs_input_grad)]


attention.register_autograd(_backward, setup_context=_keep)


def fits(queries: Tensor, depth: int, width: int, trains: bool) -> bool:
    """Whether the card has room for keys and values so wide."""
    type = TYPES.get(queries.dtype)
    if type is None or not type.is_float or queries.device.type not in ("cpu", "cuda"):
        return False
    sizes = int(depth), int(width)
    precision = exact_precision(type)
    forms = [AttentionProblem(1, 1, 1, 1, sizes[:1], sizes[1:], precision, exponent=1)]
    if trains:
        forms.append(AttentionProblem(1, 1, 1, 1, sizes, sizes, precision))
    return all(sweeps(form, target_of(str(queries.device))) for form in forms)


def _is_transformed(tensors: Sequence[Tensor]) -> bool:
    """By `torch.func` or forward-mode differentiation, for which only the formula has rules."""
    if torch._C._are_functorch_transforms_active():
        return True
    return any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)


def _check_lengths(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> None:
    """It also tells Dynamo which sizes are equal."""
    torch._check(keys.shape[-2] == values.shape[-2], lambda: "each key needs one value")
    torch._check(keys.shape[-1] == queries.shape[-1], lambda: "keys and queries differ in width")
    if mask is not None:
        mask.expand(*mask.shape[:-2], queries.shape[-2], keys.shape[-2])


def _whole(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    given, mask = (queries, keys, values), attn_mask
    is_empty = any(x.numel() == 0 for x in given)
    options = {"scale": scale, "enable_gqa": enable_gqa}
    if _is_transformed(given):
        with sdpa_kernel(SDPBackend.MATH):
            return _by_pytorch(*given, mask, dropout_p, is_causal, **options)
    is_wide = not fits(queries, queries.shape[-1], values.shape[-1], torch.is_grad_enabled())
    if (
        any(map(is_traceable_wrapper_subclass, given))  # A DTensor has no rule for ours.
        or not 0 <= dropout_p <= 1
        or is_empty
        or is_causal
        and mask is not None
        or is_wide
        and not (_is_strict.get() and queries.dtype is torch.float32)
    ):
        return _by_pytorch(*given, mask, dropout_p, is_causal, **options)
    _check_lengths(queries, keys, values, mask)
    rank = max(x.ndim for x in given)
    given = [x[(None,) * (4 - x.ndim)] for x in given]
    outer = torch.broadcast_shapes(*(x.shape[:-3] for x in given))
    heads = [x.shape[-3] for x in given]
    shared = heads[1] if heads[1] == heads[2] else math.lcm(*heads[1:])
    heads = max(heads[0], shared), shared, shared

    def spread(x: Tensor, count: int) -> Tensor:
        *_, own, lines, width = x.shape
        x = x.unsqueeze(-3).expand(*outer, own, count // own, lines, width)
        return x.reshape(-1, count, lines, width)

    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)]
        mask = spread(mask, mask.shape[-3]) if outer[1:] else mask
    scale = 1 / math.sqrt(int(queries.shape[-1])) if scale is None else scale
    queries, keys, values = map(spread, given, heads)
    if is_wide:  # PyTorch's formula would heed the TF32 flags, which its kernels ignore.
        shares = _exponentials(queries, keys, mask, is_causal, scale, exact_matmul)[0]
        values = values.repeat_interleave(heads[0] // shared, 1)
        result = exact_matmul(torch.dropout(shares, dropout_p, True), values)
    else:
        seed = torch.randint(1 << 48, (), device=queries.device) if dropout_p else None
        result = attention(queries, keys, values, mask, is_causal, scale, dropout_p, seed)[0]
    shape = (*outer, *result.shape[1:])[-rank:]
    return result.reshape(shape) if rank == 4 else result.reshape(shape).contiguous()


@_SDPA.py_impl(_KEY.CompositeImplicitAutograd)
def _dispatched(*arguments: Any, **keywords: Any) -> Tensor:
    """Only tracing comes here. Other backends get PyTorch's own implementation."""
    return (_by_pytorch if _is_strict.get() is None else _whole)(*arguments, **keywords)


@contextlib.contextmanager
def traced_whole(is_strict: bool) -> Iterator[None]:
    """What our kernels cannot do goes to PyTorch's, or if `is_strict` to the plain formula."""
    token = _is_strict.set(is_strict)
    try:
        with sdpa_kernel(SDPBackend.MATH) if is_strict else contextlib.nullcontext():
            yield
    finally:
        _is_strict.reset(token)
