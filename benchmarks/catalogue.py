"""The suites. A new one is a module under `suites/`, and a row here.

Its `run(device_name, **options)` returns the device's name, the rows, and perhaps more fields.
"""

import importlib
from typing import Any, NamedTuple


class Suite(NamedTuple):
    options: tuple[str, ...] = ()
    """those of the command's options that its `run` takes"""
    has_summary: bool = False
    """its `summary(results)` is printed below the rows"""
    has_plot: bool = False
    """its `plot(results, path)` draws the results"""


SUITES = {
    "discovery": Suite(),
    "functions": Suite(),
    "kernels": Suite(),
    "mlp-train": Suite(),
    "mlp-infer": Suite(has_plot=True),
    "gemm": Suite(("tiles",)),
    "conv": Suite(),
    "resnet": Suite(),
    "resnet-devices": Suite(),
    "fusion": Suite(),
    "operations": Suite(("only", "limit", "seed"), has_summary=True),
    "kernelbench": Suite(("folder", "only", "limit"), has_summary=True),
    "models": Suite(("only", "limit"), has_summary=True),
    "sizes": Suite(("only", "limit"), has_summary=True),
    "export": Suite(("limit",), has_summary=True),
    "learning": Suite(("folder", "only"), has_summary=True, has_plot=True),
    "agents": Suite(("only", "limit", "measurements"), has_summary=True),
    "reward": Suite(("only",), has_summary=True),
    "particles": Suite(),
    "slice": Suite(),
    "cpu": Suite(),
}


def module_of(name: str) -> Any:
    """It is imported when it is chosen, since most suites need PyTorch, which takes seconds."""
    if name not in SUITES:
        raise ValueError(f"there is no suite {name}: use {', '.join(SUITES)}")
    return importlib.import_module(f".suites.{name.replace('-', '_')}", __package__)
