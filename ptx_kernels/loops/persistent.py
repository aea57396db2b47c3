"""Hopper's main loop for plain matrices: TMA, a producer warp, wgmma and persistent blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...grammar.kernels.routines import Placement, Routine, Slots
from ..templates import macro

_TEMPLATE = Path(__file__).with_name("persistent.ptx.jinja")
_ROOM, _WARP_BOX = 224 << 10, 2048


@dataclass(frozen=True)
class Persistent(Routine):
    """Takes the shared memory's address, `m n k span tiles a_step b_step`, and the slot `epilogue`.

    A block sums over `span` of k. The steps count the matrices from one of a batch to the next.
    """

    type: str  # f16, bf16, tf32 or split
    columns: int
    cluster: int = 1
    a_along_k: bool = True
    b_along_k: bool = True
    leaves_as: str = ""  # a 16-bit type, in which the sums go to `c_map` after the epilogue
    ping_pong: bool = False  # whether each warpgroup takes whole tiles, in turn with the other
    slices: int = 1  # With more, a tile has 64 rows, and a cluster along y shares its k.
    in_rows: bool = False  # whether a thread gets eight neighbours in a row, for its epilogue
    THREADS = 384
    MOST_SHARED = _ROOM + 256  # with the stages' barriers
    resident = 1

    def __post_init__(self) -> None:
        if self.type not in ("f16", "bf16", "tf32", "split") or self.columns % (64 * self.cluster):
            raise ValueError(f"there is no loop in {self.type} for {self.columns} columns")
        if not self.in_halves and (self.ping_pong or not self.a_along_k or not self.b_along_k):
            raise ValueError("only 16-bit operands can be transposed, or taken in turn")
        if self.in_rows and self.leaves_as:
            raise ValueError("sums that are in rows cannot leave through TMA")

    @property
    def rows(self) -> int:
        return 128 if self.slices == 1 else 64

    @property
    def in_halves(self) -> bool:
        return "16" in self.type

    @property
    def depth(self) -> int:
        """A stage holds so much of k."""
        return 64 if self.in_halves else 32

    @property
    def planes(self) -> int:
        return 2 if self.type == "split" else 1

    @property
    def blocks(self) -> int:
        """Each warpgroup multiplies so many blocks of 64 rows."""
        return 2 if self.ping_pong else 1

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.planes * self.columns) * 128

    @property
    def buffers(self) -> int:
        """Each warp's part of C passes through so many boxes."""
        return 2 if self.in_rows else min(2, self.columns // 64) * bool(self.leaves_as)

    @property
    def stages(self) -> int:
        return (_ROOM - self._leaving_bytes) // self.stage_bytes

    @property
    def _leaving_bytes(self) -> int:
        return 8 * self.buffers * _WARP_BOX + 4 * self.rows * self.columns * (self.slices > 1)

    @property
    def shared(self) -> int:
        return self.stages * (self.stage_bytes + 16) + self._leaving_bytes

    @property
    def maps(self) -> tuple[str, ...]:
        return ("a_map", "b_map", "c_map")[: 2 + bool(self.leaves_as)]

    @property
    def directives(self) -> str:
        cluster = f"\n.reqnctapercluster {self.cluster}, {self.slices}"
        return ".minnctapersm 1" + (cluster if self.cluster * self.slices > 1 else "")

    def ptx(self, arch: int, operands: Sequence[str], slots: Slots, at: Placement) -> str:
        return macro(_TEMPLATE, "persistent", self, *operands, *slots, at=at)

    def needs(self, arch: int) -> str:
        return "90a"
