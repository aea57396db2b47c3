from ptxgym.benchmarks import fusion, run_suite, table


def test_the_suite_checks_and_times_its_cases(monkeypatch):
    monkeypatch.setattr(fusion, "CASES", {x: fusion.CASES[x] for x in ("cross-entropy", "mish")})
    results = run_suite("fusion", "cpu")
    assert [row["case"] for row in results["rows"]] == ["cross-entropy", "mish", "mish/atol"]
    assert all(0 < row["error"] < 0.01 and row["compile_seconds"] for row in results["rows"])
    assert "| eager |" in table(results)
