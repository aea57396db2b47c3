"""Attention as users write it, each variant with small inputs whose sizes no tile divides."""

import math

import torch
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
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


def checkpointed_dropout(q, k, v):
    return checkpoint(lambda *x: functional.dropout(dropout(*x)), q, k, v, use_reentrant=False)


def peaked(q, k, v):
    """Most rows have one large probability, so their gradients cancel."""
    return (q @ k.mT).softmax(-1) @ v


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
    "checkpointed-dropout": lambda: (checkpointed_dropout, heads(), 3),
    "three-keys": lambda: (peaked, heads(keys=3, batch=4), 3),
    "few-keys": lambda: (t5, [*heads(keys=20), _half(15, 2)], 4),
    "few-keys-dropout": lambda: (checkpointed_dropout, heads(keys=32, dtype=torch.half), 3),
    "few-keys-float32": lambda: (soft_cap, heads(keys=7, dtype=torch.float32), 3),
    "wide-float32": lambda: (soft_cap, heads(40, 50, 250, (1, 1), dtype=torch.float32), 3),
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
    def function(q, k, v, table, caps):
        def biased(score, _sample, head, query, key):
            capped = caps[head] * torch.tanh(score / caps[head])
            return capped + table[head, (query - key).clamp(-7, 7) + 7]

        return flex_attention(q, k, v, biased)

    return function, [*heads(depth=16), torch.randn(2, 15), torch.tensor([20.0, 5.0])], 4


def _flex_statistics(device):
    mask = _blocks(device, 200, 128)

    def function(q, k, v, slopes):
        def sloped(score, _sample, head, query, key):
            return score - slopes[head] * (query - key) / 64

        result, logarithm = flex_attention(q, k, v, sloped, mask, return_lse=True)
        return result * logarithm.sigmoid()[..., None]

    return function, [*heads(200, 200, 16, batch=1, dtype=torch.float32), torch.rand(2)], 4


def _sinks_at(device, batch, rows, keys):
    mask = create_block_mask(_sinks, None, None, rows, keys, device=device, BLOCK_SIZE=64)

    def function(q, k, v, mask):
        return flex_attention(q, k, v, block_mask=mask, enable_gqa=True)

    return function, [*heads(rows, keys, 16, (2, 1), batch), mask], 3


def _documents_at(device, batch, rows, keys):
    """Each sample has its own mask, which reads a tensor of its length. Some blocks are full."""
    documents = (
        torch.arange(keys, device=device)
        // (90 * torch.arange(4, 0, -1, device=device))[:batch, None]
    )

    def allowed(sample, _head, query, key):
        return documents[sample, query] == documents[sample][key]

    def function(q, k, v, mask):
        result, logarithm = flex_attention(q, k, v, block_mask=mask, return_lse=True)
        return result * logarithm.sigmoid()[..., None]

    mask = create_block_mask(allowed, batch, None, rows, keys, device=device)
    return function, [*heads(rows, keys, 16, (1, 1), batch), mask], 3


def _relative_at(_device, batch, rows, keys):
    """Its learned table has a length that varies, and half of its indices are negative."""

    def function(q, k, v, table):
        q_len, kv_len = q.shape[2], k.shape[2]

        def biased(score, _sample, head, query, key):
            last = query + (kv_len - q_len)
            return torch.where(key <= last, score + table[head, query - key], -math.inf)

        return flex_attention(q, k, v, biased)

    return function, [*heads(rows, keys, 16, (5, 5), batch), torch.randn(5, rows + keys)], 4


def _all_full_at(device, batch, rows, keys):
    """Every block is listed as full, and the ragged one comes first."""
    shape = 1, 1, -(-rows // 64), -(-keys // 64)
    blocks = torch.arange(shape[3], dtype=torch.int32, device=device).flip(0).repeat(*shape[:3], 1)
    counts = torch.full(shape[:3], shape[3], dtype=torch.int32, device=device)
    lists = 0 * counts, 0 * blocks, counts, blocks
    mask = BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=64, seq_lengths=(rows, keys))

    def function(q, k, v, mask):
        return flex_attention(q, k, v, block_mask=mask)

    return function, [*heads(rows, keys, 16, (1, 1), batch), mask], 3


FLEX = {"window": _flex_window, "biased": _flex_biased, "statistics": _flex_statistics}
# Each takes a device, a batch and two lengths.
FLEX_AT_LENGTHS = {"sinks": _sinks_at, "documents": _documents_at, "relative": _relative_at}
FLEX_AT_LENGTHS["all-full"] = _all_full_at


def with_gradients(function, count):
    """Of the first inputs, for a gradient of the result that depends only on its shape."""

    def both(*inputs):
        given = [x.detach().requires_grad_() for x in inputs[:count]]
        result = function(*given, *inputs[count:])
        positions = torch.arange(result.numel(), device=result.device).view(result.shape)
        gradient = ((positions * 7919 % 61 - 30) / 16).to(result.dtype)
        return result, *torch.autograd.grad(result, given, gradient)

    return both
