"""The learned agent, the timing of its proposals, and a researcher's own policy."""

import functools
import math
import operator
import os
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from .chooser import Chooser, Pick
from .menus import ACTIONS, KERNEL_KINDS, Menu, Narrowing
from .networks import COSTS_FILE, POLICY_FILE, SHIPPED, CostModel, PolicyNetwork

_Network = TypeVar("_Network")
_BEAM = 8  # for each proposal
_FIELD_ERROR, _ROW_ERROR = 0.025, 0.03  # about what the validation split shows
_CANDIDATES, _DRAWS = 256, 1024
_CAUTION, _RULE_BONUS = 0.5, 0.01  # standard deviations of the members, and a share of the time


class Proposer(Chooser):
    """An agent that can offer several rows of a kernel's menu, so that they can be timed."""

    def proposals(self, menu: Menu, count: int) -> list[int]:
        """At most so many different rows, the likeliest to be fast first."""
        raise NotImplementedError

    def pick(self, menu: Menu) -> int:
        return self.proposals(menu, 1)[0]


def ranked(costs: CostModel, menu: Menu, rows: Iterable[int], count: int = 1) -> list[int]:
    """The rule's row joins them, and stays first unless the members agree on a faster one.

    Each later row is the one that should most lower the least measured time. Rows that share a
    field share some of the model's error, so near copies of an earlier row gain little.
    """
    found = np.array([*dict.fromkeys([menu.rule, *rows])])
    times = np.log(costs.seconds(menu, found) + menu.later_seconds[found])
    gains = times - times[:, :1]
    scores = gains.mean(0) + _CAUTION * gains.std(0) + _RULE_BONUS * (found != menu.rule)
    best = scores.argsort(kind="stable")[: max(_CANDIDATES, count) if count > 1 else 1]
    found, chosen = found[best], [0]
    if len(found) > 1:
        rng, codes = np.random.default_rng(0), menu.codes[:, found]
        of_fields = rng.normal(0, _FIELD_ERROR, (len(codes), ACTIONS, _DRAWS))
        draws = of_fields[np.arange(len(codes))[:, None], codes].sum(0) + scores[best, None]
        draws += rng.normal(0, _ROW_ERROR, draws.shape)
        while len(chosen) < min(count, len(found)):
            least = np.minimum(draws, draws[chosen].min(0)).mean(1)
            least[chosen] = math.inf
            chosen.append(int(least.argmin()))
    return found[chosen].tolist()


@functools.lru_cache(maxsize=8)
def _loaded(kind: Any, path: Path, _stamp: int) -> Any:
    return kind(path)


def loaded(kind: Callable[[Path], _Network], path: Path) -> _Network:
    """A file is read again only once it has changed."""
    return _loaded(kind, path.absolute(), path.is_file() and path.stat().st_mtime_ns)


class Policy(Proposer):
    """The agent "ppo": a beam over the policy, ranked by the cost model.

    `folder` holds what `ptxgym learn` has made. The default is what comes with the package.
    `weights` names another policy's file.
    """

    least_elements = 1 << 12

    def __init__(
        self, folder: str | os.PathLike[str] = SHIPPED, weights: Path | None = None
    ) -> None:
        super().__init__()
        self.network = loaded(PolicyNetwork, weights or Path(folder, POLICY_FILE))
        self.costs = loaded(CostModel, Path(folder, COSTS_FILE))
        self._proposed: dict[Any, list[int]] = {}

    def beam(self, menu: Menu, width: int) -> list[int]:
        """The rows that the likeliest ways through the menu end in, the likeliest first."""
        ways, ended = [(0.0, Narrowing(menu))], list[tuple[float, int]]()
        while True:
            ended += [(score, x.row) for score, x in ways if x.is_settled]
            if not (ways := [x for x in ways if not x[1].is_settled]):
                return [row for _, row in sorted(ended, reverse=True)]
            seen = np.stack([x.observation() for _, x in ways])
            scores = self.network.log_probabilities(menu.kind, seen) + [[x] for x, _ in ways]
            best = zip(
                *np.unravel_index((-scores).argsort(None)[:width], scores.shape), strict=True
            )
            ways = [
                (scores[x], ways[x[0]][1].after(int(x[1]))) for x in best if scores[x] > -math.inf
            ]

    def searched(self, menu: Menu, count: int) -> list[int]:
        return ranked(self.costs, menu, self.beam(menu, _BEAM * count), count)

    def proposals(self, menu: Menu, count: int) -> list[int]:
        if menu.kind not in KERNEL_KINDS:
            return self.beam(menu, 1)
        if (key := (menu.facts, menu.size, count)) not in self._proposed:
            self._proposed[key] = self.searched(menu, count)
        return self._proposed[key]


class _Taking(Chooser):
    """Takes a `settled` row, or else the proposal of one rank."""

    def __init__(self, proposer: Proposer, count: int, rank: int, settled: dict[Any, int]) -> None:
        super().__init__()
        self._proposer, self._count, self._rank, self._settled = proposer, count, rank, settled
        self.least_elements = proposer.least_elements

    def pick(self, menu: Menu) -> int:
        if menu.kind not in KERNEL_KINDS:
            return self._proposer.pick(menu)
        if menu.facts in self._settled:
            return self._settled[menu.facts]
        found = self._proposer.proposals(menu, self._count)
        return found[min(self._rank, len(found) - 1)]


def proposing(proposer: Proposer, count: int) -> list[Chooser]:
    """Agent n takes each kernel's proposal n."""
    return [_Taking(proposer, count, rank, {}) for rank in range(count)]


def summed(kernels: Iterable[tuple[Pick | None, float]]) -> list[tuple[Pick, float]]:
    """Of one plan: each pick, with the seconds of all the kernels that came from it."""
    picks, totals = dict[int, Pick](), Counter[int]()
    for pick, seconds in kernels:
        if pick:
            picks[id(pick)] = pick
            totals.update({id(pick): seconds})
    return [(pick, totals[key]) for key, pick in picks.items()]


def quickest(proposer: Proposer, plans: Iterable[Iterable[tuple[Pick | None, float]]]) -> Chooser:
    """An agent that takes each kernel's quickest proposal. `plans` have their kernels' seconds."""
    timed = [(x + pick.menu.later_seconds[pick.row], pick) for y in plans for pick, x in summed(y)]
    slowest_first = sorted(timed, key=operator.itemgetter(0), reverse=True)
    return _Taking(proposer, 1, 0, {x.menu.facts: x.row for _, x in slowest_first})


class Plugged(Chooser):
    """Asks a function of an observation and a mask, as `Compile-v0` gives them, for each action."""

    def __init__(self, act: Callable[[np.ndarray, np.ndarray], Any]) -> None:
        super().__init__()
        self._act = act

    def pick(self, menu: Menu) -> int:
        state = Narrowing(menu)
        while not state.is_settled:
            action, allowed = self._act(state.observation(), state.mask), state.mask.nonzero()[0]
            if np.ndim(action) or action not in allowed.tolist():
                raise ValueError(
                    f"the agent chose {action!r}, and the mask allows {allowed.tolist()}"
                )
            state = state.after(int(action))
        return state.row
