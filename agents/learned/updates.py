"""PPO (Schulman and others, 2017), bent towards the best episodes and not the average one."""

import copy
from typing import NamedTuple

import numpy as np
import torch

from ..common.torch_tools import training_arrays, training_state
from .episodes import Observation
from .network import Policy

_RATE, _EPOCHS, _CLIP = 3e-4, 2, 0.2
_PULL = 0.3  # back towards the policy that it began as
_REGRET = 0.2  # the weight of an episode that did worse than expected


class Rollout(NamedTuple):
    """One row for each token that the policy chose."""

    observation: Observation
    tokens: np.ndarray
    returns: np.ndarray


class Learner:
    def __init__(self, policy: Policy) -> None:
        self.policy, self._anchor = policy, copy.deepcopy(policy)
        own = [x for name, x in policy.named_parameters() if not name.startswith("critic")]
        groups = [{"params": own}, {"params": policy.critic.parameters(), "lr": 10 * _RATE}]
        self.optimizer = torch.optim.Adam(groups, _RATE, fused=True)

    def update(self, rollout: Rollout) -> dict[str, float]:
        tokens = torch.tensor(rollout.tokens)[:, None]
        returns = torch.tensor(rollout.returns).float()
        with torch.no_grad():
            anchor = self._anchor(rollout.observation)[0]
        before = advantages = None
        scalars = {}
        for _ in range(_EPOCHS):
            logs, expected = self.policy(rollout.observation)
            chosen = logs.gather(1, tokens)[:, 0]
            if before is None or advantages is None:
                before, advantages = chosen.detach(), returns - expected.detach()
                advantages = (advantages - advantages.mean()) / (
                    advantages.std(correction=0) + 1e-3
                )
                advantages = torch.where(advantages > 0, advantages, _REGRET * advantages)
            ratio = (chosen - before).exp()
            gain = torch.minimum(ratio * advantages, ratio.clamp(1 - _CLIP, 1 + _CLIP) * advantages)
            losses = {
                "policy_loss": -gain.mean(),
                "value_loss": (expected - returns).square().mean(),
                "divergence": (logs.exp() * (logs - anchor)).sum(1).mean(),
            }
            self.optimizer.zero_grad()
            (losses["policy_loss"] + losses["value_loss"] + _PULL * losses["divergence"]).backward()
            self.optimizer.step()
            scalars = {name: loss.item() for name, loss in losses.items()}
        return scalars

    def state(self) -> dict[str, np.ndarray]:
        return training_arrays(self.policy.state_dict().items(), self.optimizer)

    def restore(self, state: dict[str, np.ndarray]) -> None:
        weights, optimizer = training_state(state, self.optimizer)
        self.policy.load_state_dict(weights)
        self.optimizer.load_state_dict(optimizer)
