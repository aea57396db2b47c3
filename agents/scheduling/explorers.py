"""Agents whose plans are worth timing, to learn from."""

import numpy as np

from ...compiler.scheduling.learned.chooser import Chooser
from ...compiler.scheduling.learned.menus import KERNEL_KINDS, Menu, Narrowing
from ...compiler.scheduling.learned.policy import Policy

_TRIES = 6


class Explorer(Chooser):
    """Strays from the rule a little, or follows the plain estimates loosely. It repeats no row."""

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__()
        self.rng, self._taken = rng, set()

    def pick(self, menu: Menu) -> int:
        if menu.kind not in KERNEL_KINDS:
            return self._answer_to(menu)
        row = menu.rule
        for _ in range(_TRIES):
            if (menu.facts, row) not in self._taken:
                break
            row = self._drawn(menu)
        self._taken.add((menu.facts, row))
        return row

    def _answer_to(self, menu: Menu) -> int:
        return int(self.rng.integers(menu.size)) if self._taken and self.rng.random() < 0.5 else 0

    def _drawn(self, menu: Menu) -> int:
        loyalty, heat = self.rng.choice([0.75, 0, 0]), self.rng.choice([0.05, 0.15, 0.4])
        state = Narrowing(menu)
        while not state.is_settled:
            action = state.action_of_rule
            if action is None or self.rng.random() >= loyalty:
                firsts = state.firsts
                costs = np.log(menu.seconds[firsts] + menu.later_seconds[firsts])
                action = state.mask.nonzero()[0][
                    (costs - heat * self.rng.gumbel(size=len(costs))).argmin()
                ]
            state = state.after(int(action))
        return state.row


class Follower(Explorer):
    """Takes what a policy proposes, and the rows that the cost model may be too hopeful about."""

    def __init__(self, rng: np.random.Generator, policy: Policy) -> None:
        super().__init__(rng)
        self._policy, self._predicted = policy, {}

    def _answer_to(self, menu: Menu) -> int:
        return super()._answer_to(menu) if self.rng.random() < 0.5 else self._policy.pick(menu)

    def _drawn(self, menu: Menu) -> int:
        if self.rng.random() < 0.4:
            fresh = (
                x for x in self._policy.proposals(menu, 8) if (menu.facts, x) not in self._taken
            )
            return next(fresh, menu.rule)
        if menu.facts not in self._predicted:
            seconds = self._policy.costs.seconds(menu, slice(None)) + menu.later_seconds
            self._predicted[menu.facts] = np.log(seconds)
        costs = self.rng.choice(self._predicted[menu.facts])
        return int(
            (costs - self.rng.choice([0.01, 0.04]) * self.rng.gumbel(size=menu.size)).argmin()
        )
