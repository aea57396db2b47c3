"""Tries to make the climb's draft cheaper: by shortcuts, and by searching its windows."""

import collections
import hashlib
import itertools
from collections.abc import Sequence

import numpy as np

from ...envs.elementwise.scorer import Scorer
from ...envs.tasks.types import FloatType, WordType
from ...grammar import Kind, Program
from ..common.drafts import Author, Constant, Draft, draft_of
from ..finisher.finisher import Finisher
from ..finisher.outputs import BRIEF, THOROUGH
from ..finisher.pool import Pool
from ..fitter.fitter import Fitter, suits
from . import shortcuts, tables
from .climb import Climb
from .graphs import cleaned, independent, is_test, nearby, opcode_of, with_line
from .parts import Part
from .samples import Values
from .windows import Window, WindowScorer, constants_within, cuts, kinds_of, type_of

_FEW = 1024  # samples, where more would only take longer
_GENERATIONS, _MORE_GENERATIONS = 20, 12  # of the fitter on a window, and after each gain
_WORTH_FITTING = 2.5  # cycles that a window must cost the program
_AT_ONCE = 4  # rows whose shortcuts are tried between two windows
_LARGE = 12  # lines. A window of more is no likelier to shrink to a few.
_MOST_WINDOWS = 6  # of one root, that are weighed for fitting


def _mark(values: Values, row: int) -> bytes:
    """Knows a value again in another draft."""
    return hashlib.sha1(np.sort(values[row]).tobytes()).digest()


def _worth(draft: Draft, window: Window) -> float:
    size = len(window.inside(draft))
    work = min(size, _LARGE) + size / 1000 + (window.root in draft.results)
    return work / len(window.leaves) ** 2


