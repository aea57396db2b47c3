"""The fusing compiler: from a graph of array operations to kernels. It never imports PyTorch."""

from .codegen.attention import Sweep
from .fusion.work import Target, Work
from .scheduling.learned.policy import Policy, Proposer, Search
from .scheduling.loops import Schedule
from .scheduling.rule import Chance, Cut, Rule
from .scheduling.tilings import Tiling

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
