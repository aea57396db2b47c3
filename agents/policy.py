"""The network behind the PPO agent."""

from typing import Any

import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.distributions import MaskableDistribution
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from ..envs.observations import REGISTER_FEATURES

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


class AroundPrior(MaskableDistribution):
    """A choice of token, whose logits are a fixed prior plus what the network adds.

    `entropy` is relative to the prior, so that PPO's entropy bonus pulls the policy back towards
    plausible programs and not towards all tokens alike. It also takes a third of the time of
    PyTorch's `Categorical`, which would otherwise be most of a step.
    """

    def __init__(self, weights: torch.Tensor) -> None:
        super().__init__()
        self._weights = weights

    def proba_distribution_net(self, latent_dim: int) -> nn.Module:
        return nn.Linear(latent_dim, len(self._weights))

    def proba_distribution(self, action_logits: torch.Tensor) -> "AroundPrior":
        self._added = action_logits
        return self

    def apply_masking(self, masks: Any) -> None:
        allowed = self._weights * torch.as_tensor(masks).view(self._added.shape)
        self._added = self._added.clamp(-30, 30)
        self._odds = allowed * self._added.exp()
        self._total = self._odds.sum(1)
        self._log_prior_total = allowed.sum(1).log()

    def log_prob(self, actions: torch.Tensor) -> torch.Tensor:
        return (self._odds.gather(1, actions[:, None])[:, 0] / self._total).log()

    def entropy(self) -> torch.Tensor:
        expected = (self._odds * self._added).sum(1) / self._total
        return self._total.log() - self._log_prior_total - expected

    def sample(self) -> torch.Tensor:
        cumulative = self._odds.cumsum(1)
        draws = (1 - torch.rand(len(cumulative), 1)) * cumulative[:, -1:]
        return torch.searchsorted(cumulative, draws)[:, 0]

    def mode(self) -> torch.Tensor:
        return self._odds.argmax(1)

    def actions_from_params(
        self, action_logits: torch.Tensor, deterministic: bool = False
    ) -> torch.Tensor:
        return self.proba_distribution(action_logits).get_actions(deterministic)

    def log_prob_from_params(
        self, action_logits: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        actions = self.actions_from_params(action_logits)
        return actions, self.log_prob(actions)
