"""Builds what a run's settings name: the scorer, the program to start from, and the agent."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...envs import Scorer, Task
from ...envs.speed.calibration import read_costs
from ...grammar import Instruction
from ...grammar.mask import MAX_LENGTH
from ...grammar.table import FROM_SCRATCH
from ...runtime import Device
from ..common import plug_ins
from ..common.catalogue import AGENTS
from ..common.policy_files import PLAIN_PPO, read_policy
from ..common.search import Agent, Progress, Search
from ..common.settings import Settings
from ..improver.improver import Improver
from .starts import read_start


def make_scorer(
    task: Task, settings: Settings, device: Device, table: Sequence[Instruction] = FROM_SCRATCH
) -> tuple[Scorer, Settings]:
    """Also gives the settings with their defaults filled in."""
    length, arch, costs = settings.max_instructions, settings.arch, None
    if length is None:
        built_in = AGENTS.get(settings.agent)
        short = built_in and not built_in.has_finisher and not settings.start
        length = min(MAX_LENGTH, 2 + 3 * len(task.outputs)) if short else MAX_LENGTH
    if settings.costs:
        costs, measured_on = read_costs(Path(settings.costs))
        arch = arch or min(measured_on, device.arch)
    language: dict[str, Any] = {"grammar": settings.grammar, "costs": costs, "table": table}
    scorer = Scorer(task, device=device, arch=arch, max_instructions=length, **language)
    return scorer, replace(settings, arch=scorer.arch, max_instructions=length)


def check_files(task: Task, settings: Settings, device: Device) -> None:
    """Refuses a grammar, costs, a start or a policy that a run of this task would refuse."""
    scorer, settings = make_scorer(task, settings, device)
    if settings.start:
        read_start(Search(scorer, settings, Progress()), settings.start)
    if settings.policy and settings.agent == PLAIN_PPO:
        read_policy(Path(settings.policy), PLAIN_PPO, [word.text for word in scorer.words])
    elif settings.policy and "pretraining" not in settings.without:
        from ..learned.network import load_policy
        from ..learned.pretraining import new_policy

        load_policy(Path(settings.policy), new_policy(scorer.words, 0), scorer)


def make_search(
    scorer: Scorer, settings: Settings, progress: Progress, given: dict[str, Callable[..., Any]]
) -> tuple[Search, Agent]:
    """`given` has the agent and the reward, if those came as functions and not as names."""
    search = Search(scorer, settings, progress)
    if settings.reward:
        reward = given.get("reward") or plug_ins.load(settings.reward)
        search.reward = plug_ins.checked_reward(settings.reward, reward)
    search.opening, start = read_start(search, settings.start) if settings.start else (None, None)
    search.checker.verifier.worker.start()

    def make_agent(search: Search) -> Agent:
        if settings.agent in AGENTS:
            return AGENTS[settings.agent].load()(search)
        return plug_ins.PlugInAgent(search, given.get("agent") or plug_ins.load(settings.agent))

    try:
        if search.task.origin or settings.lift or start:
            has_finisher = settings.agent in AGENTS and AGENTS[settings.agent].has_finisher
            by_windows = has_finisher and "finisher" not in settings.without
            agent = Improver(search, make_agent, by_windows and not settings.grammar, start)
        else:
            agent = make_agent(search)
        search.checker.warm_up()
        return search, agent
    except BaseException:
        search.checker.close()
        raise
