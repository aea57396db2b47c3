"""Stable-Baselines3 and `copy`, on every environment."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import data_equivalence
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from ptxgym.envs import KernelEnv, SynthesisEnv, TaskError

TASKS = {"Synthesis-v1": ("abs", "sigmoid"), "Schedule-v0": ("vector-add", "matmul-4x4")}
TASKS["Kernel-v1"] = ("matmul-4x4", "vector-add")
# Each step of Schedule-v0 compiles a kernel.
NAMES = [pytest.param(x, marks=[pytest.mark.long] * (x == "Schedule-v0")) for x in TASKS]
pytestmark = pytest.mark.filterwarnings("ignore:.*rgb_array")


@pytest.mark.parametrize("name", [*NAMES, "Compile-v0", "CompileModel-v0"])
@pytest.mark.parametrize("method", [PPO, MaskablePPO])
def test_stock_agents_train(name, method):
    options = {"task": TASKS[name][0], "device": "cpu"} if name in TASKS else {}
    env = make_vec_env(name, 2, seed=0, env_kwargs=options)
    policy = "MultiInputPolicy" if "Synthesis" in name else "MlpPolicy"
    agent = method(policy, env, n_steps=2, batch_size=4, n_epochs=1, seed=0, device="cpu")
    before = agent.policy.value_net.bias.detach().clone()
    after = agent.learn(4).policy.value_net.bias
    assert after.isfinite().all() and not torch.equal(before, after)


@pytest.mark.parametrize(("name", "kind"), [("Synthesis", SynthesisEnv), ("Kernel", KernelEnv)])
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_asking_for_v0_names_its_successor(name, kind):
    with pytest.raises(gymnasium.error.DeprecatedEnv, match=f"{name}-v1"):
        gymnasium.make(f"{name}-v0")
    with pytest.raises(ValueError, match=f"there is no {name}-v0: use {name}-v1"):
        kind(version=0)


def walk(env, seed, count):
    rng, steps = np.random.default_rng(seed), []
    while len(steps) < count and not (steps and steps[-1][2]):
        allowed = np.flatnonzero(env.unwrapped.action_masks())
        steps.append(env.step(rng.choice(allowed[1:] if allowed[1:].size else allowed))[:3])
    return steps


@pytest.mark.parametrize("name", NAMES)
def test_a_copy_goes_on_alone_and_the_task_can_change(device, name):
    first, second = TASKS[name]
    env = gymnasium.make(name, task=first, device=device)
    env.reset(seed=0)
    walk(env, 0, 2)
    other, text = copy.deepcopy(env), env.render()
    ahead = walk(other, 1, 1 if "Schedule" in name else 9)
    assert env.render() == text != other.render()
    assert data_equivalence(walk(env, 1, len(ahead)), ahead)

    observation, _ = env.reset(options={"task": second})
    assert (env.unwrapped.task.name, other.unwrapped.task.name) == (second, first)
    assert observation in env.observation_space
    with pytest.raises(TaskError):
        env.reset(options={"task": "no-such-task"})
    with pytest.warns(UserWarning, match="no option 'tusk'"):
        env.reset(options={"tusk": first})
    assert env.unwrapped.task.name == second
