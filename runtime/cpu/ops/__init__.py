"""The meaning of each PTX instruction. To add one, write a handler and name it with `@handles`."""

import importlib
import pkgutil

from ..compiler.op import HANDLERS, Op
from .formats import FLOAT_TYPES

for _module in pkgutil.iter_modules(__path__):  # Each registers its handlers.
    importlib.import_module(f".{_module.name}", __name__)


def emit_step(op: Op) -> None:
    floating = not set(FLOAT_TYPES).isdisjoint(op.modifiers)
    handler = (floating and HANDLERS.get(op.opcode + ".float")) or HANDLERS.get(op.opcode)
    if not handler:
        raise op.error("the CPU device does not know this instruction")
    handler(op)
    op.finish()
