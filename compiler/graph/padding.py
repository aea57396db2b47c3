"""Sizes that are known only at run time.

A graph is planned at the largest sizes of a bucket, so its arrays have room to spare along some
axes. What lies in that padding means nothing, and whatever combines elements must leave it out.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .expressions import TRUE, Expr, all_of, apply, as_index, below, value_of
from .indices import ZERO, Index, delinearize, opaque, weighted

ROW_GRANULE = 8  # A matmul's epilogue may store so many neighbouring rows as one vector.


def times(index: Index, size: Index) -> Index:
    """A size's constant factor stays in sight, so that alignment does."""
    if not index.terms:
        return size * index.constant
    parts = [(index, size.constant)]
    for atom, factor in size.terms:
        most = max(index.high, -index.low) * (atom.size - 1)
        type = value_of(most).type
        product = value_of(index, type) * value_of(atom.index, type)
        parts.append((as_index(product, most + 1), factor))
    return weighted(parts)


def row_of_tile(index: Index, is_padded: bool) -> Index:
    """A matmul that `is_padded` to a bucket makes no use of whole tiles that fill its rows."""
    return opaque(index, index.high + 1, ROW_GRANULE) if is_padded and index.terms else index


def _divided(index: Index, size: Index) -> tuple[Index, Index]:
    """The quotient and the remainder. The size is a constant, or a multiple of one `Size`."""
    if not size.terms:
        return index // size.constant, index % size.constant
    ((atom, factor),) = size.terms
    whole = index // factor
    type = value_of(max(whole.high, atom.size)).type
    above, under = value_of(whole, type), value_of(atom.index, type)
    remainder = as_index(apply("rem", above, under), atom.size - 1)
    return as_index(above / under, whole.high + 1), remainder * factor + index % factor


class Digit(NamedTuple):
    """An axis, or one of several that a reshape has merged. Each keeps its own padding."""

    room: int
    extent: Index  # how much of the room is in use

    def holds(self, place: Index) -> Expr:
        return TRUE if self.extent is ZERO + self.room else below(place, self.extent)


class Padding(NamedTuple):
    """Which elements of a padded array exist. Each axis has its digits, the slowest first."""

    axes: Sequence[Sequence[Digit]]

    def _digits(self, indices: Sequence[Index]) -> Iterable[tuple[Digit, Index]]:
        for digits, index in zip(self.axes, indices, strict=True):
            yield from zip(digits, delinearize(index, [x.room for x in digits]), strict=True)

    def holds(self, indices: Sequence[Index]) -> Expr:
        return all_of(digit.holds(place) for digit, place in self._digits(indices))

    def position(self, indices: Sequence[Index]) -> Index:
        """How many elements that exist come before this one."""
        position = ZERO
        for digit, place in self._digits(indices):
            position = times(position, digit.extent) + place
        return position

    def indices(self, position: Index) -> tuple[Index, ...]:
        """The inverse of `position`."""
        _, *others = (digit for digits in self.axes for digit in digits)
        offset, step = ZERO, 1
        for digit in reversed(others):
            position, place = _divided(position, digit.extent)
            offset += place * step
            step *= digit.room
        shape = [math.prod(digit.room for digit in digits) for digits in self.axes]
        return delinearize(offset + position * step, shape)


Extents = Mapping[Any, tuple[Digit, ...]]  # by buffer: the digits of an offset, the slowest first


class RuntimeLayout(NamedTuple):
    """How an array that the caller sees really lies in memory, where it has no padding.

    Fusion and scheduling see only the padded array. A load from its padding gives zero, and a
    store to it is left out.
    """

    digits: tuple[Digit, ...]  # of an offset in the padded array, the slowest first
    strides: tuple[Index, ...]  # in memory, of each digit
    length: Index  # from the first element to the last
    source: int  # the input that has the caller's shape, strides and offset

    @property
    def is_prefix(self) -> bool:
        """Whether it lies as the padded array does, and merely ends sooner."""
        return self.strides == (ZERO + 1,)

    def located(self, offset: Index) -> tuple[Index, Expr]:
        """The offset in memory, and whether the element exists."""
        places = delinearize(offset, [digit.room for digit in self.digits])
        real = sum(map(times, places, self.strides), ZERO)
        return real, all_of(map(Digit.holds, self.digits, places))
