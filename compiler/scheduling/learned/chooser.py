"""An agent that is shown each choice as a menu. Training and compiling both go through it."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ...fusion.choices import Cut, Follower, Handover, Rows
from ...fusion.work import Work
from ...graph.graph import Graph
from ...graph.nodes import Scatter
from ...graph.problems import AttentionProblem, Contraction
from ...graph.types import F64
from ...target import Target
from ..loops import Schedule
from ..rule import Rule
from ..schedules import ScheduledRegion, Schedules
from ..sweeps import Sweep
from ..tiling.epilogue_costs import EpilogueCosts
from ..tiling.tilings import Tiling
from ..tma_sweeps import TmaOptions, TmaSweep
from ..windows import Windows
from . import questions
from .estimated import (
    Estimates,
    about_band_schedules,
    about_tma_sweeps,
    estimates_menu,
    tma_sweep_of,
)
from .matmuls import (
    AttentionFacts,
    TilingFacts,
    attention_menu,
    matmul_menu,
    sweep_of,
    tiling_facts,
    tiling_of,
)
from .menus import Menu
from .questions import Question, question_menu
from .works import WorkFacts, facts_of, work_menu

Facts = WorkFacts | TilingFacts | AttentionFacts | Estimates | Question


def menu_for(facts: Facts, target: Target) -> Menu:
    if isinstance(facts, Question):
        return question_menu(facts)
    if isinstance(facts, Estimates):
        return estimates_menu(facts)
    if isinstance(facts, WorkFacts):
        return work_menu(facts, target)
    make = matmul_menu if isinstance(facts, TilingFacts) else attention_menu
    return make(facts, target)  # pyright: ignore[reportArgumentType]


remembered_menu = functools.lru_cache(maxsize=32)(menu_for)


class Pick(NamedTuple):
    menu: Menu
    row: int

    @property
    def choice(self) -> tuple[int, ...]:
        return tuple(self.menu.choices[:, self.row].tolist())

    @property
    def branch(self) -> int:
        """Rows of one branch leave the same work to later kernels."""
        return int(self.menu.branches[self.row])


class Fusion(NamedTuple):
    """All that is decided about a whole graph, by the ids of its arrays."""

    stored: frozenset[int]
    turned: frozenset[int]
    epilogue_ends: Mapping[int, int]  # for some matmuls, the first follower that stays out


class Chooser(Rule):
    """Override `pick`. Scatters and work in float64 are left to the rule."""

    least_elements = 0  # Smaller kernels are left to the rule too, and more on the CPU device.
    told: Fusion | None = None  # what another has decided

    def __init__(self) -> None:
        self._answers: dict[Question, int] = {}
        self._picks: dict[int, tuple[Any, Pick]] = {}
        self.picks: list[Pick] = []  # of the latest plan, in order
        self.fusion: Fusion | None = None

    def decide(self, graph: Graph) -> Fusion | None:
        """With None, each cut and layout comes to `pick` as a menu."""
        return self.told

    def study(self, graph: Graph) -> None:
        self.fusion = self.decide(graph)

    def pick(self, menu: Menu) -> int:
        """A row of the menu."""
        return menu.rule

    def behind(self, schedules: Schedules) -> list[Pick | None]:
        """The pick that each kernel of the latest plan came from."""
        subjects = (step.subject for step in schedules.steps if isinstance(step, ScheduledRegion))
        return [self._picks.get(id(subject), (None, None))[1] for subject in subjects]

    def begin(self) -> None:
        self._answers, self._picks, self.picks = {}, {}, []

    def _is_small(self, elements: int, target: Target) -> bool:
        return elements < self.least_elements * (1 if target.is_gpu else 16)

    def _picked(self, menu: Menu) -> Pick:
        self.picks.append(Pick(menu, int(self.pick(menu))))
        return self.picks[-1]

    def _answer(self, question: Question | None) -> int:
        """The option's number. A question that comes again gets the same answer."""
        if question is not None and question not in self._answers:
            self._answers[question] = self._picked(question_menu(question)).row
        return 0 if question is None else self._answers[question]

    def _choice(self, subject: Any, facts: Facts, target: Target) -> tuple[int, ...]:
        self._picks[id(subject)] = subject, (pick := self._picked(remembered_menu(facts, target)))
        return pick.choice

    def stores(self, cut: Cut) -> bool:
        if self.fusion:
            return cut.array in self.fusion.stored
        by_rule = super().stores(cut)
        return by_rule != bool(self._answer(questions.about_cut(cut, by_rule)))

    def turns(self, handover: Handover) -> bool:
        if self.fusion:
            return handover.array in self.fusion.turned
        return bool(self._answer(questions.about_layout(handover)))

    def absorbs(self, follower: Follower) -> bool:
        return not self.fusion or follower.array != self.fusion.epilogue_ends.get(follower.matmul)

    def finishes(self, rows: Rows) -> bool:
        return not self._answer(questions.about_finishing(rows))

    def parts(self, work: Work, target: Target, is_spread: bool) -> int:
        by_rule = super().parts(work, target, is_spread)
        question = questions.about_parts(work, target, is_spread, by_rule)
        return int(question.options[self._answer(question)][0]) if question else by_rule

    def block(self, windows: Windows, target: Target) -> tuple[int, ...]:
        blocks = questions.blocks_to_try(windows, super().block(windows, target))
        return blocks[self._answer(questions.about_block(windows, blocks, target))]

    def schedule(self, work: Work, target: Target) -> Schedule:
        scatters = any(isinstance(store.node, Scatter) for store in work.stores)
        scatters |= any(access.buffer.base for access in work.reads)
        is_double = any(access.buffer.type is F64 for access in work.accesses)
        if scatters or is_double or self._is_small(work.row.size * work.column.size, target):
            return super().schedule(work, target)
        return Schedule.of(self._choice(work, facts_of(work, target), target))

    def band_schedule(self, work: Work, target: Target) -> Schedule:
        if any(isinstance(store.node, Scatter) for store in work.stores):
            return super().band_schedule(work, target)
        return Schedule.of(self._choice(work, about_band_schedules(work, target), target))

    def tiling(self, outcomes: EpilogueCosts) -> Tiling:
        problem, target = outcomes.tilings.facts.problem, outcomes.tilings.target
        if self._is_left_to_rule(problem, target):
            return super().tiling(outcomes)
        facts = tiling_facts(outcomes)
        return tiling_of(facts, self._choice(outcomes, facts, target))

    def sweep(self, form: AttentionProblem, target: Target) -> Sweep:
        if self._is_left_to_rule(form, target) or form.granule or form.sums_others:
            return super().sweep(form, target)
        return sweep_of(self._choice(form, AttentionFacts.of(form), target))

    def tma_sweep(self, options: TmaOptions, target: Target) -> TmaSweep | None:
        if self._is_left_to_rule(options.problem, target):
            return super().tma_sweep(options, target)
        return tma_sweep_of(self._choice(options.problem, about_tma_sweeps(options), target))

    def _is_left_to_rule(self, problem: Contraction | AttentionProblem, target: Target) -> bool:
        """For exact float32, the rule gives the CPU device the kernels that it runs fastest."""
        if problem.precision == "f64" or problem.precision == "split" and not target.is_gpu:
            return True
        return self._is_small(problem.multiplications // 64, target)


class Scripted(Chooser):
    """Repeats picks. For a menu that none of them is from, it takes the rule's row."""

    def __init__(self, picks: Iterable[Pick]) -> None:
        super().__init__()
        self._picks_to_repeat = [(pick.menu.facts, pick.row) for pick in picks]

    def begin(self) -> None:
        super().begin()
        self._rows = defaultdict[Any, list[int]](list)
        for facts, row in reversed(self._picks_to_repeat):
            self._rows[facts].append(row)

    def pick(self, menu: Menu) -> int:
        rows = self._rows[menu.facts]
        return rows.pop() if rows else menu.rule
