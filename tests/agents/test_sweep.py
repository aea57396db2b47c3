import csv
import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptxgym import agents
from ptxgym.agents.sweep import pool, worker
from ptxgym.agents.sweep.curves import solved_over_time
from ptxgym.agents.sweep.plan import plan
from ptxgym.agents.sweep.records import Record
from ptxgym.cli import main
from ptxgym.files import FileError

TASK = "from ptxgym.envs import *\ntask = Task(lambda x: {}, [U32()], [U32()], name='=1+1|$x^')"
AGENT = "def search(search):\n    search.score(['LOP.NOT R1, R0;'])\n"
OPTIONS = {"evaluations": 50, "proof_seconds": 0, "device": "cpu", "out": "out", "workers": 1}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(TASK.format("~x"))
    Path("agent.py").write_text(AGENT)


@pytest.fixture
def ran(monkeypatch):
    """Jobs run in this process, which saves the seconds that a worker takes to start."""
    jobs = []
    monkeypatch.setattr(
        pool.Process, "run", lambda _, job: jobs.append(job) or worker.run_job(job, "cpu")
    )
    return jobs


def sweep(tasks="mine.py", names="agent.py:search", seeds=1, **options):
    return agents.sweep(tasks, names, seeds, **OPTIONS | options)


@pytest.mark.long
def test_the_command_runs_tasks_of_both_kinds_on_any_device(device, capsys):
    command = "sweep --tasks abs,vector-add --agents random --seeds 1 --seed 5 --seconds 200"
    assert main([*command.split(), "--first", f"--device={device.location}", "--workers=1"]) == 0
    assert "| random | 2     | 1     | 2    | 2.0    | one seed" in capsys.readouterr().out
    for task in ("abs", "vector-add"):
        report = json.loads(Path(f"runs/sweep/{task}/random/seed-5/report.json").read_text())
        assert (report["solved"], report["device"]) == (True, device.name)


@pytest.mark.long
def test_a_sweep_grows_and_unlike_runs_are_never_pooled(ran):
    sweep()
    summary = sweep("mine.py,abs", seeds=2)
    assert (len(ran), len(summary.runs), summary.agents[0]["solved"]) == (4, 4, 1)
    with Path("out/runs.csv").open() as file:
        assert [row["task"] for row in csv.DictReader(file)] == ["'=1+1|$x^"] * 2 + ["abs"] * 2
    for change, cause in [
        ({"evaluations": 60}, "evaluations 50 and not 60"),
        ({"seconds": 5}, "seconds None and not 5"),
        ({"names": "random", "arch": "sm_75"}, "arch None and not 75"),
        ({"device": "cuda"}, "device cpu and not cuda"),
        ({"threads": 2}, "threads 1 and not 2"),
        ({"ban": ["POPC"]}, "another task named 1-1-x"),
        ({"score_every_episode": True}, "another agent named agent-py-search"),
    ]:
        with pytest.raises(FileError, match=cause):
            sweep(**change)
    Path("agent.py").write_text(AGENT + "# edited")
    with pytest.raises(FileError, match="another agent"):
        sweep()
    Path("agent.py").write_text(AGENT)
    Path("mine.py").write_text(TASK.format("-x"))
    with pytest.raises(FileError, match="answers"):
        sweep()
    assert len(sweep("abs", device="auto").runs) == len(ran) == 4

    record = Record.load(folder := Path("out/abs/agent-py-search/seed-1"))
    replace(record, result=replace(record.result, arch=80)).save(folder)
    assert [(x["agent"][-5:], x["runs"]) for x in sweep("abs").agents] == [
        ("sm_80", 1),
        ("sm_90", 3),
    ]


def test_a_run_that_was_killed_as_it_ended_gets_no_second_budget(ran):
    (first,) = sweep("next-same-popcount", "random").runs
    folder = Path("out", first["folder"])
    replace(Record.load(folder), result=None).save(folder)
    (second,) = sweep("next-same-popcount", "random").runs
    assert (first["evaluations"], second["evaluations"], second["starts"]) == (50, 50, 2)


