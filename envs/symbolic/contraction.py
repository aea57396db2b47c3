"""ptxas may fuse a float product into a sum, unless one of them names its rounding."""

import re

from .values import Value

_LOOSE = re.compile(r"(add|sub|mul)(\.ftz|\.sat)*\.(b?f16(x2)?|f32|f64)")


def _loose(value: Value) -> str:
    found = value.op == "call" and _LOOSE.fullmatch(value.detail)
    return found[1] if found else ""


def fused_product(value: Value) -> Value | None:
    """The product that this sum may take in."""
    for operand in value.operands if _loose(value) in ("add", "sub") else ():
        while operand.op == "call" and operand.detail.startswith("neg."):
            operand = operand.operands[0]
        if _loose(operand) == "mul":
            return operand
    return None
