"""Trains the policy with `MaskablePPO`, against the cost model."""

import functools
import math
import os
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3.common.vec_env import DummyVecEnv

from ...compiler.deciding import decisions
from ...compiler.deciding.network import MODEL_POLICY, ModelNetwork, model_policy_in
from ...compiler.scheduling.learned.menus import KINDS
from ...compiler.scheduling.learned.networks import POLICY, POLICY_FILE, PolicyNetwork
from ...envs.compiling.episodes import CompileEnv
from ...envs.compiling.models.library import load_tasks
from ...envs.compiling.outlines import OUTLINES_FILE, Fork, Outlines
from ...envs.compiling.timings import TIMINGS_FILE, load_timings
from ...files import announced
from ..common.torch_tools import one_thread
from .networks import OptionPolicy, option_inputs
from .running import Progress, ppo, prepare, saved_if_stopped
from .train_models import model_for

STEPS = 600_000
_ENVS, _SAMPLED_EPISODES = 64, 1500


class Least:
    """The least time that each member of the cost model sees from a choice on."""

    def __init__(self, env: CompileEnv) -> None:
        self._env, self._own, self._rest = env, dict[Any, np.ndarray](), dict[int, Any]()

    def own(self, fork: Fork) -> np.ndarray:
        """By member, and then by row."""
        if fork.facts not in self._own:
            found = self._env.costs.seconds(self._env.outlines.menu(fork), slice(None))  # pyright: ignore[reportOptionalMemberAccess]
            self._own[fork.facts] = found.astype(np.float32)
        return self._own[fork.facts]

    def after(self, fork: Fork) -> np.ndarray:
        """By member, and then by branch."""
        if id(fork) not in self._rest:
            found = np.zeros((len(self.own(fork)), 1 + max(x for x, _ in fork.after)))
            for branch, later in fork.after:
                found[:, branch] = self.from_here(later).min(1) if later else 0
            self._rest[id(fork)] = found
        return self._rest[id(fork)]

    def from_here(self, fork: Fork) -> np.ndarray:
        """By member, and then by row."""
        menu = self._env.outlines.menu(fork)
        if not any(later for _, later in fork.after):
            return self.own(fork) + menu.later_seconds
        rest = self.after(fork)
        return self.own(fork) + (rest if rest.shape[1] == 1 else rest[:, menu.branches])


class Shaped(gymnasium.Wrapper):
    """Charges each action with what it adds to the least time that can still be reached.

    That changes a return only by a number that depends on the task, so the best policy stays the
    same (Ng, Harada and Russell, 1999). A mistake then shows at the step that made it.
    """

    env: CompileEnv  # pyright: ignore[reportIncompatibleVariableOverride]

    def __init__(self, env: CompileEnv, least: Least) -> None:
        super().__init__(env)
        self._least = least

    def _reachable(self) -> float:
        env = self.env
        assert env.fork and env.state
        if len(env.picks) != self._picked:
            self._spent = env.predicted(env.picks, is_whole=False)
            self._picked, self._times = len(env.picks), self._least.from_here(env.fork)[env.member]
        return self._spent + float(self._times[env.state.rows].min())

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        found, self._picked = self.env.reset(**options), -1
        self._before = self._reachable() if self.env.state else 0
        return found

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, _, ended, cut, about = self.env.step(action)
        now = about["seconds"] if ended else self._reachable()
        reward, self._before = math.log2(self._before / now) if self._before else 0, now
        return observation, max(reward, -0.5), ended, cut, about


def _model(env: Any, seed: int | None) -> MaskablePPO:
    return ppo(OptionPolicy, env, seed, gamma=1.0, gae_lambda=0.3, ent_coef=0.03)


def _real_kernels(out: Path, outlines: Outlines) -> list[str]:
    """A task for each kernel that has been timed in the training split's real models."""
    timings = load_timings(out) if (out / TIMINGS_FILE).exists() else load_timings()
    models = {task.name for task in load_tasks().values() if task.split == "train"}
    rows = (row for row in timings.rows if row.task in models and row.is_whole)
    facts = dict.fromkeys(row.facts for row in rows if timings.target == outlines.target)
    return list(map(outlines.add_kernel, facts))


def _suit(policy: OptionPolicy, env: CompileEnv, seed: int) -> None:
    """Scales the scorers' inputs by what random episodes show."""
    rng, seen = np.random.default_rng(seed), []
    for episode in range(min(4 * len(env.tasks), _SAMPLED_EPISODES)):
        observation, ended = env.reset(seed=seed + episode)[0], False
        while not ended:
            seen.append(observation)
            observation, _, ended, *_ = env.step(rng.choice(env.action_masks().nonzero()[0]))
    inputs, _, kinds = option_inputs(torch.tensor(np.array(seen)))
    for kind in kinds.unique().tolist():
        policy.mlp_extractor.scorers[KINDS[kind]].suit(inputs[kinds == kind])


def train(out: Path, steps: int = STEPS, seed: int = 0, tasks: int | None = None) -> dict[str, Any]:
    """Against the cost model in `out`, on the first `tasks` of the split and of the real kernels.

    Ctrl-C saves the policy so far, as `policy.partial.npz` if `out` has a policy already.
    """
    prepare(out / POLICY_FILE, steps, seed, tasks)
    envs = [CompileEnv(folder=out) for _ in range(_ENVS)]
    for env in envs:
        env.tasks = env.tasks[:tasks]
    first, progress = envs[0], Progress(steps)
    if not all(x in first.outlines for x in first.tasks):
        with announced("outlining the graphs for this device"):
            first.outlines.save(out / OUTLINES_FILE, first.tasks)
    kernels = _real_kernels(out, first.outlines)[:tasks]
    for env in envs:
        env.tasks = (*env.tasks, *kernels, *kernels)  # There are fewer, and they matter more.
    with one_thread():
        least = Least(first)
        model = _model(DummyVecEnv([functools.partial(Shaped, x, least) for x in envs]), seed)
        _suit(model.policy, first, seed)  # pyright: ignore[reportArgumentType]

        def save(path: Path) -> dict[str, Any]:
            assert first.costs
            fields = {"device": first.costs.fields["device"], "seed": seed}
            fields |= {"steps": model.num_timesteps, "tasks": len(set(first.tasks))}
            fields |= {"curve": progress.curve}
            arrays = {name: x.numpy() for name, x in model.policy.state_dict().items()}
            POLICY.write_arrays(path, fields, arrays)
            return fields

        with saved_if_stopped(model, progress, save, out / POLICY_FILE):
            model.learn(steps, callback=progress)
        return save(out / POLICY_FILE)


def stored_model(folder: str | os.PathLike[str], env: Any) -> MaskablePPO:
    if env is not None and env.observation_space.shape == (decisions.OBSERVATION,):
        ModelNetwork(path := model_policy_in(folder))
        kind, model = MODEL_POLICY, model_for(env, None)
    else:
        PolicyNetwork(path := Path(folder, POLICY_FILE))
        kind, model = POLICY, _model(CompileEnv(folder=folder) if env is None else env, None)
    arrays = kind.read_arrays(path)[1]
    model.policy.load_state_dict({name: torch.tensor(x) for name, x in arrays.items()})
    return model
