"""The networks in PyTorch, for training. The compiler runs their weights in NumPy."""

import itertools
from typing import Any

import torch
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from torch import Tensor, nn

from ...compiler.deciding import decisions
from ...compiler.scheduling.learned.menus import ACTIONS, KINDS, OPTION, SHARED


class Ensemble(nn.Module):
    low: Tensor
    high: Tensor
    mean: Tensor
    scale: Tensor

    def __init__(self, members: int, *sizes: int) -> None:
        super().__init__()
        for name, start in {"low": 0, "high": 64, "mean": 0, "scale": 1}.items():
            self.register_buffer(name, torch.full(sizes[:1], float(start)))
        pairs = [*itertools.pairwise([*sizes, 1])]
        gains = ((1 if y > 1 else 0.1) / x**0.5 for x, y in pairs)
        self.weights = nn.ParameterList(
            torch.randn(members, *x) * y for x, y in zip(pairs, gains, strict=True)
        )
        self.biases = nn.ParameterList(torch.zeros(members, 1, x) for _, x in pairs)

    def suit(self, inputs: Tensor) -> None:
        """Takes its inputs' range and scale from a sample."""
        self.low, self.high = inputs.aminmax(dim=0)
        self.mean, self.scale = inputs.mean(0), 1 / inputs.std(0, correction=0).clamp(min=0.25)

    def forward(self, inputs: Tensor) -> Tensor:
        """Takes one batch for all members, or one for each."""
        x = (inputs.clamp(self.low, self.high) - self.mean) * self.scale
        for n, (weights, biases) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = (nn.functional.silu(x) if n else x) @ weights + biases
        return x[..., 0]


def option_inputs(observations: Tensor) -> tuple[Tensor, tuple[Tensor, ...], Tensor]:
    """For each allowed action: its scorer's input, its observation and number, and its kind."""
    kinds, shared, options = observations.split([len(KINDS), SHARED, ACTIONS * OPTION], 1)
    options = options.unflatten(1, (ACTIONS, OPTION))
    allowed = options[..., 0].nonzero(as_tuple=True)
    inputs = torch.cat([shared[allowed[0]], options[allowed]], 1)
    return inputs, allowed, kinds.argmax(1)[allowed[0]]


class _Extractor(nn.Module):
    latent_dim_pi, latent_dim_vf = ACTIONS, 64

    def __init__(self) -> None:
        super().__init__()
        self.scorers = nn.ModuleDict({x: Ensemble(1, SHARED + OPTION, 128, 64) for x in KINDS})
        self.critic = nn.Sequential(nn.Linear(len(KINDS) + SHARED, self.latent_dim_vf), nn.Tanh())

    def forward_actor(self, observations: Tensor) -> Tensor:
        inputs, allowed, kinds = option_inputs(observations)
        scores = inputs.new_zeros(len(inputs))
        for kind in kinds.unique().tolist():
            own = (kinds == kind).nonzero()[:, 0]
            scores[own] = self.scorers[KINDS[kind]](inputs[own])[0]
        return inputs.new_zeros(len(observations), ACTIONS).index_put(allowed, scores)

    def forward_critic(self, observations: Tensor) -> Tensor:
        return self.critic(observations[:, : len(KINDS) + SHARED].log1p())

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        return self.forward_actor(observations), self.forward_critic(observations)


class _DecisionExtractor(_Extractor):
    latent_dim_pi = decisions.ACTIONS

    def __init__(self) -> None:
        nn.Module.__init__(self)
        sizes = decisions.ACTIONS - 1, decisions.OBSERVATION, 64, 64
        self.scorers = nn.ModuleDict({kind: Ensemble(*sizes) for kind in decisions.KINDS})
        self.critic = nn.Sequential(nn.Linear(decisions.OBSERVATION, self.latent_dim_vf), nn.Tanh())

    def forward_actor(self, observations: Tensor) -> Tensor:
        kinds = observations[:, : len(decisions.KINDS)].argmax(1)
        logits = observations.new_zeros(len(observations), decisions.ACTIONS)
        for kind in kinds.unique().tolist():
            own = kinds == kind
            logits[own, 1:] = self.scorers[decisions.KINDS[kind]](observations[own]).T
        return logits

    def forward_critic(self, observations: Tensor) -> Tensor:
        return self.critic(observations.log1p() / 4)


class OptionPolicy(MaskableActorCriticPolicy):
    """For `Compile-v0`. One network scores each action from that action's own figures."""

    mlp_extractor: Any

    def _build_mlp_extractor(self) -> None:
        self.mlp_extractor = _Extractor()

    def _build(self, lr_schedule: Any) -> None:
        self.ortho_init = False
        super()._build(lr_schedule)
        self.action_net = nn.Identity()
        for weights in self.value_net.parameters():
            nn.init.zeros_(weights)


class DecisionPolicy(OptionPolicy):
    """For `CompileModel-v0`. Each kind of decision has a network for each action but the rule's."""

    def _build_mlp_extractor(self) -> None:
        self.mlp_extractor = _DecisionExtractor()
