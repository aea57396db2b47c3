"""The fusing compiler: from a graph of array operations to kernels. It never imports PyTorch."""

from .deciding.agents import ModelAgent, Policy, Replay
from .fusion.choices import Cut
from .fusion.work import Work
from .scheduling.learned.policy import Proposer, Search
from .scheduling.loops import Schedule
from .scheduling.rule import Chance, Rule
from .scheduling.sweeps import Sweep
from .scheduling.tiling.tilings import Tiling
from .target import Target

__all__ = [
    "Chance",
    "Cut",
    "ModelAgent",
    "Policy",
    "Proposer",
    "Replay",
    "Rule",
    "Schedule",
    "Search",
    "Sweep",
    "Target",
    "Tiling",
    "Work",
]
