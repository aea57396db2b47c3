"""The meaning of each PTX instruction. To add one, write a handler and name it with `@handles`."""

from ..compiler.op import HANDLERS, Op
from . import (
    approximate,
    atomics,
    bits,
    compare,
    convert,
    copies,
    floats,
    integers,
    matrices,
    memory,
    moves,
    system,
    video,
    waiting,
)
from .formats import FLOAT_TYPES

__all__ = [
    "approximate",
    "atomics",
    "bits",
    "compare",
    "convert",
    "copies",
    "emit_step",
    "floats",
    "integers",
    "matrices",
    "memory",
    "moves",
    "system",
    "video",
    "waiting",
]


def emit_step(op: Op) -> None:
    floating = not set(FLOAT_TYPES).isdisjoint(op.modifiers)
    handler = (floating and HANDLERS.get(op.opcode + ".float")) or HANDLERS.get(op.opcode)
    if not handler:
        raise op.error("the CPU device does not know this instruction")
    handler(op)
    op.finish()
