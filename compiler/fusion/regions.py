"""Regions, each of which becomes one kernel, and what makes a list of them valid."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..graph.buffers import Buffer
from ..graph.expressions import TRUE, Expr
from ..graph.graph import Stage, require, validate_order
from ..graph.indices import Index, Quotient, Remainder, transparent
from ..graph.nodes import Attention, Loop, Matmul, Node
from ..graph.terms import walk
from .work import Store, Work

_MOST_COUNTED = 1 << 14  # points of a kernel, for which each stored element is marked off


class Export(Loop):
    """It stores a block's part of its output, which the blocks of one kernel fill together."""


class Region(Node):
    """Its `anchor` sets its grid. Maps that were inlined into the anchor are its prologue."""

    anchor: Node

    @property
    def members(self) -> tuple[Node, ...]:
        return (self.anchor,)

    def writes(self) -> Iterator[tuple[Buffer, Index, Expr]]:
        """Each array, with the offset at which a point of the kernel stores, and whether to."""
        raise NotImplementedError

    @functools.cached_property
    def outputs(self) -> tuple[Buffer, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return tuple(dict.fromkeys(buffer for buffer, _, _ in self.writes()))

    @functools.cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        own = {buffer for member in self.members for buffer in member.outputs}
        read = (buffer for member in self.members for buffer in member.inputs)
        return tuple(dict.fromkeys(x for x in read if x not in own and not x.is_on_chip))

    @property
    def heading(self) -> str:
        return "region"

    def describe(self) -> str:
        return f"{self.heading}({', '.join(map(str, self.inputs))})"

    def __str__(self) -> str:
        return "\n    ".join([repr(self), *map(str, self.members)])


class LoopRegion(Region):
    """Maps, reductions, scans and scatters over one grid of rows and columns."""

    anchor: Loop  # pyright: ignore[reportIncompatibleVariableOverride]
    loops: tuple[Loop, ...]
    work: Work
    unplaced: tuple[Store, ...]  # in the anchor's own indices, if all members are maps over those

    @property
    def members(self) -> tuple[Node, ...]:
        return self.loops

    def writes(self) -> Iterator[tuple[Buffer, Index, Expr]]:
        return ((store.buffer, store.offset, store.guard) for store in self.work.stores)

    @property
    def heading(self) -> str:
        return f"{self.work.row.size} rows of {self.work.column.size}"


class MatmulRegion(Region):
    """A block leaves its sums in `tile`, and runs the epilogue on them."""

    anchor: Matmul  # pyright: ignore[reportIncompatibleVariableOverride]
    tile: Buffer
    epilogue: tuple[Loop, ...]

    @property
    def members(self) -> tuple[Node, ...]:
        return self.anchor, *self.epilogue

    @property
    def exports(self) -> list[Export]:
        return [node for node in self.epilogue if isinstance(node, Export)]

    def writes(self) -> Iterator[tuple[Buffer, Index, Expr]]:
        return ((node.output, node.place, node.guard) for node in self.exports)


class AttentionRegion(Region):
    anchor: Attention  # pyright: ignore[reportIncompatibleVariableOverride]

    def writes(self) -> Iterator[tuple[Buffer, Index, Expr]]:
        for buffer, place in zip(self.anchor.results, self.anchor.places, strict=True):
            yield buffer, place, TRUE
        for buffer, place, _ in self.anchor.exports:
            yield buffer, place, TRUE


class Regions(Stage[Node]):
    """Its steps are regions, calls, and the empty arrays that scatters fill."""


@functools.lru_cache(maxsize=4096)
def _elements_reached(place: Index, guard: Expr) -> int:
    """It is exact for a small kernel, and an upper bound for a large one."""
    variables = place.variables | guard.variables
    if math.prod(variable.size for variable in variables) > _MOST_COUNTED:
        return min(math.prod(variable.size for variable in place.variables), place.high + 1)
    grid = np.indices([variable.size for variable in variables], sparse=True)
    values: dict[Any, Any] = dict(zip(variables, grid, strict=True))
    for term in walk(place, guard):
        if isinstance(term, Index):
            values[term] = term.constant + sum(values[atom] * n for atom, n in term.terms)
        elif isinstance(term, Quotient | Remainder):
            values[term] = np.divmod(values[term.of], term.divisor)[isinstance(term, Remainder)]
        elif term.op == "constant":
            values[term] = term.number
        elif term.op:
            first, *others = (values[child] for child in term.children)
            values[term] = first < 0 if term.op == "negative" else first & others[0]
    offsets, is_stored = np.broadcast_arrays(values[place], values[guard])
    return len(np.unique(offsets[is_stored]))


def validate(regions: Regions) -> None:
    validate_order(regions)
    for region in regions.steps:
        for buffer, place, guard in region.writes() if isinstance(region, Region) else ():
            if not buffer.base:
                elements = min(math.prod(buffer.shape), buffer.storage_size)
                is_whole = _elements_reached(transparent(place), transparent(guard)) >= elements
                require(is_whole, repr(region), f"leaves a part of {buffer} unwritten")
