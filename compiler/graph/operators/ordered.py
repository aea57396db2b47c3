"""Scatters whose results do not depend on the order in which threads arrive.

They use only atomics on integers, which commute exactly, and so they need no sort.
"""

import math
from collections.abc import Sequence

from ..buffers import View
from ..builder import GraphBuilder, Update
from ..expressions import Expr, constant, masked, value_of, where
from ..functions import is_nan, rint, times_power_of_two
from ..indices import Index, Indices, dense_strides, linearize
from ..types import F32, F64, S32, S64, Type

_SPARE_BITS = 8  # that a sum keeps beyond its type's precision


def _filled_like(graph: GraphBuilder, like: View, type: Type) -> View:
    return graph.map(like.shape, lambda _: constant(0, type), like.strides)


def overwritten(graph: GraphBuilder, start: View, space: Sequence[int], update: Update) -> View:
    """Of several values for one element, the last one stays."""
    type = value_of(math.prod(space)).type

    def numbered(i: Indices) -> tuple[Sequence[Index], Expr, Expr]:
        place, _, guard = update(i)
        return place, value_of(linearize(i, dense_strides(space)), type), guard

    last = graph.scatter("max", _filled_like(graph, start, type), space, numbered)

    def if_last(i: Indices) -> tuple[Sequence[Index], Expr, Expr]:
        place, value, guard = update(i)
        return place, value, masked(guard, last[place].eq(numbered(i)[1]), False)

    return graph.scatter("", start, space, if_last)


def _exponent(x: Expr) -> Expr:
    """The field of a float, as an integer."""
    return (abs(x).reinterpreted() >> (23 if x.type is F32 else 52)).to(S32)


def summed(graph: GraphBuilder, start: View, space: Sequence[int], update: Update) -> View:
    """Adds in fixed point, at a scale that each element takes from its largest term.

    A term is cut into limbs, each so short that the sum of all terms fits in 64 bits.
    """
    precision, bias = (24, 127) if start.type is F32 else (53, 1023)
    limb_bits = min(62 - math.prod(space).bit_length(), 52)

    def finite(i: Indices) -> tuple[Sequence[Index], Expr, Expr]:
        place, value, guard = update(i)
        return place, value, masked(guard, abs(value) < math.inf, False)

    def exponent(i: Indices) -> tuple[Sequence[Index], Expr, Expr]:
        place, value, guard = finite(i)
        return place, _exponent(value), guard

    exponents = graph.scatter("max", _filled_like(graph, start, S32), space, exponent)

    def scale(place: Sequence[Index]) -> Expr:
        """The power of two that brings the largest term just within a limb."""
        return limb_bits - 1 + bias - exponents[place]

    def limb(number: int) -> View:
        def part(i: Indices) -> tuple[Sequence[Index], Expr, Expr]:
            place, value, guard = finite(i)
            rest = times_power_of_two(value.to(F64), scale(place))
            for _ in range(number):
                rest = (rest - rint(rest)) * 2.0**limb_bits
            return place, rint(rest).to(S64), guard

        return graph.scatter("add", _filled_like(graph, start, S64), space, part)

    limbs = [*map(limb, range(math.ceil((precision + _SPARE_BITS) / limb_bits)))]

    def not_finite(i: Indices) -> tuple[Sequence[Index], Expr, Expr]:
        place, value, guard = update(i)
        return place, value, masked(guard, ~(abs(value) < math.inf), False)

    # Infinities and NaN give the same sum in any order.
    base = graph.scatter("add", start, space, not_finite)

    def total(i: Indices) -> Expr:
        scaled = limbs[-1][i].to(F64)
        for higher in reversed(limbs[:-1]):
            scaled = scaled * 2.0**-limb_bits + higher[i].to(F64)
        result = (base[i].to(F64) + times_power_of_two(scaled, -scale(i))).to(start.type)
        result = where(scaled.eq(0), base[i], result)  # A zero keeps its sign.
        return where(is_nan(result), math.nan, result)  # A NaN's bits depend on the order.

    return graph.map(start.shape, total, start.strides)
