"""The settings of a search."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from .catalogue import AGENTS, KERNEL_AGENTS, OPTIONAL, takes

PATHS = ("start", "policy", "grammar", "costs")  # the settings that name files
PARTS = ("pretraining", "updates", "finisher")


def is_plug_in(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r".+:[\w.<>]+", name))


@dataclass(frozen=True)
class Settings:
    """The options of a search. The source describes each field."""

    agent: str = "ppo"
    """ppo, a baseline, or module:name for your own search"""
    seconds: float | None = 60
    """the budget for searching; start-up and the final race come on top"""
    seed: int = 0
    """fixes the probes and the agent's choices"""
    arch: int | str | None = None
    """use only what this architecture has, as in sm_75; by default the device's"""
    max_instructions: int | None = None
    """the length of a program; by default 24, or for agents without a finisher 2 + 3 an output"""
    first: bool = False
    """stop at the first verified program, and do not look for a faster one"""
    score_every_episode: bool = False
    """compile, verify and time every finished program, and not only those that pass the screen"""
    evaluations: int | None = None
    """a budget of candidates scored, with which a seed repeats a run on the CPU device exactly"""
    start: str | None = None
    """a .sass file to start from, right, wrong or only an opening; or file.cu:function"""
    without: Sequence[str] = ()
    """the parts of the default agent to leave out: pretraining, updates, finisher"""
    policy: str | None = None
    """the path of a policy to start from: a run's policy.npz, or one from `ptxgym pretrain`"""
    grammar: str | None = None
    """the path of an edited copy of sass.lark"""
    reward: str | None = None
    """module:name of a function from an `Outcome` to the return that PPO learns from"""
    costs: str | None = None
    """the path of instruction costs from `ptxgym calibrate`, in place of the table's"""
    proof_seconds: float = 5
    """the time limit of each proof; 0 proves nothing"""
    lift: bool = False
    """start from the NumPy reference, traced into a program, and not from scratch"""
    guard: bool = True
    """have the exports send inputs outside the range to the original, where they need to"""

    def __post_init__(self) -> None:
        if self.agent not in (*AGENTS, *KERNEL_AGENTS) and not is_plug_in(self.agent):
            names = " or ".join(", ".join(AGENTS).rsplit(", ", 1))
            raise ValueError(f"unknown agent {self.agent!r}: use {names}, or module:name")
        unlimited = self.seconds is None and self.evaluations is not None
        if not (unlimited or isinstance(self.seconds, int | float) and 0 < self.seconds < math.inf):
            raise ValueError(f"seconds must be a positive number, not {self.seconds!r}")
        if not isinstance(self.seed, int) or not 0 <= self.seed < 2**32:
            raise ValueError(f"seed must be a whole number from 0 to 2^32 - 1, not {self.seed!r}")
        count = self.evaluations
        if count is not None and not (isinstance(count, int) and count > 0):
            raise ValueError(f"evaluations must be a positive whole number, not {count!r}")
        if not isinstance(self.proof_seconds, int | float) or not 0 <= self.proof_seconds < 1e6:
            raise ValueError(f"proof_seconds must be 0 or more, not {self.proof_seconds!r}")
        without = [self.without] if isinstance(self.without, str) else list(self.without)
        if set(without) - set(PARTS):
            raise ValueError(f"without takes {', '.join(PARTS)}, not {self.without!r}")
        object.__setattr__(self, "without", tuple(part for part in PARTS if part in without))
        if self.reward is not None and not is_plug_in(self.reward):
            raise ValueError(f"reward must be module:name, not {self.reward!r}")
        for name, refusal in OPTIONAL.items():
            if getattr(self, name) and not takes(self.agent, name):
                raise ValueError(refusal.format(self.agent))
