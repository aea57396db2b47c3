"""The fusing compiler: from a graph of array operations to kernels. It never imports PyTorch."""

from .choosing.policy import Policy, Proposer, Search
from .planning.choices import Chance, Cut, Rule
from .schedules.attention import Sweep
from .schedules.schedule import Schedule
from .schedules.tilings import Tiling
from .schedules.work import Target, Work

__all__ = [
    "Chance",
    "Cut",
    "Policy",
    "Proposer",
    "Rule",
    "Schedule",
    "Search",
    "Sweep",
    "Target",
    "Tiling",
    "Work",
]
