"""`CompileModel-v0`, its tasks, and the agents that come from it."""

import copy
import json
import math
import random

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from torch import nn

from ptxgym.benchmarks.cases.models import CASES
from ptxgym.compiler import ModelAgent, Replay, Rule, Search
from ptxgym.compiler.deciding.estimates import Estimator
from ptxgym.compiler.deciding.greedy import Greedy
from ptxgym.compiler.deciding.survey import Survey
from ptxgym.compiler.graph.nodes import Attention
from ptxgym.compiler.pipeline import Compiler, prepared
from ptxgym.envs import TaskError, load_timings
from ptxgym.envs.compiling.models import graph_json, running
from ptxgym.envs.compiling.models.library import load_tasks
from ptxgym.envs.compiling.tasks import SPLITS, graph_of
from ptxgym.nn_ptx.backend import accuracy
from ptxgym.nn_ptx.backend.explaining import recording
from support.h100 import H100

TARGETS = {"cpu": H100}


def make(**options):
    return gymnasium.make("ptxgym.envs:CompileModel-v0", **options).unwrapped


def play(env, act, **options):
    observation, info = env.reset(**options)
    rewards = []
    while "plan" not in info:
        observation, reward, *_, info = env.step(act(observation, env.action_masks()))
        rewards.append(reward)
    return rewards, info


def last_allowed(_, mask):
    return np.flatnonzero(mask)[-1]


def network():
    torch.manual_seed(0)
    first = nn.Conv2d(8, 16, 3, padding=1), nn.GroupNorm(1, 16), nn.GELU()
    return nn.Sequential(*first, nn.Conv2d(16, 8, 1), nn.SiLU()), torch.randn(2, 8, 12, 13)


@pytest.fixture(scope="module")
def own():
    model, x = network()
    return make(task=(model.eval(), [x]))


def test_the_splits_share_no_family_and_nothing_was_fitted_to_a_test_model():
    tasks, splits = load_tasks().values(), {}
    for task in tasks:
        assert splits.setdefault(task.family, task.split) == task.split
    tested = {task.name for task in tasks if task.split == "test"}
    assert tested == set(list(CASES)[-16:])
    assert (
        len(tasks) >= 150 and len(splits) >= 40 and 2 * sum(x.trains for x in tasks) >= len(tasks)
    )
    assert tested.isdisjoint(row.task for row in load_timings().rows)


def test_every_task_has_an_outline_for_the_shipped_cost_model():
    assert {task.key for task in load_tasks().values()} <= make().outlines.known.keys()


def test_equal_attentions_of_a_stored_graph_can_be_told_apart():
    (graph,) = load_tasks()["opt-infer-0"].graphs("cpu")
    problems = [node.problem for node in graph.steps if isinstance(node, Attention)]
    assert len(set(problems)) == 1 < len({*map(id, problems)})


@pytest.mark.parametrize("task", SPLITS["test"][::6])
def test_a_stored_graph_gives_the_same_ptx(task):
    graph = graph_of(task, H100)
    plans = (
        Compiler(TARGETS).plan(x, Rule())
        for x in (graph, graph_json.from_json(graph_json.to_json(graph)))
    )
    before, after = ([kernel.ptx for kernel in plan.executable.kernels] for plan in plans)
    assert before == after


@pytest.mark.parametrize("graph", [False, True])
def test_it_passes_the_checker(graph):
    check_env(make(task="resmlp-train-0", graph=graph), skip_render_check=True)


def test_the_rewards_add_up_to_the_speed_up_and_the_rule_gets_none():
    env, rng = make(), random.Random(0)
    for seed in range(20):
        rewards, info = play(env, lambda _, mask: rng.choice(np.flatnonzero(mask)), seed=seed)
        assert sum(rewards) == pytest.approx(math.log2(info["rule_seconds"] / info["seconds"]))
        assert not any(play(env, lambda *_: 0, seed=seed)[0])
        assert not any(play(env, lambda *_: 7, seed=seed)[0])


@pytest.mark.parametrize("task", ["beit-infer-0", "resmlp-train-0"])
def test_an_episodes_time_is_near_that_of_planning_the_whole_model(task):
    """If this fails, the compiler has changed: `make outlines` works the shipped ones out again."""
    env, scheduler = make(task=task), Search()
    graphs = [prepared(graph, Rule(), TARGETS) for graph in env.task.graphs("cpu")]
    for share in (0, 0.15):
        rng = random.Random(0)
        _, info = play(env, lambda *x: last_allowed(*x) if rng.random() < share else 0)  # noqa: B023
        whole = 0
        for graph in graphs:
            survey = Survey(graph)
            scheduler.told = survey.fusion(Replay(info["plan"]).actions_in(survey))
            whole += Estimator(scheduler.costs).seconds(graph, scheduler, TARGETS)
        assert info["seconds"] == pytest.approx(whole, rel=0.05)


