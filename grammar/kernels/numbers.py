"""Passes a kernel's sizes and strides as a parameter, so that one PTX text serves many sizes.

Which numbers go there follows from where they stand in the kernel, and hardly from their values.
The hardware reads a parameter as an operand, as it does an immediate.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from .declared import nested
from .program import GRID, LOADS, SLOT, USE, Affine, Body, Kernel, Loop

PARAMETER = "numbers"
_MOST = 384  # in one launch, whose parameters are limited to 4 KiB
_SIZES = "sizes"  # stands for the grid, the loops and memory, which all else may follow from
_ROLE, _ONCE = f"{USE}.role", f"{USE}.once"


class Resizing(NamedTuple):
    """Says that a kernel is one of a family, whose members differ in their sizes."""

    strided: frozenset[str] = frozenset()  # the arrays whose strides may differ too


class Numbers:
    """Those of one launch. If it is not `resizing`, they are all immediates."""

    def __init__(self, resizing: bool, first: tuple[int, ...] = ()) -> None:
        self.resizing, self.values = resizing, list(first)
        self._registers: dict[Hashable, str] = {}

    def operand(self, value: int, place: Hashable = None) -> str:
        """A register or an immediate, of 32 bits. One `place` gives one value one register."""
        if place is not None and (place, value) in self._registers:
            return self._registers[place, value]
        if not self.resizing or len(self.values) >= _MOST:
            return str(value)
        self._registers[place, value] = register = f"%number_{len(self.values)}"
        self.values.append(value % 2**32)
        return register


def loading(count: int) -> list[str]:
    """The lines that an entry starts with."""
    loads = (f"ld.param.b32 %number_{n}, [{PARAMETER}+{4 * n}];" for n in range(count))
    return [f".reg .b32 %number_<{count}>;", *loads] if count else []


def _names(operand: object) -> set[str]:
    """Of the indices and the registers in a sum."""
    terms = operand.terms if isinstance(operand, Affine) else ()
    return {name.partition("[")[0] for name, _ in terms}


def _flows(body: Body) -> Iterator[tuple[str, set[str]]]:
    """Each index and register, with those that it is computed from."""
    indices: list[str] = []  # of the slots before a `USE`
    for item in body:
        if isinstance(item, Loop):
            if item.kind in (GRID, ""):
                yield item.index, {_SIZES}
            elif item.kind == SLOT:
                indices += (slot.index for slot in nested(item))
            yield from _flows(item.body)
        elif item.opcode == _ONCE:
            yield from zip(indices, map(_names, item.operands[1:]), strict=False)
            indices = []
        elif item.family == USE:
            yield from ((index, {_SIZES}) for index in indices if item.opcode != _ROLE)
            indices = []
        elif item.written and item.opcode in LOADS:
            yield item.written.name, {_SIZES}
        elif item.written:
            sums = map(_names, item.operands)
            yield item.written.name, {place.name for place in item.read}.union(*sums)


def reaching_sizes(kernel: Kernel) -> set[str]:
    """The indices and registers whose values may grow with the sizes.

    The others depend only on a thread's place in its block and its tile, which the schedule fixes.
    """
    flows, reached, count = list(_flows(kernel.body)), {_SIZES}, 0
    while count < len(reached):
        count = len(reached)
        reached.update(name for name, sources in flows if not reached.isdisjoint(sources))
    return reached
