"""A kernel as a tree of loops and statements."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

GRID, THREAD, SPREAD, UNROLL, VECTOR = "GRID", "THREAD", "SPREAD", "UNROLL", "VECTOR"
CLUSTER, SPLIT, SLOT = "CLUSTER", "SPLIT", "SLOT"
BOUND, UNROLLED = (GRID, CLUSTER, THREAD), (UNROLL, VECTOR)
RELAXED_STORE = "STG.RELAXED"  # Several threads may store to one element, and one of them wins.
LOADS, STORES = ("LDG", "LDS", "LDG.Z", "LDS.Z", "LDR"), ("STG", "STS", "STR", RELAXED_STORE)
BARRIER = "BAR"
COPY, USE = "LDGSTS", "USE"
GLOBAL, ONCHIP, REGISTERS = "GLOBAL", "ONCHIP", "REGISTERS"
ARGUMENT = "ARGUMENT"
LETTERS = {GLOBAL: "G", ONCHIP: "S", REGISTERS: "R"}  # of their loads and stores
ADDRESSES, ASSERT, EXIT = ("LEA", "LEA.64"), "ASSERT", "EXIT"
ATOMIC, REDUCE, SCAN = "RED", "REDUCE", "SCAN"  # Each is followed by an opcode, as in RED.FADD.
_IN_MEMORY = (*LOADS, *STORES, ATOMIC)


@dataclass(frozen=True)
class Affine:
    """A constant plus multiples of indices, dimensions or registers, named as in `R1[I2]`."""

    terms: tuple[tuple[str, int], ...] = ()
    constant: int = 0

    @classmethod
    def of(cls, terms: Iterable[tuple[str, int]], constant: int = 0) -> Affine:
        merged: dict[str, int] = {}
        for name, factor in terms:
            merged[name] = merged.get(name, 0) + factor
        return cls(tuple(sorted(item for item in merged.items() if item[1])), constant)

    @classmethod
    def named(cls, name: str) -> Affine:
        return cls(((name, 1),))

    def __add__(self, other: Affine) -> Affine:
        return Affine.of(self.terms + other.terms, self.constant + other.constant)

    def __mul__(self, factor: int) -> Affine:
        return Affine.of(((name, x * factor) for name, x in self.terms), self.constant * factor)

    def __getitem__(self, name: str) -> int:
        return dict(self.terms).get(name, 0)

    def replaced(self, name: str, value: Affine) -> Affine:
        factor = self[name]
        return self + (value + Affine(((name, -1),))) * factor if factor else self

    def given(self, values: Mapping[str, int]) -> Affine:
        known = sum(factor * values[name] for name, factor in self.terms if name in values)
        return Affine(tuple(x for x in self.terms if x[0] not in values), self.constant + known)

    def at(self, values: Mapping[str, int]) -> int:
        return self.constant + sum(factor * values[name] for name, factor in self.terms)

    def __str__(self) -> str:
        ordered = sorted(self.terms, key=lambda term: -term[1])
        parts = [{1: "", -1: "-"}.get(factor, f"{factor}*") + name for name, factor in ordered]
        parts += [str(self.constant)] * (bool(self.constant) or not parts)
        return " + ".join(parts).replace("+ -", "- ")

    @property
    def registers(self) -> list[Place]:
        """Its terms that are spelled as registers are."""
        return [Place.of_term(name) for name, _ in self.terms if name[0] == "R"]


class Place(NamedTuple):
    """A register, one of a tile of registers, or an element of an array."""

    name: str
    subscripts: tuple[Affine, ...] = ()

    def __str__(self) -> str:
        return self.name + f"[{', '.join(map(str, self.subscripts))}]" * bool(self.subscripts)

    def mentions(self, index: str) -> bool:
        return any(x[index] for x in self.subscripts)

    @classmethod
    def of_term(cls, text: str) -> Place:
        name, *indices = re.findall(r"\w+", text)
        subscripts = (Affine((), int(x)) if x.isdigit() else Affine.named(x) for x in indices)
        return cls(name, tuple(subscripts))


class Array(NamedTuple):
    """One that a kernel declares itself. It has one axis."""

    name: str
    type: str
    size: int
    is_output: bool = False  # An output can be read too.
    aligned: bool = True  # to 16 bytes
    space: str = GLOBAL
    start: int = 0  # in bytes, in the block's shared memory. Arrays there may overlap.
    is_by_value: bool = False  # Its one element is the kernel's argument, in place of a pointer.

    @property
    def bits(self) -> int:
        return int(self.type.lstrip("BFUSOL") or 8)

    def __str__(self) -> str:
        role = self.space if self.space != GLOBAL else "OUTPUT" if self.is_output else "INPUT"
        role = ARGUMENT if self.is_by_value else role
        note = f" AT {self.start}" if self.space == ONCHIP else " UNALIGNED" * (not self.aligned)
        return f"{role} {self.type} {self.name}[{self.size}]{note}"


class Guard(NamedTuple):
    value: Affine  # of indices and dimensions
    limit: Affine  # of dimensions, which the value must be below


@dataclass(frozen=True)
class Statement:
    """One instruction with its operands and guards."""

    opcode: str
    operands: tuple[Place | Affine | float | str, ...] = ()  # the result first
    guards: tuple[Guard, ...] = ()
    predicate: Place | None = None

    @property
    def family(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def operation(self) -> str:
        """The opcode by which an atomic or a collective combines values."""
        return self.opcode.partition(".")[2]

    @property
    def places(self) -> list[Place]:
        return [x for x in self.operands if isinstance(x, Place)]

    @property
    def element(self) -> Place | None:
        """In memory."""
        return self.places[self.opcode in LOADS] if self.family in _IN_MEMORY else None

    @property
    def written(self) -> Place | None:
        no_result = (*STORES, BARRIER, ATOMIC, ASSERT, EXIT, COPY, USE)
        return None if self.family in no_result else self.places[0]

    @property
    def read(self) -> list[Place]:
        first = {ASSERT: 0, EXIT: 0, COPY: 2}.get(self.opcode, 1)
        return [] if self.opcode in LOADS else self.places[first:]

    def with_places(self, change: Callable[[Place], Place]) -> Statement:
        operands = tuple(change(x) if isinstance(x, Place) else x for x in self.operands)
        return replace(self, operands=operands)

    def __str__(self) -> str:
        guards = "".join(f"@({value} < {limit}) " for value, limit in self.guards)
        guards = f"@{self.predicate} " * bool(self.predicate) + guards
        operands = (repr(x).upper() if isinstance(x, float) else str(x) for x in self.operands)
        return f"{guards}{self.opcode} {', '.join(operands)}".strip() + ";"


@dataclass(frozen=True)
class Loop:
    """A counted loop, or a coordinate of the grid or the block."""

    kind: str  # "" for a plain loop
    index: str
    extent: Affine
    body: Body
    divisor: int = 1  # The loop runs extent / divisor times, rounded up.

    def count(self, sizes: Mapping[str, int]) -> int:
        return -(-self.extent.given(sizes).constant // self.divisor)


Body = tuple[Loop | Statement, ...]


class Shapes(NamedTuple):
    """A task's arrays, each with its axes in terms of the dimensions."""

    inputs: dict[str, tuple[Affine, ...]]
    outputs: dict[str, tuple[Affine, ...]]

    @property
    def arrays(self) -> dict[str, tuple[Affine, ...]]:
        return self.inputs | self.outputs


