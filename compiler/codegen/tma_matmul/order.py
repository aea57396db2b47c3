"""Which tiles each block of the TMA loop takes, in turn."""

from collections.abc import Callable
from typing import NamedTuple

from ....ptx_kernels.launching import ceil_div
from ....ptx_kernels.loops import hopper
from ...graph.expressions import as_index, value_of
from ...graph.indices import ZERO, Index, Variable
from ...graph.padding import times
from ...scheduling.matmuls.regions import TmaMatmul
from ...target import Target
from ..frames import Frame
from ..rings import run_slot
from ..skipping import needed
from ..statements import Statements

_BAND_ROWS = 2048  # Tiles go down bands of so many, so that those in flight share their operands.
_ANY_COUNT = 1 << 20


class Tile(NamedTuple):
    matrix: Index
    phase: Index
    part: Index
    top: Index  # in tiles
    left: Index


def _divided(number: Index, divisor: Index) -> tuple[Index, Index]:
    """The quotient and the remainder, also by a number that is known only at run time."""
    if not divisor.terms:
        return number // divisor.constant, number % divisor.constant
    quotient = value_of(number) / value_of(divisor)
    remainder = value_of(number) - quotient * value_of(divisor)
    return as_index(quotient, number.high + 1), as_index(remainder, divisor.high)


def _bounded(out: Statements, number: Index, size: int) -> Index:
    """Of a number that is known to be below the size."""
    return out.held(as_index(value_of(number), size))


class TileOrder:
    """Tiles are numbered by clusters. Those that would lie wholly in padding are left out."""

    def __init__(self, frame: Frame, region: TmaMatmul, target: Target) -> None:
        self._tiles = tiles = region.tiles
        self._is_padded = frame.is_padded  # Then it takes no shortcut that depends on the sizes.
        gemm, space, cluster = tiles.gemm, tiles.space, tiles.tiling.cluster

        def extent(coordinate: Index, most: int) -> Index:
            counts = {needed(frame, x.output, x.place, coordinate) for x in region.exports}
            count = counts.pop() if len(counts) == 1 else None
            return count if count and count.high <= most else ZERO + most

        rows = extent(space.top.index * space.row.size + space.row.index, gemm.rows)
        columns = extent(space.left.index * space.column.size + space.column.index, gemm.columns)
        down, across = tiles.cluster_shape
        self._down = (rows + (down * tiles.rows - 1)) // (down * tiles.rows)
        width = across * tiles.tiling.width
        self._across = (columns + (width - 1)) // width
        self._in_matrix = times(self._down, self._across)
        matrices = extent(space.matrix.index, gemm.matrices)
        self._count = times(matrices * (gemm.phases * tiles.tiling.parts), self._in_matrix)
        most = tiles.count // cluster
        self.stride = min(most, target.multiprocessors // cluster)
        self.most_tiles = ceil_div(most, self.stride)  # of one block
        self.block = Variable("I0", self.stride * cluster)
        self.first, self.rank = self.block.index // cluster, self.block.index % cluster

    def for_each(
        self,
        out: Statements,
        write: Callable[[Statements, Index], None],
        skipped: Index = ZERO,
        every: int = 1,
    ) -> None:
        """`write` gets the number of every so many of the block's tiles, after it skips some."""
        count = self._tiles.count // self._tiles.tiling.cluster
        number = Variable("I1", max(count, _ANY_COUNT) if self._is_padded else count)
        loop = self.first + skipped * self.stride, self._count, ZERO + every * self.stride
        run_slot(out, hopper.Range(), number, lambda out: write(out, number.index), *loop)

    def phase(self, number: Index) -> Index:
        outer, _ = _divided(number, self._in_matrix)
        return outer // self._tiles.tiling.parts % self._tiles.gemm.phases

    def _in_bands(self, out: Statements, number: Index) -> tuple[Index, Index]:
        """A cluster's place down and across a matrix. The last band may be lower."""
        down, across = self._down, self._across
        height = max(_BAND_ROWS // self._tiles.rows // self._tiles.cluster_shape[0], 1)
        if across.high == 1:
            return number, ZERO
        if down.high <= height and not self._is_padded:
            left, top = _divided(number, down)
            return top, left
        number = (
            _bounded(out, number, max(number.high + 1, _ANY_COUNT)) if self._is_padded else number
        )
        band, rest = map(out.held, _divided(number, across * height))
        own = ZERO + height
        if self._is_padded or down.terms or down.constant % height:
            own = as_index(value_of(down - band * height).min(height), height + 1)
        left, top = _divided(rest, own)
        return band * height + top, left

    def tile(self, out: Statements, number: Index) -> Tile:
        """Its coordinates are computed here."""
        tiles, gemm = self._tiles, self._tiles.gemm
        outer, rest = map(out.held, _divided(number, self._in_matrix))
        places = []
        own = self._in_bands(out, rest), tiles.cluster_shape, tiles.grid
        for place, cluster, count in zip(*own, strict=True):
            places.append(_bounded(out, place * cluster + (self.rank if cluster > 1 else 0), count))
        parts = tiles.tiling.parts
        matrix = _bounded(out, outer // (parts * gemm.phases), gemm.matrices)
        return Tile(
            matrix, out.held(outer // parts % gemm.phases), out.held(outer % parts), *places
        )
