"""Notices 64-bit addresses of the form base + index * scale, where only the index has lanes.

An access can then check 32-bit indices, and most 64-bit vector arithmetic is never done.
"""

from typing import NamedTuple

from ....grammar.ptx.syntax import Number
from ..ir import I64, Value
from .op import Op
from .steps import Operand, Register

_LARGEST_SCALE = 1 << 8


class Linear(NamedTuple):
    base: Value
    indices: Value
    scale: int
    signed: bool

    def addresses(self) -> Value:
        return self.indices.resize(64, self.signed) * self.scale + self.base


def linear_form(op: Op, value: Value) -> Linear | None:
    return op.running.remembered.get(("linear", value.text))


def linear_result(op: Op) -> Linear | None:
    """The form of what an instruction is about to compute, if it has one."""
    step, zero = op.step, op.b.constant(I64, 0)

    def plain(operand: Operand, bits: int) -> Value | None:
        if isinstance(operand, Register) and operand.bits == bits:
            return op.read(operand, f"b{bits}")
        return None

    def known(operand: Operand) -> Linear | None:
        value = plain(operand, 64)
        return None if value is None else linear_form(op, value)

    def widened(operand: Operand, scale: float, type_: str) -> Linear | None:
        index = plain(operand, 32)
        if index is None or not index.type.lanes or not 0 < scale <= _LARGEST_SCALE:
            return None
        return Linear(zero, index, int(scale), type_ == "s32")

    def moved(form: Linear | None, operand: Operand) -> Linear | None:
        distance = plain(operand, 64)
        if form is None or distance is None or distance.type.lanes:
            return None
        return form._replace(base=form.base + distance)

    match (step.opcode, *step.modifiers), step.operands[1:]:
        case _ if step.guard:
            return None
        case ("cvt", "u64" | "s64", "u32" | "s32" as type_), (index,):
            return widened(index, 1, type_)
        case ("mul", "wide", "u32" | "s32" as type_), (index, Number(scale, 0)):
            return widened(index, scale, type_)
        case ("mad", "wide", "u32" | "s32" as type_), (index, Number(scale, 0), base):
            return moved(widened(index, scale, type_), base)
        case ("add", "u64" | "s64"), (a, b):
            return moved(known(a), b) or moved(known(b), a)
        case ("shl", "b64"), (a, Number(int(count), 0)) if 0 <= count <= 8:
            form = known(a)
            if form and form.scale << count <= _LARGEST_SCALE:
                return form._replace(base=form.base << count, scale=form.scale << count)
            return None
        case _:
            return None


def remember_result(op: Op, form: Linear | None) -> None:
    if form and op.step.writes:
        value = op.running.registers.read(op.step.writes[0])
        op.running.remembered["linear", value.text] = form
