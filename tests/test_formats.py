"""A file of each stored format, as its first release wrote it. They must always load."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np

from ptxgym import agents
from ptxgym.agents.learned.network import Policy, load_policy
from ptxgym.agents.scheduling.fit import timed_menus
from ptxgym.agents.sweep.summary import SUMMARY
from ptxgym.benchmarks import RESULTS, table
from ptxgym.benchmarks.gallery import gallery
from ptxgym.compiler import Policy as SchedulingPolicy
from ptxgym.compiler import Replay, Target
from ptxgym.compiler.pipeline import Compiler
from ptxgym.envs import Scorer
from ptxgym.envs.compiling.models.library import load_tasks
from ptxgym.envs.compiling.models.outlines import ModelOutlines
from ptxgym.envs.compiling.outlines import Outlines
from ptxgym.envs.compiling.timings import Timings
from ptxgym.envs.speed.calibration import read_costs
from ptxgym.grammar.kernels import lower_kernel, parse_kernel
from ptxgym.nn_ptx.backend.problems import COMPILED
from ptxgym.nn_ptx.slices.predictions import PREDICTIONS

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"


def stamps(path):
    text = path.read_bytes()
    if path.suffix == ".npz":
        with zipfile.ZipFile(path) as file:
            text = file.comment or b"".join(file.read(x) for x in file.namelist() if "json" in x)
    return re.findall(r'"format": "([\w-]+)",\s+"format_version": (\d+)', text.decode("latin-1"))


def test_every_format_has_a_fixture_and_a_line_in_the_manual():
    sources = (x for folder in ROOT.glob("*/__init__.py") for x in folder.parent.rglob("*.py"))
    pattern = r'Format\("([\w-]+)", (\d+)\)'
    formats = {x for path in sources for x in re.findall(pattern, path.read_text("utf-8"))}
    kept = {x for path in FIXTURES.rglob("*") if path.is_file() for x in stamps(path)}
    manual = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    assert len(formats) > 10 and formats - kept == set()
    assert [name for name, _ in formats if f"`{name}`" not in manual] == []


def test_a_sweep_is_summed_up_again_without_a_run(tmp_path):
    out = shutil.copytree(FIXTURES / "sweep_v1", tmp_path / "sweep")
    summary = agents.sweep("abs", "random", 2, 5, first=True, out=out)
    assert summary.runs == SUMMARY.read_json(FIXTURES / "sweep_v1.json")["runs"]


def test_a_kernel_run_goes_on_and_remembers_its_effort(tmp_path):
    out = shutil.copytree(FIXTURES / "kernel_run_v1", tmp_path / "run")
    before = json.loads((out / "report.json").read_text())
    report = agents.train("vector-add", out=out, resume=True, device="cpu")
    assert (report.sass, report.episodes) == (before["sass"], before["episodes"])


def test_a_run_of_kernel_v0_and_the_tuner_ppo_goes_on_tuning(tmp_path):
    out = shutil.copytree(FIXTURES / "tuned_kernel_run_v1", tmp_path / "run")
    before = json.loads((out / "report.json").read_text())
    options = {"agent": before["agent"], "tune": True, "device": "cpu", "progress": False}
    report = agents.train("vector-add", 0.01, out=out, resume=True, **options)
    assert report.solved and (report.agent, report.episodes) == ("ppo", before["episodes"])
    assert report.tuning["kernels"] >= before["tuning"]["kernels"]


def test_a_policy_loads():
    scorer = Scorer("abs", device="cpu")
    load_policy(FIXTURES / "policy_v1.npz", policy := Policy(scorer.words), scorer)
    np.testing.assert_array_equal(policy.logits.bias.detach()[:3], [0, 1, 2])


def test_a_compiled_problems_kernels_still_lower():
    (kernel,) = COMPILED.read_json(FIXTURES / "compiled_v1.json")["kernels"]
    assert lower_kernel(parse_kernel(kernel["sass"])).block == kernel["block"]


def test_what_the_scheduling_policy_learned_from_and_is_made_of_loads():
    folder = FIXTURES / "learning_v1"
    timings, outlines = Timings.load(folder / "timings.npz"), Outlines.load(folder / "outlines.npz")
    policy, menus = SchedulingPolicy(folder), [*timed_menus(timings, "train")]
    assert {x.menu.kind for x in menus} == {"map", "reduce", "product", "attention"}
    for _, menu, rows, seconds in menus:
        # Its timings say nothing of a kernel that has been rewritten, whose estimate it keeps.
        expected = np.where(menu.revisions[rows], menu.seconds[rows], seconds)
        np.testing.assert_allclose(policy.costs.seconds(menu, rows)[0], expected, rtol=0.2)
        assert 0 <= policy.pick(menu) < menu.size
    assert "linear-0" in outlines and outlines.menu(outlines["linear-0"]).kind == "product"


def test_a_stored_models_graphs_compile_and_its_plan_and_policy_still_decide():
    folder = FIXTURES / "learning_v1"
    (task,) = load_tasks(folder / "graphs.npz").values()
    outlines = ModelOutlines(folder).known[task.key]
    plan, policy = Replay(folder / "plan.json", folder), SchedulingPolicy(folder)
    assert any(action for outline in outlines for action in plan.actions_in(outline))
    for graph, outline in zip(task.graphs(), outlines, strict=True):
        assert len(policy.actions(outline.decisions)) == len(outline.effects) > 0
        assert Compiler({"cpu": Target()}).plan(graph, plan).executable.kernels


def test_results_load():
    costs, arch = read_costs(FIXTURES / "costs_v1.json")
    assert (costs["POPC"], arch) == (8, 90)
    assert "| fused |" in table(RESULTS.read_json(FIXTURES / "benchmark_v1.json"))
    assert gallery(FIXTURES / "gallery_v1.json")["abs"]["sass"].startswith("IABS")
    assert len(PREDICTIONS.read_json(FIXTURES / "slice_predictions_v1.json")["boxes"][0][0]) == 4
