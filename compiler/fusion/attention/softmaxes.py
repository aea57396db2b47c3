"""Recognises a softmax in an expression, with the mask before it and what is linear after it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...graph.expressions import Expr
from ...graph.terms import rewriter, walk
from ...graph.types import BF16, F16


class Softmax(NamedTuple):
    probability: Expr
    exponential: Expr
    logit: Expr
    largest: Expr  # a read
    total: Expr  # a read


def softmaxes_in(value: Expr) -> Iterator[Softmax]:
    """In the form that `operators.reductions.probability` gives them."""
    for term in walk(value):
        if term.op == "mul" and [part.op for part in term.arguments] == ["centred", "div"]:
            exponential, inverse = term.arguments
            (kind, largest, *logit), (one, total) = exponential.arguments, inverse.arguments
            if kind.endswith("exp") and one.number == 1 and largest.op == total.op == "read":
                yield Softmax(term, exponential, logit[0], largest, total)


def quickened(value: Expr) -> Expr:
    """With the exponentials and the divisions by constants that are exact enough for 16 bits."""

    def quicker(term: Any) -> Any:
        if term.op == "centred" and term.arguments[0] == "exp":
            return Expr("centred", term.type, "quick_exp", *term.arguments[1:])
        if term.op == "cast" and term.type in (F16, BF16) and term.arguments[0].op == "div":
            above, under = term.arguments[0].arguments
            if under.number and 2.0**-100 < abs(under.number) < 2.0**100:
                return (above * (1 / under.number)).to(term.type)
        return term

    return rewriter(quicker)(value)


def unrounded(value: Expr) -> Expr:
    """Without a last rounding to 16 bits."""
    return value.arguments[0] if value.op == "cast" and value.type in (F16, BF16) else value


def mask_of(logit: Expr) -> tuple[Expr, bool] | None:
    """A condition that needs no score, and its value wherever the logit is not -inf."""
    while logit.op in ("cast", "narrow"):
        logit = logit.arguments[0]
    if logit.op not in ("where", "masked"):
        return None
    condition, first, second = logit.arguments
    if -math.inf not in (first.number, second.number):
        return None
    if any(term.op == "score" for term in walk(condition)):
        return None
    return condition, second.number == -math.inf


def linear_part(value: Expr, x: Expr, stand_in: Expr) -> Expr | None:
    """The value with a stand-in for x and without its roundings, if it is a multiple of x."""
    if value is x:
        return stand_in
    if value.op in ("cast", "narrow") and value.type.is_float:
        return linear_part(value.arguments[0], x, stand_in)
    parts = [*value.arguments]
    varying = [n for n, part in enumerate(parts) if isinstance(part, Expr) and x in walk(part)]
    if value.op in ("where", "masked"):
        is_linear = varying in ([1], [2]) and parts[3 - varying[0]].number == 0
    else:
        is_linear = varying == [0] and value.op in ("mul", "div", "neg")
        is_linear |= varying == [1] and value.op == "mul"
    inner = linear_part(parts[varying[0]], x, stand_in) if is_linear else None
    if inner is None:
        return None
    parts = [part.to(x.type) if part.type.is_float else part for part in parts]
    parts[varying[0]] = inner
    return Expr(value.op, x.type, *parts)
