"""Solves a task's outputs one after another, and then solves them again for less."""

import math

from ..common.drafts import UNSOLVED, Author, Draft, draft_of
from ..common.search import Search
from .finisher import Finisher
from .tables import table_opening

THOROUGH, BRIEF = 1_200_000, 150_000  # the finisher's efforts


class OutputSolver:
    """Outputs that are solved stay in `partial`, where later ones can read their registers."""

    def __init__(self, search: Search) -> None:
        self.search, self.scorer, self.finisher = search, search.scorer, Finisher(search)
        self.partial = Draft.empty(self.scorer)
        self._polished: bytes | None = None
        self.scorer.redraw(search.rng)
        self.finisher.warm_up()

    @property
    def best(self) -> Draft | None:
        search = self.search
        if search.best is None:
            return None
        return draft_of(self.scorer, search.best.program, Author.named(search.authors))

    @property
    def bound(self) -> float:
        """The most that a program may cost to be of use."""
        search = self.search
        return search.cycles(search.closest) - 1e-3 if search.best and search.closest else math.inf

    def next_job(self) -> tuple[Draft, int]:
        """What to build on, and the output to work at."""
        base, rng = self.best, self.search.rng
        if base is None:
            base = self.partial
        else:
            count = len(base.results)
            for output in rng.permutation(count)[: rng.choice([1, int(rng.integers(count)) + 1])]:
                base = base.giving(output, UNSOLVED)
            base = base.trimmed()
        return base, int(rng.choice(base.unsolved))

    def finish(self, opening: Draft, output: int, effort: int) -> Draft | None:
        """Solves one output, and as many others as then come easily."""
        draft = self.finisher.finish(opening, output, effort, self.bound)
        for other in draft.unsolved if draft else ():
            assert draft is not None
            draft = self.finisher.finish(draft, other, BRIEF, self.bound) or draft
        if draft is not None:
            self.keep(draft)
        return draft

    def extended(self, base: Draft, opening: Draft) -> Draft:
        """A policy's or an enumeration's opening, now and then after the user's."""
        start, unsolved = self.search.opening, (UNSOLVED,) * len(base.results)
        if start is not None and self.search.best is None and self.search.rng.random() < 0.5:
            base = base.joined(start._replace(results=unsolved))
        return base.joined(opening)

    def adopt(self, output: int, draft: Draft) -> bool:
        """Puts a draft's result for one output in place of what there was, if it holds."""
        results = [row if at == output else UNSOLVED for at, row in enumerate(draft.results)]
        whole = (self.best or self.partial).joined(draft._replace(results=tuple(results))).trimmed()
        held = self.search.submit(whole)
        if held:
            self.keep(whole)
        return held

    def keep(self, draft: Draft) -> None:
        """Takes note of a draft that is right in the outputs that it has."""
        ours, theirs = ((len(x.unsolved), x.cost(self.scorer)) for x in (self.partial, draft))
        if draft.unsolved and theirs < ours:
            self.partial = draft

    def begin(self) -> None:
        """Finishes the user's program, then any table that an output has, and then nothing."""
        search, empty = self.search, Draft.empty(self.scorer)
        start = search.opening and search.opening._replace(results=empty.results)
        for output in empty.unsolved:
            table = table_opening(self.scorer, output)
            for opening, effort in ((start, THOROUGH), (table, BRIEF), (empty, THOROUGH)):
                is_open = not search.best and output in self.partial.unsolved
                if opening and search.goes_on() and is_open:
                    search.progress.episodes += 1
                    self.finish(self.partial.joined(opening), output, effort)

    def refresh(self) -> None:
        """Takes new probes, and starts afresh if a counterexample has refuted `partial`."""
        self.scorer.redraw(self.search.rng)
        if len(self.partial.lines) and not self.search.submit(self.partial):
            self.partial = Draft.empty(self.scorer)

    def polish(self) -> None:
        """Derives each value of a new best program again, from those before it."""
        while (best := self.best) and best.lines.tobytes() != self._polished:
            self._polished = best.lines.tobytes()
            for row in range(best.rows - 1, best.inputs - 1, -1):
                if not self.search.goes_on() or self._rederive(best, row):
                    break

    def _rederive(self, best: Draft, row: int) -> bool:
        pool, before, bound = self.finisher.pool, self.search.best, self.bound
        values = best.values(self.scorer)
        # Without the lines just before it, an ending cannot simply repeat them.
        for dropped in range(min(3, row - best.inputs + 1)):
            opening = best._replace(lines=best.lines[: row - best.inputs - dropped])
            pool.open(opening._replace(results=(UNSOLVED,) * len(best.results)), wide=True)
            for found in self.finisher.replacements(values[row])[:8]:
                draft = _rerouted(best, row, pool.draft(0, found))
                if draft.cost(self.scorer) <= bound:
                    self.search.submit(draft)
                if self.search.best is not before:
                    return True
        return False


def _rerouted(draft: Draft, row: int, other: Draft) -> Draft:
    """The draft, with the other's first result in place of a row."""
    both = draft.joined(other)
    both.lines[row - draft.inputs] = both.lines[both.results[0] - draft.inputs]
    return both._replace(results=draft.results).trimmed()
