"""The network behind plain PPO."""

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from ...envs.elementwise.observations import REGISTER_FEATURES

WIDTH = 64
_CURSOR, _SYMBOLS = 9, 128


class ProgramFeatures(BaseFeaturesExtractor):
    """Embeds the statement being written and the two before it, counting from the cursor."""

    def __init__(
        self, observation_space: spaces.Box, length: int, registers: int, opcodes: int
    ) -> None:
        super().__init__(observation_space, WIDTH)
        self.length, self.numbers = length, _CURSOR + registers * REGISTER_FEATURES
        self.symbols = max(_SYMBOLS, opcodes + 1)
        self.embedding = nn.Embedding(20 * self.symbols, WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.3)
        self.dense = nn.Linear(self.numbers, WIDTH)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        length, slot = observations[:, 0].long(), observations[:, 1].long() + 1
        program = observations[:, self.numbers :].long().view(-1, self.length, 4)
        padded = nn.functional.pad(program, (0, 0, 2, 1))
        recent = padded.gather(
            1, (length[:, None] + torch.arange(3))[..., None].expand(-1, -1, 4)
        ).flatten(1)
        own = torch.stack([length, (13 + slot) * self.symbols + recent[:, 8]], 1)
        indices = torch.cat([recent + self.symbols * torch.arange(1, 13), own], 1)
        embedded = nn.functional.embedding_bag(indices, self.embedding.weight, mode="sum")
        numbers = torch.cat(
            [observations[:, :_CURSOR] / 4, observations[:, _CURSOR : self.numbers]], 1
        )
        return torch.relu(embedded + self.dense(numbers))
