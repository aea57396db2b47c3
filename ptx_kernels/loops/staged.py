"""A loop over stages in shared memory that the block itself fills, and one stage's matmuls."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...grammar.kernels.routines import Placement, Routine, Slots
from ..mma import INSTRUCTIONS
from ..templates import macro

CHUNK, LINE, ATOM = 16, 128, 1024  # bytes. An atom is eight swizzled lines.
SIZES = {"f16": 2, "bf16": 2, "tf32": 4, "split": 4, "f32": 4, "f64": 8}
_FORMS = {*INSTRUCTIONS, ("mma", "split"), ("fma", "f32"), ("fma", "f64")}  # units and types
_TEMPLATE = Path(__file__).with_name("staged.ptx.jinja")


def plane_bytes(lines: int, is_padded: bool = True) -> int:
    """Padded, the planes of eight chunks start in different banks."""
    return CHUNK * (lines | is_padded)


@dataclass(frozen=True)
class Pipeline(Routine):
    """Takes the number of steps, and the slots `fetch`, `multiply` and `put`.

    With a second operand, it leaves out so many of the first steps.
    """

    stages: int
    asynchronous: bool = False  # whether wgmma reads the stages
    lag: int = 0  # the steps whose wgmma may still run while the next begins
    resident: int = 0  # the blocks to leave registers for on a multiprocessor

    def __post_init__(self) -> None:
        if self.ahead < 1:
            raise ValueError(f"{self.stages} stages are too few")

    @property
    def ahead(self) -> int:
        return self.stages - 1 - self.lag

    def ptx(self, arch: int, operands: Sequence[str], slots: Slots, at: Placement) -> str:
        count, *first = operands
        return macro(_TEMPLATE, "pipeline", self, arch, count, *[*slots, None][:3], *first, at=at)

    def needs(self, arch: int) -> str:
        return "90a" if self.asynchronous else "80" if arch >= 80 else ""


class Term(NamedTuple):
    """Two chunks of k. Each operand has the first one's offset, and the gap to the second."""

    a: int
    a_gap: int
    b: int
    b_gap: int
    part: int = 0  # which set of sums it adds to


def swizzled_pairs(type: str) -> tuple[range, int]:
    """The offsets in a line of each term's first chunk, and the gap to its second.

    Chunks that are four apart keep the loads of float64 in different banks.
    """
    return (range(0, 64, CHUNK), 64) if type == "f64" else (range(0, LINE, 2 * CHUNK), CHUNK)


@dataclass(frozen=True)
class Multiply(Routine):
    """Takes the addresses of A and B. A's is that of the warp's rows, or for wgmma its group's.

    With a third operand, wgmma's `fresh` sums start from zero only if that is 0.
    """

    unit: str
    type: str
    blocks: Sequence[int]  # the offset of each 16 rows, or for wgmma of each 64
    width: int  # of B
    terms: Sequence[Term]
    sums: str = "sum"  # [part][block][8 columns][row + 8?][column + 1?]
    a_group: int = 8 * CHUNK  # the bytes from eight lines to the next
    b_group: int = 8 * CHUNK
    a_registers: str = ""  # If A is in these, its offsets count registers.
    b_turned: bool = False  # whether B's chunks lie along n, and its lines along k
    rounded: bool = False  # whether tf32 operands already are
    fresh: bool = False  # The sums start from zero.
    waits: bool = False  # for wgmma to finish
    swizzled: bool = False  # whether the operands lie in swizzled lines, and not in planes
    a_turned: bool = False  # as `b_turned`, for wgmma alone
    is_uniform: bool = False  # whether ptxas can tell that the lanes agree on the addresses

    def __post_init__(self) -> None:
        object.__setattr__(self, "terms", tuple(Term(*term) for term in self.terms))
        object.__setattr__(self, "blocks", tuple(self.blocks))
        if (self.unit, self.type) not in _FORMS:
            raise ValueError(f"the unit {self.unit!r} cannot multiply in {self.type!r}")
        if self.width % 8 or not 0 < self.width <= 256:
            raise ValueError(f"B is {self.width} wide, which is no multiple of 8 up to 256")
        if (self.a_turned or self.b_turned) and SIZES[self.type] > 2:
            raise ValueError("only 16-bit operands can be transposed")
        if self.unit != "wgmma" and (self.a_turned or self.a_registers and SIZES[self.type] > 2):
            raise ValueError("only wgmma transposes A, or takes a 32-bit one from registers")
        if self.swizzled and self.unit == "fma":
            raise ValueError("the unit 'fma' reads only planes")

    def b_tile(self, number: int) -> int:
        """The offset of eight columns."""
        if self.swizzled and self.b_turned:
            return number % 8 * CHUNK + number // 8 * self.b_group
        return number * self.b_group

    def first(self, part: int, block: int, tile: int = 0) -> int:
        """The first of a tile's four accumulators."""
        return 4 * ((part * len(self.blocks) + block) * self.width // 8 + tile)

    def starts(self, term: Term) -> bool:
        return self.fresh and term is next(x for x in self.terms if x.part == term.part)

    def rounds(self, count: int) -> list[list[Term]]:
        """The terms whose operands are in registers together, at most `count` at a time."""
        rounds = []
        for part in dict.fromkeys(term.part for term in self.terms):
            own = [term for term in self.terms if term.part == part]
            rounds += [own[n : n + count] for n in range(0, len(own), count)]
        return rounds

    def ptx(self, arch: int, operands: Sequence[str], slots: Slots, at: Placement) -> str:
        return macro(_TEMPLATE, "multiply", self, arch, *operands, *slots)

    def needs(self, arch: int) -> str:
        doubles = "90" if self.type == "f64" and arch >= 90 else "80"
        return {"wgmma": "90a", "mma": doubles, "fma": ""}[self.unit]
