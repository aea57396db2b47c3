"""Attention as users write it, each variant with small inputs whose sizes no tile divides."""

import math

import torch
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint


def heads(rows=70, keys=90, depth=24, counts=(2, 2), batch=2, dtype=torch.bfloat16):
    shapes = [(batch, counts[0], rows, depth), *[(batch, counts[1], keys, depth)] * 2]
    return [torch.randn(shape).to(dtype) for shape in shapes]


def _distances(q, k):
    rows, keys = (torch.arange(x.shape[-2], device=x.device) for x in (q, k))
    return rows[:, None] - keys


def soft_cap(q, k, v):
    return (30 * (q @ k.mT / 150).tanh()).softmax(-1) @ v


def gemma(q, k, v, mask):
    k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    scores = torch.tanh(torch.matmul(q, k.transpose(2, 3)) * 0.2 / 50) * 50 + mask
    shares = functional.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype)
    return torch.matmul(shares, v).transpose(1, 2).contiguous()


def t5(q, k, v, table):
    scores = q @ k.mT / 5
    scores += table[_distances(q, k).clamp(-7, 7) + 7].permute(2, 0, 1)
    return functional.softmax(scores.float(), -1).type_as(scores) @ v


def swin(q, k, v, bias, mask):
    scores = (q * 0.2) @ k.transpose(-2, -1) + bias
    scores = scores.view(-1, 2, *scores.shape[1:]) + mask[:, None]
    return scores.flatten(0, 1).softmax(-1) @ v


def alibi(q, k, v):
    slopes = 0.5 ** torch.arange(1, q.shape[1] + 1, device=q.device)
    scores = torch.einsum("bhqd,bhkd->bhqk", q, k) / 5
    scores = scores - (slopes[:, None, None] * _distances(q, k).abs()).to(q.dtype)
    return torch.einsum("bhqk,bhkd->bqhd", scores.softmax(-1), v)


def window(q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    scores = (torch.bmm(q, k.mT) / 5).masked_fill(_distances(q, k).abs() > 25, -math.inf)
    return torch.bmm(scores.softmax(-1), v)


def dropout(q, k, v):
    return functional.dropout((q @ k.mT / 5).softmax(-1), 0.2) @ v


def checkpointed(q, k, v):
    return checkpoint(soft_cap, q, k, v, use_reentrant=False)


def full_bias(q, k, v, bias):
    return (q @ k.mT / 5 + bias).softmax(-1) @ v


def _half(*shape):
    return torch.randn(shape).bfloat16()


# Each gives a function, its inputs, and how many of those have gradients.
WRITTEN_OUT = {
    "soft-cap": lambda: (soft_cap, heads(), 3),
    "gemma": lambda: (gemma, [*heads(counts=(4, 2)), _half(2, 1, 70, 90)], 3),
    "t5": lambda: (t5, [*heads(), _half(15, 2)], 4),
    "swin": lambda: (swin, [*heads(49, 49, 32, batch=4), _half(2, 49, 49), _half(2, 49, 49)], 4),
    "alibi": lambda: (alibi, heads(), 3),
    "window": lambda: (window, heads(150, 150), 3),
    "dropout": lambda: (dropout, heads(), 3),
    "checkpointed": lambda: (checkpointed, heads(), 3),
    "full-bias": lambda: (full_bias, [*heads(), _half(2, 2, 70, 90)], 4),
    "float32": lambda: (soft_cap, heads(dtype=torch.float32), 3),
    "many-keys": lambda: (soft_cap, heads(20, 300, batch=1), 3),
    "many-queries": lambda: (soft_cap, heads(1100, 40, batch=1, counts=(1, 1)), 3),
}


def _sinks(_sample, _head, query, key):
    """Its empty blocks lie between others."""
    return (query >= key) & ((query - key < 70) | (key < 5))


def _blocks(device, length=300, size=64):
    return create_block_mask(_sinks, None, None, length, length, device=device, BLOCK_SIZE=size)


def _flex_window(device):
    mask = _blocks(device)
    inputs = heads(300, 300, 16, (2, 1), 1)
    return lambda *x: flex_attention(*x, block_mask=mask, enable_gqa=True), inputs, 3


def _flex_biased(_device):
    def function(q, k, v, table):
        def biased(score, _sample, head, query, key):
            return 20 * torch.tanh(score / 20) + table[head, (query - key).clamp(-7, 7) + 7]

        return flex_attention(q, k, v, biased)

    return function, [*heads(depth=16), torch.randn(2, 15)], 4


def _flex_statistics(device):
    mask = _blocks(device, 200, 128)

    def function(q, k, v, slopes):
        def sloped(score, _sample, head, query, key):
            return score - slopes[head] * (query - key) / 64

        result, logarithm = flex_attention(q, k, v, sloped, mask, return_lse=True)
        return result * logarithm.sigmoid()[..., None]

    return function, [*heads(200, 200, 16, batch=1, dtype=torch.float32), torch.rand(2)], 4


FLEX = {"window": _flex_window, "biased": _flex_biased, "statistics": _flex_statistics}


def with_gradients(function, count):
    """Of the first inputs, for a gradient of the result that depends only on its shape."""

    def both(*inputs):
        given = [x.detach().requires_grad_() for x in inputs[:count]]
        result = function(*given, *inputs[count:])
        positions = torch.arange(result.numel(), device=result.device).view(result.shape)
        gradient = ((positions * 7919 % 61 - 30) / 16).to(result.dtype)
        return result, *torch.autograd.grad(result, given, gradient)

    return both
