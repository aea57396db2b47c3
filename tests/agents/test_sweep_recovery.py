import csv
import importlib.util
import json
import os
import signal
from dataclasses import replace
from pathlib import Path

import filelock
import pytest

from ptxgym.agents.sweep.nodes import Node, Parcel, bring_back
from ptxgym.agents.sweep.plan import plan
from ptxgym.agents.sweep.records import Record
from support.sweeps import HeldSweep, two_nodes

needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")


def files_of(*folders):
    paths = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def survives_kills(sweep, victim):
    folders = [sweep.out / "abs" / "held-search" / f"seed-{seed}" for seed in range(4)]
    sweep.hold(2, 3)
    sweep.start()
    try:
        sweep.wait_for_starts(3, 1)
        os.kill(victim(sweep.wait_for_starts(2, 1)), signal.SIGKILL)
        sweep.wait_for_starts(2, 2)
    finally:
        sweep.signal(signal.SIGKILL)
    sweep.process.communicate()
    for folder in folders:  # Held runs would go on for ten minutes, if they outlived the sweep.
        with filelock.FileLock(folder / ".sweep-lock", timeout=60):
            pass
    finished = files_of(*folders[:2])
    sweep.hold()
    sweep.start()
    summary = json.loads(sweep.process.communicate(timeout=180)[0])
    assert (sweep.process.returncode, summary["unfinished"]) == (0, 0)
    assert [len(sweep.starts(seed)) for seed in range(4)] == [1, 1, 3, 2]
    assert files_of(*folders[:2]) == finished
    with (sweep.out / "runs.csv").open() as file:
        rows = [(x["seed"], x["solved"], x["starts"]) for x in csv.DictReader(file)]
    assert rows == [
        ("0", "True", "1"),
        ("1", "False", "1"),
        ("2", "True", "3"),
        ("3", "False", "2"),
    ]
    assert [(x["solved"], x["low"], x["high"]) for x in summary["agents"]] == [(0.5, 0, 1)]
    assert (sweep.out / "solved.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
def test_a_killed_worker_and_a_killed_sweep_lose_nothing_and_repeat_nothing(tmp_path):
    survives_kills(HeldSweep(tmp_path, "--workers=2"), lambda start: start.pid)


@needs_ray
@pytest.mark.long
def test_the_same_on_two_nodes_of_ray(tmp_path):
    with two_nodes(tmp_path / "home") as (address, environment):
        sweep = HeldSweep(tmp_path, f"--ray={address}", environment=environment)
        survives_kills(sweep, lambda start: start.parent)
    assert {start.node for start in sweep.starts()} == {"head", "other"}


@pytest.mark.parametrize("where", ["--resume", pytest.param("--ray=local", marks=needs_ray)])
@pytest.mark.long
def test_ctrl_c_saves_the_running_search_and_reports_the_finished_ones(tmp_path, where):
    sweep = HeldSweep(tmp_path, "--workers=1", where)
    sweep.hold(2)
    sweep.start()
    try:
        sweep.wait_for_starts(2, 1)
    finally:
        sweep.signal(signal.SIGINT)
    summary = json.loads(sweep.process.communicate(timeout=180)[0])
    assert (sweep.process.returncode, len(summary["runs"]), summary["unfinished"]) == (130, 2, 2)
    report = json.loads((sweep.out / "abs/held-search/seed-2/report.json").read_text())
    assert report["interrupted"] and report["solved"] and not sweep.starts(3)


def test_a_node_that_sees_none_of_our_files_gets_them_and_sends_the_run_back(tmp_path):
    task, agent, mark = (tmp_path / name for name in ("flip.py", "mine.py", "mark"))
    task.write_text("from ptxgym.envs import *\ntask = Task(lambda x: ~x, [U32()], [U32()])")
    agent.write_text("def search(search):\n    search.score(['LOP.NOT R1, R0;'])")
    (job,) = plan(task, f"{agent}:search", 1, tmp_path / "out", {"proof_seconds": 0})
    job = replace(
        job, conditions=job.conditions | {"sweep": job.conditions["sweep"] | {"threads": 1}}
    )
    mark.write_text("here")
    parcel, node = Parcel.of(job, mark), Node("cpu", {})
    for path in (task, agent, mark):
        path.unlink()
    try:
        lost, files = node.run(parcel)
    finally:
        node.close()
    assert lost is None and not (tmp_path / "out").exists()
    bring_back(files, folder := Path(job.folder))
    assert Record.load(folder).result.solved and Record.load(folder).agent == f"{agent}:search"
    assert json.loads((folder / "report.json").read_text())["folder"] == job.folder
