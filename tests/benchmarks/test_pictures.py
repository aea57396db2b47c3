import statistics

from ptxgym.benchmarks import pictures, recorded
from ptxgym.benchmarks.suites import kernelbench


def test_the_readmes_chart_has_the_means_of_the_manuals_tables():
    tables = kernelbench.summary(recorded("kernelbench"))
    for level in (1, 2, 3):
        ratios = pictures.untuned_speedups(level)
        (line,) = [x for x in tables.splitlines() if x.startswith(f"| {level} | even")]
        assert f"| {len(ratios)} of " in line
        assert f"| {statistics.geometric_mean(ratios):.2f} |" in line
