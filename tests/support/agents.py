"""Scheduling agents for the compiler's tests."""

import math

from ptxgym.compiler import Chance, Rule
from ptxgym.compiler.scheduling.loops import by_rule


class Plausible(Chance):
    """Leaves no thread a sum so long that float32 loses its last bits in it."""

    def schedule(self, work, target):
        tries = (super(Plausible, self).schedule(work, target) for _ in range(100))
        return next((x for x in tries if x.steps(work) <= 32), None) or by_rule(work, target)


class Using(Rule):
    """Keeps to one unit."""

    def __init__(self, unit, **fields):
        self.wanted = {"unit": unit} | fields

    def tiling(self, outcomes):
        fitting = [x for x in outcomes.tilings if self.wanted.items() <= x._asdict().items()]
        return min(fitting, key=lambda x: math.prod(x.box) * x.width)


class Unfused(Chance):
    """Gives each node a kernel and an array of its own."""

    def stores(self, cut):
        return True

    def fuses(self):
        return False
