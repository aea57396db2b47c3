import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ptxgym import agents, envs
from ptxgym.agents.baselines.plain_ppo import PlainPpoAgent
from ptxgym.agents.common.folder import CHECKPOINT, claimed
from ptxgym.agents.common.maskable import AroundPrior
from ptxgym.agents.common.search import Progress, Search
from ptxgym.agents.learned.network import POLICY, SHIPPED
from ptxgym.agents.train.monitor import curve
from ptxgym.envs import F32, U32, Task, TaskError
from ptxgym.envs.elementwise.scorer import Scorer
from ptxgym.files import FileError
from ptxgym.grammar.code import encode
from ptxgym.runtime import open_device
from support.kernels import PROVED

HARD = "next-same-popcount"
SAVED_RUN = Path(__file__).parents[1] / "fixtures" / "run_v1"


def search_for(task, **settings):
    scorer = Scorer(task, device="cpu", max_instructions=5)
    return Search(scorer, agents.Settings(**settings), Progress())


def run_for_updates(count, **settings):
    search = search_for("clz-less", **settings)
    agent = PlainPpoAgent(search)
    search.on_report = lambda _: setattr(search, "stopped", len(search.progress.curve) >= count)
    search.start(600)
    agent.run()
    return agent, [row[2] for row in search.progress.curve]


@pytest.mark.parametrize("agent", ["ppo", "random"])
def test_a_run_leaves_a_verified_program_and_its_record(device, tmp_path, agent):
    task = Task(lambda x: x ^ (x >> 1), [U32()], [U32()])
    device = open_device(device.location)
    report = agents.train(task, 200, agent=agent, first=True, device=device, out=tmp_path)
    saved = json.loads((tmp_path / "report.json").read_text())
    assert report.solved and report["solved"] and saved["solved"]
    assert (saved["evidence"], saved["evidence_details"]["device"]) == (PROVED, device.name)
    assert saved["instructions"] == (tmp_path / "best.sass").read_text().count(";") - 1
    assert saved["episodes"] > 0 and saved["seconds"] >= saved["seconds_to_solve"] > 0
    assert (saved["timing"] is not None) == device.is_gpu
    texts = [(tmp_path / name).read_text() for name in ("best.sass", "best.ptx")]
    assert all(verdict.right for verdict in envs.score(task, texts, device))
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_the_policy_learns_and_a_seed_repeats_it():
    _, returns = run_for_updates(20)
    assert np.mean(returns[-3:]) > 1.3 * np.mean(returns[1:4])
    assert run_for_updates(4)[1] == returns[:4] != run_for_updates(4, seed=1)[1]


def test_an_agent_comes_back_whole():
    trained, _ = run_for_updates(3)
    fresh = PlainPpoAgent(search_for("clz-less"))
    fresh.restore(trained.state())
    assert any(key.startswith("optimizer/") for key in trained.state())
    assert fresh.env.openings.closeness == trained.env.openings.closeness > 0
    for key in set(trained.state()) - {"openings"}:
        np.testing.assert_array_equal(fresh.state()[key], trained.state()[key])


def test_only_an_unsolved_search_restarts_and_its_curve_says_so():
    search = search_for("abs")
    agent = PlainPpoAgent(search)
    untrained = agent.policy.action_net.bias.detach().clone()
    for best, restarts in (("a verified program", 0), (None, 1)):
        search.best, agent.policy.action_net.bias.data = best, untrained + 1
        for _ in range(200 if best else 1):
            agent._after_update()
        assert len(search.progress.restarts) == restarts
        assert torch.equal(agent.policy.action_net.bias, untrained) == bool(restarts)
    labels = [text.get_text() for text in curve(search.progress, "").legends[0].get_texts()]
    assert {"stuck, so the policy restarts", "a random policy's return"} <= set(labels)


