"""Scheduling agents for the compiler's tests."""

from ptxgym.compiler import Chance


class Unfused(Chance):
    """Gives each node a kernel and an array of its own."""

    def stores(self, cut):
        return True

    def fuses(self):
        return False
