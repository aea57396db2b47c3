"""Arithmetic on the halves or bytes of a word, as in `__vabsdiffu4`. It takes no selectors."""

from collections.abc import Callable

from ..compiler.op import Op, handles
from ..ir import Value
from .convert import clamp, limits
from .integers import field

_OPERATIONS: dict[str, Callable[[Value, Value], Value]] = {
    "vadd": lambda a, b: a + b,
    "vsub": lambda a, b: a - b,
    "vavrg": lambda a, b: (a + b + (a + b).ge(0, signed=True).resize(32)).shift_right(1, True),
    "vabsdiff": lambda a, b: (a - b).intrinsic("abs"),
    "vmin": lambda a, b: a.min(b, signed=True),
    "vmax": lambda a, b: a.max(b, signed=True),
}


@handles(*(name + count for name in (*_OPERATIONS, "vset") for count in "24"))
def parallel(op: Op) -> None:
    name, bits = op.opcode[:-1], 32 // int(op.opcode[-1])
    signed = [op.need("s32", "u32") == "s32" for _ in range(2 if name == "vset" else 3)]
    relation = op.need("eq", "ne", "lt", "le", "gt", "ge") if name == "vset" else ""
    accumulate, sat = op.has("add"), not relation and op.has("sat")
    a, b, c = op.sources("b32", "b32", "b32")
    total = c if accumulate else c.like(0)
    for index in range(32 // bits):
        x, y = field(a, index, bits, signed[-2]), field(b, index, bits, signed[-1])
        if relation:
            part = x.compare(relation if relation in ("eq", "ne") else "s" + relation, y).resize(32)
        else:
            part = _OPERATIONS[name](x, y)
        part = clamp(part, True, *limits(signed[0], bits)) if sat else part
        total += part if accumulate else (part & (1 << bits) - 1) << bits * index
    op.result(total)
