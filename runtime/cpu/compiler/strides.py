"""Guesses by how much a register grows from one lane to the next, within eight lanes.

A memory access uses the guess to choose its fast path, and checks it as it runs. So a wrong guess
costs time and never changes a result.
"""

from ....grammar.ptx.syntax import Number
from .steps import Operand, Register, Special, Step

GROUP = 8


class Strides:
    def __init__(self) -> None:
        self._known: dict[Register, int | None] = {}

    def of(self, operand: Operand | None) -> int | None:
        if isinstance(operand, Register):
            return self._known.get(operand, 0)
        return int(isinstance(operand, Special) and operand.name in ("%tid.x", "%laneid"))

    def follow(self, step: Step) -> None:
        stride = self._result(step)
        self._known.update(dict.fromkeys(step.writes, stride))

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


def _integer(operand: Operand) -> int | None:
    return operand.value if isinstance(operand, Number) and isinstance(operand.value, int) else None
