"""Sums of a few rows into a large table of zeros, as in an embedding's gradient.

The first update of each row leads it, and only the others are added by atomics, into an array of
the updates' size. The table is then a map, which is written once and can join what follows.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..buffers import Shape, View, indices_of, placed_at, variables_of
from ..builder import Body, GraphBuilder, Update
from ..expressions import Expr, and_then, as_index, constant, masked, value_of
from ..indices import Index, Indices, Variable, delinearize, number_of, with_index

_LEAST_ELEMENTS, _LEAST_ROW = 1 << 16, 8  # For less, the further kernels do not pay.
Adder = Callable[[View, Sequence[int], Update], View]  # a scatter that adds


class Rows(NamedTuple):
    """Updates whose place is from data along one axis, and covers the others whole."""

    axis: int
    keys: list[Variable]  # that number the rows of updates
    others: dict[int, Variable]  # by the table's axis


def sparse_rows(shape: Shape, space: Sequence[int], update: Update) -> Rows | None:
    """None unless there are far fewer rows of updates than the table has."""
    place, _, guard = update(indices_of(space))
    from_data = [axis for axis, index in enumerate(place) if index.is_from_data]
    if len(from_data) != 1 or math.prod(shape) < _LEAST_ELEMENTS:
        return None
    (axis,) = from_data
    variables = [variable for variable in variables_of(space) if variable.size > 1]
    keys = [variable for variable in variables if variable in place[axis].variables]
    unused = {variable.index: variable for variable in variables if variable not in keys}
    others = {}
    for own, size in enumerate(shape):
        if own != axis and size > 1:
            if place[own] not in unused or unused[place[own]].size != size:
                return None
            others[own] = unused.pop(place[own])
    is_sparse = 2 * math.prod(key.size for key in keys) <= shape[axis]
    is_wide = math.prod(shape) >= _LEAST_ROW * shape[axis]
    fits = not unused and guard.variables.issubset(keys)
    return Rows(axis, keys, others) if fits and is_sparse and is_wide else None


def summed_rows(
    graph: GraphBuilder, shape: Shape, space: Sequence[int], update: Update, rows: Rows, add: Adder
) -> Body:
    place, value, guard = update(indices_of(space))
    axis, sizes = rows.axis, [key.size for key in rows.keys]
    count = math.prod(sizes)

    def numbered(i: Indices) -> tuple[Sequence[Index], Expr, Expr]:
        row, exists = (
            placed_at(x, rows.keys, delinearize(i[0], sizes)) for x in (place[axis], guard)
        )
        return [row], value_of(i[0]), exists

    nobody = graph.map([shape[axis]], lambda _: value_of(count))
    leaders = graph.scatter("min", nobody, [count], numbered)

    def unless_leader(_: Indices) -> tuple[Sequence[Index], Expr, Expr]:
        leader = leaders[[place[axis]]]
        follows = and_then(guard, leader.ne(value_of(number_of(*rows.keys))))
        return with_index((*place,), axis, as_index(leader, count)), value, follows

    zeros = graph.map(with_index(shape, axis, count), lambda _: constant(0, value.type))
    followers = add(zeros, space, unless_leader)

    def total(i: Indices) -> Expr:
        leader = leaders[[i[axis]]]
        number = as_index(leader, count)
        variables = [*rows.keys, *rows.others.values()]
        first = placed_at(
            value, variables, [*delinearize(number, sizes), *(i[n] for n in rows.others)]
        )
        return masked(leader < count, first + followers[with_index(i, axis, number)])

    return total
