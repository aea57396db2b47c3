"""Hands the policy's episodes to Stable-Baselines3's MaskablePPO, which makes the updates.

A search needs one good episode and not a good average, so the advantages favour the best ones.
"""

import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.logger import Logger

from .episodes import Observation
from .network import Policy

_RATE, _EPOCHS = 3e-4, 2
_PULL = 0.3  # back towards the policy that it began as
_REGRET = 0.2  # the weight of an episode that did worse than expected
_REPORTED = {"policy_loss": "policy_gradient_loss", "value_loss": "value_loss"}
_REPORTED |= {"divergence": "entropy_loss"}


class Rollout(NamedTuple):
    """One row for each token that the policy chose."""

    observation: Observation
    tokens: np.ndarray
    returns: np.ndarray


class _Anchored(MaskableActorCriticPolicy):
    """Its entropy is relative to the network as it began, so the entropy bonus pulls it back."""

    def __init__(self, *given: Any, network: Policy) -> None:
        super().__init__(*given, net_arch=[])
        self.network, self._anchor = network, copy.deepcopy(network)
        own = [x for name, x in network.named_parameters() if not name.startswith("critic")]
        groups = [{"params": own}, {"params": network.critic.parameters(), "lr": 10 * _RATE}]
        self.optimizer = torch.optim.Adam(groups, _RATE, fused=True)

    def evaluate_actions(self, obs: Any, actions: torch.Tensor, action_masks: Any = None) -> Any:
        observation = Observation(**{name: x.numpy() for name, x in obs.items()})
        logs, expected = self.network(observation)
        with torch.no_grad():
            anchor = self._anchor(observation)[0]
        entropy = (logs.exp() * (anchor - logs)).sum(1)
        return expected, logs.gather(1, actions[:, None])[:, 0], entropy


class _Tokens(MaskableDictRolloutBuffer):
    """Each token counts as an episode of one step, whose reward is its own episode's return."""

    def __init__(self, rollout: Rollout, network: Policy) -> None:
        seen, count = rollout.observation._asdict(), len(rollout.tokens)
        shapes = {name: spaces.Box(0, 1, x.shape[1:], x.dtype) for name, x in seen.items()}
        super().__init__(1, spaces.Dict(dict(shapes)), _actions(network), "cpu", n_envs=count)
        with torch.no_grad():
            logs, expected = network(rollout.observation)
        chosen, ends = logs[range(count), rollout.tokens], np.ones(count)
        self.add(seen, rollout.tokens, rollout.returns, ends, expected, chosen)
        self.compute_returns_and_advantage(expected, ends)
        standard = (self.advantages - self.advantages.mean()) / (self.advantages.std() + 1e-3)
        self.advantages = np.where(standard > 0, standard, _REGRET * standard)

    def get(self, batch_size: int | None = None) -> Iterator[Any]:  # pyright: ignore[reportIncompatibleMethodOverride]
        """All at once and in order, since shuffling would draw from NumPy's global generator."""
        if not self.generator_ready:
            self.observations = {name: x[0] for name, x in self.observations.items()}
            for name in ("actions", "values", "log_probs", "advantages", "returns", "action_masks"):
                setattr(self, name, getattr(self, name)[0])
            self.generator_ready = True
        yield self._get_samples(np.arange(self.n_envs))


def _actions(network: Policy) -> spaces.Discrete:
    return spaces.Discrete(network.logits.out_features)


class Learner(MaskablePPO):
    """It has no environment, because the agent writes and scores the episodes."""

    rollout_buffer: Any

    def __init__(self, policy: Policy) -> None:
        settings: dict[str, Any] = {"ent_coef": _PULL, "vf_coef": 1, "max_grad_norm": math.inf}
        settings |= {"n_epochs": _EPOCHS, "normalize_advantage": False, "device": "cpu"}
        settings |= {"env": None, "policy_kwargs": {"network": policy}, "_init_setup_model": False}
        super().__init__(_Anchored, **settings)
        self._network, self.n_envs, self.n_steps = policy, 1, 1
        self.observation_space, self.action_space = spaces.Discrete(1), _actions(policy)
        with torch.random.fork_rng([]):
            self._setup_model()
        self.set_logger(Logger(None, []))

    def _update_learning_rate(self, optimizers: Any) -> None:
        """The critic keeps its own."""

    def update(self, rollout: Rollout) -> dict[str, float]:
        self.rollout_buffer = _Tokens(rollout, self._network)
        self.train()
        logged = self.logger.name_to_value
        return {name: float(logged[f"train/{x}"]) for name, x in _REPORTED.items()}
