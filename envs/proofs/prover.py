"""Asks z3 for an input in range on which a module and the task's reference differ."""

import time
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...grammar.lowering import apply_kernel
from ...grammar.ptx import parse_ptx, syntax
from ..tasks.inputs import edge_inputs, random_inputs
from ..tasks.task import Task
from ..tasks.types import FloatType, WordType
from .equivalence import Question, evaluated
from .execution import Execution
from .terms import Term, Unprovable, pieces, resized, z3
from .tracing import trace

_CHECKS = 48  # inputs of each sort on which a trace must agree with the reference itself


class Proof(NamedTuple):
    proved: bool
    obstacle: str = ""  # why not
    suspect: tuple[int, ...] | None = None  # an input on which they seem to differ


def _contains(type_: WordType, word: Term) -> Term:
    """Each field's rank, less the first in range, must be below their count."""
    terms = [z3.BoolVal(True)]
    for part, field in zip(pieces(word, type_.fields[0].bits), type_.fields, strict=False):
        top = 1 << field.bits - 1
        rank = z3.If(part < 0, part ^ top - 1, part) if field.is_float else part
        terms.append(z3.ULE(rank - field.first, field.count - 1))
    return z3.And(*terms, z3.LShR(word, sum(x.bits for x in type_.fields)) == 0)


def _differ(type_: WordType, a: Term, b: Term) -> Term:
    """One NaN is as good as another."""
    if not isinstance(type_, FloatType):
        return a != b
    size, differences = (1 << type_.bits - 1) - 1, []
    for x, y, _ in zip(pieces(a, type_.bits), pieces(b, type_.bits), type_.fields, strict=False):
        both = z3.And(*(z3.UGT(v & size, type_.infinity) for v in (x, y)))
        differences.append(z3.And(x != y, z3.Not(both)))
    return z3.Or(differences)


class Prover:
    """It proves results equal to the last bit. A reference in NumPy must be on integers."""

    def __init__(self, task: Task, seconds: float) -> None:
        self._task, self._seconds = task, seconds
        self.inputs = [z3.BitVec(f"input{index}", 32) for index in range(len(task.inputs))]
        self._steps: list[Term] = []  # the reference's intermediate values
        self._misfits: list[Term] = []  # whether a result is one that its type cannot hold

    @cached_property
    def _samples(self) -> np.ndarray:
        rng = np.random.default_rng(0)
        edges = rng.permutation(edge_inputs(self._task, rng), axis=1)[:, :_CHECKS]
        return np.hstack([random_inputs(self._task, rng, _CHECKS), edges])

    def _traced(self, function: Callable[..., Any]) -> list[Term]:
        types = [x.values(np.zeros(1, np.uint32)).dtype for x in self._task.inputs]
        return trace(function, self.inputs, types)

    @cached_property
    def _given(self) -> Term:
        """The ranges, and the precondition if it can be traced. Leaving it out only asks more."""
        task = self._task
        terms = list(map(_contains, task.inputs, self.inputs))
        try:
            (met,) = self._traced(task.where) if task.where else [None]
        except (Unprovable, ValueError):
            met = None
        if met is not None and all(x for (x,) in evaluated([met], self.inputs, self._samples)):
            terms.append(met != 0)
        return z3.simplify(z3.And(terms))

    def _execution(self, module: syntax.Module, deadline: float) -> Execution:
        ranges = [type_.word_range for type_ in self._task.inputs]
        return Execution(module, self.inputs, self._given, deadline, ranges)

    @cached_property
    def reference(self) -> list[Term] | str:
        """Its results, or why there are none."""
        task = self._task
        try:
            if task.origin:
                module = parse_ptx(apply_kernel(task.origin.body))
                execution = self._execution(module, time.monotonic() + self._seconds)
                terms = execution.outputs()
                self._steps = list(execution.terms.values())
                return terms
            terms = self._traced(task.reference)
        except Unprovable as error:
            return f"the reference cannot be traced: {error}"
        except TimeoutError:
            return f"the reference's loops did not end within {self._seconds:g} s"
        expected = task.expected(self._samples)
        self._misfits = [
            z3.simplify(x != resized(resized(x, 32), x.size(), y.dtype.kind == "i"))
            for x, y in zip(terms, expected, strict=True)
        ]
        terms = [resized(x, 32) for x in terms]
        wanted = np.stack([x.astype(np.uint32) for x in expected], 1).tolist()
        if evaluated(terms, self.inputs, self._samples) != wanted:
            return "the reference behaves otherwise on symbols than on arrays"
        return terms

    def prove(self, module: syntax.Module) -> Proof:
        if isinstance(self.reference, str):
            return Proof(False, self.reference)
        deadline, late = time.monotonic() + self._seconds, f"z3 gave up after {self._seconds:g} s"
        execution = self._execution(module, deadline)
        try:
            results = execution.outputs()
        except Unprovable as error:
            return Proof(False, str(error), execution.suspect)
        except TimeoutError:
            return Proof(False, late)
        differ = z3.Or([*map(_differ, self._task.outputs, results, self.reference), *self._misfits])
        if self._task.is_tolerant:  # Any difference that z3 could find may be a small one.
            same = z3.is_false(z3.simplify(differ))
            return Proof(same, "" if same else "z3 cannot bound the error of floats")
        question = Question(self.inputs, self._given, deadline)
        answer = question.settle(differ, list(execution.terms.values()), self._steps, self._samples)
        if isinstance(answer, tuple):
            return Proof(False, "z3's counterexample did not show a difference", answer)
        return Proof(answer, "" if answer else late)
