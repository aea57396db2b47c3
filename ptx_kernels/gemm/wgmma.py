"""The numbers that `wgmma.ptx.jinja` needs."""

from dataclasses import dataclass

from ..loops import Multiply
from ..loops.layouts import SharedTile, wgmma
from ..loops.staged import LINE, SIZES
from .tiles import WgmmaTile

_ROOM, _WARP_BOX = 224 << 10, 16 * LINE


@dataclass(frozen=True)
class WgmmaLoop:
    tile: WgmmaTile
    type: str  # f16, tf32 or split
    a_along_k: bool = True
    b_along_k: bool = True
    stores_by_tma: bool = False  # Then C is in halves.

    @property
    def consumers(self) -> int:
        """Each of these warpgroups multiplies 64 rows."""
        return self.tile.rows // 64

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    @property
    def depth(self) -> int:
        """A stage holds so much of k."""
        return LINE // SIZES[self.type]

    @property
    def planes(self) -> int:
        """A split B has one of high parts, and one of low parts."""
        return 2 if self.type == "split" else 1

    @property
    def stage_bytes(self) -> int:
        return (self.tile.rows + self.planes * self.tile.columns) * LINE

    @property
    def boxes(self) -> int:
        """Each warp's part of C passes through so many."""
        return min(2, self.tile.columns // 64) if self.stores_by_tma else 0

    @property
    def _leaving_bytes(self) -> int:
        sums = 4 * self.tile.rows * self.tile.columns if self.tile.is_thin else 0
        return 8 * self.boxes * _WARP_BOX + sums

    @property
    def stages(self) -> int:
        return (_ROOM - self._leaving_bytes) // self.stage_bytes

    @property
    def shared(self) -> int:
        return self.stages * (self.stage_bytes + 16) + self._leaving_bytes

    def multiply(self, a_registers: str = "", sums: str = "sum", fresh: bool = True) -> Multiply:
        type = "tf32" if self.type == "split" else self.type
        a = a_registers or SharedTile(type, 64, self.depth, self.a_along_k)
        b = SharedTile(type, self.tile.columns, self.depth, self.b_along_k)
        return wgmma(a, b, sums=sums, fresh=fresh, is_uniform=True)
