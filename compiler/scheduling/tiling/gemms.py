"""A matmul or a convolution as the TMA loop sees it: matrices of rows, columns and k.

A convolution's rows are its samples' places, and its k counts the taps and their channels. A
transposed stride cuts the result into phases, each of which is a dense convolution with some of
the taps. A weight gradient's rows are the taps and their channels, and its k counts the places.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ....ptx_kernels.launching import ceil_div, round_up
from ....ptx_kernels.loops.staged import CHUNK, LINE
from ...fusion.epilogues.in_registers import TileSpace
from ...graph.expressions import TRUE, below
from ...graph.indices import Variable, delinearize
from ...graph.padding import row_of_tile
from ...graph.problems import PRECISIONS, Contraction, Window
from .tilings import GROUP, ROWS, Tiling

_CORNER_BITS = {1: 16, 2: 8, 3: 5}  # that im2col has for a place, by the number of windows
_LONGEST_STRIDE, _MOST_PHASES = 8, 64


class Phase(NamedTuple):
    first_tap: int
    taps: int
    shift: int  # from a place of the result to what the first tap reads


class Walk(NamedTuple):
    """How the taps of one window read the input."""

    window: Window
    phases: tuple[Phase, ...]
    tap_step: int
    shift_step: int  # from one of a phase's taps to the next
    places: int  # of the result, in each phase
    stride: int  # in the input, from one of those to the next

    @classmethod
    def of(cls, window: Window, transposed: bool) -> "Walk":
        _, length, taps, stride, padding, dilation = window
        if not transposed:
            return cls(window, (Phase(0, taps, -padding),), 1, dilation, length, stride)
        phases = []
        for phase in range(stride):
            own = [tap for tap in range(taps) if not (phase + padding - tap * dilation) % stride]
            first = min(own, default=0)
            phases.append(Phase(first, len(own), (phase + padding - first * dilation) // stride))
        common = math.gcd(stride, dilation)
        steps = stride // common, -dilation // common
        return cls(window, tuple(phases), *steps, ceil_div(length, stride), 1)

    @property
    def shifts(self) -> list[int]:
        return [x.shift + n * self.shift_step for x in self.phases for n in range(x.taps)]

    @property
    def im2col(self) -> tuple[int, int, int]:
        """As a `TensorMap` takes it."""
        return min(self.shifts), self.places, self.stride

    def fits(self, bits: int) -> bool:
        first = min(self.shifts)
        last = first + (self.places - 1) * self.stride - (self.window.size - 1)
        has_corners = all(-(1 << bits - 1) <= x < 1 << bits - 1 for x in (first, last))
        has_offsets = max(self.shifts) - first < 1 << bits
        return has_corners and has_offsets and self.stride <= _LONGEST_STRIDE


@dataclass(frozen=True)
class Gemm:
    problem: Contraction
    merges_samples: bool  # whether the rows go on into the next sample
    unfolding: Contraction | None = None  # as a `Matmul` has it

    @functools.cached_property
    def walks(self) -> list[Walk]:
        """None if A is a plain matrix."""
        problem = self.unfolding or self.problem
        if problem.is_pointwise:
            return []
        return [Walk.of(window, problem.transposed) for window in problem.windows]

    @property
    def is_convolution(self) -> bool:
        return bool(self.walks) and not self.unfolding

    @property
    def is_possible(self) -> bool:
        fits = all(walk.fits(_CORNER_BITS[len(self.walks)]) for walk in self.walks)
        is_matrix = min(self.rows, self.columns) > 1 and max(self.rows, self.k) < 1 << 30
        return fits and is_matrix and self.phases <= _MOST_PHASES

    @property
    def element_bytes(self) -> int:
        return PRECISIONS[self.problem.precision].size

    @property
    def samples(self) -> int:
        """That have matrices of their own."""
        return 1 if self.merges_samples else self.problem.batch

    @property
    def matrices(self) -> int:
        return self.samples * self.problem.groups

    @property
    def phase_shape(self) -> list[int]:
        return [len(walk.phases) for walk in self.walks]

    @property
    def phases(self) -> int:
        return math.prod(self.phase_shape)

    @property
    def taps(self) -> list[int]:
        """That a tile of each phase walks through."""
        counts = [1]
        for walk in self.walks if self.is_convolution else ():
            counts = [count * phase.taps for count in counts for phase in walk.phases]
        return counts

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The samples and the places. A weight gradient has taps, and whole boxes of channels."""
        if self.unfolding:
            channels = round_up(self.unfolding.channels, LINE // self.element_bytes)
            return self.unfolding.taps, channels
        places = [walk.places for walk in self.walks] or self.problem.shape[2:]
        return self.problem.batch // self.samples, *places

    @property
    def rows(self) -> int:
        return math.prod(self.row_shape)

    @property
    def columns(self) -> int:
        return self.problem.filters

    @property
    def k(self) -> int:
        """For each tap."""
        return self.problem.channels

    @property
    def depth(self) -> int:
        """The elements of k in a step."""
        size = self.element_bytes
        return min(LINE // size, round_up(self.k, 2 * CHUNK // size))


@dataclass(frozen=True)
class Tiles:
    """The numbers that follow from a `Gemm` and its tiling. The formulas also take arrays.

    A cluster lies down the rows and shares B, or if the tiling's `across` is 2, shares A.
    """

    gemm: Gemm
    tiling: Tiling

    @property
    def rows(self) -> Any:
        return self.tiling.box[-1]

    @functools.cached_property
    def sharing(self) -> Any:
        """The warpgroups that multiply one tile."""
        count = np.where(self.tiling.alternates, 1, np.where(self.rows > 192, 2, self.rows // ROWS))
        return count if count.ndim else int(count)

    @property
    def consumers(self) -> Any:
        """In ping-pong, two warpgroups take turns, and one's epilogue hides behind the other."""
        return self.sharing + self.tiling.alternates

    @property
    def threads(self) -> Any:
        return GROUP * (self.consumers + 1)

    @property
    def blocks(self) -> Any:
        """Each warpgroup multiplies so many blocks of 64 rows."""
        return self.rows // ROWS // self.sharing

    @property
    def sums(self) -> Any:
        """Each thread holds so many accumulators."""
        return self.blocks * self.tiling.width // 2

    @property
    def cluster_shape(self) -> tuple[Any, Any]:
        return self.tiling.cluster // self.tiling.across, self.tiling.across

    @functools.cached_property
    def grid(self) -> tuple[Any, Any]:
        """The tiles down and across a matrix, in whole clusters."""
        down, across = self.cluster_shape
        return (
            round_up(ceil_div(self.gemm.rows, self.rows), down),
            round_up(ceil_div(self.gemm.columns, self.tiling.width), across),
        )

    @property
    def count(self) -> Any:
        return self.gemm.matrices * self.gemm.phases * self.tiling.parts * math.prod(self.grid)

    @functools.cached_property
    def steps(self) -> Any:
        """For each tap. All parts are equally long, since TMA reads zeros past the end."""
        return ceil_div(ceil_div(self.gemm.k, self.gemm.depth), self.tiling.parts)

    @functools.cached_property
    def space(self) -> TileSpace:
        return self.space_for(is_padded=False)

    def space_for(self, is_padded: bool) -> TileSpace:
        gemm, problem = self.gemm, self.gemm.problem
        down, across = self.grid
        matrix, phase = Variable("matrix", gemm.matrices), Variable("phase", gemm.phases)
        top, row = Variable("top", down * self.sharing), Variable("row", self.blocks * ROWS)
        left, column = Variable("left", across), Variable("column", self.tiling.width)
        line, filter = top.index * row.size + row.index, left.index * column.size + column.index
        has_row = below(row_of_tile(line, is_padded), gemm.rows)
        has_column = below(filter, gemm.columns)
        sample, group = delinearize(matrix.index, (gemm.samples, problem.groups))
        # The slowest digit is left unbounded, so that the digits join again in an offset.
        inner = math.prod(gemm.row_shape[1:])
        first, *places = line // inner, *delinearize(line % inner, gemm.row_shape[1:])
        if gemm.unfolding:
            channels = gemm.unfolding.channels
            has_channel = has_row & below(places[0], channels)
            axes = [(sample, TRUE), (first * channels + places[0], has_channel)]
        else:
            if gemm.row_shape[0] == 1:
                first, places = 0, delinearize(line, gemm.row_shape[1:])
            axes = [(sample + first, has_row if gemm.row_shape[0] > 1 else TRUE)]
            spacings = gemm.phase_shape or [1] * len(places)
            own = places, spacings, delinearize(phase.index, spacings), problem.shape[2:]
            for place, spacing, offset, size in zip(*own, strict=True):
                at = place * spacing + offset
                axes.append((at, has_row & below(at, size) if size % spacing else has_row))
        axes.insert(1, (group * gemm.columns + filter, has_column))
        indices, inside = zip(*axes, strict=True)
        part = Variable("part", self.tiling.parts)
        return TileSpace(matrix, phase, part, top, row, left, column, indices, inside)
