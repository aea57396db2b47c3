"""The shapes that each matrix kernel comes in, and the numbers that follow from them."""

import itertools
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from ..loops import Multiply, Pipeline, Term
from ..loops.layouts import accumulators
from ..loops.staged import ATOM, LINE, swizzled_pairs

LOOP_TYPES = {"fp64": "f64", "split": "split", "tf32": "tf32", "fp16": "f16"}
Places = list[tuple[int, int]]  # of a thread's sums, as rows and columns from its first


@dataclass(frozen=True)
class Tile:
    """The part of C that a block computes."""

    rows: int
    columns: int
    KERNEL: ClassVar[str]
    slices = 1

    @property
    def is_thin(self) -> bool:
        """Whether the blocks of a cluster share its k."""
        return self.slices > 1

    @property
    def name(self) -> str:
        return f"{self.KERNEL}-{self.rows}x{self.columns}"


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
    layout = accumulators(8 * across, down, block_rows=16)
    return [layout.place(0, number) for number in range(4 * down * across)]


@dataclass(frozen=True)
class MmaTile(Tile):
    """A tile of the staged loop. A stage holds 128 bytes of each line of A, and then of B."""

    warp_rows: int
    warp_columns: int = 32
    unit: str = "mma"
    slices: int = 1  # of k, which the blocks of a cluster share
    stages: int = 3  # at most
    KERNEL = "mma"

    @property
    def name(self) -> str:
        return f"{self.unit}-{self.rows}x{self.columns}" + f"/{self.slices}" * (self.slices > 1)

    @property
    def threads(self) -> int:
        return 32 * (self.rows // self.warp_rows) * (self.columns // self.warp_columns)

    @property
    def lines(self) -> int:
        """That the block copies at once."""
        return self.threads // 8

    @property
    def places(self) -> Places:
        return _fragments(self.warp_rows // 16, self.warp_columns // 8)

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * LINE

    def multiply(self, precision: str, b_turned: bool = False) -> Multiply:
        """A turned B lies in boxes of 64 columns, with a line for each k."""
        type, b = LOOP_TYPES[precision], self.rows * LINE
        starts, gap = swizzled_pairs(type)
        terms = [
            Term(x, gap, *((b + 2 * ATOM * n, ATOM) if b_turned else (b + x, gap)))
            for n, x in enumerate(starts)
        ]
        operands = self.unit, type, range(0, self.warp_rows * LINE, 2 * ATOM), self.warp_columns
        layout: dict[str, Any] = {"a_group": ATOM, "b_group": 64 * LINE if b_turned else ATOM}
        return Multiply(*operands, terms, b_turned=b_turned, swizzled=True, **layout)

    def pipeline(self, stages: int) -> Pipeline:
        return Pipeline(stages, self.unit == "wgmma", int(self.unit == "wgmma" and stages > 3))


@dataclass(frozen=True)
class WgmmaTile(Tile):
    cluster: int
    slices: int = 1  # of k, which the blocks of a cluster share
    KERNEL = "wgmma"

    @property
    def name(self) -> str:
        cluster = f"x{self.cluster}" * (self.cluster > 1)
        return super().name + cluster + f"/{self.slices}" * (self.slices > 1)

    @property
    def places(self) -> Places:
        return _fragments(1, self.columns // 8)
