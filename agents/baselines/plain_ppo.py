"""A baseline: MaskablePPO, which learns one task from scratch and has no finisher."""

import copy
import json
from collections.abc import Callable

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from ...grammar import Program
from ...grammar.vocabulary import prior
from ..common.maskable import ppo_around
from ..common.search import Agent, Search
from ..common.torch_tools import one_thread, training_arrays, training_state
from .policy import WIDTH, ProgramFeatures
from .vec_env import SearchVecEnv

_EPISODES, _STEPS = 1024, 8
_PATIENCE = 30  # updates without a gain in closeness, after which it starts afresh
_GAIN = 0.02


class _Callback(BaseCallback):
    def __init__(self, goes_on: Callable[[], bool], after_rollout: Callable[[], None]) -> None:
        super().__init__()
        self._goes_on, self._after_rollout = goes_on, after_rollout

    def _on_step(self) -> bool:
        return self._goes_on()

    def _on_rollout_start(self) -> None:
        self._after_rollout()


class PlainPpoAgent(Agent):
    """The network is small, so it runs on one core of the host, also when the device is a GPU."""

    def __init__(self, search: Search) -> None:
        self.search, scorer = search, search.scorer
        count = 8 if search.settings.score_every_episode else _EPISODES
        self.env = env = SearchVecEnv(search, count)
        opcodes = len(scorer.language.instructions)
        shape = {"length": env.length, "registers": env.registers, "opcodes": opcodes}
        network = {"features_extractor_class": ProgramFeatures, "features_extractor_kwargs": shape}
        network |= {"net_arch": {"pi": [WIDTH], "vf": []}}
        rates = {"learning_rate": 3e-3, "n_epochs": 1, "gae_lambda": 0.9, "policy_kwargs": network}
        self.model = ppo_around(prior(scorer.words), env, _STEPS, search.rng, **rates)
        self.policy = self.model.policy
        self._untrained = copy.deepcopy(self.policy.state_dict())
        self._level, self._idle = 0.0, 0
        self._warm_up()

    def _warm_up(self) -> None:
        """Has Numba compile everything now, so that it does not count as searching."""
        batch = self.env.openings.episodes
        while (masks := batch.action_masks())[0, 1:].any():
            batch.step(1 + masks[:, 1:].argmax(1))
        batch.candidate(0)
        batch.begin_with(0, Program(batch.program(0).statements[:1]))

    def run(self) -> None:
        with one_thread():
            callback = _Callback(self.search.goes_on, self._after_update)
            self.model.learn(2**62, callback, log_interval=None)  # pyright: ignore[reportArgumentType]

    def _after_update(self) -> None:
        if self.env.returns:
            logged = self.model.logger.name_to_value
            losses = {name.partition("/")[2]: float(value) for name, value in logged.items()}
            self.search.report(float(np.mean(self.env.returns)), **losses)
            self.env.returns.clear()
        self._idle += 1
        if self.env.openings.closeness > self._level + _GAIN:
            self._level, self._idle = self.env.openings.closeness, 0
        if self._idle > _PATIENCE * (5 if self.search.best else 1):
            # It has settled on one idea, which more training would only polish.
            self.policy.load_state_dict(self._untrained)
            self.policy.optimizer.state.clear()
            self.env.forget()
            self._level, self._idle = 0.0, 0

    def state(self) -> dict[str, np.ndarray]:
        arrays = training_arrays(self.policy.named_parameters(), self.policy.optimizer)
        return arrays | {"openings": np.array(json.dumps(self.env.openings.scored()))}

    def restore(self, state: dict[str, np.ndarray]) -> None:
        weights, optimizer = training_state(state, self.policy.optimizer)
        if weights.keys() != dict(self.policy.named_parameters()).keys():
            raise ValueError("its policy has other layers")
        self.policy.load_state_dict(weights, strict=False)  # Shared layers are stored once.
        self.policy.optimizer.load_state_dict(optimizer)
        for text, closeness in json.loads(str(state["openings"])):
            self.env.openings.add(self.search.scorer.language.parse(text), closeness)
