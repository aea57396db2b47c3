"""Searches for programs: a learned agent with a finisher, and its baselines."""

from .common.search import Search
from .common.settings import Settings
from .rewards import KernelReward
from .sweep import Summary, sweep
from .train import Report, train

__all__ = ["KernelReward", "Report", "Search", "Settings", "Summary", "sweep", "train"]
