"""Estimates how long a program keeps a GPU busy, from the units that its instructions use.

The weights were fitted to the times of 1,223 generated programs on an H200.
"""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ...grammar import Instruction

_SHARPNESS = 5  # Units that are nearly as busy as the busiest one slow it down too.


class Load(NamedTuple):
    """Cycles for which one warp occupies each part of a scheduler."""

    issue: float = 0
    integer: float = 0
    multiplier: float = 0
    special: float = 0
    either: float = 0  # ptxas gives it to the integer unit or the multiplier, whichever has room

    def times(self, count: float) -> "Load":
        return Load(*(count * x for x in self))

    @property
    def cycles(self) -> float:
        issue, integer, multiplier, special, either = self
        moved = min(either, max(0, (either + multiplier - integer) / 2))
        busy = issue, integer + moved, multiplier + either - moved, special
        return sum(x**_SHARPNESS for x in busy) ** (1 / _SHARPNESS)


def total(loads: Iterable[Load]) -> Load:
    return Load(*map(sum, zip(*loads, strict=True)))


CONTROL = Load(issue=1.13)
INTEGER = Load(1.13, integer=2.05)
FLOAT = Load(1.13, multiplier=0.93)
PRODUCT = Load(1.13, multiplier=2.04)
WIDE_PRODUCT = Load(2.63, integer=2.76, multiplier=4.08)
HALVES = Load(1.55, multiplier=2.04)
HALVES_BESIDE = Load(issue=1.55)  # on the tensor cores' path, where ptxas puts every second one
SPECIAL = Load(1.13, special=8.2)
_BY_NAME = {
    r"MOV|FNEG|FABS|HNEG2|HABS2": Load(issue=0.3),  # Mostly they become part of their reader.
    r"IADD|ISUB|INEG|SHL": Load(1.13, either=2.05),
    r"IMUL|IMAD|IDP\..*|F2F\.F32\..*": PRODUCT,
    r"(IMUL|IMAD)\.HI.*|IMAD\.WIDE\.HI": WIDE_PRODUCT,
    r"IMAD\.WIDE\.LO": PRODUCT,
    r"H(ADD|SUB|MUL|FMA)2.*": total([HALVES, HALVES_BESIDE]).times(0.5),
}


def load_of(row: Instruction) -> Load:
    """Where its name does not tell the unit, its cost in the table does."""
    for pattern, load in _BY_NAME.items():
        if re.fullmatch(pattern, row.name):
            return load
    if row.cost >= 8:
        return total([SPECIAL.times(row.cost // 8), CONTROL.times(row.cost % 8)])
    return FLOAT.times(row.cost) if row.cost <= 1 else INTEGER.times(row.cost / 2)


class CostModel:
    """The units work side by side, so a program takes a little longer than its busiest one."""

    def __init__(self, rows: Sequence[Instruction], measured: Mapping[str, float]) -> None:
        self.costs = [measured.get(row.name, row.cost) for row in rows]
        pairs = zip(rows, self.costs, strict=True)
        self._loads = [load_of(row).times(cost / (row.cost or 1)) for row, cost in pairs]
        self._around = Load()

    def load(self, opcodes: Iterable[int]) -> Load:
        return total([self._around, *map(self._loads.__getitem__, opcodes)])

    def within(self, around: Load) -> "CostModel":
        """The model for a part of a program, whose rest has this load."""
        model = copy.copy(self)
        model._around = around
        return model

    def cycles(self, opcodes: Iterable[int]) -> float:
        load = self.load(opcodes)
        return round(load.cycles + 0.01 * sum(load), 6)  # so that less work on any unit wins
