"""A module's `apply` as z3 terms, for any one thread.

An instruction without a rule is an unknown function of its operands, so it is equal only to itself.
"""

import itertools
import operator
import time
from collections.abc import Callable, Sequence

from ...grammar.ptx import syntax
from ..symbolic.contraction import contracted
from ..symbolic.elementwise import COUNT, INDEX, SPECIALS, inputs_within, unroll
from ..symbolic.memory import StrayAccess
from ..symbolic.paths import Path
from ..symbolic.values import Value, walk
from .floats import float_result
from .rules import RULES, Op
from .terms import Term, Unprovable, as_bit, joined, pieces, resized, z3


def _shift(apply: Callable[[Term, Term], Term]) -> Callable[[Term, Term], Term]:
    def rule(a: Term, count: Term) -> Term:
        if count.size() > a.size():
            count = z3.If(z3.UGT(count, a.size()), a.size(), count)
        return apply(a, resized(count, a.size()))

    return rule


def _sum(a: Term, b: Term) -> Term:
    """One of 64 bits is made of words and a carry, so that it is the same term as a program's."""
    if a.size() != 64:
        return a + b
    (a0, a1), (b0, b1) = pieces(a, 32), pieces(b, 32)
    carry = z3.Extract(32, 32, resized(a0, 33) + resized(b0, 33))
    return joined([a0 + b0, a1 + b1 + resized(carry, 32)])


def _product(a: Term, b: Term) -> Term:
    """A wide one is likewise made of products of words."""
    if a.size() not in (64, 128):
        return a * b
    xs, ys = pieces(a, 32), pieces(b, 32)

    def wide(x: Term, y: Term) -> list[Term]:
        return [x * y, pieces(resized(x, 64) * resized(y, 64), 32)[1]]

    if a.size() == 64:
        low, high = wide(xs[0], ys[0])
        return joined([low, high + xs[0] * ys[1] + xs[1] * ys[0]])
    pairs = itertools.product(enumerate(xs), enumerate(ys))
    return sum(resized(joined(wide(x, y)), 128) << 32 * (i + j) for (i, x), (j, y) in pairs)


_OPERATIONS: dict[str, Callable[..., Term]] = {
    **{name: getattr(operator, name) for name in ("sub", "xor")},
    "add": _sum,
    "mul": _product,
    "and": operator.and_,
    "or": operator.or_,
    "udiv": z3.UDiv,
    "urem": z3.URem,
    "sdiv": operator.truediv,
    "srem": z3.SRem,
    "shl": _shift(operator.lshift),
    "ushr": _shift(z3.LShR),
    "sshr": _shift(operator.rshift),
    "umin": lambda a, b: z3.If(z3.ULT(a, b), a, b),
    "umax": lambda a, b: z3.If(z3.ULT(a, b), b, a),
    "smin": lambda a, b: z3.If(a < b, a, b),
    "smax": lambda a, b: z3.If(a < b, b, a),
    "eq": lambda a, b: as_bit(a == b),
    "ult": lambda a, b: as_bit(z3.ULT(a, b)),
    "slt": lambda a, b: as_bit(a < b),
    "select": lambda condition, yes, no: z3.If(condition == 1, yes, no),
    "concat": lambda low, high: joined([low, high]),
}


def _looked_up(index: Term, entries: Sequence[int], bits: int) -> Term:
    terms = [z3.BitVecVal(x, bits) for x in entries]
    for at in range(index.size()):
        pairs = zip(terms[::2], [*terms[1::2], terms[-1]], strict=False)
        terms = [z3.If(z3.Extract(at, at, index) == 1, odd, even) for even, odd in pairs]
    return terms[0]


def term_of(value: Value, operands: list[Term]) -> Term:
    op, bits, detail = value.op, value.bits, value.detail
    if op in _OPERATIONS:
        return _OPERATIONS[op](*operands)
    if op == "constant":
        return z3.BitVecVal(detail, bits)
    if op in ("symbol", "undefined"):
        return z3.BitVec(detail, bits)
    if op == "extract":
        return z3.Extract(detail + bits - 1, detail, operands[0])
    if op == "sext":
        return resized(operands[0], bits, signed=True)
    if op == "address":
        return z3.BitVec(f"address {id(detail.region)} {detail.generic}", 64) + operands[0]
    if op == "table":
        return _looked_up(operands[0], detail, bits)
    opcode, *modifiers = detail.split(".")
    rule, known = RULES.get(opcode, (None, set()))
    if rule and known >= set(modifiers):
        return rule(Op(modifiers, operands))
    if (term := float_result(opcode, modifiers, operands)) is not None:
        return term
    return z3.Function(detail, *(x.sort() for x in operands), z3.BitVecSort(bits))(*operands)


class Execution:
    """`given` is what holds of the `inputs`, and must imply their `ranges`."""

    def __init__(
        self,
        module: syntax.Module,
        inputs: list[Term],
        given: Term,
        deadline: float,
        ranges: Sequence[tuple[int, int]] = (),
    ) -> None:
        self._module, self._deadline = module, deadline
        self._inputs = inputs_within(ranges or [(0, 2**32 - 1)] * len(inputs))
        self.terms: dict[Value, Term] = dict(zip(self._inputs, inputs, strict=True))
        self._solver = z3.Solver()
        self._solver.set(ctrl_c=False)
        self._solver.add(given, self._term(INDEX) >= 0)
        self._idle = False
        for value in (*SPECIALS.values(), COUNT):
            self._solver.add(self._term(value) >= value.facts.low)
            self._solver.add(self._term(value) <= value.facts.high)
        self.suspect: tuple[int, ...] | None = None  # an input on which it may fault

    def outputs(self) -> list[Term]:
        """Raises `Unprovable` unless every loop ends and every access is valid."""
        try:
            outputs = self._unrolled(idle=False)
            self._unrolled(idle=True)
            return [self._term(x) for x in outputs]
        except StrayAccess as stray:
            self.suspect = self._example() if self._can_hold(stray.path) else None
            raise
        except (z3.Z3Exception, AttributeError, TypeError, ValueError):
            raise Unprovable("an instruction has operands that its rule does not know") from None

    def _unrolled(self, idle: bool) -> list[Value]:
        self._idle = idle
        unrolled = unroll(self._module, self._inputs, self._can_hold, idle)
        if unrolled.unbounded:
            raise Unprovable("a loop has no bound, or runs too many times")
        for condition, cause in unrolled.faults:
            if self._can_hold((condition,)):
                self.suspect = self._example()
                raise Unprovable("in a thread past the last element, " * idle + cause)
        return unrolled.outputs

    def _term(self, root: Value) -> Term:
        for value in walk([root], self.terms):
            term = term_of(value, [self.terms[x] for x in value.operands])
            for fused in contracted(value):  # It must be right whatever ptxas chooses.
                term = z3.If(z3.FreshBool(), self._term(fused), term)
            self.terms[value] = term
        return self.terms[root]

    def _can_hold(self, path: Path) -> bool:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        # A branch that stays in doubt costs nothing, unless it is a loop's.
        self._solver.set(timeout=1 + int(250 * min(left, 1e3)))
        idle = z3.UGE(self._term(INDEX), self._term(COUNT))
        self._answer = self._solver.check(idle == self._idle, *(self._term(x) == 1 for x in path))
        return self._answer != z3.unsat

    def _example(self) -> tuple[int, ...] | None:
        if self._answer != z3.sat:
            return None
        model = self._solver.model()
        return tuple(model.eval(self.terms[x], True).as_long() for x in self._inputs)
