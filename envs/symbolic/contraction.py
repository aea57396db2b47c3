"""ptxas may fuse a float product into a sum, unless one of them names its rounding."""

import re

from .values import Value, made

_LOOSE = re.compile(r"(add|sub|mul)(\.ftz|\.sat)*\.(b?f16(x2)?|f32|f64)")


def _loose(value: Value) -> str:
    found = value.op == "call" and _LOOSE.fullmatch(value.detail)
    return found[1] if found else ""


def contracted(total: Value) -> list[Value]:
    """Each multiply-add that ptxas may make of a sum."""
    if _loose(total) not in ("add", "sub"):
        return []
    opcode, *modifiers = total.detail.split(".")

    def negated(x: Value) -> Value:
        return made("call", x.bits, [x], f"neg.{modifiers[-1]}")

    (a, b), forms = total.operands, []
    b = negated(b) if opcode == "sub" else b
    for term, other in ((a, b), (b, a)):
        flips = False
        while term.op == "call" and term.detail.startswith("neg."):
            term, flips = term.operands[0], not flips
        if _loose(term) == "mul":
            x, y = term.operands
            operands = [negated(x) if flips else x, y, other]
            forms.append(made("call", a.bits, operands, ".".join(["fma.rn", *modifiers])))
    return forms