def test_an_observation_shows_the_earlier_actions_and_a_copy_goes_its_own_way():
    env = make(task="beit-infer-0", graph=True)
    env.reset(seed=0)
    seen = [[], []]
    for each, action, shown in zip((env, copy.deepcopy(env)), (0, 1), seen, strict=True):
        shown += [each.step(action)[0] for _ in range(6)]
    assert any((a["decision"] != b["decision"]).any() for a, b in zip(*seen, strict=True))
    first, second = (shown[-1]["graph"] for shown in seen)
    assert (first.nodes != second.nodes).any() and (first.edge_links == second.edge_links).all()
    assert first.edge_links.max() < len(first.nodes) > 100


def test_a_saved_plan_replays_in_the_environment_and_in_the_backend(own, tmp_path):
    rewards, info = play(own, last_allowed)
    assert len(rewards) >= 3 and any(rewards)
    (path := tmp_path / "plan.json").write_text(json.dumps(info["plan"]))
    assert own.replay(path)[0] == pytest.approx(sum(rewards))
    model, x = network()

    def kernels(agent, x=x):
        options = {"agent": agent, "strict": True}
        compiled = torch.compile(model, backend="ptxgym", options=options, dynamic=False)
        with recording() as ran, torch.no_grad():
            accuracy.check_call(model.eval(), compiled, [x])
        return [kernel.ptx for program, _ in ran for kernel in program.kernels]

    assert kernels(Replay(path)) == kernels(ModelAgent(last_allowed))
    assert kernels(Replay(path)) != kernels(ModelAgent(lambda *_: 0))
    with pytest.raises(ValueError, match="the plan is for Sequential"):
        kernels(Replay(path), torch.randn(3, 8, 12, 13))


def test_a_researchers_reward_gets_both_passes_of_a_training_step():
    def fewer_launches(plans):
        assert len(plans) == 2
        return -sum(len(plan.executable.kernels) for plan in plans)

    layers = nn.Linear(32, 64), nn.LayerNorm(64), nn.Linear(64, 8)
    env = make(task=(nn.Sequential(*layers), torch.randn(128, 32)), reward=fewer_launches)
    (*earlier, last), _ = play(env, lambda *_: 0)
    assert not any(earlier) and -20 < last < -3


def test_the_device_checks_and_times_a_plan(device, monkeypatch):
    model, x = network()
    env = make(task=(model.eval(), [x]), timer="device", device="cuda" if device.is_gpu else "cpu")
    rewards, info = play(env, last_allowed)
    assert rewards[-1] == math.log2(info["rule_seconds"] / info["seconds"]) and info["seconds"] > 0
    loaded = running._Pass.loaded

    def with_a_wrong_element(plan):
        def run(inputs):
            (result,) = loaded(plan)(inputs)
            result[-1, -1, -1, -1] += result.max() / 10
            return [result]

        return run

    monkeypatch.setattr(running._Pass, "loaded", staticmethod(with_a_wrong_element))
    rewards, info = play(env, last_allowed)
    assert rewards[-1] == -8 and "result 0 is off by" in info["error"]


@pytest.mark.long
@pytest.mark.parametrize("task", ["pit-train-0", "opt-train-0", "vgg-infer-0", "convmixer-train-1"])
def test_a_real_models_changed_plan_is_right_on_a_gpu(task):
    if not torch.cuda.is_available():
        pytest.skip("it needs a GPU")
    rng = random.Random(0)
    env = make(task=task, timer="device")
    assert "error" not in play(env, lambda _, mask: rng.choice(np.flatnonzero(mask)))[1]


@pytest.mark.parametrize(
    "task",
    ["opt-train-0", *(pytest.param(x, marks=pytest.mark.long) for x in list(load_tasks())[::5])],
)
def test_random_decisions_give_a_valid_plan(task):
    rng, env = random.Random(0), make(task=task, reward=len)
    rewards, _ = play(env, lambda _, mask: rng.choice(np.flatnonzero(mask)))
    assert rewards[-1] == 1 + env.task.trains


def test_a_problems_file_is_a_task(tmp_path):
    (path := tmp_path / "problem.py").write_text(
        "import torch\n"
        "Model = torch.nn.Softmax\n"
        "get_init_inputs = lambda: [1]\n"
        "get_inputs = lambda: [torch.randn(4, 8)]\n"
    )
    rewards, info = play(make(task=str(path)), last_allowed)
    assert rewards == [0] and info["task"] == "problem.py" and info["seconds"] > 0


def test_the_greedy_search_gains_once_it_has_time():
    (graph,) = (
        prepared(graph, Rule(), TARGETS) for graph in load_tasks()["beit-infer-0"].graphs("cpu")
    )
    times = [Estimator(Search().costs).seconds(graph, Greedy(seconds=x), TARGETS) for x in (0, 1e9)]
    assert times[1] < times[0] == Estimator(Search().costs).seconds(graph, Search(), TARGETS)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"task": "no-such-model"}, "unknown task"),
        ({"task": 3}, "a module with its inputs"),
        ({"task": (lambda x: print(x) or x + 1, [torch.ones(2)])}, "not one graph"),
        ({"split": "all"}, "split"),
        ({"reward": 3}, "reward must be a function"),
    ],
)
def test_bad_arguments_are_named(options, cause):
    with pytest.raises((ValueError, TaskError), match=cause):
        make(**options)
