"""The cases of `bench fusion`, each in plain PyTorch, as a user would write it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Shape = tuple[int, ...]


class Case(NamedTuple):
    function: Callable[..., Any]
    shapes: list[Shape]
    dtype: torch.dtype = torch.bfloat16

    def inputs(self, device: str) -> list[Tensor]:
        """On the CPU device, the long axes are a sixteenth as long."""
        generator, found = torch.Generator(device).manual_seed(0), []
        for shape in self.shapes:
            shape = [n // 16 if device == "cpu" and n >= 768 else n for n in shape]
            found.append(torch.randn(shape, generator=generator, device=device).to(self.dtype))
        if self.function is int4_gemv:
            rows, k = len(found[1]), len(found[0])
            words = torch.randint(1 << 32, (rows, k // 8), generator=generator, device=device)
            found[1:] = words.int(), found[1][:, : k // 128].contiguous()
        if self.function is cross_entropy:
            found[1] = torch.randint(
                found[0].shape[1], found[1].shape, generator=generator, device=device
            )
        return found


def rmsnorm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight


def add_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return total, rmsnorm(total, weight)


def rmsnorm_backward(gradient: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    wide, upstream = x.float(), gradient.float()
    inverse = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    normed, scaled = wide * inverse, upstream * weight.float()
    of_x = (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * inverse
    return of_x.to(x.dtype), (upstream * normed).sum(0).to(weight.dtype)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), labels, reduction="none")


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def quantise_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1, keepdim=True).float() / 127
    return (x.float() / scale).round().clamp(-127, 127).to(torch.int8), scale


def groupnorm_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.silu(functional.group_norm(x, 32, weight, bias))


def depthwise(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.conv2d(x, weight, bias, padding=3, groups=len(weight))


def unpacked(words: Tensor) -> Tensor:
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)
    return ((words[..., None] >> shifts) & 15).flatten(1)


def int4_gemv(x: Tensor, words: Tensor, scales: Tensor) -> Tensor:
    weights = (unpacked(words) - 8).to(x.dtype).unflatten(1, (-1, 128)) * scales[..., None]
    return (weights.flatten(1) * x).sum(-1)


def gated_mlp(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(functional.linear(x, gate)) * functional.linear(x, up)


_ROWS, _WEIGHT = (16384, 4096), (4096,)
CASES = {
    "rmsnorm": Case(rmsnorm, [_ROWS, _WEIGHT]),
    "rmsnorm-small": Case(rmsnorm, [(32, 4096), _WEIGHT]),
    "add-rmsnorm": Case(add_rmsnorm, [_ROWS, _ROWS, _WEIGHT]),
    "rmsnorm-backward": Case(rmsnorm_backward, [_ROWS, _ROWS, _WEIGHT]),
    "layernorm": Case(
        lambda x, w, b: functional.layer_norm(x, w.shape, w, b), [(65536, 768), (768,), (768,)]
    ),
    "softmax": Case(lambda x: x.softmax(-1), [_ROWS]),
    "softmax-long": Case(lambda x: x.softmax(-1), [(2048, 131072)]),
    "softmax-few-rows": Case(lambda x: x.softmax(-1), [(8, 131072)], torch.float32),
    "cross-entropy": Case(cross_entropy, [(4096, 50257), (4096,)]),
    "argmax": Case(lambda x: x.argmax(-1), [(32, 131072)]),
    "swiglu": Case(lambda gate, up: functional.silu(gate) * up, [(8192, 14336)] * 2),
    "gelu": Case(lambda x: functional.gelu(x), [_ROWS]),
    "mish": Case(lambda x: functional.mish(x), [_ROWS]),
    "softcap": Case(lambda x: 30 * torch.tanh(x / 30), [_ROWS]),
    "rope": Case(rope, [(4, 32, 4096, 128), (4096, 128), (4096, 128)]),
    "quantise-rows": Case(quantise_rows, [_ROWS]),
    "column-sum": Case(lambda x: x.sum(0), [_ROWS]),
    "cumsum": Case(lambda x: x.cumsum(-1), [(8192, 8192)], torch.float32),
    "groupnorm-silu": Case(groupnorm_silu, [(8, 320, 128, 128), (320,), (320,)]),
    "depthwise-7x7": Case(depthwise, [(64, 96, 56, 56), (96, 1, 7, 7), (96,)]),
    "int4-gemv": Case(int4_gemv, [(8192,), (28672, 64)]),
    "gemv": Case(lambda x, w: functional.linear(x, w), [(1, 4096), (14336, 4096)]),
    "linear-gelu": Case(
        lambda *given: functional.gelu(functional.linear(*given)),
        [(16384, 768), (3072, 768), (3072,)],
    ),
    "gated-mlp": Case(gated_mlp, [(4096, 2048), (8192, 2048), (8192, 2048)]),
    "attention": Case(
        lambda *given: functional.scaled_dot_product_attention(*given), [(4, 16, 4096, 128)] * 3
    ),
}
