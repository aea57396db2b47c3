"""A search within a search: it shares the budget, and hands what it finds to the improver."""

from collections.abc import Callable, Sequence
from typing import Any

from ...envs.checking.verdict import Verdict
from ...envs.elementwise.checker import CheckedProgram
from ...envs.elementwise.scorer import Candidate, Scorer
from ...grammar import Program
from ..common.search import Search


class Part(Search):
    """`accept` gets each program that passes the screen, and says whether it is still believed."""

    def __init__(
        self, whole: Search, scorer: Scorer, accept: Callable[[Program, Sequence[str]], bool]
    ) -> None:
        vars(self).update(vars(whole))
        self._whole, self.scorer, self.task, self._accept = whole, scorer, scorer.task, accept
        self.best = self.closest = None
        self._tried, self._patience = set(), 0
        self.until = 1.0  # the share of the whole budget at which it ends

    def is_open(self) -> bool:
        return self._whole.is_open() and self._whole.spent < self.until

    def goes_on(self) -> bool:
        return self.is_open() and self._whole.goes_on()

    def spend(self, count: int) -> int:
        return self._whole.spend(count)

    def report(self, mean_return: float, **scalars: float) -> None:
        self._whole.report(mean_return, **scalars)

    def note(self, *found: Any, **more: Any) -> None:
        if self.task is self._whole.task:
            self._whole.note(*found, **more)

    def consider(self, candidate: Candidate, authors: Sequence[str] = ()) -> None:
        program = self.scorer.program(candidate)
        authors = tuple(authors) or (self.settings.agent,) * len(program)
        if self._accept(program, authors):
            self.authors = authors
            self.best = CheckedProgram(program, Verdict("right"), self.cycles(candidate))
            self.closest = candidate
        else:
            self.scorer.reject(candidate, None)
