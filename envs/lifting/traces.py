"""Reads the z3 terms of a traced NumPy reference as values."""

import functools
from collections.abc import Callable, Sequence

from ..proofs.terms import Term, z3
from ..symbolic.values import (
    Unsupported,
    Value,
    binary,
    constant,
    extract,
    inverted,
    joined,
    resized,
    select,
)

_CHAINS = {"bvadd": "add", "bvsub": "sub", "bvmul": "mul", "bvudiv": "udiv", "bvurem": "urem"}
_CHAINS |= {"bvsdiv": "sdiv", "bvsrem": "srem", "bvshl": "shl", "bvlshr": "ushr", "bvashr": "sshr"}
_CHAINS |= {"=": "eq", "bvult": "ult", "bvslt": "slt"}
_CHAINS |= {prefix + name: name for prefix in ("", "bv") for name in ("and", "or", "xor")}


def _modulo(a: Value, b: Value) -> Value:
    """The remainder with the divisor's sign."""
    rest = binary("srem", a, b)
    opposed = binary("xor", *(binary("slt", x, 0) for x in (rest, b)))
    return select(
        binary("and", opposed, inverted(binary("eq", rest, 0))), binary("add", rest, b), rest
    )


_RULES: dict[str, Callable[..., Value]] = {
    "if": select,
    "not": inverted,
    "bvnot": inverted,
    "bvneg": lambda a: binary("sub", constant(a.bits, 0), a),
    "bvsmod": _modulo,
    "distinct": lambda a, b: inverted(binary("eq", a, b)),
    "bvsgt": lambda a, b: binary("slt", b, a),
    "bvsge": lambda a, b: inverted(binary("slt", a, b)),
    "bvsle": lambda a, b: inverted(binary("slt", b, a)),
    "concat": lambda *parts: joined(parts[::-1]),
}


def _value(term: Term, operands: list[Value]) -> Value:
    name = term.decl().name()
    if z3.is_bv_value(term) or name in ("true", "false"):
        return (
            constant(term.size(), term.as_long()) if name == "bv" else constant(1, name == "true")
        )
    if name in _CHAINS:
        return functools.reduce(functools.partial(binary, _CHAINS[name]), operands)
    if name == "extract":
        return extract(operands[0], term.params()[1], term.size())
    if name in ("zero_extend", "sign_extend"):
        return resized(operands[0], term.size(), name == "sign_extend")
    if name not in _RULES:
        raise Unsupported(f"there is no rule for {name}")
    return _RULES[name](*operands)


def values_of(
    terms: Sequence[Term], symbols: Sequence[Term], inputs: Sequence[Value]
) -> list[Value]:
    known, stack = {x.get_id(): y for x, y in zip(symbols, inputs, strict=True)}, list(terms)
    while stack:
        operands = stack[-1].children()
        missing = [x for x in operands if x.get_id() not in known]
        if not missing and (term := stack.pop()).get_id() not in known:
            known[term.get_id()] = _value(term, [known[x.get_id()] for x in operands])
        stack += missing
    return [known[term.get_id()] for term in terms]
