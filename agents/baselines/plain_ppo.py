"""A baseline: MaskablePPO, which learns one task from scratch and has no finisher."""

import copy
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from ...envs import SynthesisBatch
from ...envs.tasks.base import digest
from ...grammar import Program
from ...grammar.vocabulary import prior
from ..common.maskable import ppo_around
from ..common.policy_files import PLAIN_PPO, read_policy, set_weights, write_policy
from ..common.search import Agent, Search
from ..common.torch_tools import one_thread, training_arrays, training_state
from .policy import WIDTH, ProgramFeatures
from .vec_env import SearchVecEnv

_EPISODES, _STEPS = 1024, 8
_PATIENCE = 30  # updates without a gain in closeness, after which an unsolved search starts afresh
_GAIN = 0.02
_REGISTER_LAYER = "features_extractor.dense.weight"


class _Callback(BaseCallback):
    def __init__(self, goes_on: Callable[[], bool], after_rollout: Callable[[], None]) -> None:
        super().__init__()
        self._goes_on, self._after_rollout = goes_on, after_rollout

    def _on_step(self) -> bool:
        return self._goes_on()

    def _on_rollout_start(self) -> None:
        self._after_rollout()


def _random_return(search: Search) -> float:
    """The mean return of tokens drawn from the prior, as an untrained policy draws them.

    Its episodes are only measured, and none of their programs is offered to the search.
    """
    batch = SynthesisBatch(search.scorer, _EPISODES, search.reward)
    rng, logits = np.random.default_rng(search.settings.seed), np.log(prior(search.scorer.words))
    total, finished = 0.0, np.zeros(batch.count, bool)
    while not finished.all():
        draws = logits + rng.gumbel(size=(batch.count, len(logits)))
        rewards, finished, *_ = batch.step(np.where(batch.action_masks(), draws, -np.inf).argmax(1))
        total += float(rewards.mean())
    return total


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
        self._tokens = [word.text for word in scorer.words]
        if search.settings.policy:
            self._load_policy(Path(search.settings.policy))
        self._level, self._idle = 0.0, 0
        self._warm_up()
        if search.progress.random_return is None:
            search.progress.random_return = _random_return(search)

    def _load_policy(self, path: Path) -> None:
        arrays = read_policy(path, PLAIN_PPO, self._tokens)
        if (stored := arrays.get(_REGISTER_LAYER)) is not None and stored.ndim == 2:
            # Another task or length has more registers or fewer. They come last in this layer.
            wanted = self.policy.get_parameter(_REGISTER_LAYER).shape[1]
            arrays[_REGISTER_LAYER] = np.pad(stored, ((0, 0), (0, wanted)))[:, :wanted]
        set_weights(self.policy, arrays, path)
        self.search.policy_hash = digest(path.read_bytes())

    def save_policy(self, path: Path) -> None:
        write_policy(path, PLAIN_PPO, self._tokens, self.policy)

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
        if self._idle > _PATIENCE and not self.search.best:
            # It has settled on a wrong idea, which more training would only polish.
            self.search.progress.restarts.append(self.search.progress.seconds)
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
