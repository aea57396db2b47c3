"""The settings of a search."""

import math
from dataclasses import dataclass

AGENTS = ("ppo", "random")


@dataclass(frozen=True)
class Settings:
    agent: str = "ppo"
    """ppo, or random for the baseline"""
    seconds: float = 60
    """the budget for searching; start-up and the final race come on top"""
    seed: int = 0
    """fixes the probes and the agent's choices"""
    arch: int | str | None = None
    """use only what this architecture has, as in sm_75; by default the device's"""
    max_instructions: int | None = None
    """the length of an episode; by default 5, and 3 more for each further output"""
    first: bool = False
    """stop at the first verified program, and do not look for a faster one"""
    score_every_episode: bool = False
    """compile, verify and time every finished program, and not only those that pass the screen"""

    def __post_init__(self) -> None:
        if self.agent not in AGENTS:
            raise ValueError(f"unknown agent {self.agent!r}: use {' or '.join(AGENTS)}")
        if not isinstance(self.seconds, int | float) or not 0 < self.seconds < math.inf:
            raise ValueError(f"seconds must be a positive number, not {self.seconds!r}")
        if not isinstance(self.seed, int) or not 0 <= self.seed < 2**32:
            raise ValueError(f"seed must be a whole number from 0 to 2^32 - 1, not {self.seed!r}")
