"""Immutable trees of which each exists once, so that comparing two is comparing addresses."""

import functools
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

_KNOWN: "weakref.WeakValueDictionary[tuple[Any, ...], Any]" = weakref.WeakValueDictionary()


def _rank(part: Any) -> int:
    """Like `hash`, but the same in every process, so that a kernel's text is too."""
    if isinstance(part, tuple):
        return hash(tuple(map(_rank, part)))
    if isinstance(part, int):
        return 2 * part  # -1 and -2 have one hash.
    return part.rank if hasattr(part, "rank") else zlib.crc32(str(part).encode())


def _terms_in(parts: Iterable[Any]) -> Iterator["Term"]:
    for part in parts:
        if isinstance(part, Term):
            yield part
        elif isinstance(part, tuple):
            yield from _terms_in(part)


class Term:
    parts: tuple[Any, ...]
    children: tuple["Term", ...]
    variables: frozenset[Any]
    rank: int

    def __new__(cls, *parts: Any) -> Self:
        term = _KNOWN.get((cls, parts))
        if term is None:
            term = super().__new__(cls)
            term.parts, term.children = parts, tuple(_terms_in(parts))
            term.variables = frozenset().union(*(x.variables for x in term.children))
            term.rank = _rank((cls.__name__, parts))
            term.settle(*parts)
            _KNOWN[cls, parts] = term
        return term

    def settle(self, *parts: Any) -> None:
        """Names the parts, when the term is first made."""

    def rebuilt(self, change: Callable[[Any], Any]) -> Any:
        """With `change` applied to each child, and simplified again."""
        return self


def walk(*roots: Term) -> list[Any]:
    """Each term once, after its children."""
    found: dict[Term, None] = {}
    stack = [(x, False) for x in reversed(roots)]
    while stack:
        term, opened = stack.pop()
        if opened:
            found[term] = None
        elif term not in found:
            stack += [(term, True), *((x, False) for x in reversed(term.children))]
    return list(found)


def rewriter(rule: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Applies a rule to every term, from the leaves up."""
    change = functools.cache(lambda term: rule(term.rebuilt(change)))
    return change


def substitution(values: Mapping[Any, Any]) -> Callable[[Any], Any]:
    """Puts indices in the place of variables."""
    values = {old: new for old, new in values.items() if new is not old.index}

    @functools.cache
    def change(term: Any) -> Any:
        if term in values:
            return values[term]
        return term if term.variables.isdisjoint(values) else term.rebuilt(change)

    return change
