"""What the policy is compared with: chance, evolution, the nearest task, and the cost model."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...compiler.scheduling.learned.chooser import Chooser, Pick
from ...compiler.scheduling.learned.menus import KERNEL_KINDS, Menu, Narrowing
from ...compiler.scheduling.learned.networks import CostModel
from ...compiler.scheduling.learned.policy import Proposer, SchedulingPolicy, ranked
from ...envs.compiling.outlines import Fork, Outlines
from ...envs.compiling.tasks import SPLITS
from ...envs.compiling.timings import Timings


class Uniform(Chooser):
    """Takes any action that the mask allows."""

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__()
        self.rng = rng

    def pick(self, menu: Menu) -> int:
        state = Narrowing(menu)
        while not state.is_settled:
            state = state.after(self.rng.choice(state.mask.nonzero()[0]))
        return state.row


class Mutant(Uniform):
    """Moves one or two fields of each of a parent's schedules, and seldom changes a cut."""

    def __init__(self, rng: np.random.Generator, parent: Iterable[Pick]) -> None:
        super().__init__(rng)
        self._parent = {x.menu.facts: x.row for x in parent}

    def pick(self, menu: Menu) -> int:
        row = self._parent.get(menu.facts, menu.rule)
        if menu.kind not in KERNEL_KINDS:
            return super().pick(menu) if self.rng.random() < 0.25 else row
        distances = np.sqrt(np.abs(menu.codes - menu.codes[:, row, None]), dtype=float).sum(0)
        distances[row] = 99
        return int((distances - 0.4 * self.rng.gumbel(size=menu.size)).argmin())


class Likeliest(SchedulingPolicy):
    """The policy's likeliest action at each step, with no beam and no cost model."""

    def searched(self, menu: Menu, count: int) -> list[int]:
        return self.beam(menu, 1)


class Nearest(Proposer):
    """Takes the quickest timed schedules of the training kernels whose facts are nearest."""

    def __init__(self, timings: Timings) -> None:
        super().__init__()
        tasks, best = set(SPLITS["train"]), dict[Any, Any]()
        for row in sorted(timings.rows, key=lambda x: -x.seconds):
            best |= {row.facts: row.choice} if row.task in tasks else {}
        found = defaultdict[tuple[type, int], list[Any]](list)
        for facts, choice in best.items():
            found[type(facts), len(facts.context)].append((facts.context, choice))
        self._known = {
            kind: (np.log2(1 + np.array([x for x, _ in own], float)), [x for _, x in own])
            for kind, own in found.items()
        }

    def searched(self, menu: Menu, count: int) -> list[int]:
        if (kind := (type(menu.facts), len(menu.context))) not in self._known:
            return [menu.rule]
        contexts, choices = self._known[kind]
        distances = np.square((contexts - menu.context) / contexts.std(0).clip(0.25)).sum(1)
        rows = {tuple(x): n for n, x in enumerate(menu.choices.T.tolist())}
        found = (rows[choices[n]] for n in distances.argsort()[:2000] if choices[n] in rows)
        return [*dict.fromkeys([*found, menu.rule])][:count]


class Exhaustive(Proposer):
    """Scores every row of every menu, on every way through one task."""

    def __init__(self, costs: CostModel, outlines: Outlines, task: str) -> None:
        super().__init__()
        self._costs, self._outlines, self._least = costs, outlines, dict[int, float]()
        self._later: dict[Any, np.ndarray] = {}
        self._solve(outlines[task])

    def _solve(self, fork: Fork | None) -> float:
        if fork and id(fork) not in self._least:
            menu, rest = self._outlines.menu(fork), {x: self._solve(y) for x, y in fork.after}
            later = np.array([rest[x] for x in menu.branches.tolist()])
            self._later.setdefault(menu.facts, later - later.min())
            row = self.pick(menu)
            self._least[id(fork)] = self._costs.seconds(menu, [row]).mean() + later[row]
        return self._least[id(fork)] if fork else 0

    def searched(self, menu: Menu, count: int) -> list[int]:
        later = self._later.get(menu.facts, menu.later_seconds)
        if menu.kind not in KERNEL_KINDS:
            return [int(later.argmin())]
        return ranked(self._costs, menu._replace(later_seconds=later), range(menu.size), count)
