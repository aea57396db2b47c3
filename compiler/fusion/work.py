"""What one kernel has to do: stores over a grid of rows and columns, and reductions along rows."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..graph.buffers import Buffer
from ..graph.expressions import Expr
from ..graph.indices import ZERO, Index, Variable
from ..graph.nodes import Loop, Reduce
from ..graph.terms import Term, substitution, walk

COLLECTIVES = ("reduce", "scan")
# In instructions. Other operations take one.
_COSTS = {"div": 10, "sqrt": 10, "rem": 20, "centred": 4}
_COSTS |= dict.fromkeys(("", "constant", "load", "bits", "narrow", "after"), 0)


class BandReduce(Reduce):
    """It combines each column over each band of rows. Its axes are the band, column and row.

    A kernel that reduces along the rows can do that too, if each of its blocks takes one band.
    """

    rows: int  # in all. The last band may reach beyond them.


class Access(NamedTuple):
    buffer: Buffer
    offset: Index


class Store(NamedTuple):
    node: Loop
    offset: Index
    value: Expr
    guard: Expr
    in_every_column: bool  # and not once for each row
    is_for_band: bool = False  # Then a block combines the values of all its rows, and stores once.

    @property
    def buffer(self) -> Buffer:
        return self.node.output

    def changed(self, change: Callable[[Any], Any]) -> "Store":
        offset, value, guard = map(change, (self.offset, self.value, self.guard))
        return self._replace(offset=offset, value=value, guard=guard)


def instruction_count(*roots: Term) -> int:
    """About how many instructions they take."""
    return sum(_COSTS.get(term.op, 1) for term in walk(*roots))


def loads(*roots: Term) -> list[Access]:
    return [Access(*term.arguments) for term in walk(*roots) if term.op == "load"]


def families_of(accesses: Iterable[Access]) -> dict[Access, list[int]]:
    """The accesses that differ only by a constant, as those of a window do, with the constants."""
    families: dict[Access, list[int]] = {}
    for buffer, offset in accesses:
        families.setdefault(Access(buffer, offset - offset.constant), []).append(offset.constant)
    return families


def bytes_moved(access: Access) -> int:
    reached = math.prod(variable.size for variable in access.offset.variables)
    return min(reached, access.buffer.memory.storage_size) * access.buffer.type.size


@functools.lru_cache(maxsize=1 << 13)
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
    band: int = 0  # the rows that each block goes through, if it keeps results between them

    @functools.cached_property
    def roots(self) -> list[Term]:
        return [term for store in self.stores for term in (store.offset, store.value, store.guard)]

    @functools.cached_property
    def reads(self) -> list[Access]:
        return loads(*self.roots)

    @functools.cached_property
    def writes(self) -> list[Access]:
        return [Access(store.buffer, store.offset) for store in self.stores]

    @property
    def accesses(self) -> list[Access]:
        return self.reads + self.writes

    @property
    def bytes_moved(self) -> int:
        """An array that is read at several offsets counts at most once."""
        read = Counter[Buffer]()
        for access in self.reads:
            read[access.buffer] += bytes_moved(access)
        distinct = sum(min(size, buffer.memory.nbytes) for buffer, size in read.items())
        banded = {store.buffer for store in self.stores if store.is_for_band}
        written = (x.buffer.nbytes if x.buffer in banded else bytes_moved(x) for x in self.writes)
        return distinct + sum(written)

    @functools.cached_property
    def collectives(self) -> list[Expr]:
        return [term for term in walk(*self.roots) if term.op in COLLECTIVES]

    @functools.cached_property
    def instruction_count(self) -> int:
        return instruction_count(*self.roots)

    @property
    def scans(self) -> bool:
        return any(term.op == "scan" for term in self.collectives)

    @functools.cached_property
    def passes(self) -> int:
        """Over a row, if none of it stays in registers."""
        values = (store.value for store in self.stores if store.in_every_column)
        last = (1 + depth(value, streaming=True) for value in values)
        return max([1, depth(*self.collectives, streaming=True), *last])

    @property
    def runs_along_columns(self) -> bool:
        """Whether more of its bytes lie side by side along a row than down a column."""

        def vote(access: Access) -> int:
            along = first_step(access.offset, self.column)
            down = first_step(access.offset, self.row)
            return bytes_moved(access) * ((along < down) - (down < along))

        return self.column.size > 1 and (self.row.size == 1 or sum(map(vote, self.accesses)) >= 0)


def depth(*roots: Term, streaming: bool = False) -> int:
    """How many passes over the row must end before they are known.

    In `streaming`, a centred reduction shares the pass that finds its centre.
    """
    depths: dict[Term, int] = {}
    for term in walk(*roots):
        reduces = term.op == "reduce"
        depths[term] = reduces + max((depths[child] for child in term.children), default=0)
        if streaming and reduces and term.arguments[1].op == "centred":
            _, centre, *values = term.arguments[1].arguments
            depths[term] = max(depths[centre], *(depths[value] + 1 for value in values))
    return max(depths.values(), default=0)
