"""Estimates how long a program keeps a GPU busy, from what each instruction costs."""

from collections.abc import Iterable, Mapping, Sequence

from ..grammar import Instruction

_EACH = 0.1  # cycles that an instruction adds even when its unit has time to spare
_SHARE = 0.01  # of its cost on top, so that the cheaper of two instructions always wins


class CostModel:
    """Three units work side by side, so a program takes about as long as its busiest one.

    The table's cost tells them apart: 1 for the multipliers, 8 or more for the special-function
    unit, and anything between for the integer unit. One instruction is issued a cycle.
    """

    def __init__(self, rows: Sequence[Instruction], measured: Mapping[str, float]) -> None:
        self.costs = [measured.get(row.name, row.cost) for row in rows]
        self._units = [(row.cost > 1) + (row.cost >= 8) for row in rows]

    def cycles(self, opcodes: Iterable[int]) -> float:
        busy, count = [0.0, 0.0, 0.0], 0
        for opcode in opcodes:
            busy[self._units[opcode]] += self.costs[opcode]
            count += 1
        return round(max(count, *busy) + _EACH * count + _SHARE * sum(busy), 6)
