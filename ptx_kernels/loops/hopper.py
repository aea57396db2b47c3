"""The operations of warp-specialised kernels, each of which a `USE` statement can name.

Addresses are those of shared memory. `hopper.ptx.jinja` has a macro of the same name for each.
"""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...grammar.kernels.routines import Placement, Routine, Slots
from ..templates import macro

_TEMPLATE = Path(__file__).with_name("hopper.ptx.jinja")


@dataclass(frozen=True)
class _Operation(Routine):
    def _macro(self, *arguments: object, **more: object) -> str:
        name = re.sub("(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()
        return macro(_TEMPLATE, name, *arguments, **dataclasses.asdict(self), **more)

    def ptx(self, arch: int, operands: Sequence[str], slots: Slots, at: Placement) -> str:
        return self._macro(*operands, *slots)

    def needs(self, arch: int) -> str:
        return "90a"


@dataclass(frozen=True)
class Role(_Operation):
    """Some warpgroups run the slot, and then end. Its index numbers them from 0."""

    first: int
    count: int
    registers: int = 0  # for each thread, if it should not keep what the launch gave it
    grows: bool = True  # whether those are more than it had
    alone: bool = False  # Only the first thread runs the slot, as a producer's does.
    resident: int = 1


@dataclass(frozen=True)
class Range(_Operation):
    """Takes a start, an end and a step that all lanes agree on, and runs the slot for each."""

    may_be_empty: bool = True

    def needs(self, arch: int) -> str:
        return ""


@dataclass(frozen=True)
class Once(_Operation):
    """Runs the slot, with the operands as its indices. With a predicate, that makes a branch."""

    def ptx(self, arch: int, operands: Sequence[str], slots: Slots, at: Placement) -> str:
        return slots[0](*operands)

    def needs(self, arch: int) -> str:
        return ""


@dataclass(frozen=True)
class Ticket(_Operation):
    """Draws the next number from a counter in global memory, and runs the slot with it."""

    array: str
    count: int  # After so many draws the counter is 0 again. With 0, an operand gives the last.

    def ptx(self, arch: int, operands: Sequence[str], slots: Slots, at: Placement) -> str:
        return macro(_TEMPLATE, "ticket", *slots, self.array, *operands or [self.count - 1])


@dataclass(frozen=True)
class Init(_Operation):
    """Takes the address of `count` mbarriers in a row. A phase of each needs so many arrivals."""

    count: int
    arrivals: int


@dataclass(frozen=True)
class Start(_Operation):
    """Lets the block, or its cluster, use the mbarriers. All threads run it, before any role."""

    cluster: int = 1

    def ptx(self, arch: int, operands: Sequence[str], slots: Slots, at: Placement) -> str:
        return self._macro(at=at)


@dataclass(frozen=True)
class Expect(_Operation):
    """Takes an mbarrier and a count of bytes. It arrives, and TMA must then bring so many."""


@dataclass(frozen=True)
class Wait(_Operation):
    """Takes an mbarrier and a parity, and waits until the phase of that parity has ended."""


@dataclass(frozen=True)
class Arrive(_Operation):
    """Takes an mbarrier. The warp arrives once at it, in each block of the cluster."""

    cluster: int = 1


@dataclass(frozen=True)
class Sync(_Operation):
    """Takes the number of a named barrier, which so many threads reach."""

    threads: int
    waits: bool = True  # Otherwise the warp only arrives.


@dataclass(frozen=True)
class SyncWarp(_Operation):
    """Orders the lanes' accesses to shared memory."""

    for_async: bool = False  # whether TMA or wgmma will use the memory next


@dataclass(frozen=True)
class _TensorCopy(_Operation):
    map: str  # the name of a parameter

    @property
    def maps(self) -> tuple[str, ...]:
        return (self.map,)


@dataclass(frozen=True)
class TmaLoad(_TensorCopy):
    """Takes a box's address, an mbarrier, and the coordinates with the fastest first.

    For an im2col map, an offset for each of the image's spatial axes follows.
    """

    offsets: int = 0
    multicast: int = 1  # the blocks of the cluster, if they all get the box

    def ptx(self, arch: int, operands: Sequence[str], slots: Slots, at: Placement) -> str:
        return self._macro(operands[0], operands[1], operands[2:], at=at)


@dataclass(frozen=True)
class TmaStore(_TensorCopy):
    """Takes a box's address and its coordinates. The warp's first lane stores it, as one group."""

    def ptx(self, arch: int, operands: Sequence[str], slots: Slots, at: Placement) -> str:
        return self._macro(operands[0], operands[1:], at=at)


@dataclass(frozen=True)
class TmaAdd(_Operation):
    """Takes the address of some float32, and the piece of a global array to add them to.

    The warp's first lane adds them, as one group of stores.
    """

    array: str
    size: int  # in bytes
    step: int  # the bytes from one piece of the array to the next


@dataclass(frozen=True)
class TmaWait(_Operation):
    """The warp waits until TMA has read all but its newest `pending` stores."""

    pending: int = 0


@dataclass(frozen=True)
class MmaWait(_Operation):
    """The warpgroup waits for all but its newest `pending` groups of wgmma."""

    pending: int = 0


@dataclass(frozen=True)
class Forget(_Operation):
    """Says that an array of registers holds nothing.

    An MMA that overwrites its sums by a run-time flag would otherwise keep the old ones alive.
    """

    registers: str
    count: int


@dataclass(frozen=True)
class MoveMatrices(_Operation):
    """ldmatrix or stmatrix, of four registers of an array. It takes the lane's address."""

    registers: str
    first: int
    stores: bool = False
    transposed: bool = False


@dataclass(frozen=True)
class Prefetch(_TensorCopy):
    """Fetches a tensor map ahead of its first use. With coordinates, it brings a box into L2."""

    def ptx(self, arch: int, operands: Sequence[str], slots: Slots, at: Placement) -> str:
        return self._macro(operands, at=at)


OPERATIONS = (
    *(Role, Range, Once, Ticket, Init, Start, Expect, Wait, Arrive, Sync, SyncWarp),
    *(TmaLoad, TmaStore, TmaAdd, TmaWait, MmaWait, Forget, MoveMatrices, Prefetch),
)
