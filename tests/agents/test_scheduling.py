"""`ptxgym learn`, and the policy that comes with the package."""

import json
import shutil
import statistics

import gymnasium
import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO

from ptxgym.agents.scheduling import load_policy
from ptxgym.agents.scheduling.fit import validated
from ptxgym.agents.scheduling.searches import Nearest
from ptxgym.benchmarks import run_suite
from ptxgym.benchmarks.suites import learning
from ptxgym.cli import main
from ptxgym.compiler import Policy, Search, Target
from ptxgym.compiler.pipeline import fuse, schedule
from ptxgym.compiler.scheduling.learned.measuring import measured
from ptxgym.compiler.scheduling.learned.menus import KINDS
from ptxgym.compiler.scheduling.learned.networks import POLICY, SHIPPED
from ptxgym.envs.compiling.models.library import load_tasks
from ptxgym.envs.compiling.tasks import SPLITS, graph_of, planned
from ptxgym.envs.compiling.timings import SHIPPED_TIMINGS, Timings
from support.h100 import H100


def returns(act, **options):
    env = gymnasium.make("Compile-v0", **options)
    for task in env.unwrapped.tasks[:16]:
        observation, ended = env.reset(seed=0, options={"task": task})[0], False
        while not ended:
            observation, reward, ended, *_ = env.step(
                act(observation, env.unwrapped.action_masks())
            )
        yield reward


def test_the_shipped_policy_is_a_maskable_ppo_that_numpy_agrees_with():
    model, network = load_policy(), Policy().network
    assert type(model) is MaskablePPO and sum(x.stat().st_size for x in SHIPPED.glob("*.npz")) < 5e6

    def act(observation, mask):
        kind = KINDS[observation[: len(KINDS)].argmax()]
        theirs = model.policy.get_distribution(torch.tensor(observation[None]), mask).distribution
        ours = np.exp(network.log_probabilities(kind, observation[None]))
        np.testing.assert_allclose(ours, theirs.probs.detach(), atol=1e-3)
        return model.predict(observation, action_masks=mask, deterministic=True)[0]

    assert statistics.mean(returns(act, split="validation")) > 0.03


@pytest.mark.long
def test_the_shipped_cost_model_beats_the_rule_on_times_that_it_has_not_seen():
    found = validated(Policy().costs, Timings.load(SHIPPED_TIMINGS))
    assert all(found[x]["model"] > found[x]["rule"] for x in ("map", "reduce", "product"))


@pytest.mark.parametrize(
    "target",
    [
        Target(75, 40, False, 64 << 10),
        Target(86, 82, False, 99 << 10),
        Target(120, 170, True, 99 << 10),
    ],
    ids=str,
)
def test_the_policy_keeps_within_another_card(target):
    for task in SPLITS["validation"][:38:3]:
        for kernel in planned(task, Policy(), target).executable.kernels:
            assert kernel.shared <= target.shared_bytes and "wgmma" not in kernel.ptx
            assert target.has_clusters or "cluster" not in kernel.ptx


