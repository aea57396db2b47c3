"""Searches for programs: a learned agent with a finisher, and its baselines."""

from .common.search import Search
from .common.settings import Settings
from .sweep import Summary, sweep
from .train import Report, train

__all__ = ["Report", "Search", "Settings", "Summary", "sweep", "train"]
