"""Stable-Baselines3's MaskablePPO, on a batch of episodes that is stepped as a whole."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv

from .policy import AroundPrior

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


def ppo_around(
    prior: Any, env: WholeBatch, steps: int, rng: np.random.Generator, **settings: Any
) -> MaskablePPO:
    """Its policy starts as the prior, which has a weight for each token."""
    settings["policy_kwargs"] |= {"activation_fn": torch.nn.ReLU}
    settings |= {"n_steps": steps, "batch_size": env.num_envs * steps // _MINIBATCHES}
    seed = int(rng.integers(2**31))
    model = MaskablePPO(
        "MlpPolicy", env, gamma=1.0, ent_coef=0.1, seed=seed, device="cpu", **settings
    )
    model.set_logger(Logger(None, []))
    model.policy.action_dist = AroundPrior(torch.tensor(prior, dtype=torch.float32))
    return model
