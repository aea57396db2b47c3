"""Searches for programs: PPO, and random search as its baseline."""

from .settings import Settings
from .train import Report, train

__all__ = ["Report", "Settings", "train"]
