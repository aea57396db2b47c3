"""The tree that PTX text parses into."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

TYPE_BITS = {
    "pred": 1,
    **{f"{kind}{bits}": bits for kind in "bus" for bits in (8, 16, 32, 64)},
    "f16": 16,
    "bf16": 16,
    "f16x2": 32,
    "bf16x2": 32,
    "tf32": 32,
    "f32": 32,
    "f64": 64,
    "u16x2": 32,
    "s16x2": 32,
    "b128": 128,
}


def plain_name(symbol: str) -> str:
    """The last name in one that C++ has mangled: `table` for `_ZN5quant5tableE`."""
    name, at = symbol, 2
    while symbol.startswith("_Z") and (length := re.compile(r"\d+").search(symbol, at)):
        at = length.end() + int(length[0])
        name = symbol[length.end() : at] or name
        if not symbol.startswith(("_ZN", "_ZZ")):
            break
    return name


class PtxError(ValueError):
    """PTX that a device cannot load. `line` counts from 1, where it is known."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(f"line {line}: {message}" if line else message)
        self.line = line


@dataclass(frozen=True)
class Name:
    """A register, variable, label or function, as in `%r1`, `!%p`, `%tid.x` or `table+4`."""

    name: str
    negated: bool = False
    offset: int = 0
    generic: bool = False  # written `generic(name)`, in an initialiser
    byte: int | None = None  # written `0xff00(name)`: that byte of the address


@dataclass(frozen=True)
class Number:
    """A literal. `float_bits` is 32 or 64 when `value` holds the bits of a `0f` or `0d` form."""

    value: int | float
    float_bits: int = 0


@dataclass(frozen=True)
class Address:
    base: Name | None
    offset: int


@dataclass(frozen=True)
class Group:
    """`{a, b}`, `(a, b)`, `[a, b]` or `a|b`; `kind` is the opening or joining character."""

    kind: str
    items: tuple[Operand, ...]


Operand = Name | Number | Address | Group


@dataclass(frozen=True)
class Instruction:
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[Operand, ...]
    guard: Name | None
    line: int
    used_bytes: int = -1  # nvcc widens loads, and says in a pragma which bytes matter


@dataclass(frozen=True)
class Label:
    name: str
    line: int
    targets: tuple[str, ...] | None = None  # the list behind `.branchtargets` or `.calltargets`


@dataclass(frozen=True)
class Variable:
    """A declaration in any state space, registers and parameters included."""

    name: str
    space: str
    type: str
    line: int
    vector: int = 1
    shape: tuple[int, ...] = ()  # 0 stands for `[]`
    alignment: int = 0
    count: int | None = None  # `%r<8>` declares 8
    initial: Operand | None = None
    external: bool = False

    @property
    def element_bytes(self) -> int:
        return max(1, TYPE_BITS[self.type] // 8) * self.vector

    @property
    def size(self) -> int:
        return self.element_bytes * math.prod(self.shape)

    @property
    def align(self) -> int:
        return max(self.alignment, self.element_bytes)


@dataclass
class Scope:
    statements: list[Instruction | Label | Variable | Scope] = field(default_factory=list)

    def walk(self) -> Iterator[Instruction | Label | Variable]:
        for statement in self.statements:
            yield from statement.walk() if isinstance(statement, Scope) else [statement]


@dataclass
class Function:
    name: str
    line: int
    is_entry: bool
    results: list[Variable]
    parameters: list[Variable]
    directives: dict[str, tuple[int, ...]]
    body: Scope | None


@dataclass
class Module:
    version: str = ""
    target: str = ""
    address_size: int = 64
    variables: list[Variable] = field(default_factory=list)
    functions: dict[str, Function] = field(default_factory=dict)

    def statements(self) -> Iterator[Instruction | Label | Variable]:
        """All that stands inside functions."""
        return (x for f in self.functions.values() if f.body for x in f.body.walk())

    @property
    def entries(self) -> list[Function]:
        return [f for f in self.functions.values() if f.is_entry and f.body is not None]
