"""Guesses by how much a register grows from one lane to the next, and over how many lanes.

A memory access uses the guess to choose its fast path, and checks it as it runs. So a wrong guess
costs time and never changes a result.
"""

from ....grammar.ptx.syntax import Number
from ..native.layout import WARP_SIZE
from .steps import Operand, Register, Special, Step

GROUP = 8  # the lanes over which a stride is expected to hold, if not over the warp


class Strides:
    """With `whole_rows`, all lanes of a warp are expected to have one `%tid.y` and `%tid.z`."""

    def __init__(self, whole_rows: bool) -> None:
        self._known: dict[Register, int | None] = {}
        self._in_groups: set[Register] = set()
        self._whole_rows = whole_rows

    def of(self, operand: Operand | None) -> int | None:
        if isinstance(operand, Register):
            return self._known.get(operand, 0)
        return int(isinstance(operand, Special) and operand.name in ("%tid.x", "%laneid"))

    def lanes(self, operand: Operand | None) -> int:
        if isinstance(operand, Special):
            return WARP_SIZE if self._whole_rows or not operand.name.startswith("%tid") else GROUP
        return GROUP if operand in self._in_groups else WARP_SIZE

    def follow(self, step: Step) -> None:
        stride, spans_warp = self._result(step), self._spans_warp(step)
        self._known.update(dict.fromkeys(step.writes, stride))
        (self._in_groups.difference_update if spans_warp else self._in_groups.update)(step.writes)

    def _spans_warp(self, step: Step) -> bool:
        if any(self.lanes(source) == GROUP for source in step.sources):
            return False
        if all(self.of(source) == 0 for source in step.sources):
            return True
        first, number = (*step.operands, None, None, None)[1:3]
        stride = self.of(first) or 1
        lane_bits = (WARP_SIZE - 1) * stride
        match step.opcode, _integer(number):
            case "mov" | "cvt" | "cvta" | "add" | "sub" | "or" | "mul" | "mad" | "shl", _:
                return True
            case "and", int(mask):
                return mask & lane_bits in (0, lane_bits)
            case "shr", int(count):
                return not lane_bits >> (count & 63) or not stride % (1 << (count & 63))
            case "div" | "rem", int(divisor):
                return not divisor % (WARP_SIZE * stride)
            case _:
                return False

    def _result(self, step: Step) -> int | None:
        if all(self.of(source) == 0 for source in step.sources):
            return 0
        sources = step.operands[1:]
        strides = [stride for source in sources if (stride := self.of(source)) is not None]
        if step.opcode in ("ld", "atom") or len(strides) != len(sources):
            return None
        numbers = [_integer(source) for source in sources]
        match step.opcode, strides, numbers:
            case "mov" | "cvt" | "cvta", [a], _:
                return a
            case "add" | "or" | "xor", [a, b], _:
                return a + b
            case "sub", [a, b], _:
                return a - b
            case "mul" | "mad", [a, b, *rest], [x, y, *_] if not (
                a and y is None or b and x is None
            ):
                return a * (y or 0) + b * (x or 0) + sum(rest)
            case "shl", [a, 0], [_, int(count)]:
                return a << (count & 63)
            case "shr" | "bfe", [a, 0, *_], [_, int(count), *_]:
                return a >> (count & 63)
            case "and", [a, 0], [_, int(mask)]:
                return a if a & mask else 0
            case "div", _, _:
                return 0
            case "rem" | "min" | "max" | "selp", [a, b, *_], _:
                return a or b
            case _:
                return None


def _integer(operand: Operand | None) -> int | None:
    return operand.value if isinstance(operand, Number) and isinstance(operand.value, int) else None
