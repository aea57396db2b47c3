"""Numbers that follow from a call's sizes, as plain data.

A formula is a number, `("symbol", n)` for the call's nth size, or an operation and its operands.
"""

import functools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Formula = int | float | tuple[Any, ...]
Symbols = tuple[int, ...]
_REMEMBERED_SIZES = 512
_OPERATORS = "floordiv truediv mod pow abs eq ne lt le gt ge not_"
OPERATIONS: dict[str, Callable[..., Any]] = {x: getattr(operator, x) for x in _OPERATORS.split()}
OPERATIONS |= {name: getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt")}
OPERATIONS |= {
    "add": lambda *terms: sum(terms),
    "mul": lambda *factors: math.prod(factors),
    "tuple": lambda *items: items,
    "max": max,
    "min": min,
    "round": round,
    "float": float,
    "place": lambda index, size: index + size if index < 0 else index,
    # A kernel's argument is 64 bits without a sign.
    "word": lambda number: number % (1 << 64),
    "bits": lambda number: int.from_bytes(struct.pack(">d", number)),
}
# They stop early, since a condition may divide by what an earlier one holds to be positive.
_CONNECTIVES = {"all": all, "any": any}


class Reading(NamedTuple):
    """Where a call shows one of its sizes, as `scale * size + shift`."""

    input: int
    axis: int | None = None  # An input without one is a number.
    is_stride: bool = False
    shift: int = 0
    scale: int = 1

    def of(self, inputs: Sequence[Any]) -> int:
        shown = inputs[self.input]
        if self.axis is not None:
            shown = shown.stride(self.axis) if self.is_stride else shown.shape[self.axis]
        return (shown - self.shift) // self.scale


def evaluator(formula: Formula) -> Callable[[Symbols], Any]:
    if not isinstance(formula, tuple):
        return lambda _: formula
    name, *operands = formula
    if name == "symbol":
        return operator.itemgetter(*operands)
    parts = list(map(evaluator, operands))
    if connective := _CONNECTIVES.get(name):
        return lambda symbols: connective(part(symbols) for part in parts)
    operation = OPERATIONS[name]
    if not any(isinstance(operand, tuple) for operand in operands):
        value = operation(*operands)
        return lambda _: value
    return lambda symbols: operation(*[part(symbols) for part in parts])


def remembering(formulas: Sequence[Formula]) -> Callable[[Symbols], tuple[Any, ...]]:
    """Evaluates them all. Most programs soon repeat their sizes."""
    return functools.lru_cache(_REMEMBERED_SIZES)(evaluator(("tuple", *formulas)))
