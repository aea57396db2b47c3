"""The kernels' random numbers in PyTorch's operators, for the eager bodies of our own operators."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...compiler.graph.operators.masks import dropout_threshold
from ...compiler.graph.operators.random import KEY_STEP, MULTIPLIER, ROUNDS

_WORD = 0xFFFFFFFF


def _philox(low: Tensor, high: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    for _ in range(ROUNDS):
        product = low * MULTIPLIER
        low, high = (product >> 32 ^ key ^ high) & _WORD, product & _WORD
        key = key + KEY_STEP
    return low, high


def uniform(seed: Tensor, shape: Sequence[int]) -> Tensor:
    """As `compiler.graph.random.uniform` in float32, for each position."""
    position = torch.arange(math.prod(shape), device=seed.device).view(*shape)
    words = _philox(position >> 1 & _WORD, (seed >> 32) + (position >> 33), seed)
    return (torch.where(position % 2 == 0, *words) & 0xFFFFFF).float() * 2.0**-24


def kept_by_dropout(seed: Tensor, rate: float, shape: Sequence[int], group: int) -> Tensor:
    """Of scores of this shape, those that attention keeps. So many heads share their keys."""
    sample, head, query, key = (
        torch.arange(size, device=seed.device).view(-1, *[1] * (3 - axis))
        for axis, size in enumerate(shape)
    )
    row = query * group + head % group
    start, own_key = _philox(sample, head // group + (seed >> 32), seed)
    down, across = (line // 16 * 8 + line % 8 for line in (row, key))
    word = torch.where(row // 8 % 2 == 0, *_philox(across, down + start, own_key))
    return (word >> 16 - key // 8 % 2 * 16).short() >= dropout_threshold(rate)
