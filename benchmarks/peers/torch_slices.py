"""The slice operator in plain PyTorch, as a peer and as the detector's twin."""

import torch
from torch import Tensor


def _weighted(x: Tensor, positions: Tensor, scale: float) -> Tensor:
    j = torch.arange(x.shape[-1], device=x.device)
    angles = positions[..., None] * 10_000 ** (-2 * (j // 2).to(x.dtype) / x.shape[-1])
    embedding = torch.where(j % 2 == 0, angles.sin(), angles.cos())
    weights = (scale * (x * embedding[:, None, :, None]).sum(-1)).softmax(-1)
    return weights[..., None] * x


def detect_slices(
    x: Tensor, positions: Tensor, scale: float, num_classes: int
) -> tuple[Tensor, Tensor, Tensor]:
    out = _weighted(x, positions, scale)
    total = out.sum((1, 3, 4))[..., None]
    logits, boxes = (total * torch.arange(1, n + 1, device=x.device) for n in (num_classes, 4))
    return out, logits, boxes


def pool_slices(x: Tensor, positions: Tensor, scale: float) -> Tensor:
    return _weighted(x, positions, scale).sum((1, 3))
