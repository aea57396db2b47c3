"""Each task's choices, worked out beforehand, so that an episode need not plan its graph.

An outline is a tree. A fork has a menu's facts, and the next fork for each branch of that menu.
"""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...compiler import Target
from ...compiler.pipeline import fuse, schedule
from ...compiler.scheduling.learned.chooser import Chooser, Pick, menu_for
from ...compiler.scheduling.learned.menus import Menu
from ...compiler.scheduling.learned.questions import Question
from ...compiler.scheduling.learned.storing import as_json, from_json, whole
from ...compiler.scheduling.learned.works import WorkFacts, work_menu
from ...files import Format
from .tasks import SPLITS, graph_of

OUTLINES = Format("ptxgym-outlines", 1)
OUTLINES_FILE = "outlines.npz"
_SHIPPED = Path(__file__).with_name(OUTLINES_FILE)


class Fork(NamedTuple):
    facts: Any
    after: tuple[tuple[int, "Fork | None"], ...]

    def next(self, menu: Menu, row: int) -> "Fork | None":
        return dict(self.after).get(int(menu.branches[row]), self.after[0][1])


class _Walker(Chooser):
    """Takes the given rows in turn, and then the rule's."""

    def __init__(self, rows: list[int]) -> None:
        super().__init__()
        self._rows = rows

    def pick(self, menu: Menu) -> int:
        number = len(self.picks)
        return self._rows[number] if number < len(self._rows) else menu.rule


def outline_of(task: str, target: Target) -> Fork | None:
    """It plans the graph once for each way through. The rule's branch comes first."""
    graph, targets = graph_of(task, target), {"cpu": target}

    def walked(rows: list[int]) -> list[Pick]:
        walker = _Walker(rows)
        schedule(fuse(graph, walker, targets), walker, targets)
        return walker.picks

    def fork(picks: list[Pick], at: int) -> Fork | None:
        if at == len(picks):
            return None
        menu, earlier = picks[at].menu, [x.row for x in picks[:at]]
        after = {int(menu.branches[menu.rule]): fork(picks, at + 1)}
        for branch, row in zip(*np.unique(menu.branches, return_index=True), strict=True):
            if branch not in after:
                after[int(branch)] = fork(walked([*earlier, int(row)]), at + 1)
        return Fork(menu.facts, (*after.items(),))

    return fork(walked([]), 0)


class Outlines:
    """For one target. Those that were not stored are worked out when they are first needed."""

    def __init__(self, target: Target) -> None:
        self.target, self._known = target, dict[str, Fork | None]()
        # A matmul's menu takes longer to make, and there are fewer of them.
        self._menus = [functools.lru_cache(x)(menu_for) for x in (4096, 256)]

    def __getitem__(self, task: str) -> Fork | None:
        if task not in self._known:
            self._known[task] = outline_of(task, self.target)
        return self._known[task]

    def __contains__(self, task: str) -> bool:
        return task in self._known

    def add_kernel(self, facts: Any) -> str:
        """Makes a task of one menu, and returns its name."""
        name = f"kernel {len(self._known)}"
        self._known[name] = Fork(facts, ((0, None),))
        return name

    def menu(self, fork: Fork) -> Menu:
        return self._menus[isinstance(fork.facts, WorkFacts)](fork.facts, self.target)

    def by_rule(self, task: str, picks: Iterable[Pick]) -> Iterator[Pick]:
        """The rule's kernels. It uses the menus of `picks` where it can, which saves making any."""
        fork, menus = self[task], {x.menu.facts: x.menu for x in picks}
        while fork:
            if not (menu := menus.get(fork.facts)) and isinstance(fork.facts, WorkFacts):
                menu = work_menu(fork.facts, self.target, [fork.facts.rule])
            if not isinstance(fork.facts, Question):
                yield Pick(menu := menu or self.menu(fork), menu.rule)
            fork = fork.after[0][1]

    def save(self, path: Path, tasks: Iterable[str]) -> None:
        facts, forks = dict[Any, int](), dict[Any, int]()

        def number(fork: Fork | None) -> int:
            if fork is None:
                return -1
            own = facts.setdefault(fork.facts, len(facts)), *((x, number(y)) for x, y in fork.after)
            return forks.setdefault(own, len(forks))

        fields = {"target": self.target, "tasks": {x: number(self[x]) for x in tasks}}
        OUTLINES.write_arrays(
            path, fields | {"forks": [*forks], "facts": [*map(as_json, facts)]}, {}
        )

    @classmethod
    def load(cls, path: Path) -> "Outlines":
        fields, _ = OUTLINES.read_arrays(path)
        with whole(path):
            found, facts = cls(Target(*fields["target"])), [*map(from_json, fields["facts"])]
            forks: dict[int, Fork | None] = {-1: None}
            for n, (own, *after) in enumerate(fields["forks"]):
                forks[n] = Fork(facts[own], tuple((x, forks[y]) for x, y in after))
            found._known = {task: forks[n] for task, n in fields["tasks"].items()}
        return found


@functools.cache
def outlines_for(target: Target, folder: Path | None = None) -> Outlines:
    """A folder's, or else the package's, if they are for this target."""
    paths = (x / OUTLINES_FILE for x in (folder, _SHIPPED.parent) if x)
    stored = (Outlines.load(x) for x in paths if x.exists())
    return next((x for x in stored if x.target == target), None) or Outlines(target)


def renew_shipped() -> None:
    Outlines(Outlines.load(_SHIPPED).target).save(_SHIPPED, (x for y in SPLITS.values() for x in y))
