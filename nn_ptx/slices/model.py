"""A detector that can learn: learned tokens, the PTX operator, and learned heads."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from .operator import pool_slices

Pool = Callable[[Tensor, Tensor, float], Tensor]


class SliceDetector(nn.Module):
    """Gives one class and one box for each slice of a volume.

    A token is a patch with its (x, y) appended: without those, a sum over tokens could not tell
    where anything is. PyTorch runs the learned layers, and `pool` the attention.
    """

    normalisation: Tensor  # the pixels' mean and spread

    def __init__(
        self,
        num_classes: int = 4,
        heads: int = 8,
        dim: int = 32,
        patch: int = 4,
        scale: float = 1.0,
        pool: Pool = pool_slices,
    ) -> None:
        super().__init__()
        self.patch, self.scale, self.pool = patch, scale, pool
        self.register_buffer("normalisation", torch.tensor([0.0, 1.0]))
        self.features = nn.Linear(patch * patch + 2, dim)
        self.projections = nn.Parameter(torch.randn(heads, dim + 2, dim) / (2 * dim))
        self.classes, self.boxes = nn.Linear(dim, num_classes), nn.Linear(dim, 4)

    def tokens(self, volumes: Tensor) -> Tensor:
        """[B, S, height, width] as [B, H, S, L, D]."""
        (height, width), side, (mean, spread) = volumes.shape[2:], self.patch, self.normalisation
        padded = functional.pad((volumes - mean) / spread, (0, -width % side, 0, -height % side))
        patches = padded.unfold(2, side, side).unfold(3, side, side).flatten(4).flatten(2, 3)
        y, x = (
            torch.arange(0, size, side).to(volumes).add(side / 2) / size for size in (height, width)
        )
        places = (torch.cartesian_prod(y, x).flip(1) * 4 - 2).expand(*patches.shape[:3], 2)
        features = functional.gelu(self.features(torch.cat([patches, places], -1)))
        inputs = torch.cat([features, places], -1)
        return (inputs.flatten(1, 2)[:, None] @ self.projections).unflatten(2, inputs.shape[1:3])

    def forward(self, volumes: Tensor, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Logits [B, S, classes], and boxes [B, S, 4] as left, top, right and bottom in [0, 1]."""
        if volumes.ndim != 4:
            raise ValueError(f"volumes must be [B, S, height, width], not {tuple(volumes.shape)}")
        if positions is None:
            positions = torch.arange(volumes.shape[1]).to(volumes).expand(volumes.shape[:2])
        pooled = self.pool(self.tokens(volumes), positions, self.scale)
        return self.classes(pooled), self.boxes(pooled) / 4 + 0.5
