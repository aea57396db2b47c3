"""Trains the policy with `MaskablePPO`, against the cost model."""

import functools
import math
import os
import statistics
import sys
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv

from ...compiler.scheduling.learned.menus import KINDS
from ...compiler.scheduling.learned.networks import POLICY, POLICY_FILE, PolicyNetwork
from ...envs.compiling.episodes import CompileEnv
from ...envs.compiling.outlines import OUTLINES_FILE, Fork
from ...files import announced, check_writable, path_for_unfinished
from ..common.torch_tools import one_thread
from .networks import OptionPolicy, option_inputs

STEPS = 600_000
_ENVS, _ROLLOUT, _SAMPLED_EPISODES = 64, 64, 1500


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
        rest = self.after(fork)
        return self.own(fork) + (
            rest if rest.shape[1] == 1 else rest[:, self._env.outlines.menu(fork).branches]
        )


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
            self._spent = env.predicted(env.picks)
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


class _Progress(BaseCallback):
    def __init__(self, steps: int) -> None:
        super().__init__()
        self._steps, self._returns, self.curve = steps, list[float](), list[tuple[int, float]]()

    def _on_step(self) -> bool:
        ended = (x for x in self.locals["infos"] if x.get("seconds"))
        self._returns += [x["rule_seconds"] / x["seconds"] for x in ended]
        return True

    def _on_rollout_end(self) -> None:
        speedup, self._returns = statistics.geometric_mean(self._returns or [1]), []
        self.curve.append((self.num_timesteps, round(speedup, 4)))
        line = f"{self.num_timesteps:,} of {self._steps:,} steps, {speedup:.3f} of the rule's speed"
        print(f"\r{line}", end="", file=sys.stderr, flush=True)


def _model(env: Any, seed: int | None) -> MaskablePPO:
    return MaskablePPO(
        OptionPolicy,
        env,
        learning_rate=lambda left: 2e-3 * left,
        n_steps=_ROLLOUT,
        batch_size=512 if seed is not None else _ROLLOUT,
        n_epochs=3,
        gamma=1.0,
        gae_lambda=0.3,
        ent_coef=0.03,
        seed=seed,
        device="cpu",
    )


def _suit(policy: OptionPolicy, env: CompileEnv, seed: int) -> None:
    """Scales the scorers' inputs by what random episodes show."""
    rng, seen = np.random.default_rng(seed), []
    for task in env.tasks[:: -(-len(env.tasks) // _SAMPLED_EPISODES)] * (
        1 if len(env.tasks) > 500 else 4
    ):
        observation, ended = env.reset(options={"task": task})[0], False
        while not ended:
            seen.append(observation)
            observation, _, ended, *_ = env.step(rng.choice(env.action_masks().nonzero()[0]))
    inputs, _, kinds = option_inputs(torch.tensor(np.array(seen)))
    for kind in kinds.unique().tolist():
        policy.mlp_extractor.scorers[KINDS[kind]].suit(inputs[kinds == kind])


def train(out: Path, steps: int = STEPS, seed: int = 0, tasks: int | None = None) -> dict[str, Any]:
    """Against the cost model in `out`, on the first `tasks` of the split.

    Ctrl-C saves the policy so far, as `policy.partial.npz` if `out` has a policy already.
    """
    if steps < 1 or tasks is not None and tasks < 1 or not 0 <= seed < 1 << 32:
        raise ValueError("steps and tasks must be 1 or more, and the seed from 0 to below 2^32")
    envs = [CompileEnv(folder=out) for _ in range(_ENVS)]
    check_writable(out / POLICY_FILE)
    for env in envs:
        env.tasks = env.tasks[:tasks]
    first, progress = envs[0], _Progress(steps)
    if not all(x in first.outlines for x in first.tasks):
        with announced("outlining the graphs for this device"):
            first.outlines.save(out / OUTLINES_FILE, first.tasks)
    with one_thread():
        least = Least(first)
        model = _model(DummyVecEnv([functools.partial(Shaped, x, least) for x in envs]), seed)
        _suit(model.policy, first, seed)  # pyright: ignore[reportArgumentType]

        def save(path: Path) -> dict[str, Any]:
            assert first.costs
            fields = {"device": first.costs.fields["device"], "seed": seed}
            fields |= {"steps": model.num_timesteps, "tasks": len(first.tasks)}
            fields |= {"curve": progress.curve}
            arrays = {name: x.numpy() for name, x in model.policy.state_dict().items()}
            POLICY.write_arrays(path, fields, arrays)
            return fields

        try:
            model.learn(steps, callback=progress)
        except BaseException as error:
            if progress.curve:
                save(path := path_for_unfinished(out / POLICY_FILE))
                error.add_note(f"the policy after {model.num_timesteps:,} steps is in {path}")
            raise
        finally:
            print(file=sys.stderr)
        return save(out / POLICY_FILE)


def stored_model(folder: str | os.PathLike[str], env: Any) -> MaskablePPO:
    PolicyNetwork(path := Path(folder, POLICY_FILE))
    model = _model(CompileEnv(folder=folder) if env is None else env, None)
    model.policy.load_state_dict(
        {name: torch.tensor(x) for name, x in POLICY.read_arrays(path)[1].items()}
    )
    return model
