"""Searches over the rewrites of Schedule-v0. Each yields the schedules that it has timed."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...envs.kernels import ScheduleEnv
from ...envs.kernels.schedule import ACTIONS, Action
from ...grammar.kernels import Kernel

_PARENTS, _RESTLESS = 12, 0.15


class Schedule(NamedTuple):
    seconds: float  # infinite if it is wrong or cannot be launched
    actions: tuple[Action, ...]
    kernel: Kernel


def _replayed(env: ScheduleEnv, actions: Sequence[Action]) -> tuple[tuple[Action, ...], Kernel]:
    """Actions that no longer apply are dropped."""
    kernel, kept = env.start, []
    for action in actions:
        if len(kept) < env.max_rewrites and (result := env.apply(kernel, action)):
            kernel = result
            kept.append(action)
    return tuple(kept), kernel


def _timed(env: ScheduleEnv, actions: Sequence[Action]) -> Schedule:
    kept, kernel = _replayed(env, actions)
    return Schedule(env.seconds(kernel) or math.inf, kept, kernel)


def _allowed(env: ScheduleEnv, kernel: Kernel, rng: np.random.Generator) -> list[Action]:
    """One random action of those that apply, or none."""
    shuffled = (ACTIONS[number] for number in rng.permutation(len(ACTIONS)))
    return next(([action] for action in shuffled if env.apply(kernel, action)), [])


def tune_randomly(env: ScheduleEnv, rng: np.random.Generator) -> Iterator[Schedule]:
    """Episodes of random length, of which only the end is timed."""
    while True:
        actions, kernel = (), env.start
        for _ in range(rng.integers(1, env.max_rewrites + 1)):
            actions, kernel = _replayed(env, [*actions, *_allowed(env, kernel, rng)])
        yield _timed(env, actions)


def _mutated(env: ScheduleEnv, parent: Sequence[Action], rng: np.random.Generator) -> list[Action]:
    actions, draw = list(parent), rng.random()
    place = int(rng.integers(len(actions) or 1))
    if not actions or draw < 0.45:
        place = int(rng.integers(len(actions) + 1))
        actions[place:place] = _allowed(env, _replayed(env, actions[:place])[1], rng)
    elif draw < 0.8:  # another factor, or another rewrite of the same loop
        rewrite, subject, amount = actions[place]
        alike = [
            x
            for x in ACTIONS
            if x.subject == subject and (x.rewrite == rewrite) != (x.amount == amount)
        ]
        actions[place] = alike[rng.integers(len(alike))] if alike else actions[place]
    elif draw < 0.9:
        actions.insert(int(rng.integers(len(actions))), actions.pop(place))
    else:
        del actions[place]
    return actions


def tune_by_evolution(env: ScheduleEnv, rng: np.random.Generator) -> Iterator[Schedule]:
    """Changes one or two steps of one of the fastest schedules so far.

    A budget allows a few hundred measurements, which is too few for a policy to learn from.
    """
    fastest = [_timed(env, ())]
    while True:
        actions = fastest[int(rng.random() ** 3 * len(fastest))].actions
        for _ in range(rng.geometric(0.6)):
            actions = _mutated(env, actions, rng)
        if rng.random() < _RESTLESS:  # Staging pays only once both operands are staged, say.
            staged = [x for x in ACTIONS if x.rewrite == "stage" and not x.subject]
            actions = [*actions, *[staged[rng.integers(len(staged))]] * int(rng.integers(1, 3))]
        found = _timed(env, actions)
        if all(found.kernel != x.kernel for x in fastest):
            fastest = sorted([*fastest, found], key=lambda x: x.seconds)[:_PARENTS]
        yield found


TUNERS = {"ppo": tune_by_evolution, "random": tune_randomly}
