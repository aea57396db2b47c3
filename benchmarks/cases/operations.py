"""The fixed cases of `bench operations`. A name that ends in + includes the backward pass.

Each maker gives a function and then its inputs, on the default device.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

Made = tuple[Any, ...]
Maker = Callable[..., Made]


def halves(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _image(*shape: int) -> Tensor:
    return halves(*shape).contiguous(memory_format=torch.channels_last)


def _heads(batch: int, heads: int, length: int, width: int, groups: int, keys: int) -> list[Tensor]:
    return [
        halves(batch, heads, length, width),
        *(halves(batch, groups, keys, width) for _ in "kv"),
    ]


def _attention(*shape: int, groups: int = 0, keys: int = 0, **options: Any) -> Made:
    options["enable_gqa"] = bool(groups)
    inputs = _heads(*shape, groups or shape[1], keys or shape[2])  # pyright: ignore[reportCallIssue]
    return functools.partial(functional.scaled_dot_product_attention, **options), *inputs


def _written_out() -> Made:
    def capped(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return (30 * (query @ keys.mT / 240).tanh()).softmax(-1) @ values

    return capped, *_heads(2, 16, 2048, 64, 16, 2048)


def _window() -> Made:
    def is_near(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (query - key < 1024)

    mask = create_block_mask(is_near, None, None, 8192, 8192)
    function: Any = functools.partial(flex_attention, block_mask=mask)
    places = torch.arange(8192)
    dense = is_near(places, places, places[:, None], places)
    # Its own eager form would store every score.
    function.reference = functools.partial(functional.scaled_dot_product_attention, attn_mask=dense)
    return function, *_heads(1, 16, 8192, 128, 16, 8192)


def _linear(m: int, n: int, k: int, has_bias: bool = False) -> Made:
    return functional.linear, halves(m, k), halves(n, k), *([halves(n)] if has_bias else [])


def _loss() -> Made:
    def loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(functional.linear(x, weight).float(), labels)

    return loss, halves(4096, 768), halves(50257, 768), torch.randint(50257, (4096,))


def _linear_norm() -> Made:
    def normed(x: Tensor, weight: Tensor, residual: Tensor) -> Tensor:
        return functional.layer_norm(functional.linear(x, weight) + residual, (384,))

    return normed, halves(50000, 1536), halves(384, 1536), halves(50000, 384)


def _narrow_mlp() -> Made:
    def mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return functional.linear(functional.gelu(functional.linear(x, up)), down)

    return mlp, halves(200704, 96), halves(384, 96), halves(96, 384)


def _fp8() -> Made:
    def scaled(a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
        return torch.ops.aten._scaled_mm(a, b.T, scale, scale, out_dtype=torch.bfloat16)

    return scaled, *(halves(4096, 4096).to(torch.float8_e4m3fn) for _ in "ab"), torch.ones(())


def _bytes(*shape: int) -> Tensor:
    return torch.randint(99, shape, dtype=torch.int8)


def _int8_weights() -> Made:
    def linear(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        return functional.linear(x, weight.to(x.dtype)) * scales

    return linear, halves(16, 4096), _bytes(14336, 4096), halves(14336)


def _convolution(
    batch: int, channels: int, side: int, filters: int, taps: int, stride: int
) -> Made:
    convolve = functools.partial(functional.conv2d, stride=stride, padding=taps // 2)
    return convolve, _image(batch, channels, side, side), _image(filters, channels, taps, taps)


def _depthwise() -> Made:
    convolve = functools.partial(functional.conv2d, padding=1, groups=144)
    return convolve, _image(64, 144, 56, 56), halves(144, 1, 3, 3)


def _batch_norm() -> Made:
    def normed(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.batch_norm(x, None, None, weight, bias, training=True).relu()

    return normed, _image(64, 256, 56, 56), torch.randn(256), torch.randn(256)


def _layer_norm() -> Made:
    def normed(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(x, (1024,), weight, bias)

    return normed, halves(32768, 1024), halves(1024), halves(1024)


def _messages() -> Made:
    def passed(x: Tensor, senders: Tensor, receivers: Tensor) -> Tensor:
        return torch.zeros_like(x).index_add(0, receivers, x[senders])

    return passed, torch.randn(100_000, 64), *torch.randint(100_000, (2, 1_000_000)).unbind()


def _top_p() -> Made:
    def nucleus(logits: Tensor) -> tuple[Tensor, Tensor]:
        shares, order = logits.softmax(-1).sort(-1, descending=True)
        return shares.masked_fill(shares.cumsum(-1) - shares > 0.9, 0), order[:, :1]

    return nucleus, torch.randn(16, 128256)


def _dropout_add(dropout_p: float = 0.1) -> Made:
    def added(x: Tensor, y: Tensor) -> Tensor:
        return functional.dropout(x, dropout_p) + y

    return added, halves(16384, 2048), halves(16384, 2048)


def _histogram() -> Made:
    def counts(labels: Tensor) -> Tensor:
        return labels.new_zeros(256).scatter_add(0, labels, torch.ones_like(labels))

    return counts, torch.randint(256, (1 << 24,))


_with = functools.partial
# A maker whose name has "dropout" in it takes `dropout_p`, so that its results can be checked.
CASES: dict[str, Maker] = {
    "attention-causal-128": _with(_attention, 1, 32, 8192, 128, groups=8, is_causal=True),
    "attention-causal-128+": _with(_attention, 2, 16, 4096, 128, is_causal=True),
    "attention-64": _with(_attention, 8, 12, 1500, 64),
    "attention-causal-64+": _with(_attention, 8, 12, 1024, 64, is_causal=True),
    "attention-197+": _with(_attention, 64, 12, 197, 64),
    "attention-256": _with(_attention, 2, 8, 4096, 256, is_causal=True),
    "attention-40": _with(_attention, 2, 8, 4096, 40),
    "attention-dropout+": _with(_attention, 16, 12, 512, 64, dropout_p=0.1),
    "attention-decode-32x8k": _with(_attention, 32, 32, 1, 128, groups=8, keys=8192),
    "attention-written-out": _written_out,
    "flex-window": _window,
    **{f"linear-{m}x14336x4096": _with(_linear, m, 14336, 4096) for m in (8, 48, 200, 700)},
    "linear-8192x2304x768+": _with(_linear, 8192, 2304, 768, has_bias=True),
    "linear-4096x11008x4096+": _with(_linear, 4096, 11008, 4096),
    "linear-50257+": _loss,
    "bmm-small": lambda: (torch.bmm, halves(4096, 49, 32), halves(4096, 32, 49)),
    "linear-layernorm": _linear_norm,
    "mlp-narrow": _narrow_mlp,
    "fp8-4096": _fp8,
    "int8-4096": lambda: (
        lambda a, b: torch.ops.aten._int_mm(a, b.T),
        *(_bytes(4096, 4096) for _ in "ab"),
    ),
    "int8-weights-16": _int8_weights,
    "conv-3x3+": _with(_convolution, 64, 128, 28, 128, 3, 1),
    "conv-stride-2+": _with(_convolution, 64, 256, 28, 256, 3, 2),
    "conv-3x3-wide": _with(_convolution, 4, 512, 128, 512, 3, 1),
    "conv-stem+": _with(_convolution, 64, 3, 224, 64, 7, 2),
    "depthwise-3x3+": _depthwise,
    "batchnorm-relu+": _batch_norm,
    "layernorm+": _layer_norm,
    "maxpool+": lambda: (lambda x: functional.max_pool2d(x, 3, 2, 1), _image(64, 64, 112, 112)),
    "bilinear+": lambda: (
        _with(functional.interpolate, scale_factor=2.0, mode="bilinear"),
        torch.randn(8, 128, 64, 64),
    ),
    "embedding+": lambda: (
        functional.embedding,
        torch.randint(50000, (16, 1024)),
        halves(50000, 1024),
    ),
    "messages+": _messages,
    "top-p": _top_p,
    "sort-4m": lambda: (lambda x: x.sort()[0], torch.randn(1 << 22)),
    "cumsum-64m": lambda: (lambda x: x.cumsum(0), torch.randint(9, (1 << 26,), dtype=torch.int32)),
    "nearest": lambda: (
        lambda a, b: torch.cdist(a, b).amin(1),
        torch.randn(16384, 64),
        torch.randn(8192, 64),
    ),
    "dropout-add+": _dropout_add,
    "histogram": _histogram,
}
