"""A graph's decisions, and how a policy sees each. Action 0 is always the rule's."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .features import NodeFeatures

KINDS = ("cut", "layout", "epilogue")
ACTIONS = 3
SOURCES, SINKS, NEIGHBOURS = 2, 3, 4  # so many of each are shown
OWN = 14  # numbers about the decision itself
_FEATURES = OWN + (1 + SOURCES + SINKS) * len(NodeFeatures._fields)
_OF_NEIGHBOUR = len(KINDS) + 1 + ACTIONS + 4
OBSERVATION = len(KINDS) + ACTIONS + _FEATURES + NEIGHBOURS * _OF_NEIGHBOUR


class Neighbour(NamedTuple):
    """Another decision that bears on one of the same nodes."""

    number: int
    shared: int  # how many nodes
    is_upstream: bool


class Decision(NamedTuple):
    """It holds for all the places in a graph that look alike, as a model's layers do.

    A cut's action 1 stores a map that the rule would compute again, or the other way round.
    A layout's action 1 moves the channels of a convolution's input from first to last, or back.
    An epilogue's action 1 leaves out the reductions, and its action 2 all but a bias and a cast.
    """

    kind: str
    actions: tuple[int, ...]
    features: tuple[int, ...]  # its own, then those of its node, its sources and its sinks
    places: tuple[int, ...]  # the ids of its arrays
    neighbours: tuple[Neighbour, ...] = ()  # the nearest first

    @property
    def mask(self) -> np.ndarray:
        return np.array([action in self.actions for action in range(ACTIONS)])

    @property
    def elements(self) -> int:
        return self.features[0]

    @property
    def at_stake(self) -> int:
        """The elements in all its places."""
        return self.elements * len(self.places)

    @property
    def is_stored(self) -> bool:
        """By the rule."""
        return bool(self.features[1])


def observation(decisions: Sequence[Decision], actions: Sequence[int]) -> np.ndarray:
    """Of the decision that follows those `actions`, with what they did to its neighbours."""
    decision = decisions[len(actions)]
    shown = np.zeros(OBSERVATION, np.float32)
    start = len(KINDS) + ACTIONS
    shown[KINDS.index(decision.kind)] = 1
    shown[len(KINDS) : start] = decision.mask
    shown[start : start + _FEATURES] = decision.features
    rows = shown[start + _FEATURES :].reshape(NEIGHBOURS, _OF_NEIGHBOUR)
    for row, (number, shared, is_upstream) in zip(rows, decision.neighbours, strict=False):
        other = decisions[number]
        row[KINDS.index(other.kind)] = 1
        row[len(KINDS) + (1 + actions[number] if number < len(actions) else 0)] = 1
        row[-4:] = shared, is_upstream, other.is_stored, other.elements
    return np.log2(1 + shown)
