"""Memory as separate regions. An address belongs to one, and every access must stay inside it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from .paths import Path, State
from .values import (
    FALSE,
    TRUE,
    Unsupported,
    Value,
    address,
    all_of,
    binary,
    constant,
    extract,
    inverted,
    joined,
    made,
    pieces,
    select,
    undefined,
)

_MOST_PLACES = 1 << 16  # that one access may choose among
_LARGEST_OFFSET = 4096  # from a pointer parameter
_MOST_VARYING = 256  # of those, where they do not hold constants


@dataclass(eq=False)
class Region:
    name: str
    space: str
    size: int
    alignment: int = 1
    content: Callable[[int], Value] = lambda _: undefined(8)
    writable: bool = True
    start: Value | None = None  # the offset of the bytes that it has, as of a thread's element
    grows: bool = False  # to take in every access whose offset has a small bound
    read: set[int] = field(default_factory=set)  # bytes whose first value may be used
    accesses: set[tuple[int, int]] = field(default_factory=set)  # offset and size, where known
    _first: dict[int, Value] = field(default_factory=dict)

    def first_value(self, at: int) -> Value:
        if at not in self._first:
            self._first[at] = self.content(at)
        return self._first[at]

    def pointer(self, generic: bool = False) -> Value:
        return address(View(self, generic or self.space == "global"), constant(64, 0))


class View(NamedTuple):
    region: Region
    generic: bool


class Byte(NamedTuple):
    """The key of a byte in a state."""

    region: Region
    at: int

    def first_value(self) -> Value:
        return self.region.first_value(self.at)


class Written(NamedTuple):
    """The key of whether a byte has been written."""

    byte: Byte
    kind: str = "written"

    def first_value(self) -> Value:
        return FALSE


class Fault(NamedTuple):
    condition: Value
    cause: str


class StrayAccess(Unsupported):
    """To an address that belongs to no region."""

    def __init__(self, line: int, path: Path) -> None:
        super().__init__(f"the access on line {line} goes to an address that is not known")
        self.path = path


@dataclass
class Memory:
    faults: list[Fault] = field(default_factory=list)  # each must be shown never to happen
    lookups: dict[Region, list[int]] = field(default_factory=dict)  # the places of each load

    def load(self, state: State, where: Value, space: str, size: int, line: int) -> Value:
        if where.op == "select":
            condition, *sides = where.operands
            states = state.given(condition), state.given(inverted(condition))
            loaded = (self.load(*x, space, size, line) for x in zip(states, sides, strict=True))
            return select(condition, *loaded)
        region, offset, places = self._places(state, where, space, size, line)
        if not region.writable and region.start is None:
            self.lookups.setdefault(region, []).append(len(places))
        entries = [
            joined([self._byte(state, Byte(region, x + y)) for y in range(size)]) for x in places
        ]
        if len(entries) < 2:
            return entries[0] if entries else undefined(8 * size)
        step = places.step.bit_length() - 1
        index = extract(binary("sub", offset, places.start), step, (len(places) - 1).bit_length())
        if all(x.number is not None for x in entries):
            return made("table", 8 * size, [index], tuple(x.number for x in entries))
        if len(entries) > _MOST_VARYING:
            raise Unsupported(f"it indexes more than {_MOST_VARYING} values of {region.name}")
        for bit in pieces(index, 1):
            pairs = zip(entries[::2], [*entries[1::2], entries[-1]], strict=False)
            entries = [select(bit, odd, even) for even, odd in pairs]
        return entries[0]

    def store(self, state: State, where: Value, space: str, value: Value, line: int) -> None:
        region, offset, places = self._places(state, where, space, value.bits // 8, line)
        if not region.writable:
            raise Unsupported(f"it writes to {region.name}")
        if len(places) > _MOST_VARYING:
            raise Unsupported(f"it indexes more than {_MOST_VARYING} values of {region.name}")
        for place in places:
            here = binary("eq", offset, place) if len(places) > 1 else TRUE
            for at, piece in enumerate(pieces(value, 8), place):
                byte = Byte(region, at)
                for key, new in ((byte, piece), (Written(byte), TRUE)):
                    old = new if here is TRUE else state.values.get(key) or key.first_value()
                    state.values[key] = select(here, new, old)

    def whole(self, state: State, region: Region) -> Value:
        return joined([self._byte(state, Byte(region, at)) for at in range(region.size)])

    def fill(self, state: State, region: Region, value: Value) -> None:
        state.values.update({Byte(region, at): x for at, x in enumerate(pieces(value, 8))})

    def _byte(self, state: State, byte: Byte) -> Value:
        if state.values.get(Written(byte)) is not TRUE:
            byte.region.read.add(byte.at)
        return state.values.get(byte) or byte.first_value()

    def _places(
        self, state: State, where: Value, space: str, size: int, line: int
    ) -> tuple[Region, Value, range]:
        """The region, the offset, and the valid offsets that it can be."""
        if where.op != "address":
            raise StrayAccess(line, state.path)
        (region, generic), (offset,) = where.detail, where.operands
        if space != region.space * (not generic) and (space, region.space) != ("global",) * 2:
            raise Unsupported(f"the access on line {line} names the wrong state space")
        offset = binary("sub", offset, region.start) if region.start else offset
        low, high = offset.facts.ends(signed=True)
        grows = region.grows and 0 <= low <= high < _LARGEST_OFFSET
        if region.grows and not grows and (low == high or region.size <= size):
            where_to = (
                f"to the offset {low}" if low == high else "by an index that has no small bound"
            )
            raise Unsupported(f"it reaches from {region.name} {where_to}")
        last = high if grows else region.size - size
        aligned = binary("eq", binary("and", offset, size - 1), 0)
        inside = inverted(binary("ult", constant(64, last), offset)) if last >= 0 else FALSE
        valid = all_of([aligned, inside, constant(1, region.alignment >= size)])
        if valid is not TRUE:
            cause = f"line {line} may reach outside {region.name}, or be misaligned"
            self.faults.append(Fault(all_of([*state.path, inverted(valid)]), cause))
        step = max(1 << min(offset.facts.known_low_bits, 32), size)
        first = offset.facts.ones % step
        first += max(0, -((first - low) // step)) * step
        places = range(first, min(high, last) + 1, step)
        if len(places) > _MOST_PLACES:
            raise Unsupported(f"it indexes more than {_MOST_PLACES:,} values of {region.name}")
        region.accesses |= {(low, size)} if low == high else set()
        return region, offset, places


def written(state: State, region: Region) -> Iterator[tuple[int, bool]]:
    """Each byte that may have been written, and whether it always was."""
    for key, value in state.values.items():
        if isinstance(key, Written) and key.byte.region is region:
            yield key.byte.at, value is TRUE
