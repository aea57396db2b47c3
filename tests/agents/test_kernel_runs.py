import dataclasses
import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from ptxgym.agents import train
from ptxgym.agents.common.policy_files import PPO_POLICY
from ptxgym.cli import main
from ptxgym.envs import KERNELS
from ptxgym.envs.kernels.reach import obstacle
from support.right_kernels import RIGHT, each, on_each, rows

QUIETLY = {"device": "cpu", "progress": False, "agent": "random"}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("name", "needed"), [("max", "-INF"), ("gate", "I1 + d")])
def test_the_writer_has_an_infinite_start_and_dimensions_in_subscripts(name, needed):
    assert needed in train(RIGHT[name][0], 120, **QUIETLY).sass


@pytest.mark.filterwarnings("error")
def test_a_maximum_is_right_only_from_an_infinite_start():
    env = gymnasium.make("ptxgym.envs:Kernel-v1", task=RIGHT["max"][0], device="cpu").unwrapped
    check_env(env)
    for start, is_right in (("0.0", False), ("-INF", True)):
        env.reset()
        for token in f"MOV,{start},FOR,size 1,LDG,FMAX,R0,}},STG".split(","):
            _, _, done, _, info = env.step(env.tokens.index(token))
        assert done and info["is_success"] == is_right


def test_the_writer_says_at_once_what_it_lacks():
    for task in (RIGHT[x][0] for x in ("softmax", "rms norm", "log", "exp", "gelu", "masked")):
        report = train(task, **QUIETLY)
        assert not report.solved and not report.episodes and "the writer lacks" in str(report)
    assert "division" in obstacle(rows(lambda x: x.mean(1), "m"))
    assert all("comparison" in obstacle(each(x)) for x in (np.sign, np.floor))
    within_reach = [each(lambda x: np.sqrt(x * x) / 3 * 1.5), each(np.tanh, atol=0.2)]
    assert not any(map(obstacle, [*KERNELS.values(), *within_reach]))


def test_a_given_kernel_needs_no_writer_and_is_called_provisional():
    task, text = RIGHT["log"]
    Path("log.sass").write_text(text)
    assert "provisional" in str(train(task, start="log.sass", **QUIETLY))


@pytest.mark.long
def test_a_resumed_run_keeps_its_sizes_and_its_tuning(capsys):
    def run(*options):
        status = main(["train", "vector-add", "--device", "cpu", "--agent", "random", *options])
        folder = Path("runs/vector-add-1")
        report = json.loads((folder / "report.json").read_text())
        return status, report["sizes"], report["tuning"], (folder / "best.ptx").read_text()

    first = run("--sizes", "5000", "--tune", "--seconds", "0.3")
    assert first[:2] == (0, {"n": 5000}) and first[2]["kernels"]
    assert run("--resume") == first
    assert run("--resume", "--sizes", "70") == (2, *first[1:])
    assert "--start" in capsys.readouterr().err
    again = run("--resume", "--tune", "--seconds", "0.1")[2]
    assert again["first_seconds"] == first[2]["first_seconds"]
    assert again["rewrites"][: len(first[2]["rewrites"])] == first[2]["rewrites"]


def test_a_kernel_that_an_edited_reference_refutes_is_set_aside():
    Path("copy.sass").write_text(on_each(""))
    task = each(np.positive)
    assert train(task, start="copy.sass", out="run", **QUIETLY).solved
    report = train(dataclasses.replace(task, reference=np.tanh), out="run", resume=True, **QUIETLY)
    assert not report.solved and "refuted.sass" in str(report)
    assert not list(Path("run").glob("best.*")) and Path("run/refuted.sass").exists()
    assert not json.loads(Path("run/report.json").read_text())["solved"]


def test_the_writer_saves_its_policy_and_another_run_starts_from_it(tmp_path):
    def bias(name, **options):
        train("vector-add", out=tmp_path / name, device="cpu", progress=False, **options)
        return PPO_POLICY.read_arrays(tmp_path / name / "policy.npz")[1]["value_net.bias"]

    assert abs(bias("first")) < 1
    fields, arrays = PPO_POLICY.read_arrays(tmp_path / "first" / "policy.npz")
    marked = arrays | {"value_net.bias": arrays["value_net.bias"] + 7}
    PPO_POLICY.write_arrays(policy := tmp_path / "marked.npz", fields, marked)
    assert bias("second", policy=policy) > 6
    with pytest.raises(ValueError, match="is a policy of the kernel writer, and not of ppo"):
        train("abs", policy=policy, out=tmp_path / "refused", device="cpu")
