"""The shapes that each matrix kernel comes in, and the numbers that follow from them."""

import itertools
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

Places = list[tuple[int, int]]  # of a thread's sums, as rows and columns from its first


@dataclass(frozen=True)
class Tile:
    """The part of C that a block computes."""

    rows: int
    columns: int
    KERNEL: ClassVar[str]

    @property
    def name(self) -> str:
        return f"{self.KERNEL}-{self.rows}x{self.columns}"

    @staticmethod
    def planes(precision: str) -> int:
        return 2 if precision == "split" else 1


@dataclass(frozen=True)
class PlainTile(Tile):
    KERNEL = "plain"

    @property
    def threads(self) -> int:
        return self.rows * self.columns

    @property
    def places(self) -> Places:
        return [(0, 0)]

    def shared(self, _size: int) -> int:
        return 0


class Staging(NamedTuple):
    """How a block copies one step of an operand into shared memory."""

    name: str
    along_k: bool  # whether neighbours in memory are neighbours in k
    width: int  # elements in a load
    threads_in_line: int
    lines: int  # that the block loads at once
    loads: int  # by each thread
    pitch: int  # bytes from one k to the next, in shared memory
    start: int


@dataclass(frozen=True)
class RegisterTile(Tile):
    depth: int
    quads: tuple[int, int]  # a lane's squares of 4 x 4 sums, down and across
    KERNEL = "registers"

    @property
    def warps_across(self) -> int:
        return self.columns // (32 * self.quads[1])

    @property
    def threads(self) -> int:
        return 32 * self.warps_across * self.rows // (16 * self.quads[0])

    @property
    def places(self) -> Places:
        rows = [16 * (i // 4) + i % 4 for i in range(4 * self.quads[0])]
        columns = [32 * (j // 4) + j % 4 for j in range(4 * self.quads[1])]
        return list(itertools.product(rows, columns))

    @property
    def products(self) -> Places:
        """Back and forth, so that each multiply-add shares an operand with the one before."""
        columns = range(4 * self.quads[1])
        return [(i, j) for i in range(4 * self.quads[0]) for j in columns[:: (-1) ** i]]

    def resident(self, size: int) -> int:
        """The blocks to leave registers for on a multiprocessor."""
        return 2 if len(self.places) * size <= 256 else 1

    def shared(self, size: int) -> int:
        return 2 * self.depth * (self.rows + self.columns + 8) * size

    def staging(self, name: str, along_k: bool, size: int, aligned: bool) -> Staging:
        extent, width = self.rows if name == "a" else self.columns, 16 // size if aligned else 1
        in_line = (self.depth if along_k else extent) // width
        loads = extent * self.depth // (width * self.threads)
        start = 0 if name == "a" else self.depth * (self.rows + 4) * size
        lines, pitch = self.threads // in_line, (extent + 4) * size
        return Staging(name, along_k, width, in_line, lines, loads, pitch, start)


def _fragments(down: int, across: int) -> Places:
    """A lane's sums in tensor-core tiles of 16 x 8."""
    corners = itertools.product(range(0, 16 * down, 16), range(0, 8 * across, 8))
    return [(row + i, column + j) for row, column in corners for i in (0, 8) for j in (0, 1)]


@dataclass(frozen=True)
class MmaTile(Tile):
    warp_rows: int
    KERNEL = "mma"
    STAGES: ClassVar[int] = 3
    LINE: ClassVar[int] = 80

    @property
    def threads(self) -> int:
        return self.rows // self.warp_rows * self.columns

    @property
    def lines(self) -> int:
        return self.threads // 4

    @property
    def places(self) -> Places:
        return _fragments(self.warp_rows // 16, 4)

    def shared(self, precision: str) -> int:
        return self.STAGES * (self.rows + self.planes(precision) * self.columns) * self.LINE


class Layout(NamedTuple):
    depth: int  # of k in a stage
    stages: int
    stage_bytes: int
    buffers: int  # for each warp's part of C
    shared: int


@dataclass(frozen=True)
class WgmmaTile(Tile):
    cluster: int
    buffers: int = 2
    KERNEL = "wgmma"

    @property
    def name(self) -> str:
        return super().name + f"x{self.cluster}" * (self.cluster > 1)

    @property
    def places(self) -> Places:
        return _fragments(1, self.columns // 8)

    def layout(self, precision: str, staged: bool) -> Layout:
        stage_bytes = (self.rows + self.planes(precision) * self.columns) * 128
        buffers = min(self.buffers, self.columns // 64) * staged
        leaving = 8 * buffers * 2048
        stages = ((224 << 10) - leaving) // stage_bytes
        depth = 64 if precision == "fp16" else 32
        return Layout(depth, stages, stage_bytes, buffers, stages * (stage_bytes + 16) + leaving)
