"""The tensor cores' instructions. Each multiplies 32 bytes of k, unless it is told otherwise."""

from typing import NamedTuple


class Mma(NamedTuple):
    pattern: str
    rows: int
    sums: str  # their type
    depth: int  # in elements of k


_WGMMA = "wgmma.mma_async.sync.aligned.m{rows}n{width}k{depth}.{sums}.{type}.{type}"
_MMA = "mma.sync.aligned.m{rows}n{width}k{depth}.row.col.{sums}.{type}.{type}.{sums}"
INSTRUCTIONS = {  # by unit, and by the operands' type
    ("wgmma", "f16"): Mma(_WGMMA, 64, "f32", 16),
    ("wgmma", "bf16"): Mma(_WGMMA, 64, "f32", 16),
    ("wgmma", "tf32"): Mma(_WGMMA, 64, "f32", 8),
    ("mma", "f16"): Mma(_MMA, 16, "f32", 16),
    ("mma", "bf16"): Mma(_MMA, 16, "f32", 16),
    ("mma", "tf32"): Mma(_MMA, 16, "f32", 8),
    ("mma", "f64"): Mma(_MMA, 16, "f64", 4),
}


def opcode(unit: str, type: str, width: int = 8, **shape: int) -> str:
    """In float64, the card decides on `rows` and `depth`."""
    instruction = INSTRUCTIONS[unit, type]._replace(**shape)
    return instruction.pattern.format(type=type, width=width, **instruction._asdict())