@dataclass(frozen=True)
class Kernel:
    """A whole kernel. `str` gives its text."""

    body: Body
    shared: tuple[Place, ...] = ()  # with their sizes as subscripts
    arrays: tuple[Array, ...] = ()

    @property
    def bound(self) -> list[Loop]:
        """The loops that are thread coordinates, which enclose all else."""
        loops, body = [], self.body
        while len(body) == 1 and isinstance(body[0], Loop) and body[0].kind in BOUND:
            loops.append(body[0])
            body = body[0].body
        return loops

    @property
    def shared_bytes(self) -> int:
        """The dynamic shared memory to launch it with."""
        ends = (x.start + x.size * x.bits // 8 for x in self.arrays if x.space == ONCHIP)
        return max(ends, default=0)

    @property
    def loops(self) -> list[Loop]:
        return [item for item, _ in walk(self.body) if isinstance(item, Loop)]

    @property
    def statements(self) -> list[Statement]:
        return [item for item, _ in statements(self.body)]

    def __str__(self) -> str:
        heads = (*self.arrays, *(f"SHARED {array}" for array in self.shared))
        return "".join(f"{head};\n" for head in heads) + _text(self.body, "")


def _text(body: Body, indent: str) -> str:
    lines = []
    for item in body:
        if isinstance(item, Loop):
            extent = str(item.extent) + f" / {item.divisor}" * (item.divisor > 1)
            head = f"FOR{'.' * bool(item.kind)}{item.kind} {item.index}, {extent}"
            item = f"{head} {{\n{_text(item.body, indent + '  ')}{indent}}}"
        lines.append(f"{indent}{item}\n")
    return "".join(lines)


def walk(
    body: Body, around: tuple[Loop, ...] = ()
) -> Iterator[tuple[Loop | Statement, tuple[Loop, ...]]]:
    for item in body:
        yield item, around
        if isinstance(item, Loop):
            yield from walk(item.body, (*around, item))


def statements(body: Body) -> Iterator[tuple[Statement, tuple[Loop, ...]]]:
    """Each with the loops around it."""
    return ((item, around) for item, around in walk(body) if isinstance(item, Statement))


def each_statement(body: Body, change: Callable[[Statement], Body]) -> Body:
    """Puts what `change` returns in each statement's place. A loop that is left empty goes."""
    result: list[Loop | Statement] = []
    for item in body:
        if isinstance(item, Statement):
            result += change(item)
        elif inner := each_statement(item.body, change):
            result.append(replace(item, body=inner))
    return tuple(result)


def swapped(body: Body, old: Loop | Statement, *new: Loop | Statement) -> Body:
    """With that very item replaced."""
    result: list[Loop | Statement] = []
    for item in body:
        if item is old:
            result += new
        else:
            is_loop = isinstance(item, Loop)
            result.append(replace(item, body=swapped(item.body, old, *new)) if is_loop else item)
    return tuple(result)


def _live_part(body: Body, live: frozenset[str]) -> tuple[Body, frozenset[str]]:
    """What stores or the `live` registers depend on, and the registers that are live before it."""
    kept: list[Loop | Statement] = []
    for item in reversed(body):
        if isinstance(item, Loop):
            inner, before = _live_part(item.body, live)
            while not before <= live:  # A pass also feeds the next one.
                live |= before
                inner, before = _live_part(item.body, live)
            kept += [replace(item, body=inner)] * bool(inner)
        elif not item.written or item.written.name in live:
            kept.append(item)
            if item.written:
                live -= {item.written.name}
            live |= {x.name for x in item.read}
    return tuple(reversed(kept)), live


def without_dead_code(kernel: Kernel) -> Kernel:
    """For a kernel as the writer drafts it: of single registers, and with no guards."""
    body, _ = _live_part(kernel.body, frozenset())
    return replace(kernel, body=body)
