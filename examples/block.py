"""A transformer block, for `ptxgym compile examples/block.py`."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.RMSNorm(width)
        self.q, self.k, self.v = (nn.Linear(width, width, bias=False) for _ in range(3))
        layers = nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU()
        self.mlp = nn.Sequential(*layers, nn.Linear(4 * width, width))
        self.to(torch.bfloat16)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norm(x)
        projected = (layer(normed) for layer in (self.q, self.k, self.v))
        heads = (y.unflatten(2, (self.heads, -1)).transpose(1, 2) for y in projected)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + attended.transpose(1, 2).flatten(2)
        return x + self.mlp(x)


def get_init_inputs() -> list[int]:
    return [128, 2]


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(2, 64, 128, dtype=torch.bfloat16)]
