"""Looks among a search's programs for one that is right for every input, and so needs no guard."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from ...envs import Evidence, Task, TaskError, Verifier
from ...envs.checking.comparison import acceptable
from ...envs.tasks.inputs import edge_inputs, outside_inputs, random_inputs
from ...envs.tasks.ranges import whole_types, without_ranges
from ...envs.tasks.types import F32, BF16x2, F16x2, FloatType
from ...grammar import Immediate, Kind, Program
from ...grammar.program import Source
from ...runtime import LaunchError
from ..common.search import Kept, Search

_SAMPLES = 8192
_MARGIN = 0.9  # of the tolerance, which leaves room for a GPU's approximations
_ROUNDINGS = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
_FLOATS: dict[Kind, FloatType] = {Kind.F32: F32(), Kind.F16X2: F16x2(), Kind.BF16X2: BF16x2()}


def can_run_everywhere(task: Task) -> bool:
    """Whether the reference is sure to return. One in Python may loop over an integer input."""
    if task.origin:
        return not task.origin.unbounded
    pairs = zip(task.inputs, whole_types(task), strict=True)
    return all(isinstance(own, FloatType) or own == whole for own, whole in pairs)


def _rounded_source(source: Source, kind: Kind, within: float, to_zero: bool) -> Source:
    if not (isinstance(source, Immediate) and kind in _FLOATS):
        return source
    type_ = _FLOATS[kind]
    values = type_.values(np.array([source.bits], np.uint32))
    for index, value in np.ndenumerate(values):
        short = (float(f"{value:.{digits}g}") for digits in (1, 2))
        near = (x for x in short if math.isclose(x, value, rel_tol=within))
        values[index] = 0 if to_zero and abs(value) < within else next(near, value)
    return Immediate(int(type_.words(values)[0]))


def _roundings(program: Program) -> Iterator[Program]:
    """A fitted 0.50003 is as good as 0.5 in range, but its error grows with the input."""
    for within in _ROUNDINGS:
        for to_zero in (False, True):
            statements = []
            for statement in program.statements:
                pairs = zip(statement.sources, statement.instruction.sources, strict=True)
                sources = tuple(_rounded_source(*pair, within, to_zero) for pair in pairs)
                statements.append(replace(statement, sources=sources))
            yield replace(program, statements=tuple(statements))


class _Samples:
    """A quick test, which spares most programs the verifier."""

    def __init__(self, task: Task, *more: np.ndarray) -> None:
        rng = np.random.default_rng(0)
        edges = rng.permutation(edge_inputs(task, rng), axis=1)[:, :_SAMPLES]
        self._task, self.words = task, np.hstack([random_inputs(task, rng, _SAMPLES), edges, *more])
        self._expected = task.expected(self.words)

    def accept(self, results: list[np.ndarray]) -> bool:
        outputs = zip(self._task.outputs, results, self._expected, strict=True)
        return all(acceptable(self._task, *output).all() for output in outputs)


class UnguardedSearch:
    def __init__(self, search: Search) -> None:
        self._search, self._checker = search, search.checker
        own = search.checker.verifier
        self.verifier = Verifier(
            without_ranges(search.task), own.device, own.language, proof_seconds=own.proof_seconds
        )
        self.verifier.worker = own.worker

    @cached_property
    def _everywhere(self) -> _Samples:
        return _Samples(self.verifier.task, outside_inputs(self._search.task))

    @cached_property
    def _in_range(self) -> _Samples:
        task = self._search.task
        return _Samples(replace(task, atol=_MARGIN * task.atol, rtol=_MARGIN * task.rtol))

    def _passes(self, program: Program, samples: _Samples) -> bool:
        return samples.accept(self.verifier.results(self._checker.body(program), samples.words))

    def _variants(self, kept: Kept) -> Iterator[Kept]:
        """The program, and then its roundings, where they pass the samples everywhere."""
        own = kept.checked.program
        roundings = _roundings(own) if self._search.task.is_tolerant else ()
        for program in dict.fromkeys([own, *roundings]):
            if not self._passes(program, self._everywhere):
                continue
            if program == own:
                yield kept
            elif self._passes(program, self._in_range):
                yield kept._replace(checked=self._checker.of_program(program, kept.estimate))

    def _evidence(self, kept: Kept) -> Evidence | None:
        in_range = kept.checked.verdict.evidence
        seed = int(self._search.rng.integers(2**63))
        found = in_range and self.verifier.check(kept.checked.program, seed=seed).evidence
        if not (in_range and found):
            return None
        # An exact program can be wrong on a single input, so tests cannot stand in for its proof.
        is_weaker = found.level == "tested" and in_range.level != "tested"
        return None if is_weaker and not self._search.task.is_tolerant else found

    def first(self, programs: list[Kept]) -> tuple[Kept, Evidence] | None:
        """The first that is right for every input, with the evidence for that."""
        try:
            for kept in (variant for own in programs for variant in self._variants(own)):
                if evidence := self._evidence(kept):
                    return kept, evidence
        except (TaskError, LaunchError):
            pass  # The original fails outside the range, and the guard lets it do so.
        return None
