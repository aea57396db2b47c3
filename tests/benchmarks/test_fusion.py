import pytest

from ptxgym.benchmarks import run_suite, table
from ptxgym.benchmarks.suites import fusion


def test_the_suite_checks_and_times_its_cases(monkeypatch):
    monkeypatch.setattr(fusion, "CASES", {x: fusion.CASES[x] for x in ("cross-entropy", "mish")})
    results = run_suite("fusion", "cpu")
    assert [row["case"] for row in results["rows"]] == ["cross-entropy", "mish", "mish/atol"]
    assert all(0 < row["error"] < 0.01 and row["compile_seconds"] for row in results["rows"])
    assert "| eager |" in table(results)


def test_an_interrupted_run_goes_on(monkeypatch):
    monkeypatch.setattr(fusion, "CASES", dict.fromkeys("abc"))
    asked = []

    def compare(device, name, case):
        asked.append(name)
        if asked == ["a", "b"]:
            raise KeyboardInterrupt
        return {"case": name, "speedup": 1.0, "peer": "eager"}

    monkeypatch.setattr(fusion, "compare", compare)
    with pytest.raises(KeyboardInterrupt):
        fusion.run("cpu")
    assert [row["case"] for row in fusion.run("cpu")[1]] == ["a", "b", "c"]
    assert asked == ["a", "b", "b", "c"]
    fusion.run("cpu")
    assert asked[4:] == ["a", "b", "c"]
