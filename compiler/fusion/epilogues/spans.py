"""What one block of a matmul holds of each axis, and how a later node's variables follow that."""

import math
from typing import Any, NamedTuple

from ...graph.expressions import Expr, below, value_of
from ...graph.indices import ZERO, Index, Variable, dense_strides, linearize, transparent
from ...graph.padding import row_of_tile


class Span(NamedTuple):
    """What a block holds of one axis of the result: `size` elements, `spacing` apart."""

    block: Index
    blocks: int
    size: int
    spacing: int = 1
    is_padded: bool = False  # to a bucket, along this axis

    @property
    def origin(self) -> Index:
        first = self.block // self.spacing * (self.size * self.spacing)
        return first + self.block % self.spacing


class UnfitError(Exception):
    """The node needs elements that other blocks hold."""


class Axis(NamedTuple):
    """Variables of a node that count as one, the first of them slowest."""

    variables: tuple[Variable, ...]
    span: Span | None = None  # A block holds all of an axis that has none.
    is_reduced: bool = False

    @property
    def sizes(self) -> list[int]:
        return [variable.size for variable in self.variables]

    @property
    def size(self) -> int:
        return self.span.size if self.span else math.prod(self.sizes)

    @property
    def coordinate(self) -> Index:
        return linearize([variable.index for variable in self.variables], dense_strides(self.sizes))

    def whole(self, local: Index) -> Index:
        if self.span is None:
            return local
        return row_of_tile(self.span.origin + local * self.span.spacing, self.span.is_padded)

    def inside(self, local: Index) -> Expr:
        return below(self.whole(local), math.prod(self.sizes))

    def local(self, coordinate: Index) -> Index:
        coordinate = transparent(coordinate)
        if self.span is None or self.span.blocks == 1:
            return coordinate
        apart = coordinate - self.span.origin
        spacing = self.span.spacing
        leaves = apart.low < 0 or apart.high >= self.size * spacing or (apart % spacing).high
        if leaves or apart.variables & self.span.block.variables:
            raise UnfitError
        return apart // spacing

    @property
    def existing(self) -> Expr:
        """How many of the block's elements exist."""
        left = math.prod(self.sizes) - transparent(self.whole(ZERO))
        spacing = self.span.spacing if self.span else 1
        return value_of((left + spacing - 1) // spacing).max(0).min(self.size)


def followed(span: Span, at: Index, reduced: set[Variable], taken: set[Variable]) -> Axis | None:
    """The leading variables of an index, if the rest of it never leaves a block."""
    chain: list[Any] = []
    step, rest = 1, at
    for atom, factor in at.terms:
        if not isinstance(atom, Variable) or atom in taken or factor < 0:
            break
        if chain and ((atom in reduced) != (chain[0] in reduced) or step != factor * atom.size):
            break
        chain.append(atom)
        step = factor
        rest -= atom.index * factor
    fits = rest.low >= 0 and rest.high < step and not span.size % step
    if not fits or step > 1 and span.spacing > 1 or not chain and span.blocks > 1:
        return None
    if math.prod(variable.size for variable in chain) * step > span.blocks * span.size:
        return None  # It reaches past the last block, as a `cat` or a padding does.
    is_reduced = bool(chain) and chain[0] in reduced
    return Axis(tuple(chain), span._replace(size=span.size // step), is_reduced)
