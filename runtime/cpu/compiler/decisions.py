"""Records how a kernel's decisions about sizes and indices come out.

A decision is a step whose result changes in kind as sizes grow: a comparison, a branch, a minimum,
a quotient that was always 0, or a mask that never cut anything off. One that depends on loaded data
is left out. Two runs with the same outcomes have run the same code in the same way.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ....grammar.ptx.syntax import TYPE_BITS
from ..ir import I32, Value
from .op import Op
from .steps import Register, Step

OUTCOMES = 2  # of each decision
_LOADS = {"ld", "ldu", "atom", "ldmatrix", "wmma", "wgmma", "mbarrier"}
_QUOTIENTS, _CUTS, _CHOICES = ("div", "shr"), ("and", "rem"), ("min", "max")


def _holding_data(steps: Sequence[Step]) -> set[Register]:
    readers = defaultdict[Register, list[Step]](list)
    for step in steps:
        for register in step.reads:
            readers[register].append(step)
    holding = set[Register]()
    pending = [x for x in steps if x.opcode in _LOADS and "param" not in x.modifiers]
    while pending:
        for register in set(pending.pop().writes) - holding:
            holding.add(register)
            pending += readers[register]
    return holding


class Decisions:
    """Each outcome has a word in `launch.outcomes`, with a bit for each lane that has had it."""

    def __init__(self, steps: Sequence[Step]) -> None:
        data = _holding_data(steps)
        self._steps = {x for x in steps if data.isdisjoint((*x.reads, *x.writes))}
        self.lines: list[int] = []  # of each decision

    def _record(self, op: Op, lanes: Value, *outcomes: Value) -> None:
        for number, outcome in enumerate(outcomes, OUTCOMES * len(self.lines)):
            word = op.c.launch["outcomes"].at(4 * number)
            word.store(word.load(I32) | outcome.to_mask() & lanes)
        self.lines.append(op.step.line)

    def follow_branch(self, op: Op) -> None:
        if op.step in self._steps and op.guard is not None:
            self._record(op, op.running.mask, op.guard, ~op.guard)

    @contextlib.contextmanager
    def following(self, op: Op) -> Iterator[None]:
        """The step is emitted within it, and may overwrite its own operands."""
        step, opcode = op.step, op.opcode
        target = step.writes[0] if step in self._steps and step.writes else None
        type_ = next((x for x in step.modifiers if x in TYPE_BITS), "")
        is_quotient = opcode in _QUOTIENTS or opcode == "mul" and "hi" in step.modifiers
        is_number = target and target.bits > 1 and type_ and len(step.operands) == 3
        count = (opcode in _CUTS) + 2 * (opcode in _CHOICES) if is_number else 0
        operands = [op.read(x, type_).as_int() for x in step.operands[1 : 1 + count]]
        yield
        if target and (target.bits == 1 or opcode == "set"):
            holds = op.running.registers.read(target).as_int().ne(0)
            self._record(op, op.lanes, holds, ~holds)
        elif target and is_number and (operands or is_quotient):
            result = op.running.registers.read(target).as_int()
            self._record(op, op.lanes, *(result.ne(x) for x in operands or [0]))
