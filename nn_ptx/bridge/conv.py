"""A convolution by a named algorithm, as an operator that the compiler calls and captures."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ptx_kernels.conv import Convolution, Geometry, add_convolution
from ...ptx_kernels.conv.algorithms import FAST_PATH, GUESS, why_not
from ...ptx_kernels.maps import Ending, Maps
from ..tensors import Call

PRECISIONS = {torch.float16: "fp16", torch.float64: "fp64"}
PRECISIONS |= dict.fromkeys((torch.bfloat16, torch.float32), "fp32")  # bfloat16 is widened.


def _layout(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def _has_channels_last(maps: Tensor) -> bool:
    return maps.is_contiguous(memory_format=torch.channels_last) and not maps.is_contiguous()


def _geometry(x: Tensor, weight: Tensor, settings: Sequence[int], is_same: bool) -> Geometry:
    stride, padding, dilation, (groups,) = (settings[at : at + 2] for at in (0, 2, 4, 6))
    shapes = tuple(map(int, x.shape)), tuple(map(int, weight.shape))
    return Geometry.of(*shapes, stride, "same" if is_same else padding, dilation, groups)


def _result(x: Tensor, weight: Tensor, _: Any, settings: Any, is_same: bool, *rest: Any) -> Tensor:
    layout = _layout(_has_channels_last(x) or _has_channels_last(weight))
    shape = _geometry(x, weight, settings, is_same).result_shape
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)


@torch.library.custom_op("ptxgym::conv2d", mutates_args=())
def _by_algorithm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    settings: list[int],
    is_same: bool,
    algorithm: str,
    precision: str,
) -> Tensor:
    """Of dense tensors. `settings` are the stride, the padding, the dilation and the groups."""
    call = Call(x)
    out = _result(x, weight, bias, settings, is_same)

    def as_maps(tensor: Tensor) -> Maps:
        is_last = _has_channels_last(tensor)
        return Maps(call.array(tensor.permute(0, 2, 3, 1) if is_last else tensor), is_last)

    arrays = as_maps(x), as_maps(weight), as_maps(out)
    geometry = _geometry(x, weight, settings, is_same)
    conv = Convolution(geometry, *arrays, precision, Ending(shift=call.array(bias)))
    add_convolution(call.launches, conv, algorithm)
    call.run()
    return out


_by_algorithm.register_fake(_result)


def _dense(maps: Tensor) -> Tensor:
    layout = _layout(maps.ndim == 4 and _has_channels_last(torch.empty_like(maps)))
    return (maps.float() if maps.dtype is torch.bfloat16 else maps).contiguous(memory_format=layout)


@torch.compiler.allow_in_graph
def convolved(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    settings: tuple[Any, ...],
    algorithm: str | None,
    precision: str | None,
    autocast: torch.dtype | None,
) -> Tensor:
    """It is only ever traced. With no algorithm, the compiler writes the kernel.

    `settings` are the stride, the padding, the dilation and the groups, as a layer has them.
    """
    own_precision = PRECISIONS[weight.dtype]
    if autocast and x.dtype is not torch.float64:
        x, weight, bias = (y if y is None else y.to(autocast) for y in (x, weight, bias))  # pyright: ignore[reportAssignmentType]
    if x.dtype is not weight.dtype:
        raise TypeError(f"the input is {x.dtype}, and the weight is {weight.dtype}")
    if algorithm is None or not x.numel():
        return torch.ops.aten.conv2d(x, weight, bias, *settings)
    stride, padding, dilation, groups = settings
    numbers = [*stride, *((0, 0) if isinstance(padding, str) else padding), *dilation, groups]
    maps = _dense(x[None] if x.ndim == 3 else x)
    geometry = _geometry(maps, weight, numbers, padding == "same")
    # Autocast may have chosen a type that the algorithm lacks.
    is_unable = why_not(
        FAST_PATH if algorithm == GUESS else algorithm, geometry, PRECISIONS[x.dtype]
    )
    if algorithm == GUESS and x.dtype is torch.bfloat16 and x.is_cuda:
        precision = precision or "tf32"  # It holds every bfloat16.
    precision = precision or (own_precision if is_unable else PRECISIONS[x.dtype])
    arrays = maps, _dense(weight), bias if bias is None else _dense(bias)
    result = _by_algorithm(*arrays, numbers, padding == "same", algorithm, precision).to(x.dtype)
    return result[0] if x.ndim == 3 else result
