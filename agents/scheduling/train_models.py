"""Trains the policy for whole models with `MaskablePPO`, against the cost model."""

import functools
import math
import statistics
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3.common.vec_env import DummyVecEnv

from ...compiler.deciding.decisions import KINDS
from ...compiler.deciding.network import MODEL_POLICY, MODEL_POLICY_FILE
from ...envs.compiling.models.episodes import CompileModelEnv
from ...envs.compiling.models.library import ModelTask, load_tasks
from ...envs.compiling.models.outlines import (
    MODEL_OUTLINES_FILE,
    SHIPPED_MODEL_OUTLINES,
    ModelOutlines,
)
from ..common.torch_tools import one_thread
from .networks import DecisionPolicy
from .running import Progress, ppo, prepare, saved_if_stopped

STEPS = 500_000
_ENVS, _CHECKS = 64, 20
_SMALL_REWARD, _CAUTION = 0.002, 1.5  # The second is in log-odds.


def model_for(env: Any, seed: int | None) -> MaskablePPO:
    """A decision bears mostly on its own reward and on those of the next few.

    The large bonus for entropy keeps its odds honest, and they choose which decisions get checked.
    """
    return ppo(DecisionPolicy, env, seed, gamma=0.5, gae_lambda=0.5, ent_coef=0.2)


def _compressed(reward: Any) -> float:
    """Most decisions are worth a thousandth of a model's time, and a few a half."""
    return math.asinh(reward / _SMALL_REWARD)


@torch.no_grad()
def _cautious(policy: Any) -> DecisionPolicy:
    """A copy that leaves the rule only when it is sure. New families then lose less often."""
    copy = DecisionPolicy(policy.observation_space, policy.action_space, lambda _: 0)
    copy.load_state_dict(policy.state_dict())
    for scorer in copy.mlp_extractor.scorers.values():
        scorer.biases[-1].sub_(_CAUTION)
    return copy


def speedups(model: DecisionPolicy, env: CompileModelEnv) -> list[float]:
    """Of its likeliest actions over the rule's, for each of the environment's tasks."""
    found = []
    for task in env.tasks:
        observation, info = env.reset(options={"task": task})
        while "plan" not in info:
            action, _ = model.predict(
                observation, action_masks=env.action_masks(), deterministic=True
            )
            observation, *_, info = env.step(action)
        found.append(info["rule_seconds"] / info["seconds"])
    return found


def _suit(policy: DecisionPolicy, env: CompileModelEnv) -> None:
    """Scales the scorers' inputs by what a random episode of each task shows."""
    seen = []
    for task in env.tasks:
        observation, info = env.reset(options={"task": task})
        while "plan" not in info:
            seen.append(observation)
            observation, *_, info = env.step(env.np_random.choice(env.action_masks().nonzero()[0]))
    observations = torch.tensor(np.array(seen))
    for number, kind in enumerate(KINDS):
        if len(own := observations[observations[:, number] > 0]):
            policy.mlp_extractor.scorers[kind].suit(own)


def outline(outlines: ModelOutlines, tasks: Iterable[ModelTask], path: Path) -> None:
    """Works out those that are missing. It saves each, so that a run can go on later."""
    missing = [task for task in tasks if task.key not in outlines.known]
    for number, task in enumerate(missing, 1):
        print(f"\routlining model {number} of {len(missing)}", end="", file=sys.stderr, flush=True)
        outlines[task]
        outlines.save(path)
    print(end="\n" if missing else "", file=sys.stderr)


def renew_shipped_outlines() -> None:
    (outlines := ModelOutlines()).known.clear()
    outline(outlines, load_tasks().values(), SHIPPED_MODEL_OUTLINES)


def train_models(
    out: Path, steps: int = STEPS, seed: int = 0, tasks: int | None = None
) -> dict[str, Any]:
    """On the first `tasks` of the training split. The validation split picks the checkpoint."""
    prepare(path := out / MODEL_POLICY_FILE, steps, seed, tasks)
    envs = [CompileModelEnv(folder=out) for _ in range(_ENVS)]
    first, validation = envs[0], CompileModelEnv("validation", folder=out)
    for env in (*envs, validation):
        env.tasks = env.tasks[:tasks]
    outline(first.outlines, [*first.tasks, *validation.tasks], out / MODEL_OUTLINES_FILE)
    wrapped = (functools.partial(gymnasium.wrappers.TransformReward, x, _compressed) for x in envs)
    best: dict[str, Any] = {"validation": 0}
    weights: dict[str, np.ndarray] = {}

    def check() -> None:
        cautious = _cautious(model.policy)
        score = statistics.geometric_mean(speedups(cautious, validation))
        if score >= best["validation"]:
            best.update(validation=score, chosen_after=model.num_timesteps)
            weights.update({name: x.numpy() for name, x in cautious.state_dict().items()})

    def save(path: Path) -> dict[str, Any]:
        check()
        fields = {"device": first.outlines.costs.fields["device"], "seed": seed, **best}
        fields |= {"steps": model.num_timesteps, "tasks": [task.name for task in first.tasks]}
        MODEL_POLICY.write_arrays(path, fields := fields | {"curve": progress.curve}, weights)
        return fields

    with one_thread():
        model = model_for(DummyVecEnv(list(wrapped)), seed)
        first.reset(seed=seed)
        _suit(model.policy, first)  # pyright: ignore[reportArgumentType]
        progress = Progress(steps, check, _CHECKS)
        with saved_if_stopped(model, progress, save, path):
            model.learn(steps, callback=progress)
        return save(path)
