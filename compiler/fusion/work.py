"""What one kernel has to do: stores over a grid of rows and columns, and reductions along rows."""

import functools
import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ..graph.expressions import Expr
from ..graph.indices import ZERO, Index, Variable
from ..graph.nodes import Node
from ..graph.terms import Term, substitution, walk

COLLECTIVES = ("reduce", "scan")
_FREE = ("constant", "load", "bits", "narrow", "after")
_COSTS = {
    "div": 10,
    "sqrt": 10,
    "rem": 20,
    "centred": 4,
}  # in instructions; other operations take one


class Target(NamedTuple):
    """What a schedule depends on of a device."""

    arch: int = 90
    multiprocessors: int = 132
    has_clusters: bool = False
    shared_bytes: int = 227 << 10  # that a block can have
    is_gpu: bool = True


class Store(NamedTuple):
    node: Node
    offset: Index
    value: Expr
    guard: Expr
    in_every_column: bool  # and not once for each row


class Access(NamedTuple):
    node: Node
    offset: Index


def instruction_count(*roots: Term) -> int:
    """About how many instructions they take."""
    found = (x for x in walk(*roots) if isinstance(x, Expr) and x.op not in _FREE)
    return sum(_COSTS.get(x.op, 1) for x in found)


def loads(*roots: Term) -> list[Access]:
    return [Access(*x.arguments) for x in walk(*roots) if isinstance(x, Expr) and x.op == "load"]


def bytes_moved(access: Access) -> int:
    reached = math.prod(variable.size for variable in access.offset.variables)
    return min(reached, access.node.memory.storage_size) * access.node.type.size


def first_step(offset: Index, variable: Variable) -> float:
    """How far apart neighbours along a variable lie. It is infinite if they do not move apart."""
    step = offset.step(variable)
    if step is None:
        origin = dict.fromkeys(offset.variables, ZERO)
        for distance in (1, variable.size - 1):  # Under a quotient, the first step may go nowhere.
            moved = substitution(origin | {variable: ZERO + distance})(offset)
            moved -= substitution(origin)(offset)
            if moved is not ZERO:
                return 1 << 40 if moved.terms else abs(moved.constant) / distance
    return abs(step or math.inf)


@dataclass(frozen=True)
class Work:
    """What one kernel stores, over a grid of rows and columns."""

    row: Variable
    column: Variable
    stores: tuple[Store, ...]

    @functools.cached_property
    def roots(self) -> list[Term]:
        return [x for store in self.stores for x in (store.offset, store.value, store.guard)]

    @functools.cached_property
    def accesses(self) -> list[Access]:
        return loads(*self.roots) + [Access(store.node, store.offset) for store in self.stores]

    @property
    def bytes_moved(self) -> int:
        """An array that is read at several offsets counts at most once."""
        read = Counter[Node]()
        for access in loads(*self.roots):
            read[access.node] += bytes_moved(access)
        stored = sum(map(bytes_moved, self.accesses[-len(self.stores) :]))
        return stored + sum(
            min(size, x.memory.storage_size * x.type.size) for x, size in read.items()
        )

    @functools.cached_property
    def collectives(self) -> list[Expr]:
        return [x for x in walk(*self.roots) if isinstance(x, Expr) and x.op in COLLECTIVES]

    @functools.cached_property
    def instruction_count(self) -> int:
        return instruction_count(*self.roots)

    @property
    def scans(self) -> bool:
        return any(x.op == "scan" for x in self.collectives)

    @functools.cached_property
    def passes(self) -> int:
        """Over a row, if none of it stays in registers."""
        stored = (x for x in self.stores if x.in_every_column)
        last = (1 + depth(x.value, streaming=True) for x in stored)
        return max([1, depth(*self.collectives, streaming=True), *last])

    @property
    def runs_along_columns(self) -> bool:
        """Whether more of its bytes lie side by side along a row than down a column."""

        def vote(access: Access) -> int:
            along, down = (first_step(access.offset, x) for x in (self.column, self.row))
            return bytes_moved(access) * ((along < down) - (down < along))

        return self.column.size > 1 and (self.row.size == 1 or sum(map(vote, self.accesses)) >= 0)


def depth(*roots: Term, streaming: bool = False) -> int:
    """How many passes over the row must end before they are known.

    In `streaming`, a centred reduction shares the pass that finds its centre.
    """
    depths: dict[Term, int] = {}
    for term in walk(*roots):
        reduces = isinstance(term, Expr) and term.op == "reduce"
        depths[term] = reduces + max((depths[x] for x in term.children), default=0)
        if streaming and reduces and term.arguments[1].op == "centred":
            _, centre, *values = term.arguments[1].arguments
            depths[term] = max(depths[centre], *(depths[x] + 1 for x in values))
    return max(depths.values(), default=0)
