"""What the layers share: types, layouts, maps as tensors, and the refusal of gradients."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ...ptx_kernels.maps import Ending, Maps, Norm, add_fold
from ...ptx_kernels.maps.layouts import Shape
from ...ptx_kernels.maps.strided import View, add_strided_copy
from .. import tensors

Tensor = torch.Tensor

# bfloat16 is widened to float32, and a result is rounded once.
NATIVE = {
    torch.float16: "fp16",
    torch.bfloat16: "fp32",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
READABLE = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
READABLE |= {torch.bool: "u8", torch.uint8: "u8", torch.int8: "s8", torch.int16: "s16"}
READABLE |= {torch.int32: "s32", torch.int64: "s64"}
_PLANAR = "_is_planar_in_pytorch"  # It marks maps whose channels are last only for our kernels.


def is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in NATIVE


def working_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.bfloat16 else dtype


class Call(tensors.Call):
    """It reads bfloat16 too."""

    def __init__(self, x: Tensor) -> None:
        super().__init__(x.new_empty(0, dtype=working_type(x.dtype)) if is_float(x) else x)

    def array(self, tensor: Tensor | None) -> Any:
        return super().array(None if tensor is None else cast(tensor, working_type(tensor.dtype)))


def copy_into(out: Tensor, source: Tensor) -> Tensor:
    """They have one shape, and any strides and types."""
    call = Call(out)

    def view(x: Tensor) -> View:
        span = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
        memory = call.device.share(x.detach().as_strided([span], [1]), wait=False)
        return View(memory, READABLE[x.dtype], [step * x.itemsize for step in x.stride()])

    if out.numel():
        add_strided_copy(call.launches, tuple(out.shape), view(source), view(out))
        call.run()
    return out


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else _cast(x, dtype)


def autocast(*given: Any) -> list[Any]:
    """The operands of a product, in the type that `torch.autocast` asks for."""
    place = getattr(given[0], "device", torch.device("cpu")).type
    if place not in ("cpu", "cuda") or not torch.is_autocast_enabled(place):
        return list(given)
    dtype = torch.get_autocast_dtype(place)
    return [cast(x, dtype) if is_float(x) and x.dtype != torch.float64 else x for x in given]


def left_to_pytorch(what: str, *given: Any) -> None:
    """For a case that shows only in a call."""
    found = (
        f"{x.dtype} {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__ for x in given
    )
    warnings.warn(f"{what} of {' and '.join(found)} is left to PyTorch", stacklevel=2)


def has_channels_last(x: Tensor) -> bool:
    dense = x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last)
    return dense and not x.is_contiguous()


def is_marked_planar(x: Tensor) -> bool:
    return getattr(x, _PLANAR, False)


def marked(x: Tensor, is_planar_in_pytorch: bool) -> Tensor:
    if is_planar_in_pytorch and has_channels_last(x):
        setattr(x, _PLANAR, True)
    return x


def suggests_channels_last(x: Tensor) -> bool:
    """Whether PyTorch's convolutions, norms and pools would put a result's channels last."""
    return not is_marked_planar(x) and has_channels_last(torch.empty_like(x, device="meta"))


def as_maps(call: Call, x: Tensor) -> Maps:
    """Any other rank counts as images, channels, and one row of all the rest."""
    if has_channels_last(x):
        return Maps(call.array(x.permute(0, 2, 3, 1)), channels_last=True)
    shape = x.shape if x.ndim == 4 else (*(*x.shape, 1, 1)[:2], 1, x.shape[2:].numel())
    return Maps(call.array(x).reshape(tuple(shape)))


def empty_maps(like: Tensor, shape: Shape | torch.Size, channels_last: bool) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    dtype = working_type(like.dtype)
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=layout)


def make_ending(
    call: Call,
    out: Maps,
    bias: Tensor | None,
    norm: tuple[Any, ...] | None,
    residual: Tensor | None,
    relu: bool,
) -> Ending:
    """`norm` is a batch norm's mean, variance, weight, bias and eps."""
    scale, shift = None, call.array(bias)
    if norm:
        mean, variance, gamma, beta = map(call.array, norm[:4])
        statistics = Norm(mean, variance, gamma, beta, norm[4])
        scale, shift = add_fold(call.launches, statistics, shift, out.array.dtype)
    return Ending(scale, shift, None if residual is None else as_maps(call, residual), relu)


def check_same_type(x: Tensor, weight: Tensor) -> None:
    if x.dtype != weight.dtype:
        raise TypeError(f"the input is {x.dtype}, and the weight is {weight.dtype}")


class NoGradient(torch.autograd.Function):
    """Its results stay in autograd's graph, so that a backward pass fails and is not zero."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Any], *given: Tensor) -> Any:
        result = compute()
        if given and result is given[0]:
            ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError("PTX layers are for inference, and have no gradients")


def inference_only(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def guarded(*arguments: Any, **options: Any) -> Any:
        given = (*arguments, *options.values())
        values = (x for item in given for x in (item if isinstance(item, tuple) else [item]))
        found = [x for x in values if isinstance(x, Tensor)]
        return NoGradient.apply(lambda: function(*arguments, **options), *found)

    return guarded


@inference_only
def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return copy_into(torch.empty_like(x, dtype=dtype), x)
