"""A kernel as one list of steps, in which every name has been resolved."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ....grammar.ptx.syntax import Number, PtxError


@dataclass(frozen=True)
class Register:
    name: str
    bits: int
    negated: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Symbol:
    """The address of a variable or function: an offset into its space."""

    space: str
    offset: int = 0


@dataclass(frozen=True)
class Special:
    name: str


@dataclass(frozen=True)
class Memory:
    base: Register | Symbol | None
    offset: int = 0


@dataclass(frozen=True)
class Several:
    """A vector `{a, b}` or a pair `a|b`."""

    kind: str
    items: tuple[Operand, ...]


@dataclass(frozen=True)
class Place:
    name: str


SINK = Special("_")
CARRY = Register("carry", 1)
FRAME = Register("frame", 32)  # where local variables start; recursion moves it

Operand = Register | Number | Symbol | Special | Memory | Several | Place

# Every other instruction writes its first operand.
_NO_RESULT = {"st", "red", "cp", "bra", "brx", "exit", "trap", "bar", "membar", "fence"}
_NO_RESULT |= {"nanosleep", "prefetch", "prefetchu", "warp.meet", "warp.synced", "assert", "brkpt"}
_NO_RESULT |= {"stmatrix", "setmaxnreg", "cluster.arrive"}
_ACTIONS_WITHOUT_RESULT = {"store", "init", "inval", "wait_group"}
_READS_CARRY = {"addc", "subc", "madc"}


def walk(operand: Operand | None) -> Iterator[Operand]:
    if isinstance(operand, Several):
        for item in operand.items:
            yield from walk(item)
    elif isinstance(operand, Memory):
        yield from walk(operand.base)
    elif operand is not None:
        yield operand
        if isinstance(operand, Symbol) and operand.space == "local":
            yield FRAME


class Run(NamedTuple):
    """How often an access repeats, and how far apart the addresses and the source's lines are."""

    length: int = 1
    bytes: int = 0
    lines: int = 0


@dataclass(frozen=True, eq=False)
class Step:
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[Operand, ...]
    line: int
    guard: Register | None = None
    used_bytes: int = -1
    run: Run = field(default_factory=Run)
    is_checked: bool = True  # for races in global memory

    @property
    def _results(self) -> int:
        acts = self.modifiers[:1] == ("expect_tx",) or _ACTIONS_WITHOUT_RESULT & {*self.modifiers}
        return int(self.opcode not in _NO_RESULT and not acts)

    @cached_property
    def sources(self) -> list[Operand]:
        found = [x for operand in self.operands[self._results :] for x in walk(operand)]
        if self.opcode in _READS_CARRY:
            found.append(CARRY)
        if self.opcode == "wgmma":  # It adds to its result.
            found += self.writes
        if self.guard:  # Lanes that skip the step keep what they had.
            found += [self.guard, *self.writes]
        return found

    @cached_property
    def reads(self) -> list[Register]:
        return [x for x in self.sources if isinstance(x, Register)]

    @cached_property
    def writes(self) -> list[Register]:
        results = [x for operand in self.operands[: self._results] for x in walk(operand)]
        return [x for x in results if isinstance(x, Register)] + [CARRY] * ("cc" in self.modifiers)

    def error(self, cause: str) -> PtxError:
        return PtxError(f"{'.'.join((self.opcode, *self.modifiers))}: {cause}", self.line)


@dataclass
class FlatKernel:
    body: list[Step | Place] = field(default_factory=list)
    static_shared_bytes: int = 0  # padded, so that dynamic shared memory can follow
    frame_bytes: int = 0
    recursive: bool = False
    row_threads: int = 0  # a block's size in x, if the kernel requires one
