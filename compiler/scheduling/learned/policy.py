"""The learned agent, the search of the cost model, and a researcher's own policy."""

import functools
import math
import os
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ...graph.graph import Graph
from .chooser import Chooser, Fusion
from .menus import ACTIONS, KERNEL_KINDS, Menu, Narrowing
from .networks import COSTS_FILE, POLICY_FILE, SHIPPED, CostModel, PolicyNetwork

_Network = TypeVar("_Network")
_BEAM, _SCORED = 24, 384  # for each proposal
_SURE = 2  # the log-odds against the rule's cut or layout at which the policy's own is taken
_FIELD_ERROR, _ROW_ERROR = 0.025, 0.03  # about what the validation split shows
_CANDIDATES, _DRAWS = 256, 1024
_CAUTION, _RULE_BONUS = 0.5, 0.01  # standard deviations of the members, and a share of the time


class Proposer(Chooser):
    """An agent that can offer several rows of a kernel's menu, so that they can be timed.

    Override `searched`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._proposed: dict[Any, list[int]] = {}

    def searched(self, menu: Menu, count: int) -> list[int]:
        """At most so many different rows, the likeliest to be fast first."""
        raise NotImplementedError

    def fusions(self, graph: Graph) -> Generator[Fusion | None, bool | None, None]:
        """Those worth timing, its own first. It is sent whether each is the fastest so far."""
        yield self.decide(graph)

    def proposals(self, menu: Menu, count: int) -> list[int]:
        """A model's layers repeat their menus, so each is searched once."""
        if (key := (menu.facts, menu.size, count)) not in self._proposed:
            self._proposed[key] = self.searched(menu, count)
        return self._proposed[key]

    def pick(self, menu: Menu) -> int:
        return self.proposals(menu, 1)[0]


def ranked(costs: CostModel, menu: Menu, rows: Iterable[int], count: int = 1) -> list[int]:
    """The rule's row joins them, and stays first unless the members agree on a faster one.

    Each later row is the one that should most lower the least measured time. Rows that share a
    field share some of the model's error, so near copies of an earlier row gain little.
    """
    candidates = np.array([*dict.fromkeys([menu.rule, *rows])])
    times = np.log(costs.seconds(menu, candidates) + menu.later_seconds[candidates])
    gains = times - times[:, :1]
    scores = gains.mean(0) + _CAUTION * gains.std(0) + _RULE_BONUS * (candidates != menu.rule)
    best = scores.argsort(kind="stable")[: max(_CANDIDATES, count) if count > 1 else 1]
    candidates, chosen = candidates[best], [0]
    if len(candidates) > 1:
        rng = np.random.default_rng(0)
        codes = menu.codes[:, candidates]
        of_fields = rng.normal(0, _FIELD_ERROR, (len(codes), ACTIONS, _DRAWS))
        draws = of_fields[np.arange(len(codes))[:, None], codes].sum(0) + scores[best, None]
        draws += rng.normal(0, _ROW_ERROR, draws.shape)
        while len(chosen) < min(count, len(candidates)):
            least = np.minimum(draws, draws[chosen].min(0)).mean(1)
            least[chosen] = math.inf
            chosen.append(int(least.argmin()))
    return candidates[chosen].tolist()


@functools.lru_cache(maxsize=8)
def _loaded(kind: Any, path: Path, _stamp: int) -> Any:
    return kind(path)


def loaded(kind: Callable[[Path], _Network], path: Path) -> _Network:
    """A file is read again only once it has changed."""
    return _loaded(kind, path.absolute(), path.is_file() and path.stat().st_mtime_ns)


class SchedulingPolicy(Proposer):
    """A beam over `Compile-v0`'s policy, ranked by the cost model.

    `folder` holds what `ptxgym learn` has made. The default is what comes with the package.
    `weights` names another policy's file.
    """

    least_elements = 256

    def __init__(
        self, folder: str | os.PathLike[str] = SHIPPED, weights: Path | None = None
    ) -> None:
        super().__init__()
        self.network = loaded(PolicyNetwork, weights or Path(folder, POLICY_FILE))
        self.costs = loaded(CostModel, Path(folder, COSTS_FILE))

    def beam(self, menu: Menu, width: int) -> list[int]:
        """The rows that the likeliest ways through the menu end in, the likeliest first."""
        ways = [(0.0, Narrowing(menu))]
        ended = list[tuple[float, int]]()
        while True:
            ended += [(score, x.row) for score, x in ways if x.is_settled]
            if not (ways := [way for way in ways if not way[1].is_settled]):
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
        if menu.kind in KERNEL_KINDS:
            return ranked(self.costs, menu, self.beam(menu, _BEAM * count), count)
        (odds,) = self.network.log_probabilities(menu.kind, Narrowing(menu).observation()[None])
        return [int(odds.argmax()) if odds.max() - odds[menu.rule] > _SURE else menu.rule]


class Search(Proposer):
    """The agent "search": the rule's cuts, and the cost model over each kernel's likeliest rows.

    It scores as many rows as it can in about the time that the policy takes.
    """

    least_elements = SchedulingPolicy.least_elements

    def __init__(self, folder: str | os.PathLike[str] = SHIPPED) -> None:
        super().__init__()
        self.costs = loaded(CostModel, Path(folder, COSTS_FILE))

    def searched(self, menu: Menu, count: int) -> list[int]:
        if menu.kind not in KERNEL_KINDS:
            return [menu.rule]
        return ranked(self.costs, menu, range(min(_SCORED * count, menu.size)), count)


def checked_action(action: Any, mask: np.ndarray) -> int:
    allowed = mask.nonzero()[0].tolist()
    if np.ndim(action) or action not in allowed:
        raise ValueError(f"the agent chose {action!r}, and the mask allows {allowed}")
    return int(action)


def likeliest_action(model: Any) -> Callable[[np.ndarray, np.ndarray], Any]:
    """A `MaskablePPO` as a function of an observation and a mask."""
    return lambda shown, mask: model.predict(shown, action_masks=mask, deterministic=True)[0]


class Plugged(Chooser):
    """Asks a function of an observation and a mask, as `Compile-v0` gives them, for each action."""

    def __init__(self, act: Callable[[np.ndarray, np.ndarray], Any]) -> None:
        super().__init__()
        self._act = act

    def pick(self, menu: Menu) -> int:
        state = Narrowing(menu)
        while not state.is_settled:
            action = self._act(state.observation(), state.mask)
            state = state.after(checked_action(action, state.mask))
        return state.row