def learn(capsys, out, *arguments):
    status = main(["learn", *map(str, arguments), "--out", str(out), "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_collecting_goes_on_and_the_policy_then_proposes(tmp_path, capsys):
    collect = "collect", "--device", "cpu", "--tasks", 1, "--plans", 4
    assert learn(capsys, tmp_path, *collect, "--seconds", 1e-9)[1]["tasks_left"] == 2
    status, first = learn(capsys, tmp_path, *collect)
    assert (status, first["tasks_left"], first["faults"]) == (0, 0, []) and first["timings"] >= 4
    assert learn(capsys, tmp_path, *collect)[1] == first
    assert learn(capsys, tmp_path, "fit", "--epochs", 20)[1]["timings"] == first["timings"]
    assert (
        learn(capsys, tmp_path, "train", "--steps", 1, "--tasks", 1, "--policy", "schedules")[1][
            "steps"
        ]
        > 0
    )
    _, second = learn(capsys, tmp_path, *collect)
    assert second["round"].startswith("policy") and second["timings"] > first["timings"]
    assert not Policy(tmp_path).costs.target.is_gpu


def test_a_new_folder_gets_both_policies(tmp_path, capsys, monkeypatch):
    for module in ("train", "train_models"):
        monkeypatch.setattr(f"ptxgym.agents.scheduling.{module}._ENVS", 8)
    status, found = learn(capsys, tmp_path / "new", "train", "--steps", 1, "--tasks", 1)
    assert status == 0 and found["steps"] == found["models"]["steps"] == 512
    policy = Policy(tmp_path / "new")
    assert policy.network.fields["steps"] == policy.model_network.fields["steps"] == 512


def test_timings_without_a_cost_model_are_not_passed_over(tmp_path, capsys):
    (tmp_path / "timings.npz").touch()
    assert "`ptxgym learn fit` makes it" in learn(capsys, tmp_path, "train")[1]["error"]


def test_the_policy_for_whole_models_gains_on_other_families_and_numpy_agrees():
    env = gymnasium.make("CompileModel-v0", split="validation").unwrapped
    model, policy = load_policy(env=env), Policy()
    tasks = load_tasks()
    assert {tasks[name].split for name in policy.model_network.fields["tasks"]} == {"train"}
    speedups = []
    for task in env.tasks:
        observation, info = env.reset(options={"task": task.name})
        while "plan" not in info:
            action = policy.act(observation, mask := env.action_masks())
            if len(speedups) < 2:
                assert action == model.predict(observation, None, None, True, mask)[0]
            observation, *_, info = env.step(action)
        speedups.append(info["rule_seconds"] / info["seconds"])
    assert statistics.geometric_mean(speedups) > 1.01


def test_a_researchers_policy_is_scored_beside_the_baselines(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "always_other.py").write_text("act = lambda _, mask: mask.nonzero()[0][-1]")
    arguments = ["learn", "evaluate", "always_other:act", "--device", "cpu", "--json"]
    assert main([*arguments, "--only", "whisper-encoder"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["speedups"]["yours"] < found["speedups"]["rule"] == 1
    assert 0 < found["measured_share"]["yours"] < found["measured_share"]["rule"] <= 1
    assert main([*arguments, "--only", "vgg-infer-0"]) == 2
    assert main(["learn", "evaluate", "always_other:nothing"]) == 2


@pytest.mark.parametrize("is_first", [True, False])
def test_ctrl_c_keeps_the_policy_so_far_and_a_finished_one(tmp_path, capsys, monkeypatch, is_first):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(MaskablePPO, "train", interrupt)
    monkeypatch.setattr("ptxgym.agents.scheduling.train._ENVS", 2)
    shutil.copy(SHIPPED / "costs.npz", tmp_path)
    if not is_first:
        (tmp_path / "policy.npz").write_text("finished")
    assert main(["learn", "train", "--tasks", "1", "--out", str(tmp_path)]) == 130
    saved = tmp_path / ("policy.npz" if is_first else "policy.partial.npz")
    assert f"after 128 steps is in {saved}" in capsys.readouterr().err
    assert POLICY.read_arrays(saved)[0]["steps"] == 128
    assert is_first or (tmp_path / "policy.npz").read_text() == "finished"


@pytest.mark.long
def test_collecting_on_ray(tmp_path, capsys):
    arguments = "collect", "--device", "cpu", "--tasks", 5, "--plans", 2, "--ray", "local"
    status, found = learn(capsys, tmp_path, *arguments)
    assert (status, found["tasks_left"]) == (0, 0) and found["timings"] >= 10


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["fit"], "`ptxgym learn collect` makes it"),
        (["collect", "--plans", 0], "plans must be above 0"),
        (["train", "--steps", -1], "1 or more"),
    ],
)
def test_bad_input_is_named(tmp_path, capsys, arguments, cause):
    status, found = learn(capsys, tmp_path, *arguments)
    assert status == 2 and cause in found["error"]


def test_the_nearest_kernel_is_one_of_the_same_kind():
    """A norm's bands and attention both have plain estimates, but other facts."""
    nearest = Nearest(Timings.load(SHIPPED_TIMINGS))
    kernels = planned("norm-gradients-2000", nearest, Target()).executable.kernels
    assert any("bands" in x.schedule for x in kernels)


@pytest.mark.parametrize(("left_seconds", "is_kept"), [(1e-9, False), (1, True)])
def test_measuring_times_the_work_that_a_row_leaves_to_other_kernels(left_seconds, is_kept):
    """Attention's gradients are one kernel or two. The first of the two always looks quick."""
    graph, targets = graph_of("attention-gradients-2001", H100), {"cpu": H100}

    def picks_of(agent):
        return agent.behind(schedule(fuse(graph, agent, targets), agent, targets))

    first = {pick.menu.facts: pick.branch for pick in picks_of(Search()) if pick}

    def seconds(pick):
        if not pick or pick.menu.facts not in first:
            return left_seconds if pick else 0
        return 1e-3 if pick.branch == first[pick.menu.facts] else 1e-9

    def timer(agents):
        return [[(pick, seconds(pick)) for pick in picks_of(agent)] for agent in agents]

    chosen = picks_of(measured(Search(), 8, timer))
    assert ({pick.menu.facts: pick.branch for pick in chosen if pick} == first) == is_kept


def test_a_damaged_policy_is_named(tmp_path):
    shutil.copy(SHIPPED / "costs.npz", tmp_path)
    (tmp_path / "policy.npz").write_bytes((SHIPPED / "policy.npz").read_bytes()[:9999])
    with pytest.raises(ValueError, match=r"policy\.npz is truncated"):
        Policy(tmp_path)


@pytest.mark.long
def test_the_suite_scores_every_method(monkeypatch, tmp_path):
    tries = {"proposals": [0, 8], "random": [1, 3], "evolution": [2]}
    monkeypatch.setattr(learning, "TRIES", tries)
    monkeypatch.setattr(learning, "MEASUREMENTS", 6)
    results = run_suite("learning", "cpu", only=["loss-2000"])
    assert results["scores"].keys() == {*learning.TITLES, "default"}
    assert all(0 < y <= 1 for x in results["scores"].values() for y in x.values())
    assert results["rows"][0]["measurements"] >= 6 and "| The rule |" in learning.summary(results)
    learning.plot(results, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").stat().st_size > 1000
