"""Cheaper forms of what only shows once maps are inlined: unpacked weights, and some sums."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..graph.buffers import Buffer, variables_of
from ..graph.centred import centred
from ..graph.expressions import FALSE, TRUE, Expr, value_of, where
from ..graph.functions import exp
from ..graph.nodes import Map, Node, Reduce
from ..graph.routines import four_bits
from ..graph.terms import replacing, rewriter
from ..graph.types import F32, S32, S64, Type


def _uncast(x: Expr, low: int, high: int) -> Expr:
    """Without the casts between integers that keep every value from `low` to `high`."""
    while x.op == "cast" and not x.arguments[0].type.is_float and _holds(x.type, low, high):
        x = x.arguments[0]
    return x


def _holds(type: Type, low: int, high: int) -> bool:
    return type.limits[0] <= low and high <= type.limits[1]


def _unpacked(x: Expr) -> Expr | None:
    """Of `((word >> shift) & 15) - zero`, where only the word comes from data."""
    zero, x = 0, _uncast(x, -15, 15)
    if x.op == "sub" and x.arguments[1].number in range(16):
        zero, x = x.arguments[1].number, x.arguments[0]
    x = _uncast(x, 0, 15)
    if x.op != "and" or x.arguments[1].number != 15:
        return None
    x = _uncast(x.arguments[0], 0, 15)
    if x.op != "shr":
        return None
    word, shift = _uncast(x.arguments[0], *S32.limits), _uncast(x.arguments[1], 0, 31)  # pyright: ignore[reportArgumentType]
    if word.type is S64 or word.type.bits != 32 or shift.op != "index":
        return None
    (shift,) = shift.arguments
    if shift.low < 0 or shift.high >= 32:
        return None
    return four_bits(word.to(S32), value_of(shift), zero)


def _dequantised(term: Any) -> Any:
    if term.op != "cast" or not term.type.is_float:
        return term
    (x,) = term.arguments
    if x.op == "narrow" and x.type is F32 and term.type.bits == 16:  # as made below
        return Expr("narrow", term.type, x.arguments[0])
    unpacked = _unpacked(x) if term.type is F32 and not x.type.is_float else None
    return term if unpacked is None else Expr("narrow", F32, unpacked)


def _unrounded(x: Expr) -> Expr:
    """A product of 16-bit floats, left in float32."""
    narrow = x.arguments[0] if x.op == "cast" and x.type is F32 else x
    if narrow.op != "cast" or narrow.type.bits != 16 or narrow.arguments[0].op != "mul":
        return x
    factors = narrow.arguments[0].arguments
    if all(factor.op == "cast" and factor.arguments[0].type is narrow.type for factor in factors):
        return _unrounded(factors[0]) * _unrounded(factors[1]) if narrow.type.is_float else x
    return x


def _without_loop(node: Reduce) -> Node:
    """A sum whose terms are all equal but for one, as over a row of one-hot labels."""
    variable = variables_of(node.space)[node.axes[0]]
    for term in node.terms if len(node.axes) == 1 else ():
        sides = term.arguments if term.op == "eq" else ()
        others = [x for x in sides if x.op != "index" or x.arguments[0] is not variable.index]
        if len(others) != 1 or variable in others[0].variables:
            continue
        marked, usual = (replacing({term: truth})(node.body) for truth in (TRUE, FALSE))
        if variable not in marked.variables | usual.variables:
            is_marked = (others[0] >= 0) & (others[0] < variable.size)
            total = usual * (variable.size - 1) + where(is_marked, marked, usual)
            fields = {"origins": node.origins, "output": node.output, "place": node.place}
            return Map(space=node.kept_shape, body=total, **fields)
    return node


def about_maximum(node: Node, earlier: Mapping[Buffer, Node]) -> Node:
    """Marks a sum of exp(x - max(x)), so that one pass can find both the maximum and the sum."""
    if not isinstance(node, Reduce) or node.op != "add":
        return node
    for read in node.reads:
        maximum = earlier.get(read.arguments[0])
        if not isinstance(maximum, Reduce) or maximum.op != "max":
            continue
        is_alike = (maximum.space, maximum.axes) == (node.space, node.axes)
        if is_alike and read.arguments[1] is maximum.place and read.type.is_float:
            if node.body is exp(maximum.body - read):
                # The quick exponential is inexact only for terms that add little to the sum.
                return dataclasses.replace(node, body=centred("quick_exp", read, maximum.body))
    return node


def cheaper(node: Node, dequantises: bool) -> Node:
    if dequantises and any(term.op == "shr" or term.op == "narrow" for term in node.terms):
        node = node.rewritten(rewriter(_dequantised))
    if isinstance(node, Reduce) and node.op == "add":
        return _without_loop(dataclasses.replace(node, body=_unrounded(node.body)))
    return node
