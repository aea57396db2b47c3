"""Hand-written PTX that a kernel names in a `USE` statement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

Slots = Sequence[Callable[..., str]]  # Each takes registers for its indices, and gives its PTX.


class Placement(NamedTuple):
    """How a kernel's PTX finds its place in a launch. The defaults are for a launch of its own."""

    is_coherent: bool = False  # Its inputs may change while it runs, so no load is read-only.
    suffix: str = ""  # of its parameters' names
    barrier: str = "bar.sync 0;"
    block: str = "%ctaid.x"
    numbers: tuple[int, ...] = ()  # that the parts before it take as a parameter


ALONE = Placement()


class Routine(ABC):
    """A subclass takes the statement's settings as its keywords."""

    cluster = 1  # the blocks that it needs in a cluster
    resident = 0  # the blocks that must fit on a multiprocessor

    @abstractmethod
    def ptx(self, arch: int, operands: Sequence[str], slots: Slots, at: Placement) -> str:
        """`operands` are registers."""

    @abstractmethod
    def needs(self, arch: int) -> str:
        """The target that its PTX for this card needs, such as "80" or "90a", if it needs any."""

    @property
    def maps(self) -> tuple[str, ...]:
        """The tensor maps that it reads, which become the kernel's first parameters, by name."""
        return ()
