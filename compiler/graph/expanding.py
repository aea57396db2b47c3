"""Writes some maps out in an expression that reads them, ahead of fusion's own inlining."""

from collections.abc import Callable, Mapping
from typing import Any

from .buffers import Buffer, placed_at, variables_of
from .expressions import TRUE, Expr, below, value_of
from .indices import ZERO, Atom, Gathered, Index, weighted
from .nodes import Map
from .terms import rewriter

_ORDERINGS = {"lt": (1, 0), "le": (1, 1), "gt": (-1, 0), "ge": (-1, 1)}  # sign · (a - b) < limit


def _index_of(term: Any) -> Index | None:
    if not isinstance(term, Expr) or term.type.is_float or term.type.bits < 32:
        return None
    if term.number is not None:
        return ZERO + term.number
    return term.arguments[0] if term.op == "index" else None


def _ungathered(atom: Atom) -> Index | Atom:
    index = _index_of(atom.value) if isinstance(atom, Gathered) else None
    return index if index and index.low >= 0 and index.high < atom.size else atom


def _on_indices(term: Any) -> Any:
    """Arithmetic on positions joins the index algebra, whose ranges settle checks and masks."""
    if isinstance(term, Index):
        return weighted(((_ungathered(atom), factor) for atom, factor in term.terms), term.constant)
    if term.op == "checked" and term.arguments[1] is TRUE:
        return term.arguments[0]
    if term.op == "after" and _index_of(term.arguments[1]):
        return term.arguments[0]
    if term.op == "cast" and _index_of(term.arguments[0]):
        return term.arguments[0].to(term.type)
    if term.op not in ("add", "sub", "mul", *_ORDERINGS):
        return term
    a, b = map(_index_of, term.arguments)
    if a is None or b is None or term.op == "mul" and a.terms and b.terms:
        return term
    if term.op in _ORDERINGS:
        sign, limit = _ORDERINGS[term.op]
        return below((a - b) * sign, limit)
    if term.op == "mul":
        result = b * a.constant if b.terms else a * b.constant
    else:
        result = a + b if term.op == "add" else a - b
    low, high = term.type.limits
    return value_of(result, term.type) if low <= result.low and result.high <= high else term


def expander(maps: Mapping[Buffer, Map]) -> Callable[[Any], Any]:
    """All other reads come to use their buffer's own indices, so that equal ones look equal."""

    def expanded(term: Any) -> Any:
        if term.op != "read":
            return _on_indices(term)
        view, indices = term.arguments
        buffer = view.buffer
        if node := maps.get(buffer):
            return expand(placed_at(node.body, variables_of(node.space), view.in_buffer(indices)))
        is_dense = buffer.is_dense and view != buffer.view
        return buffer.view[view.in_buffer(indices)] if is_dense else term

    expand = rewriter(expanded)
    return expand
