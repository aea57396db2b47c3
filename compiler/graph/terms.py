"""Immutable trees of which each exists once, so that comparing two is comparing addresses."""

import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

SHALLOW = 32  # Recursion goes down trees of this height. Higher ones are taken from the bottom up.
_KNOWN: "weakref.WeakValueDictionary[tuple[Any, ...], Any]" = weakref.WeakValueDictionary()


def _sort_key(part: Any) -> int:
    """Like `hash`, but the same in every process, so that a kernel's text is too."""
    if isinstance(part, tuple):
        return hash(tuple(map(_sort_key, part)))
    if isinstance(part, int):
        return 2 * part  # -1 and -2 have one hash.
    return part.sort_key if hasattr(part, "sort_key") else zlib.crc32(str(part).encode())


def terms_in(parts: Iterable[Any]) -> Iterator["Term"]:
    for part in parts:
        if isinstance(part, Term):
            yield part
        elif isinstance(part, tuple):
            yield from terms_in(part)


def changed(part: Any, change: Callable[[Any], Any]) -> Any:
    """A term, or tuples of terms and other things, with `change` applied to each term."""
    if type(part) is not tuple:
        return change(part) if isinstance(part, Term) else part
    return tuple([change(x) if isinstance(x, Term) else changed(x, change) for x in part])


class Term:
    parts: tuple[Any, ...]
    children: tuple["Term", ...]
    variables: frozenset[Any]
    height: int
    sort_key: int
    op = ""  # An expression has its operation here.

    def __new__(cls, *parts: Any) -> Self:
        term = _KNOWN.get((cls, parts))
        if term is None:
            term = super().__new__(cls)
            term.parts = parts
            term.children = children = tuple(terms_in(parts))
            term.variables = frozenset().union(*[child.variables for child in children])
            term.height = 1 + max([child.height for child in children], default=0)
            term.sort_key = _sort_key((cls.__name__, parts))
            term.settle(*parts)
            _KNOWN[cls, parts] = term
        return term

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.parts

    def settle(self, *parts: Any) -> None:
        """Names the parts, when the term is first made."""

    def rebuilt(self, change: Callable[[Any], Any]) -> Any:
        """With `change` applied to each child, and simplified again."""
        return self


def walk(*roots: Term, skips: Callable[[Term], bool] | None = None) -> list[Any]:
    """Each term once, after its children."""
    visited: dict[Term, None] = {}
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        term, is_open = stack.pop()
        if is_open:
            visited[term] = None
        elif term not in visited and not (skips and skips(term)):
            stack.append((term, True))
            stack += [(child, False) for child in reversed(term.children)]
    return list(visited)


def _remembering(
    rebuild: Callable[[Any, Any], Any], done: dict[Any, Any], stays: Callable[[Term], bool]
) -> Callable[[Any], Any]:
    def change(term: Any) -> Any:
        if term in done:
            return done[term]
        if stays(term):
            return term
        if term.height > SHALLOW:
            for deep in walk(*term.children, skips=needs_no_walk):
                done[deep] = rebuild(deep, change)
        done[term] = result = rebuild(term, change)
        return result

    def needs_no_walk(term: Term) -> bool:
        return term.height <= SHALLOW or term in done or stays(term)

    return change


def rewriter(rule: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Applies a rule to every term, from the leaves up."""
    return _remembering(lambda term, change: rule(term.rebuilt(change)), {}, lambda _: False)


def replacing(values: Mapping[Any, Any]) -> Callable[[Any], Any]:
    """Puts other terms in the place of whole terms, and looks no further into those."""
    return _remembering(lambda term, change: term.rebuilt(change), dict(values), lambda _: False)


def substitution(values: Mapping[Any, Any]) -> Callable[[Any], Any]:
    """Puts indices in the place of variables."""
    values = {old: new for old, new in values.items() if new is not old.index}
    is_free = frozenset(values).isdisjoint
    return _remembering(
        lambda term, change: term.rebuilt(change), values, lambda term: is_free(term.variables)
    )
