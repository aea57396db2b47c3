"""`bench agents`, on a small model."""

import pytest

from ptxgym.benchmarks import run_suite
from ptxgym.benchmarks.suites import agents


def test_an_interval_is_paired_by_model():
    rows = [
        {"seconds_by_agent": {"rule": 2 * seconds}, "seconds_by_seed": [seconds] * 3}
        for seconds in (1, 10, 1000)
    ]
    assert agents.ratio(rows, "rule") == pytest.approx((2, 2, 2))
    rows[0]["seconds_by_seed"] = [1, 1, 4]
    mean, low, high = agents.ratio(rows, "rule")
    assert low < mean == pytest.approx(2 / 4 ** (1 / 9)) and high == pytest.approx(2)


@pytest.mark.long
def test_every_agent_is_timed():
    results = run_suite("agents", "cpu", only=["t5-encoder"], measurements=2)
    (row,) = results["rows"]
    times = row["seconds_by_agent"]
    assert times.keys() == {"ppo", "rule", "search", "greedy", "tuned", "best"}
    assert 0 < times["best"] <= min(times.values()) * (1 + 1e-9) and row["error"] < 0.1
    assert 0 < row["agent_seconds"] < row["compile_seconds"]
    assert "| The rule |" in agents.summary(results)
