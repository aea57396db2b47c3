"""Searches over the rewrites of Schedule-v0. Each yields the schedules that it has timed."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...envs import ScheduleEnv
from ...envs.kernels.schedule import ACTIONS, Action
from ...grammar.kernels import Kernel

_PARENTS, _FRESH, _JOINED = 4, 0.08, 0.15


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
        related = (x for x in ACTIONS if x.subject == subject)
        alike = [x for x in related if (x.rewrite == rewrite) != (x.amount == amount)]
        actions[place] = alike[rng.integers(len(alike))] if alike else actions[place]
    elif draw < 0.9:
        actions.insert(int(rng.integers(len(actions))), actions.pop(place))
    else:
        del actions[place]
    return actions


def _family(schedule: Schedule) -> tuple[int, ...]:
    """How many loops it binds, and how many loads it stages."""
    bound = {action.subject for action in schedule.actions if action.rewrite == "bind"}
    return len(bound), len(schedule.kernel.shared)


def tune_by_evolution(env: ScheduleEnv, rng: np.random.Generator) -> Iterator[Schedule]:
    """Changes a step or two of one of the fastest schedules so far, or joins two of them.

    A budget allows a few hundred measurements, which is too few for a policy to learn from. Blocks
    and shared memory pay only once their sizes are right, so each family keeps its own fastest.
    """
    start, by_chance = _timed(env, ()), tune_randomly(env, rng)
    families = {_family(start): [start]}

    def parent() -> tuple[Action, ...]:
        ranked = sorted(families.values(), key=lambda family: family[0].seconds)
        family = ranked[int(rng.random() ** 2 * len(ranked))]
        return family[int(rng.random() ** 3 * len(family))].actions

    while True:
        draw, actions = rng.random(), parent()
        if draw < _FRESH:
            actions = next(by_chance).actions
        elif draw < _FRESH + _JOINED:  # One loop's rewrites come from another parent.
            subject = rng.integers(3)
            taken = [x for x in parent() if x.subject == subject and x.rewrite != "stage"]
            kept = [x for x in actions if x.subject != subject or x.rewrite == "stage"]
            actions = taken + kept
        else:
            for _ in range(rng.geometric(0.6)):
                actions = _mutated(env, actions, rng)
        found = _timed(env, actions)
        family = families.setdefault(_family(found), [])
        if all(found.kernel != x.kernel for x in family):
            family[:] = sorted([*family, found], key=lambda x: x.seconds)[:_PARENTS]
        yield found


TUNERS = {"evolve": tune_by_evolution, "random": tune_randomly}
