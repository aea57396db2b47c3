"""A baseline: the finisher alone, on every opening in turn, the short and simple ones first."""

import itertools
from collections.abc import Iterator

from .drafts import Draft
from .search import Agent, Search
from .workbench import BRIEF, Workbench

_AHEAD = 48


class EnumerationAgent(Agent):
    def __init__(self, search: Search) -> None:
        self.search, self._bench = search, Workbench(search)

    def _openings(self, length: int) -> Iterator[Draft]:
        pool = self._bench.finisher.pool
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
        search, bench = self.search, self._bench
        ahead, behind = self._in_order(), self._in_order()
        bench.begin()
        while search.goes_on():
            bench.polish()
            bench.refresh()
            base, output = bench.next_job()
            for openings, effort in [(ahead, 0)] * _AHEAD + [(behind, BRIEF)] * 2:
                if not search.goes_on():
                    break
                opening = next(openings)
                if bench.finish(bench.extended(base, opening), output, effort) is None and effort:
                    nearest, closeness = bench.finisher.nearest(output)
                    search.near(nearest.candidate(search.scorer), closeness / len(base.results))
                search.progress.episodes += 1
                search.progress.steps += len(opening.lines)
            search.report(search.progress.best_closeness)
