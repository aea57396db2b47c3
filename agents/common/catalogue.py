"""The built-in agents. A new one is a module under `agents/`, and a row here."""

import pkgutil
from typing import Any, NamedTuple


class BuiltIn(NamedTuple):
    where: str
    """module:class, imported when it is chosen, since PyTorch takes seconds and most lack it"""
    takes: tuple[str, ...] = ()
    """those of the settings in `OPTIONAL` that it has a use for"""
    has_finisher: bool = False
    """without one it writes whole programs, which are short by default"""

    def load(self) -> Any:
        return pkgutil.resolve_name(f"ptxgym.agents.{self.where}")


# Each with what is said of an agent that does not take it.
OPTIONAL = {
    "without": "without is among the settings of ppo, and not of {}",
    "policy": "policy is among the settings of ppo and plain-ppo, and not of {}",
    "reward": "{} learns nothing, so it has no use for a reward",
    "score_every_episode": "{} has no episodes to score",
}
_LEARNS = ("reward", "score_every_episode")

AGENTS = {
    "enumerate": BuiltIn("baselines.enumeration:EnumerationAgent", has_finisher=True),
    "mcmc": BuiltIn("baselines.mcmc:McmcAgent"),
    "plain-ppo": BuiltIn("baselines.plain_ppo:PlainPpoAgent", (*_LEARNS, "policy")),
    "ppo": BuiltIn("learned.agent:LearnedAgent", tuple(OPTIONAL), has_finisher=True),
    "random": BuiltIn("baselines.random_search:RandomAgent", ("score_every_episode",)),
}
# For a kernel task, an agent's name chooses the writer and the tuner.
KERNEL_AGENTS = {"ppo": ("ppo", "evolve"), "evolve": ("ppo", "evolve"), "random": ("random",) * 2}


def takes(agent: str, setting: str) -> bool:
    return setting not in OPTIONAL or setting in (
        AGENTS[agent].takes if agent in AGENTS else _LEARNS
    )