class Rewriter:
    def __init__(self, climb: Climb, enumerated: Scorer) -> None:
        """`enumerated` has the instructions that windows are searched with."""
        self.climb, self.scorer, self.search = climb, climb.scorer, climb.search
        self._window_scorer = WindowScorer(enumerated)
        self._pool = Pool(Part(self.search, self._window_scorer, lambda *_: False))
        self._tries = collections.Counter[tuple[bytes, ...]]()
        self._rows_left = self._turn = 0
        self._simplified, self._necks = b"", (b"", list[Window]())

    def simplify(self) -> None:
        """Drops the rows that are not needed, and tries the shortcuts of the next few."""
        climb = self.climb
        while self._simplified != climb.draft.key and self.search.goes_on():
            self._simplified, self._rows_left = climb.draft.key, len(climb.draft.lines)
            self._skip_rows()
        for _ in range(min(self._rows_left, _AT_ONCE)):
            self._rows_left, self._turn = self._rows_left - 1, self._turn + 1
            for proposals in (self._rewired, self._multiplied):
                draft = climb.draft
                if len(draft.lines) and self.search.goes_on():
                    proposals(draft.rows - 1 - self._turn % len(draft.lines))

    def _skip_rows(self) -> None:
        """Fewer instructions need no look at the machine code, so one pass drops them all."""
        climb, scorer = self.climb, self.scorer
        draft = start = climb.draft
        values = climb.samples.values(draft, _FEW)
        for row in range(draft.rows - 1, draft.inputs - 1, -1):
            if is_test(scorer, draft, row) or opcode_of(draft, row) == scorer.opcode("MOV"):
                continue
            if not self.search.goes_on() or climb.banned & {_mark(values, row), b"?"}:
                continue
            for words in shortcuts.copies(scorer, values, row):
                shorter = with_line(draft, row, words)
                if self.search.spend(1) and climb.samples.hold(shorter):
                    draft = shorter
                    break
            else:  # An operand that does not matter would keep what made it alive.
                for words in shortcuts.plainer(scorer, draft, row):
                    if climb.samples.hold(plainer := with_line(draft, row, words)):
                        draft = plainer
                        break
        if draft is not start:
            climb.take(cleaned(scorer, draft))

    def _rewired(self, row: int) -> None:
        draft, scorer, now = self.climb.draft, self.scorer, self.climb.cost(self.climb.draft)
        changed = (with_line(draft, row, x) for x in shortcuts.rewirings(scorer, draft, row))
        held = (cleaned(scorer, x) for x in changed if self.climb.samples.hold(x))
        for other in itertools.chain(shortcuts.reciprocals(scorer, draft, row), held):
            if self.climb.cost(other) < now and self.climb.step(other, other.key):
                return

    def _multiplied(self, row: int) -> None:
        draft, scorer, rng = self.climb.draft, self.scorer, self.search.rng
        if not is_test(scorer, draft, row):
            values = self.climb.samples.values(draft, _FEW)
            proposals = shortcuts.products(
                scorer, values, row, values.samples_that_matter(row, rng)
            )
            drafts = [cleaned(scorer, with_line(draft, row, words)) for words in proposals]
            drafts += tables.lookups(scorer, values, row)
            any(self.climb.step(x, x.key) for x in sorted(drafts, key=self.climb.cost)[:3])

    def _aimed(self, values: Values, window: Window, with_room: bool) -> Part | None:
        """A search of the window, whose finds go into the draft."""
        climb, draft, scorer, rng = self.climb, values.draft, self.scorer, self.search.rng
        kinds, few = kinds_of(scorer, draft), climb.samples.values(draft, 256)
        is_pair = kinds[window.root] in (Kind.F16X2, Kind.BF16X2)
        is_single = is_pair and few.bits_that_matter(window.root) < 1 << 16
        types: list[WordType] = [
            type_of(Kind.WORD, np.array([x], np.uint32))
            if isinstance(x, Constant)
            else type_of(kinds[x], values[x], is_single)
            for x in (*window.leaves, window.root)
        ]
        used, room = values.samples_that_matter(window.root, rng), None
        if with_room and isinstance(types[-1], FloatType):
            room = values.room(window.root, types[-1])
            for row, type_ in zip((*window.leaves, window.root), types, strict=True):
                used &= np.isfinite(type_.values(values[row])).reshape(len(used), -1).all(1)
        if not used.any():
            return None
        model = climb.model.within(climb.model.load(window.rest(scorer, draft)))
        self._window_scorer.aim(values, window, types, model, np.flatnonzero(used), rng, room)
        mark, sideways = _mark(values, window.root), rng.random() < 0.3

        def accept(program: Program, authors: Sequence[str]) -> bool:
            part = draft_of(self._window_scorer, program, Author.named(authors))
            return climb.step(window.replaced(scorer, draft, part), mark, sideways)

        return Part(self.search, self._window_scorer, accept)

    def enumerate_once(self) -> None:
        """Gives one window to the finisher, for longer each time that it comes up."""
        climb, rng, draft = self.climb, self.search.rng, self.climb.draft
        values = climb.samples.values(draft, 2 * _FEW)
        neck = self._untried_neck(values) if rng.random() < 0.5 else None
        window, by_chance = neck or self._any_window(draft), neck is None
        if not self.search.spend(1) or window is None:
            return
        root, extras = window.root, self._extras(draft, window) if by_chance else []
        window = window._replace(leaves=(*window.leaves, *extras))
        key = (_mark(values, root), bytes(len(extras)), *(_mark(values, x) for x in window.rows))
        self._tries[key] += 1
        tries, size = self._tries[key], len(window.inside(draft))
        effort = THOROUGH if tries % 8 == 3 and size > 4 else BRIEF
        if size < 3 or tries == 1 and by_chance:
            effort = 0
        if (size > 1 or extras) and (part := self._aimed(values, window, with_room=False)):
            self._pool.search, opening = part, Draft.empty(part.scorer)
            if tries > 3 and size > 3 and rng.random() < 0.5:
                self._pool.open(opening, wide=False)
                first = self._pool.by_simplicity()[: 1 + tries]
                lines = self._pool.rows.lines[rng.permutation(first)[:1]]
                opening = Draft.of(opening.inputs, lines, opening.results)
            Finisher(part, self._pool).finish(opening, 0, effort, climb.cost(draft) + 0.25)
        self.search.progress.episodes += 1

    def _any_window(self, draft: Draft) -> Window | None:
        rng, scorer = self.search.rng, self.scorer
        roots = [x for x in range(draft.inputs, draft.rows) if not is_test(scorer, draft, x)]
        windows = list(cuts(scorer, draft, int(rng.choice(roots)), rng)) if roots else []
        size = len(windows) if rng.random() < 0.15 else int(rng.geometric(0.3))
        return windows[:size][-1] if windows else None

    def _untried_neck(self, values: Values) -> Window | None:
        """Much work between few values is the likeliest to have a shorter form."""
        draft, scorer = values.draft, self.scorer
        if self._necks[0] != draft.key:
            roots = (x for x in range(draft.inputs, draft.rows) if not is_test(scorer, draft, x))
            windows = [x for root in roots for x in cuts(scorer, draft, root) if len(x.leaves) < 3]
            worth = {x: _worth(draft, x) for x in windows[-400:]}
            necks = sorted((x for x in worth if worth[x] > 1.5), key=worth.__getitem__)
            self._necks = draft.key, necks
        while self._necks[1]:
            window = self._necks[1].pop()
            key = (b"neck", *(_mark(values, x) for x in (window.root, *window.leaves)))
            self._tries[key] += 1
            if self._tries[key] == 1:
                return window
        return None

    def _extras(self, draft: Draft, window: Window) -> list[int]:
        """Values from beside the window, and its own constants, which a replacement may read."""
        rng, inside = self.search.rng, {*window.inside(draft), *window.leaves}
        others = [x for x in independent(draft, window.root) if not is_test(self.scorer, draft, x)]
        beside = [x for x in others if x not in inside and inside.intersection(nearby(draft, x, 3))]
        behind = (x for leaf in window.leaves for x in nearby(draft, leaf, 2))
        beside += [x for x in behind if x in others and x not in inside]
        extras = [*dict.fromkeys(beside), *constants_within(self.scorer, draft, window)]
        count = min(int(rng.integers(3)), 5 - len(window.leaves))
        return [extras[at] for at in rng.permutation(len(extras))[:count]]

    def fit_once(self) -> None:
        """Gives the most promising window of floats to the fitter, if there is one."""
        climb, scorer = self.climb, self.scorer
        draft, kinds = climb.draft, kinds_of(scorer, climb.draft)
        values, options = climb.samples.values(draft), {}
        floats = (x for x in range(draft.inputs, draft.rows) if Kind.F32 <= kinds[x] <= Kind.BF16X2)
        for root in floats:
            readable, windows = (kinds[root], Kind.WORD), cuts(scorer, draft, root)
            fitting = [x for x in windows if any(kinds[leaf] in readable for leaf in x.leaves)]
            for window in sorted(fitting, key=lambda x: (len(x.leaves), x.leaves))[:_MOST_WINDOWS]:
                saving = climb.cost(draft) - climb.model.cycles(window.rest(scorer, draft))
                size = bytes([len(window.inside(draft)) % 256])
                key = (b"fit", size, *(_mark(values, x) for x in window.leaves))
                foreign = sum(kinds[x] != kinds[root] for x in window.leaves)
                # A formula in halves is less exact, and for a single one no faster.
                foreign += (kinds[root] != Kind.F32) / 4
                if saving > _WORTH_FITTING:
                    difficulty = len(window.leaves) + 2 * foreign + self._tries[key]
                    options[window, key] = saving / difficulty**2
        if not options:
            return
        window, key = max(options, key=options.__getitem__)
        self._tries[key] += 1
        if (part := self._aimed(values, window, with_room=True)) and suits(part.scorer, 0):
            self._fit(part, draft, window)
        self.search.progress.episodes += 1

    def _fit(self, part: Part, draft: Draft, window: Window) -> None:
        fitter, own = Fitter(part, 0, part.submit), window.part(draft)
        fitter.bound, left, found = self.climb.cost(draft) - 1e-3, _GENERATIONS, None
        if len(own.lines) <= part.scorer.rules.max_length:
            fitter.start_from(own, own.results[0], right=False)
        while left and part.goes_on():
            fitter.breed()
            left, found = left - 1 if part.best is found else _MORE_GENERATIONS, part.best
            self.search.report(self.search.progress.best_closeness)
        if found:
            formula = draft_of(part.scorer, found.program, Author.named(part.authors))
            self._repeat(formula, opcode_of(draft, window.root))

    def _repeat(self, part: Draft, opcode: int) -> None:
        """A formula often serves again, as for the other half of a pair."""
        draft = self.climb.draft
        for root in (x for x in range(draft.inputs, draft.rows) if opcode_of(draft, x) == opcode):
            for window in (
                x for x in cuts(self.scorer, draft, root) if len(x.leaves) == part.inputs
            ):
                for leaves in itertools.permutations(window.leaves):
                    other = Window(root, leaves).replaced(self.scorer, draft, part)
                    if self.climb.cost(other) < self.climb.cost(draft) and self.climb.step(other):
                        return self._repeat(part, opcode)
        return None
