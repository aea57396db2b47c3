"""Decides whether two computations can differ, by first merging the values that they share.

z3 rarely shows at once that two long programs with products or floats agree. But if one was made
from the other, most of their values are equal, and each small step between those is easy.
"""

import itertools
import time

import numpy as np

from .terms import Term, joined, pieces, z3

_FIRST_TRY, _STEP = 0.2, 0.1  # as shares of the time that is left
_SAMPLES = 12


def evaluated(terms: list[Term], inputs: list[Term], samples: np.ndarray) -> list[list[int]]:
    """The terms' values on each sample. Whatever they leave open counts as 0."""
    rows, whole, sizes = [], joined(terms), [term.size() for term in terms]
    for words in samples.T.tolist():
        model = z3.Model()
        for symbol, word in zip(inputs, words, strict=True):
            model.update_value(symbol, z3.BitVecVal(word, 32))
        digits = model.eval(whole, True).as_binary_string().zfill(sum(sizes))[::-1]
        ends = np.cumsum([0, *sizes]).tolist()
        rows.append([int(digits[a:b][::-1], 2) for a, b in itertools.pairwise(ends)])
    return rows


class Question:
    def __init__(self, inputs: list[Term], given: Term, deadline: float) -> None:
        self._inputs, self._given, self._deadline = inputs, given, deadline

    def settle(
        self, differ: Term, ours: list[Term], theirs: list[Term], samples: np.ndarray
    ) -> bool | tuple[int, ...]:
        """True if `differ` never holds, an input on which it does, or False if time ran out.

        `ours` and `theirs` are the values on each side, each after those that it is made of.
        """
        answer = self._ask(differ, _FIRST_TRY if theirs else 1)
        if answer is False and theirs:
            return self._ask(self._merged(differ, ours, theirs, samples), 1)
        return answer

    def _merged(
        self, differ: Term, ours: list[Term], theirs: list[Term], samples: np.ndarray
    ) -> Term:
        """The question, with each of our values replaced by one of theirs that is proved equal."""
        ours, theirs = (
            [x for term in side if term.num_args() for x in _widths(term)]
            for side in (ours, theirs)
        )
        chosen = samples[:, :: max(1, samples.shape[1] // _SAMPLES)]
        behaviours = list(zip(*evaluated(theirs + ours, self._inputs, chosen), strict=True))
        first: dict[tuple[int, tuple[int, ...]], Term] = {}
        for term, behaviour in zip(theirs, behaviours, strict=False):
            first.setdefault((term.size(), behaviour), term)
        steps: list[tuple[Term, Term]] = []
        for term, behaviour in zip(ours, behaviours[len(theirs) :], strict=True):
            twin = first.get((term.size(), behaviour))
            if twin is None or twin.eq(term) or time.monotonic() > self._deadline:
                continue
            # Only the outermost of nested matches is replaced, so each is named as it first stood.
            if self._ask(z3.substitute(term, *steps) != twin, _STEP) is True:
                steps.append((term, twin))
        return z3.substitute(differ, *steps)

    def _ask(self, condition: Term, share: float) -> bool | tuple[int, ...]:
        if z3.is_false(z3.simplify(condition)):
            return True
        # In a context of its own, the answer does not depend on earlier questions.
        context = z3.Context()
        solver = z3.Solver(ctx=context)
        seconds = share * (self._deadline - time.monotonic())
        solver.set(timeout=max(1, int(1000 * seconds)), ctrl_c=False)
        solver.add(z3.And(self._given, condition).translate(context))
        answer = solver.check()
        if answer == z3.sat:
            model = solver.model()
            return tuple(model.eval(x.translate(context), True).as_long() for x in self._inputs)
        return answer == z3.unsat


def _widths(term: Term) -> list[Term]:
    """A 64-bit value on one side is two words on the other."""
    return pieces(term, 32) if term.size() == 64 else [term]
