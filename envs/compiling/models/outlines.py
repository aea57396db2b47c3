"""Each task's decisions with what the cost model makes of each action, worked out beforehand.

An action is scored by planning only the kernels around it. Neighbouring actions can gain the same
time twice, so it is scored again after each choice of the earlier neighbours that gain.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ....compiler import Rule, Search
from ....compiler.deciding.decisions import Decision, Neighbour
from ....compiler.deciding.estimates import Estimator
from ....compiler.deciding.excerpts import Excerpts, KernelExcerpts
from ....compiler.deciding.survey import Survey
from ....compiler.graph.graph import Graph
from ....compiler.pipeline import prepared
from ....compiler.scheduling.learned.networks import COSTS_FILE, SHIPPED
from ....compiler.scheduling.learned.storing import whole
from ....files import Format
from ...tasks.base import digest
from .library import ModelTask

MODEL_OUTLINES, MODEL_OUTLINES_FILE = Format("ptxgym-model-outlines", 1), "model-outlines.npz"
SHIPPED_MODEL_OUTLINES = Path(__file__).with_name(MODEL_OUTLINES_FILE)
_MOST_CONDITIONS = 3  # Each doubles the work.


class Effect(NamedTuple):
    """Of a decision's actions, in nanoseconds."""

    conditions: tuple[tuple[int, int], ...]  # earlier decisions, each with its best action
    added: tuple[tuple[int, ...], ...]  # by which conditions hold, as bits, and then by action

    def seconds(self, earlier: Sequence[int], option: int) -> float:
        holds = (earlier[number] == action for number, action in self.conditions)
        return self.added[sum(bit << n for n, bit in enumerate(holds))][option] / 1e9


class Outline(NamedTuple):
    """Of one pass."""

    key: str
    rule_seconds: float
    decisions: Sequence[Decision]
    effects: Sequence[Effect]

    def added(self, earlier: Sequence[int], action: int) -> float:
        """The seconds that an action adds, for the decision after the `earlier` ones."""
        number = len(earlier)
        return self.effects[number].seconds(earlier, self.decisions[number].actions.index(action))


def _effects(excerpts: Excerpts) -> Iterator[Effect]:
    survey, gaining = excerpts.survey, dict[int, int]()

    def added(number: int, earlier: Mapping[int, int]) -> tuple[int, ...]:
        return tuple(round(seconds * 1e9) for seconds in excerpts.changes(number, earlier))

    for number, decision in enumerate(survey.decisions):
        rows = [added(number, {})]
        gains = min(rows[0]) < 0
        near = (other for (other, _), _ in survey.touching(excerpts.run_of(number)).most_common())
        conditions = [(other, gaining[other]) for other in dict.fromkeys(near) if other in gaining]
        # A layout that loses alone may gain beside its neighbour's.
        conditions = conditions[: _MOST_CONDITIONS if gains else int(decision.kind == "layout")]
        for bits in range(1, 1 << len(conditions)):
            holds = (bits >> n & 1 for n in range(len(conditions)))
            rows.append(added(number, dict(itertools.compress(conditions, holds))))
        if least := min(map(min, rows)):
            gaining[number] = decision.actions[min(rows, key=min).index(least)]
        yield Effect(tuple(conditions), tuple(rows))


class ModelOutlines:
    """For the cost model in a folder. One that was not stored is worked out when it is needed."""

    def __init__(self, folder: Path = SHIPPED) -> None:
        self._scheduler = Search(folder)
        self.costs, self.known = self._scheduler.costs, dict[str, list[Outline]]()
        self.targets = {"cpu": self.costs.target}
        self._digest = digest((folder / COSTS_FILE).read_bytes())
        for path in (SHIPPED_MODEL_OUTLINES, folder / MODEL_OUTLINES_FILE):
            if path.exists():
                self.read(path)

    def outline_of(self, graph: Graph) -> Outline:
        survey = Survey(prepared(graph, Rule(), self.targets))
        excerpts = KernelExcerpts(survey, self._scheduler, Estimator(self.costs), self.targets)
        return Outline(
            survey.key, excerpts.rule_seconds, survey.decisions, list(_effects(excerpts))
        )

    def __getitem__(self, task: ModelTask) -> list[Outline]:
        if task.key not in self.known:
            self.known[task.key] = list(map(self.outline_of, task.graphs("cpu")))
        return self.known[task.key]

    def save(self, path: Path) -> None:
        MODEL_OUTLINES.write_arrays(path, {"costs": self._digest, "tasks": self.known}, {})

    def read(self, path: Path) -> None:
        """A file for another cost model adds nothing."""
        fields, _ = MODEL_OUTLINES.read_arrays(path)
        with whole(path):
            for key, passes in fields["tasks"].items() if fields["costs"] == self._digest else ():
                self.known[key] = list(itertools.starmap(_outline, passes))


def _outline(key: str, rule_seconds: float, decisions: Any, effects: Any) -> Outline:
    read = [
        Decision(kind, (*actions,), (*features,), (*places,), tuple(Neighbour(*x) for x in near))
        for kind, actions, features, places, near in decisions
    ]
    return Outline(key, rule_seconds, read, [Effect(*effect) for effect in effects])


@functools.lru_cache(maxsize=4)
def _outlines(folder: Path, _stamp: int) -> ModelOutlines:
    return ModelOutlines(folder)


def model_outlines_for(folder: Path) -> ModelOutlines:
    """They are read again only once the cost model has changed."""
    costs = folder.absolute() / COSTS_FILE
    return _outlines(folder.absolute(), costs.is_file() and costs.stat().st_mtime_ns)
