"""Sets the product beside its peers. Every result is checked before it is timed."""

from .suites import RESULTS, recorded, run_suite, table

__all__ = ["RESULTS", "recorded", "run_suite", "table"]
