"""Sets the product beside its peers. Every result is checked before it is timed."""

from .harness.results import RESULTS, recorded, run_suite, table

__all__ = ["RESULTS", "recorded", "run_suite", "table"]