@pytest.mark.long
def test_ppo_rises_above_a_random_policy_and_another_run_starts_from_it(tmp_path, capsys):
    def run(task, name, **options):
        out = tmp_path / name
        report = agents.train(task, out=out, device="cpu", proof_seconds=0, **options)
        progress = CHECKPOINT.read_arrays(out / "checkpoint.npz")[0]["progress"]
        return report, [row[2] for row in progress["curve"]], progress["random_return"]

    task = Task(lambda x: ~x & (x - 1), [U32()], [U32()])
    _, returns, random = run(task, "first", agent="plain-ppo", evaluations=60_000)
    assert np.mean(returns[2:6]) == pytest.approx(random, rel=0.25) and returns[-1] > 2 > 5 * random
    assert f"random policy {random:.2f}" in capsys.readouterr().err
    policy = tmp_path / "first" / "policy.npz"
    report, returns, _ = run(task, "second", policy=policy, evaluations=10_000)
    assert report.settings.agent == "plain-ppo" and report.hashes["policy"] and returns[0] > 2
    assert run(Task(np.maximum, [U32()] * 2, [U32()]), "wider", policy=policy, evaluations=1)
    with pytest.raises(FileError, match="is a policy of plain-ppo, and not of ppo"):
        run(task, "refused", agent="ppo", policy=policy)


def test_the_default_agent_saves_what_it_learned_and_starts_from_that(tmp_path):
    options = {"device": "cpu", "without": ["finisher"], "progress": False}
    agents.train(HARD, evaluations=300, out=tmp_path / "first", **options)
    policy = tmp_path / "first" / "policy.npz"
    options["without"].append("updates")
    agents.train(HARD, evaluations=1, out=tmp_path / "second", policy=policy, **options)
    shipped, first, second = (
        POLICY.read_arrays(x)[1]["logits.weight"]
        for x in (SHIPPED, policy, tmp_path / "second" / "policy.npz")
    )
    assert np.array_equal(first, second) and not np.array_equal(first[: len(shipped)], shipped)


def test_a_policy_saved_in_version_1_loads():
    agent = PlainPpoAgent(
        search_for("abs", agent="plain-ppo", policy=str(SAVED_RUN.with_name("ppo_policy_v1.npz")))
    )
    assert agent.policy.action_net.bias[:3].tolist() == [0, 1, 2]


def test_the_distribution_is_pytorchs():
    torch.manual_seed(0)
    weights, added, mask = (
        torch.rand(6) + 0.1,
        torch.randn(1, 6),
        torch.tensor([[0, 1, 1, 0, 1, 0]]) > 0,
    )
    ours = AroundPrior(weights).proba_distribution(added.expand(20000, 6))
    ours.apply_masking(mask.expand(20000, 6).contiguous())
    theirs, prior = (torch.distributions.Categorical(weights * x * mask) for x in (added.exp(), 1))
    draws = ours.sample()
    torch.testing.assert_close(
        draws.bincount(minlength=6) / 20000, theirs.probs[0], atol=0.02, rtol=0
    )
    torch.testing.assert_close(ours.log_prob(draws), theirs.log_prob(draws))
    torch.testing.assert_close(
        -ours.entropy()[:1], torch.distributions.kl_divergence(theirs, prior)
    )
    assert mask[0, draws].all()


def test_only_a_verified_and_faster_program_becomes_the_best():
    search = search_for(Task(lambda x: np.where(x == 54321, 0, x), [U32(0, 10**6)], [U32()]))
    search.start(600)

    def offer(text):
        program = search.scorer.language.parse(text)
        search.offer(search.scorer.candidate(*encode(program, search.scorer.language.instructions)))
        return search.best and len(search.best.program)

    right = "ISETP.EQ P0, R0, 54321; SEL R1, RZ, R0, P0;"
    slow = right + "BREV R2, R1; BREV R3, R2; RET R3;"
    assert [offer(x) for x in ("MOV R1, R0; RET R1;", slow, right + "RET R1;", slow)] == [
        None,
        4,
        2,
        2,
    ]
    assert 54321 in search.scorer.probes.inputs
    search.checker.close()


@pytest.mark.parametrize("agent", ["ppo", "plain-ppo", "random"])
def test_scoring_every_episode_verifies_wrong_programs_too(tmp_path, monkeypatch, agent):
    verdicts, check = [], envs.Verifier.check
    monkeypatch.setattr(
        envs.Verifier, "check", lambda *x, **y: verdicts.append(check(*x, **y)) or verdicts[-1]
    )
    options = {"without": ["finisher"]} if agent == "ppo" else {}
    options |= {"agent": agent, "score_every_episode": True, "device": "cpu", "out": tmp_path}
    agents.train(HARD, evaluations=8, **options)
    assert {verdict.status for verdict in verdicts} == {"wrong"}


