"""`Compile-v0`: its splits, its episodes, and the checking of its plans."""

import copy
import hashlib
import math

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from ptxgym.compiler import Rule
from ptxgym.compiler.scheduling.learned.chooser import Chooser
from ptxgym.compiler.scheduling.learned.menus import KINDS, OPTION
from ptxgym.envs import TaskError
from ptxgym.envs.compiling import episodes
from ptxgym.envs.compiling.outlines import outline_of
from ptxgym.envs.compiling.tasks import HELD_OUT, SPLITS, kind_of, planned
from ptxgym.envs.compiling.timings import SHIPPED_TIMINGS, Timings
from ptxgym.grammar.kernels.entries import Entry


def made(**options):
    return gymnasium.make("ptxgym.envs:Compile-v0", **options)


def at_random(rng):
    return lambda _, mask: rng.choice(np.flatnonzero(mask))


def as_the_rule(observation, mask):
    return observation[-len(mask) * OPTION :].reshape(-1, OPTION)[:, 1].argmax()


def played(env, act, **options):
    observations, total, ended = [env.reset(**options)[0]], 0, False
    while not ended:
        action = act(observations[-1], env.unwrapped.action_masks())
        observation, reward, ended, _, about = env.step(action)
        observations.append(observation)
        total += reward
    return total, about, observations


def test_it_passes_gymnasiums_check():
    check_env(made().unwrapped, skip_render_check=True)


def test_the_test_graphs_are_frozen_and_never_trained_on():
    env, tested = made().unwrapped, SPLITS["test"]
    assert len(set().union(*SPLITS.values())) == sum(map(len, SPLITS.values()))
    assert len(tested) >= 60 and set(HELD_OUT) <= set(map(kind_of, tested))
    assert HELD_OUT and set(HELD_OUT).isdisjoint(
        map(kind_of, SPLITS["train"] + SPLITS["validation"])
    )
    rules = [[x.menu.facts for x in env.outlines.by_rule(task, ())] for task in tested]
    assert 3 * sum(len(x) > 1 for x in rules) >= len(tested)
    assert hashlib.sha256(repr(tested).encode()).hexdigest()[:8] == "2b28fd17"
    timings = Timings.load(SHIPPED_TIMINGS).rows
    assert len(timings) >= 100_000 and SHIPPED_TIMINGS.stat().st_size < 10e6
    assert {x.task for x in timings}.isdisjoint(tested)


def test_the_stored_outlines_are_the_compilers():
    outlines = made().unwrapped.outlines
    assert all(task in outlines for split in SPLITS.values() for task in split)
    for task in SPLITS["test"][:43:2]:
        assert outlines[task] == outline_of(task, outlines.target), "run `make outlines`"


def test_a_return_is_log2_of_the_speed_up_over_the_rule():
    env, rng, kinds = made(), np.random.default_rng(0), set()
    for seed in range(120):
        total, about, observations = played(env, at_random(rng), seed=seed)
        assert total == pytest.approx(math.log2(about["rule_seconds"] / about["seconds"]))
        assert all(x in env.observation_space for x in observations)
        assert played(env, as_the_rule, seed=seed)[0] == pytest.approx(0, abs=1e-5)
        kinds |= {KINDS[x[: len(KINDS)].argmax()] for x in observations[:-1]}
    assert kinds == set(KINDS)


@pytest.mark.parametrize("task", ["two-readers-5", "two-convolutions-2000", "convolution-pool-3"])
def test_the_compiler_builds_what_an_episode_chose(task):
    env = made(render_mode="ansi")
    played(env, at_random(np.random.default_rng(1)), options={"task": task})
    agent, own = env.unwrapped.agent, env.unwrapped.picks
    launches = planned(task, agent, env.unwrapped.outlines.target).executable.kernels
    assert [(x.menu.facts, x.row) for x in agent.picks] == [(x.menu.facts, x.row) for x in own]
    assert env.render().count(".visible .entry") == len(launches)


def test_tasks_come_from_the_split_or_the_option():
    env = made(split="validation")
    drawn = [env.reset(seed=seed)[1]["task"] for seed in (0, 1, 2, 3, 0)]
    assert set(drawn) <= set(SPLITS["validation"]) and len(set(drawn)) == 4
    assert len({env.reset()[1]["task"] for _ in range(30)}) > 5
    assert env.reset(options={"task": "softmax-999999"})[1] == {"task": "softmax-999999"}
    for task in ("softmax", "nothing-1", 7):
        with pytest.raises(TaskError, match="KIND-NUMBER"):
            env.reset(options={"task": task})
    for bad in ({"split": "all"}, {"timer": "clock"}, {"repeats": 0}, {"folder": "nowhere"}):
        with pytest.raises(ValueError, match=str(*bad.values())):
            made(**bad)


def test_a_copy_goes_on_alone_and_a_forbidden_action_is_survived():
    env = made(task="layer-norm-3")
    env.reset(seed=0)
    other = copy.deepcopy(env)
    first = other.step(np.flatnonzero(other.unwrapped.action_masks())[0])[0]
    np.testing.assert_array_equal(env.step(99)[0], first)


@pytest.mark.parametrize(
    "task",
    ["softmax-1", *(pytest.param(x, marks=pytest.mark.long) for x in ("linear-2", "pool-1"))],
)
def test_the_device_checks_and_times_a_plan(device, task):
    env = made(timer="device", device=device, task=task)
    total, about, _ = played(env, at_random(np.random.default_rng(0)))
    assert about["seconds"] > 0 and total == math.log2(about["rule_seconds"] / about["seconds"])


@pytest.mark.parametrize("fault", [("st.global", "// "), ("ex2.approx", "lg2.approx")])
def test_a_wrong_plan_gets_the_least_return(device, monkeypatch, fault):
    lowered, by_rule = Entry.lowered, []

    def planted(entry, *name):
        by_rule.append(entry)
        lines = [
            x.replace(*fault) if "ex2" in fault[0] else x * (fault[0] not in x) for x in entry.lines
        ]
        return lowered(entry if len(by_rule) == 1 else entry._replace(lines=lines), *name)

    monkeypatch.setattr(Entry, "lowered", planted)
    env = made(timer="device", device=device, task="softmax-1")
    total, about, _ = played(env, lambda _, mask: np.flatnonzero(mask)[0])
    assert total == episodes.WRONG and "is off by" in about["error"]


def test_a_chooser_that_follows_the_rule_plans_as_it_does():
    target = made().unwrapped.outlines.target
    for task in SPLITS["validation"][:38:3]:
        ours, theirs = (planned(task, x, target).executable for x in (Chooser(), Rule()))
        assert ours.steps == theirs.steps
