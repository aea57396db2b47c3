"""Sets the product beside its peers. Every result is checked before it is timed."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .harness.results import RESULTS, recorded, run_suite, table

__all__ = ["RESULTS", "recorded", "run_suite", "table"]


def __getattr__(name: str) -> Any:
    """These import NumPy, for which `ptxgym --help` must not wait when it lists the suites."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(".harness.results", __name__), name)
