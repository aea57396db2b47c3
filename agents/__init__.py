"""Searches for programs: a learned agent with a finisher, and its baselines."""

from ..files import serve_as_attributes
from .common.search import Search
from .common.settings import Settings
from .sweep import Summary, sweep
from .train import Report, train

serve_as_attributes(__name__)

__all__ = ["Report", "Search", "Settings", "Summary", "sweep", "train"]
