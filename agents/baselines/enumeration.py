"""A baseline: the finisher alone, on every opening in turn, the short and simple ones first."""

import itertools
from collections.abc import Iterator

from ..common.drafts import Draft
from ..common.search import Agent, Search
from ..finisher.outputs import BRIEF, OutputSolver

_AHEAD = 48


class EnumerationAgent(Agent):
    def __init__(self, search: Search) -> None:
        self.search, self._solver = search, OutputSolver(search)

    def _openings(self, length: int) -> Iterator[Draft]:
        pool = self._solver.finisher.pool
        if length == 0:
            yield Draft.empty(self.search.scorer)
        for shorter in self._openings(length - 1) if length else ():
            pool.open(shorter, wide=False)
            for words in pool.rows.lines[pool.by_simplicity()].tolist():
                yield Draft.of(shorter.inputs, [*shorter.lines.tolist(), words], shorter.results)

    def _in_order(self) -> Iterator[Draft]:
        for length in itertools.cycle(range(1, self.search.scorer.rules.max_length + 1)):
            yield from self._openings(length)
            yield Draft.empty(self.search.scorer)

    def run(self) -> None:
        """Short endings run ahead through the openings, and long ones follow."""
        search, solver = self.search, self._solver
        ahead, behind = self._in_order(), self._in_order()
        solver.begin()
        while search.goes_on():
            solver.polish()
            solver.refresh()
            base, output = solver.next_job()
            for openings, effort in [(ahead, 0)] * _AHEAD + [(behind, BRIEF)] * 2:
                if not search.goes_on():
                    break
                opening = next(openings)
                if solver.finish(solver.extended(base, opening), output, effort) is None and effort:
                    nearest, closeness = solver.finisher.nearest(output)
                    search.near(nearest.candidate(search.scorer), closeness / len(base.results))
                search.progress.episodes += 1
                search.progress.steps += len(opening.lines)
            search.report(search.progress.best_closeness)
