import json
import signal
import subprocess
import sys

import pytest

from ptxgym.benchmarks.suites.kernelbench import problems_in, summary

PROBLEM = """
import os, time, torch

class Model(torch.nn.Module):
    def forward(self, x):
        return {result}

def get_inputs():
    {before}
    return [torch.rand(4, 33)]

def get_init_inputs():
    return []
"""
PROBLEMS = {
    "level1/1_crash": ("x", "os._exit(9)"),
    "level1/2_right": ("x.softmax(1)", ""),
    "level1/10_graph_break": ("x + len(str(x.tolist()))", ""),
    "level2/3_wrong_if_signed": ("x.abs() if torch.compiler.is_compiling() else x * 1", ""),
}


def checkout(folder, problems):
    for name, (result, before) in problems.items():
        path = folder / "KernelBench" / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(PROBLEM.format(result=result, before=before))
    return folder


def started(folder, *more):
    command = [sys.executable, "-m", "ptxgym.cli", "bench", "kernelbench", folder, "--json", *more]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, "--device", "cpu"], **pipes)


@pytest.mark.long
def test_a_failure_costs_one_row_and_an_interrupted_run_goes_on(tmp_path):
    with started(checkout(tmp_path, PROBLEMS)) as first:
        assert "[1/4] level1-1: it crashed" in first.stderr.readline()
        first.send_signal(signal.SIGINT)
    output, progress = started(tmp_path).communicate()
    assert "going on after 1 of 4" in progress
    assert "level1-1:" not in progress
    results = json.loads(output)
    assert [x["case"] for x in results["rows"]] == ["level1-2"]
    assert list(results["failures"]) == ["level1-1", "level1-10", "level2-3"]
    assert "is wrong" in results["failures"]["level2-3"]
    lines = [x.replace(" ", "") for x in summary(results).splitlines()]
    assert any(x.startswith("|1|even|1of2|") for x in lines)


@pytest.mark.long
def test_a_problem_with_random_numbers_is_checked_like_any_other(tmp_path):
    problems = {f"level1/{n}_a": (f"x + torch.rand_like(x) * 1e-{n}", "") for n in (1, 9)}
    results = json.loads(started(checkout(tmp_path, problems)).communicate()[0])
    assert [x["case"] for x in results["rows"]] == ["level1-1", "level1-9"]
    assert all(x["error"] < 1e-6 for x in results["rows"])


@pytest.mark.long
def test_only_a_whole_network_may_get_help(tmp_path):
    inverse = "torch.linalg.inv(x[:, :4] + 4 * torch.eye(4))", ""
    problems = {"level2/1_a": inverse, "level3/1_a": inverse, "level3/2_b": ("x * 2", "")}
    results = json.loads(started(checkout(tmp_path, problems)).communicate()[0])
    helped, strict = results["rows"]
    assert "cannot run in PTX" in helped["help"] and "help" not in strict
    assert list(results["failures"]) == ["level2-1"]
    assert "|3|all|1of2|" in summary(results).replace(" ", "")


@pytest.mark.long
def test_a_hang_is_ended(tmp_path):
    checkout(tmp_path, {"level2/7_hang": ("x", "time.sleep(999)")})
    results = json.loads(started(tmp_path, "--limit", "0.5").communicate()[0])
    assert results["failures"] == {"level2-7": "it hung for 0.5 s"}


def test_problems_are_found_in_order_and_by_name(tmp_path):
    with pytest.raises(ValueError, match="has no problems"):
        problems_in(tmp_path)
    checkout(tmp_path, PROBLEMS | {"level2/80_constant": ("x * 0", "")})
    assert list(problems_in(tmp_path, ["level2"])) == ["level2-3"]
    assert list(problems_in(tmp_path, ["level1"])) == ["level1-1", "level1-2", "level1-10"]
    assert list(problems_in(tmp_path / "KernelBench", ["level2-3"])) == ["level2-3"]
    with pytest.raises(ValueError, match="has no level2-4"):
        problems_in(tmp_path, ["level2-4"])