def test_a_failed_run_is_no_result_and_can_be_mended(ran):
    Path("agent.py").write_text(AGENT + "    assert search.settings.seed, 'oops'")
    summary = sweep(seeds=2)
    assert (len(summary.runs), summary.unfinished) == (1, 1) and "oops" in str(summary)
    assert "Traceback" in next(Path("out").rglob("seed-0/log.txt")).read_text()
    shutil.rmtree(next(Path("out").rglob("seed-1")))
    Path("agent.py").write_text(AGENT)
    assert sweep(seeds=2).unfinished == 0


def test_a_job_that_kills_every_worker_is_given_up(monkeypatch):
    tries = []
    monkeypatch.setattr(pool.Process, "run", lambda _, job: tries.append(job) or pool.Lost("boom"))
    summary = sweep()
    assert len(tries) == 3 and "died 3 times: boom" in str(summary) and not summary.runs


def test_each_gpu_gets_one_worker(monkeypatch):
    monkeypatch.setattr(pool, "usable_gpus", lambda: [0, 1, 2])
    for most, count in [(None, 3), (8, 3), (2, 2)]:
        kind, workers = pool.local_workers("auto", 1, most)
        assert kind == "cuda"
        assert [x._location for x in workers] == [f"cuda:{n}" for n in range(count)]


def test_suites_are_spelt_out_and_an_option_goes_to_the_agents_that_take_it():
    jobs = plan("bits,abs,gelu", ["ppo", "random"], 2, Path("out"), {"without": ["finisher"]})
    assert len({job.folder for job in jobs}) == len(jobs) >= 26 * 2 * 2
    assert {(x.agent_name, "without" in x.options) for x in jobs} == {
        ("ppo", True),
        ("random", False),
    }


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--tasks abs,florr-average", "did you mean floor-average"),
        ("--tasks ,", "needs tasks"),
        ("--tasks mine.py,./mine.py", "share a folder"),
        ("--tasks abs --agents genius", "unknown agent"),
        ("--tasks abs --agents agent.py:nothing", "no function"),
        ("--tasks abs --agents random --without finisher", "settings of ppo"),
        ("--tasks matmul --agents mcmc", "not by mcmc"),
        ("--tasks abs --tune", "only kernel tasks"),
        ("--tasks abs --seeds 0", "positive"),
        ("--tasks abs --seeds 1000000", "limit of 100,000"),
        ("--tasks abs --workers 0", "workers must be"),
        ("--tasks abs --device tpu", "cuda:N"),
        ("--tasks abs --grammar agent.py", "grammar is not usable"),
        ("--tasks abs --start missing.sass", "missing.sass"),
        ("--tasks abs --start agent.py", "cannot start from"),
        ("--tasks abs --policy agent.py", "agent.py"),
        ("--tasks abs --out mine.py", "not a folder"),
        ("--tasks abs --ray nowhere", "HOST:PORT"),
    ],
)
def test_bad_input_is_refused_before_any_run(options, cause, capsys, ran):
    assert main(["sweep", *options.split()]) == 2
    assert cause in capsys.readouterr().err and not ran


def test_a_start_must_suit_every_task(tmp_path, capsys, ran):
    (start := tmp_path / "two.sass").write_text("IADD R2, R0, R1;")
    assert main(["sweep", "--tasks", "floor-average,abs", "--start", str(start)]) == 2
    assert "for abs: line 1: R1" in capsys.readouterr().err and not ran


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(
        st.lists(st.sampled_from([0.5, 1, 2, 7, math.inf]), min_size=2, max_size=5),
        min_size=1,
        max_size=6,
    )
)
def test_the_curve_is_the_mean_and_its_interval_a_plain_bootstraps(tasks):
    curve, rng = solved_over_time(tasks, 10), np.random.default_rng(1)
    draws = [rng.choice(seeds, (20000, len(seeds))) for seeds in tasks]
    for time, solved, low, high in zip(*curve, strict=True):
        assert solved == pytest.approx(sum(np.mean(np.array(x) <= time) for x in tasks))
        counts = sum((x <= time).mean(1) for x in draws)
        bounds = np.quantile(counts, [0.012, 0.04, 0.96, 0.988]) + np.array([-1, 1, -1, 1]) * 1e-9
        assert bounds[0] <= low <= bounds[1] and bounds[2] <= high <= bounds[3]