@pytest.mark.parametrize("ending", [pytest.param("SIGKILL", marks=pytest.mark.long), "SIGINT"])
def test_a_run_goes_on_after_a_kill_or_ctrl_c(tmp_path, ending):
    command = [sys.executable, "-m", "ptxgym.agents.train", HARD, "--seconds=600", "--seed=7"]
    child = subprocess.Popen(
        [*command, "--device=cpu", f"--out={tmp_path}"], stderr=subprocess.PIPE
    )
    while not (tmp_path / "report.json").exists() and child.poll() is None:
        time.sleep(0.1)
    child.send_signal(getattr(signal, ending))
    errors = child.communicate()[1].decode()
    assert "episodes" in errors and "Traceback" not in errors
    if ending == "SIGINT":
        assert child.returncode == 130
        assert json.loads((tmp_path / "report.json").read_text())["interrupted"]
        log = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
        assert {"search/mean_return", "search/value_loss"} <= set(log.Tags()["scalars"])
    before = CHECKPOINT.read_arrays(tmp_path / "checkpoint.npz")[0]["progress"]
    report = agents.train(HARD, 0.5, out=tmp_path, device="cpu", resume=True)
    assert report.episodes > before["episodes"] and report.seconds >= before["seconds"] + 0.5
    assert (report.settings.seed, report.solved, report.evidence) == (7, False, None)


@pytest.fixture
def saved_run(tmp_path):
    return shutil.copytree(SAVED_RUN, tmp_path / "run")


def test_a_run_saved_in_version_1_goes_on(saved_run):
    report = agents.train("isolate-lowest-one", 0.2, out=saved_run, device="cpu", resume=True)
    assert report.solved
    assert report.episodes > json.loads((SAVED_RUN / "report.json").read_text())["episodes"]


def test_a_best_program_outlives_the_checkpoint_but_not_an_edit_that_refutes_it(tmp_path):
    def run(reference, **options):
        task = Task(reference, [U32()], [U32()])
        return agents.train(task, out=tmp_path, device="cpu", progress=False, **options)

    assert run(lambda x: x, agent="enumerate", first=True).solved
    (tmp_path / "checkpoint.npz").unlink()
    assert run(lambda x: x, resume=True, evaluations=1).evidence == PROVED
    report = run(lambda x: np.where(x == 123456789, 0, x), resume=True, evaluations=1)
    assert not report.solved and not list(tmp_path.glob("best*"))
    assert (tmp_path / "refuted.sass").exists()


def test_another_run_is_never_overwritten(saved_run):
    before = {path: path.read_bytes() for path in saved_run.iterdir()}
    changed = Task(lambda x: x, [U32()], [U32()], name="isolate-lowest-one")
    for task, options, cause in [
        ("isolate-lowest-one", {}, "already holds a run"),
        ("abs", {"resume": True}, "another task"),
        (changed, {"resume": True}, "answers differ"),
        ("isolate-lowest-one", {"resume": True, "agent": "random"}, "has agent plain-ppo"),
    ]:
        with pytest.raises(FileError, match=cause):
            agents.train(task, 1, out=saved_run, device="cpu", **options)
    with claimed(saved_run, resume=True), pytest.raises(FileError, match="another process"):
        agents.train("isolate-lowest-one", 1, out=saved_run, device="cpu", resume=True)
    assert {path: path.read_bytes() for path in before} == before


def test_a_damaged_checkpoint_is_named(saved_run):
    (saved_run / "checkpoint.npz").write_bytes((saved_run / "checkpoint.npz").read_bytes()[:999])
    with pytest.raises(FileError, match=r"checkpoint\.npz"):
        agents.train("isolate-lowest-one", 1, out=saved_run, device="cpu", resume=True)


def test_runs_get_folders_of_their_own_and_the_latest_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"agent": "random", "device": "cpu"}
    folders = [agents.train(HARD, 0.1, resume=x, **options).folder for x in (False, False, True)]
    assert [folder.name[-1] for folder in folders] == ["1", "2", "2"]


def test_a_tolerance_that_zeros_meet_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(TaskError, match="zeros would pass"):
        agents.train(
            Task(np.sin, [F32(-1, 1)], [F32()], atol=1), out=tmp_path / "run", device="cpu"
        )
    assert not (tmp_path / "run").exists()
