"""The conditions under which a thread gets somewhere, and the joining of paths that meet again."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from .values import (
    Value,
    address,
    all_of,
    binary,
    constant,
    inverted,
    made,
    select,
    undefined,
    unknown,
    walk,
)

Path = tuple[Value, ...]  # conditions that all hold, in the order in which they were decided
_MOST_CASES = 257


class State(NamedTuple):
    path: Path
    values: dict[Hashable, Value]  # of registers, and of the bytes of memory that were written

    def given(self, condition: Value) -> "State":
        return State((*self.path, condition), dict(self.values))


def _before(key: Hashable, like: Value) -> Value:
    """A byte of memory has a value before it is written, and a register has none."""
    first = getattr(key, "first_value", None)
    return first() if first else undefined(like.bits)


def merged(states: Sequence[State]) -> State:
    """One state for paths that exclude each other. Its selections follow their branches."""
    # The latest branch is undone first. Any order would be right, with longer conditions.
    states = sorted(states, key=lambda state: len(state.path))
    while len(states) > 1:
        last = states.pop()
        other = max(states[:-9:-1], key=lambda state: _shared(state.path, last.path))
        states = [state for state in states if state is not other]
        states = sorted([*states, _pair(last, other)], key=lambda state: len(state.path))
    return states[0]


def _shared(a: Path, b: Path) -> int:
    differing = (at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x is not y)
    return next(differing, min(len(a), len(b)))


def _pair(a: State, b: State) -> State:
    shared = _shared(a.path, b.path)
    ours, theirs = a.path[shared:], b.path[shared:]
    opposed = bool(ours and theirs) and ours[0] is inverted(theirs[0])
    condition, values = ours[0] if opposed else all_of(ours), {}
    for key, like in (a.values | b.values).items():
        yes, no = (x.values.get(key) or _before(key, like) for x in (a, b))
        values[key] = select(condition, yes, no)
    if opposed and len(ours) == len(theirs) == 1:
        return State(a.path[:shared], values)
    return State((*a.path[:shared], binary("or", all_of(ours), all_of(theirs))), values)


def widened(before: State | None, now: State) -> State | None:
    """A state that covers both, in which all that differs is unknown. None if `before` does."""
    if before is None:
        return State((unknown(1),), now.values)
    values = before.values | {
        key: _wider(before.values.get(key), x) for key, x in now.values.items()
    }
    return None if values == before.values else State(before.path, values)


def _wider(old: Value | None, new: Value) -> Value:
    if old and (old is new or old.op == "symbol" and old.detail.startswith("any")):
        return old
    if old and old.op == new.op == "address" and old.detail == new.detail:
        return address(old.detail, _wider(old.operands[0], new.operands[0]))
    return unknown(new.bits, "any")


def _cases(root: Value) -> tuple[Value, list[Value]] | None:
    """If it depends on one value with a small range: that value, and this one in each case."""
    for value in walk([root], _Seen()):
        varying = [x.cases for x in value.operands if x.number is None]
        pivot = varying[0] and varying[0][0] if varying else None
        low, high = value.facts.low, value.facts.high
        value.cases = ()
        if pivot and all(x and x[0] is pivot for x in varying):
            count = len(varying[0][1])
            columns = [x.cases[1] if x.number is None else [x] * count for x in value.operands]
            results = [
                made(value.op, value.bits, x, value.detail) for x in zip(*columns, strict=True)
            ]
            value.cases = (pivot, results) * all(x.number is not None for x in results)
        if not value.cases and 0 < high - low < _MOST_CASES:
            value.cases = value, [constant(value.bits, x) for x in range(low, high + 1)]
    return root.cases or None


class _Seen:
    def __contains__(self, value: Value) -> bool:
        return value.cases is not None


def may_hold(path: Path) -> bool:
    """False only if no input takes the path. That ends a loop whose count has a small range."""
    if path[-1].number is not None or not (last := _cases(path[-1])):
        return path[-1].number != 0
    related = [x[1] for x in map(_cases, path) if x and x[0] is last[0]]
    return any(all(x.number for x in case) for case in zip(*related, strict=True))
