"""Finds, in the checking mode, a use of registers that a `wgmma` in flight still has.

A fragment is one `wgmma`'s sums, or its A operand in registers, which others may still read.
"""

from collections.abc import Iterable

from ..native.layout import MOST_FRAGMENTS, Fault, Queue
from .op import Op
from .steps import Operand, Register, Several, Step, walk


def _fragments(step: Step) -> list[Operand]:
    is_product = step.opcode == "wgmma" and "mma_async" in step.modifiers
    return [x for x in step.operands[:2] if isinstance(x, Several)] if is_product else []


class Fragments:
    def __init__(self, steps: Iterable[Step]) -> None:
        self._numbers: dict[Operand, int] = {}
        self._holding: dict[Operand, set[int]] = {}
        self._sums: set[int] = set()
        for step in steps:
            for fragment in _fragments(step):
                if len(self._numbers) < MOST_FRAGMENTS:
                    number = self._numbers.setdefault(fragment, len(self._numbers))
                    self._sums |= {number} if fragment is step.operands[0] else set()
                    for register in walk(fragment):
                        self._holding.setdefault(register, set()).add(number)

    def _of(self, registers: Iterable[Register]) -> set[int]:
        return {number for x in registers for number in self._holding.get(x, ())}

    def follow(self, op: Op) -> None:
        if not self._numbers:
            return
        c, step, remembered = op.c, op.step, op.running.remembered
        taken = [self._numbers[x] for x in _fragments(step) if x in self._numbers]
        known_free = remembered.setdefault("free fragments", set())
        used = self._of(step.reads) & self._sums | self._of(step.writes)
        if taken:
            with op.b.when(c.checking & op.lanes.ne(0), likely=False):
                for number in taken:
                    c.warp["fragments", number] = c.warp["groups", Queue.WGMMA] + 1
            known_free.difference_update(used, taken)
        elif unchecked := sorted(used - known_free):
            with op.b.when(c.checking & op.lanes.ne(0), likely=False):
                for number in unchecked:
                    is_busy = c.warp["fragments", number].gt(c.warp["finished_groups"])
                    c.fault_in(is_busy.select(op.lanes, 0), Fault.REGISTER_IN_FLIGHT, step.line)
            if not step.guard:
                known_free.update(unchecked)
