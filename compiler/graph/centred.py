"""Reductions about a centre that is itself a reduction of the row: softmax, variance and argmax.

A thread can work about a centre of its own, and correct its share once the row's is known.
So a row that does not fit in registers is read once for both.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from . import functions as f
from .expressions import Expr, apply, constant, fma, identity, where

State = tuple[Expr, ...]
Local = Callable[[str, Expr], Expr]  # reduces over one thread's elements in one step


class Exponentials(NamedTuple):
    """The state is the largest so far, and the sum (Milakov and Gimelshein, 2018)."""

    exp: Callable[[Expr], Expr]

    def term(self, centre: Expr, x: Expr) -> Expr:
        return self.exp(x - centre)

    def start(self, x: Expr) -> State:
        return constant(x.type.lowest, x.type), constant(0, x.type)

    def step(self, state: State, inside: Expr, local: Local, x: Expr) -> State:
        (before, total) = state
        x = where(inside, x, identity("max", x.type))
        largest = before.max(local("max", x))
        return largest, fma(total, self.term(largest, before), local("add", self.term(largest, x)))

    def share(self, state: State, centre: Expr) -> Expr:
        return state[1] * self.term(centre, state[0])


class Squares:
    """The state is the count, the total, a centre, and the sums of distances and their squares.

    The centre follows the mean. The sum of distances corrects for its rounding.
    """

    def term(self, centre: Expr, x: Expr) -> Expr:
        return (x - centre) * (x - centre)

    def start(self, x: Expr) -> State:
        return (constant(0, x.type),) * 5

    def step(self, state: State, inside: Expr, local: Local, x: Expr) -> State:
        def summed(value: Expr) -> Expr:
            return local("add", where(inside, value, 0))

        before, total, old, distances, _ = state
        count = before + summed(constant(1, x.type))
        total = total + summed(x)
        centre = f.quick_quotient(total, count.max(1))
        distances = fma(before, old - centre, distances) + summed(x - centre)
        squares = self.share(state, centre) + summed(self.term(centre, x))
        return count, total, centre, distances, squares

    def share(self, state: State, centre: Expr) -> Expr:
        count, _, old, distances, squares = state
        return fma(old - centre, fma(count, old - centre, distances * 2), squares)


class Distances(Squares):
    """Their sum shows by how much the centre, which was rounded, misses the mean."""

    def term(self, centre: Expr, x: Expr) -> Expr:
        return x - centre

    def share(self, state: State, centre: Expr) -> Expr:
        count, _, old, distances, _ = state
        return fma(count, old - centre, distances)


def matches(x: Expr, best: Expr) -> Expr:
    return x.eq(best) | f.is_nan(x) if x.type.is_float else x.to(best.type).eq(best)


class Positions(NamedTuple):
    """The state is the extreme so far, and its first position."""

    op: str

    def term(self, centre: Expr, x: Expr, position: Expr) -> Expr:
        return where(matches(x, centre), position, identity("min", position.type))

    def start(self, x: Expr, position: Expr) -> State:
        return identity(self.op, x.type), identity("min", position.type)

    def step(self, state: State, inside: Expr, local: Local, x: Expr, position: Expr) -> State:
        own = local(self.op, where(inside, x, identity(self.op, x.type)))
        first = local("min", where(inside, self.term(own, x, position), self.start(x, position)[1]))
        best = apply(self.op, state[0], own)
        return best, self.term(best, *state).min(self.term(best, own, first))

    def share(self, state: State, centre: Expr) -> Expr:
        return self.term(centre, *state)


KINDS: dict[str, Any] = {"exp": Exponentials(f.exp), "quick_exp": Exponentials(f.quick_exp)}
KINDS |= {
    "square": Squares(),
    "distance": Distances(),
    "max": Positions("max"),
    "min": Positions("min"),
}


def centred(kind: str, centre: Expr, *values: Expr) -> Expr:
    """One term of a reduction in `KINDS`. The centre is the same for all its terms."""
    return Expr(
        "centred", values[-1].type.compute_type, kind, *(x.widened for x in (centre, *values))
    )
