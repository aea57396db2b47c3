"""Stable-Baselines3's MaskablePPO, on a batch of episodes that is stepped as a whole."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.distributions import MaskableDistribution
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

_MINIBATCHES = 4


class WholeBatch(VecEnv):
    """It has no environments inside it, so most of what `VecEnv` asks for has nothing to do."""

    @abstractmethod
    def action_masks(self) -> np.ndarray: ...

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> Any:
        return getattr(self, method_name)(*args, **kwargs)

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [None if attr_name == "render_mode" else getattr(self, attr_name)] * self.num_envs

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        setattr(self, attr_name, value)

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs

    def close(self) -> None:
        """It holds nothing."""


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


def ppo_around(
    prior: Any, env: WholeBatch, steps: int, rng: np.random.Generator, **settings: Any
) -> MaskablePPO:
    """Its policy starts as the prior, which has a weight for each token."""
    settings["policy_kwargs"] |= {"activation_fn": nn.ReLU}
    settings |= {"n_steps": steps, "batch_size": env.num_envs * steps // _MINIBATCHES}
    seed = int(rng.integers(2**31))
    model = MaskablePPO(
        "MlpPolicy", env, gamma=1.0, ent_coef=0.1, seed=seed, device="cpu", **settings
    )
    model.set_logger(Logger(None, []))
    model.policy.action_dist = AroundPrior(torch.tensor(prior, dtype=torch.float32))
    return model
