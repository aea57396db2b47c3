import pytest

from ptxgym.benchmarks.suites import sizes


def test_an_unknown_case_is_refused():
    with pytest.raises(ValueError, match="unknown case 'bert': use embed"):
        sizes.run("cpu", ["bert"])


@pytest.mark.long
def test_a_program_and_a_kernel_are_checked_and_timed():
    _, rows, more = sizes.run("cpu", ["graphs", "rope/specialised"])
    assert more["failures"] == {} and [row["peer"] for row in rows] == ["eager", "specialised"]
    assert rows[0]["error"] < 1e-5 and rows[0]["compile_seconds"] > rows[0]["seconds"]
    assert "| graphs " in sizes.summary({"rows": rows, **more})
