"""Asks z3 for an input in range on which a module and the task's reference differ."""

import time
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...grammar.lowering import apply_kernel
from ...grammar.ptx import parse_ptx, syntax
from ..inputs import edge_inputs, random_inputs
from ..task import Task
from ..types import S32, U32
from .execution import Execution
from .terms import Term, Unprovable, resized, z3
from .tracing import trace

_CHECKS = 48  # inputs of each sort on which a trace must agree with the reference itself


class Proof(NamedTuple):
    proved: bool
    obstacle: str = ""  # why not
    suspect: tuple[int, ...] | None = None  # an input on which they seem to differ


class Prover:
    """For a task whose inputs and outputs are integers."""

    def __init__(self, task: Task, seconds: float) -> None:
        self._task, self._seconds = task, seconds
        self._types = [x for x in task.inputs if isinstance(x, U32 | S32)]
        self._inputs = [z3.BitVec(f"input{index}", 32) for index in range(len(task.inputs))]

    def _values(self, terms: list[Term], words: np.ndarray) -> list[int]:
        pairs = [
            (x, z3.BitVecVal(y, 32)) for x, y in zip(self._inputs, words.tolist(), strict=True)
        ]
        return [z3.simplify(z3.substitute(term, *pairs)).as_long() for term in terms]

    @cached_property
    def _samples(self) -> np.ndarray:
        rng = np.random.default_rng(0)
        edges = rng.permutation(edge_inputs(self._task, rng), axis=1)[:, :_CHECKS]
        return np.hstack([random_inputs(self._task, rng, _CHECKS), edges])

    @cached_property
    def _given(self) -> Term:
        """The ranges, and the precondition if it can be traced. Leaving it out only asks more."""
        task, terms = self._task, []
        for type_, word in zip(self._types, self._inputs, strict=True):
            wide = resized(word, 34, isinstance(type_, S32))
            terms += [wide >= int(type_.low), wide <= int(type_.high)]
        try:
            (met,) = (
                trace(task.where, self._inputs, [x.dtype for x in self._types])
                if task.where
                else [None]
            )
        except (Unprovable, ValueError):
            met = None
        if met is not None and all(self._values([met], x)[0] for x in self._samples.T):
            terms.append(met != 0)
        return z3.simplify(z3.And(terms))

    @cached_property
    def _reference(self) -> list[Term] | str:
        """Its results, or why there are none."""
        task = self._task
        try:
            if task.origin:
                module, deadline = (
                    parse_ptx(apply_kernel(task.origin.body)),
                    time.monotonic() + self._seconds,
                )
                return Execution(module, self._inputs, self._given, deadline).outputs()
            terms = trace(task.reference, self._inputs, [x.dtype for x in self._types])
        except Unprovable as error:
            return f"the reference cannot be traced: {error}"
        except TimeoutError:
            return f"the reference's loops did not end within {self._seconds:g} s"
        terms, expected = [resized(x, 32) for x in terms], task.expected(self._samples)
        wanted = np.stack([x.astype(np.uint32) for x in expected], 1).tolist()
        if [self._values(terms, words) for words in self._samples.T] != wanted:
            return "the reference behaves otherwise on symbols than on arrays"
        return terms

    def prove(self, module: syntax.Module) -> Proof:
        if isinstance(self._reference, str):
            return Proof(False, self._reference)
        deadline, late = time.monotonic() + self._seconds, f"z3 gave up after {self._seconds:g} s"
        try:
            results = Execution(module, self._inputs, self._given, deadline).outputs()
        except Unprovable as error:
            return Proof(False, str(error))
        except TimeoutError:
            return Proof(False, late)
        differ = z3.Or([a != b for a, b in zip(results, self._reference, strict=True)])
        # In a context of its own, the answer does not depend on earlier questions.
        context = z3.Context()
        solver = z3.SolverFor("QF_BV", ctx=context)
        solver.set(timeout=max(1, int(1000 * (deadline - time.monotonic()))), ctrl_c=False)
        solver.add(z3.And(self._given, differ).translate(context))
        answer = solver.check()
        if answer == z3.sat:
            words = (
                solver.model().eval(x.translate(context), True).as_long() for x in self._inputs
            )
            return Proof(False, "z3's counterexample did not show a difference", tuple(words))
        return Proof(answer == z3.unsat, "" if answer == z3.unsat else late)
