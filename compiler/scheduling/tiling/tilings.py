"""How a matmul is cut into blocks, and where each block finds its operands in shared memory."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from ....ptx_kernels.launching import ceil_div, round_up
from ....ptx_kernels.loops import Multiply, Pipeline, Term
from ....ptx_kernels.loops.staged import CHUNK, LINE, plane_bytes, swizzled_pairs
from ...fusion.epilogues.spans import Span
from ...graph.expressions import TRUE, Expr, below, within
from ...graph.indices import ZERO, Index, Indices, Variable, delinearize, dense_strides, linearize
from ...graph.padding import row_of_tile
from ...graph.problems import PRECISIONS, Contraction, Window, precision_on
from ...graph.types import F32, Type

GROUP, ROWS = 128, 64  # the threads of a warpgroup, and the rows that it multiplies at once
TMA = "tma"


class Tiling(NamedTuple):
    """The choices for one matmul."""

    unit: str  # fma, mma or wgmma in the staged loop, or tma for the persistent one
    box: tuple[int, ...]  # a block's samples and places along each window. TMA's rows are last.
    width: int  # its filters
    down: int = 1  # its warpgroups, one above the other
    across: int = 1  # and side by side. For TMA, a cluster's blocks that lie side by side.
    chunks: int = 8  # of 16 bytes of channels, in a step
    stepped: int = 0  # so many outer windows take a step for each tap
    stages: int = 2
    parts: int = 1  # into which the channels are cut, for different blocks
    cluster: int = 1
    alternates: bool = False

    def describe(self) -> str:
        box = self.box[-1:] if self.unit == TMA else self.box[self.box[0] == 1 :]
        unit = "wgmma and TMA" if self.unit == TMA else self.unit
        facts = [f"matmul by {unit}, tiles of {' x '.join(map(str, (*box, self.width)))}"]
        if self.unit != TMA:
            facts.append(f"{GROUP * self.down * self.across} threads, {self.stages} stages")
        if self.cluster > 1:
            facts.append(f"a cluster of {self.cluster}{' across' * (self.across > 1)}")
        if self.alternates:
            facts.append("ping-pong")
        if self.parts > 1:
            facts.append(f"{self.parts} parts")
        return ", ".join(facts)


class Cycles(NamedTuple):
    """Of one multiprocessor: in all, for the parts of a step, and for a tile's epilogue."""

    total: Any
    multiplying: Any
    filling: Any
    fetching: Any
    epilogue: Any
    tiles: Any  # on the whole card
    resident: Any
    registers: Any = 0


def block_variable(number: int, size: int) -> Index:
    return Variable(f"I{10 + number}", size).index


class Patch(NamedTuple):
    """One axis of the part of the input that a step holds, and how its taps read that.

    A stride cuts the input into phases, so that each tap reads neighbours. A transposed stride cuts
    the result into phases instead. Those have sums of their own, or if stepped, blocks.
    """

    window: Window
    transposed: bool
    size: int  # the block's places, in one phase
    is_stepped: bool

    @property
    def _common(self) -> int:
        return math.gcd(self.window.stride, self.window.dilation)

    @property
    def steps(self) -> int:
        _, _, taps, stride, _, _ = self.window
        period = stride // self._common if self.transposed else 1
        return ceil_div(taps, period) if self.is_stepped else 1

    @property
    def result_phases(self) -> int:
        return self.window.stride if self.transposed and not self.is_stepped else 1

    @property
    def _phase_gap(self) -> int:
        _, _, taps, stride, _, dilation = self.window
        return dilation if (taps - 1) * dilation < stride else self._common

    @property
    @functools.cache  # noqa: B019
    def reads(self) -> list[tuple[int, int, int]]:
        """For each tap in the patch: the result's phase, the input's, and the shift in that."""
        _, _, taps, stride, padding, dilation = self.window
        if self.is_stepped:
            return [(0, 0, 0)]
        if not self.transposed:
            moves = (divmod(tap * dilation, stride) for tap in range(taps))
            return [(0, phase // self._phase_gap, shift) for shift, phase in moves]
        moves = [divmod(tap * dilation - padding, stride) for tap in reversed(range(taps))]
        return [(phase, 0, moves[0][0] - shift) for shift, phase in moves]

    @property
    @functools.cache  # noqa: B019
    def shape(self) -> tuple[int, int]:
        """The input's phases, and their length."""
        _, phases, shifts = zip(*self.reads, strict=True)
        return max(phases) + 1, self.size + max(shifts)

    @property
    def taps(self) -> int:
        return len(self.reads)

    @property
    def spacing(self) -> int:
        """Of the results that a block holds."""
        return self.window.stride if self.transposed and self.is_stepped else 1

    @property
    def blocks(self) -> int:
        reach = self.size * self.result_phases * self.spacing
        return ceil_div(self.window.length, reach) * self.spacing

    def tap(self, span: Span, step: Index, own: Index) -> tuple[Index, Expr]:
        """Of a step, or of a number in `reads`, and whether there is such a tap."""
        _, _, taps, stride, padding, dilation = self.window
        if not self.is_stepped:
            return taps - 1 - own if self.transposed else own, TRUE
        if not self.transposed:
            return step, TRUE
        period, phase = stride // self._common, span.block % stride + padding
        first = phase // self._common * pow(dilation // self._common, -1, period) % period
        tap = first + step * period
        return tap, below(phase % self._common, 1) & below(tap, taps)

    def place(self, span: Span, step: Index, phase: Index, own: Index) -> tuple[Index, Expr]:
        """In the input, of an element of the patch, and whether there is one."""
        size, _, taps, stride, padding, dilation = self.window
        tap, exists = self.tap(span, step, ZERO) if self.is_stepped else (ZERO, TRUE)
        own = row_of_tile(own + span.block // span.spacing * self.size, span.is_padded)
        if not self.transposed:
            at = own * stride + phase * self._phase_gap + tap * dilation - padding
        elif self.is_stepped:
            at = own + (span.block % stride + padding - tap * dilation) // stride
        else:
            at = own - ((taps - 1) * dilation - padding) // stride
        return at, exists & within(at, size)


@dataclass(frozen=True)
class Layout:
    """The numbers that follow from a matmul and its tiling. The formulas also take arrays."""

    problem: Contraction
    tiling: Tiling

    @property
    def precision(self) -> str:
        return precision_on(self.tiling.unit, self.problem.precision)

    @property
    def type(self) -> Type:
        """Of the operands in shared memory."""
        return PRECISIONS[self.precision]

    @functools.cached_property
    def threads(self) -> int:
        return GROUP * self.tiling.down * self.tiling.across

    @functools.cached_property
    def depth(self) -> int:
        """The channels in a step."""
        return self.tiling.chunks * CHUNK // self.type.size

    @functools.cached_property
    def patches(self) -> list[Patch]:
        own = enumerate(zip(self.problem.windows, self.tiling.box[1:], strict=True))
        return [Patch(x, self.problem.transposed, y, n < self.tiling.stepped) for n, (x, y) in own]

    @functools.cached_property
    def _filters(self) -> int:
        """In a block, which keeps to one group."""
        sizes = range(self.tiling.width, 0, -1)
        return next(n for n in sizes if self.problem.groups == 1 or not self.problem.filters % n)

    @functools.cached_property
    def block_counts(self) -> tuple[int, ...]:
        batch = ceil_div(self.problem.batch, self.tiling.box[0])
        filters = self.problem.groups * ceil_div(self.problem.filters, self._filters)
        return batch, filters, *(patch.blocks for patch in self.patches)

    @functools.cached_property
    def spans(self) -> list[Span]:
        """For each axis of the result. Filters go in bands, to share the L2 cache."""
        batch, blocks, *_ = self.block_counts
        band = blocks if blocks <= 16 or self.problem.groups > 1 else math.gcd(blocks, 16)
        number = block_variable(2, blocks // band) * band + block_variable(9, band)
        spans = [Span(block_variable(1, batch), batch, self.tiling.box[0])]
        spans.append(Span(number, blocks, self._filters))
        for axis, (patch, size) in enumerate(zip(self.patches, self.tile_shape[2:], strict=True)):
            block = block_variable(3 + axis, patch.blocks)
            spans.append(Span(block, patch.blocks, size, patch.spacing))
        return spans

    def spans_for(self, is_padded: bool) -> list[Span]:
        """A bucket may pad the rows, which are the samples and the places along the windows."""
        spans = [span._replace(is_padded=is_padded and span.size > 1) for span in self.spans]
        return [spans[0], self.spans[1], *spans[2:]]

    @property
    def part(self) -> Index:
        """Split-K gives a block this part of k."""
        return block_variable(0, self.tiling.parts)

    @property
    def step(self) -> Variable:
        return Variable("I8", self.steps)

    @functools.cached_property
    def blocks(self) -> int:
        return self.tiling.parts * math.prod(self.block_counts)

    @functools.cached_property
    def step_shape(self) -> tuple[int, ...]:
        own = ceil_div(ceil_div(self.problem.channels, self.depth), self.tiling.parts)
        return own, *(patch.steps for patch in self.patches)

    @functools.cached_property
    def steps(self) -> int:
        return math.prod(self.step_shape)

    @functools.cached_property
    def term_count(self) -> int:
        """The pairs of chunks that a step multiplies."""
        return ceil_div(math.prod(self.tap_shape) * self.tiling.chunks, 2)

    @functools.cached_property
    def patch_shape(self) -> tuple[int, ...]:
        return self.tiling.box[0], *(n for x in self.patches for n in x.shape)

    @functools.cached_property
    def tap_shape(self) -> tuple[int, ...]:
        return tuple(patch.taps for patch in self.patches)

    @functools.cached_property
    def phases(self) -> tuple[int, ...]:
        return tuple(patch.result_phases for patch in self.patches)

    @property
    def needs_zeros(self) -> bool:
        """With one chunk of channels, taps go in pairs. One that is left over pairs with zeros."""
        return self.tiling.chunks == 1

    @functools.cached_property
    def a_lines(self) -> int:
        return math.prod(self.patch_shape)

    @functools.cached_property
    def b_lines(self) -> int:
        return (math.prod(self.tap_shape) + self.needs_zeros) * self.tiling.width

    @functools.cached_property
    def swizzled(self) -> bool:
        """Lines can be, unless a tap starts amid eight of them."""
        is_deep = (self.tiling.chunks == 8) & (self.tiling.unit != "fma")
        return is_deep & (math.prod(self.tap_shape) == 1)

    @property
    def line_bytes(self) -> int:
        return LINE if self.swizzled else CHUNK

    @functools.cached_property
    def shares_b(self) -> bool:
        """Whether so many blocks read B that it pays to lay it out for them first."""
        return self.block_counts[0] * math.prod(self.block_counts[2:]) >= 4

    @functools.cached_property
    def planes(self) -> tuple[int, int]:
        """The bytes that a chunk takes, of A and of B. Copies into aligned planes are faster."""
        a = plane_bytes(self.a_lines, self.swizzled ^ True)
        return a, plane_bytes(self.b_lines, (self.swizzled | self.shares_b) ^ True)

    @property
    def a_bytes(self) -> int:
        return round_up((self.tiling.chunks + self.needs_zeros) * self.planes[0], LINE)

    @property
    def stage_bytes(self) -> int:
        return round_up(self.a_bytes + self.tiling.chunks * self.planes[1], LINE)

    @property
    def stages_bytes(self) -> int:
        return min(self.tiling.stages, self.steps) * self.stage_bytes

    @functools.cached_property
    def row_blocks(self) -> int:
        """Each warpgroup multiplies so many blocks of 64 rows."""
        return math.prod(self.tiling.box) // ROWS // self.tiling.down

    @property
    def sums(self) -> int:
        """Each thread holds so many accumulators."""
        columns = math.prod(self.phases) * self.tiling.width // self.tiling.across
        return self.row_blocks * columns // 2

    @functools.cached_property
    def down_axis(self) -> int | None:
        """64 rows are 8 runs of 8 places along the last axis. The runs lie along this one."""
        *outer, last = self.tiling.box
        if last >= ROWS:
            return len(outer)
        return next((n for n in reversed(range(len(outer))) if outer[n] >= 8), None)

    def places(self, block: Index, run: Index, row: Index) -> Indices:
        """Where a row lies in the box."""
        assert self.down_axis is not None
        within_block = [1] * (len(self.tiling.box) - 1) + [8]
        within_block[self.down_axis] *= 8
        own = [ZERO] * (len(within_block) - 1) + [row]
        own[self.down_axis] += run * (within_block[self.down_axis] // 8)
        corner = delinearize(
            block, [x // y for x, y in zip(self.tiling.box, within_block, strict=True)]
        )
        return tuple(x * n + y for x, n, y in zip(corner, within_block, own, strict=True))

    def a_offset(self, block: Index, run: Index) -> Index:
        line = linearize(self.places(block, run, ZERO), dense_strides(self.patch_shape)[::2])
        return line * self.line_bytes

    def _terms(self) -> list[Term]:
        if self.swizzled:
            starts, gap = swizzled_pairs(self.precision)
            part = linearize(
                [patch.reads[0][0] for patch in self.patches], dense_strides(self.phases)
            ).constant
            return [Term(start, gap, start, gap, part) for start in starts]
        a_plane, b_plane = self.planes
        strides = dense_strides(self.patch_shape)[1:]
        line = self.tiling.width * CHUNK
        taps: dict[int, list[tuple[int, int]]] = {}
        for number, own in enumerate(itertools.product(*(patch.reads for patch in self.patches))):
            part = linearize([x[0] for x in own], dense_strides(self.phases)).constant
            offset = linearize([n for x in own for n in x[1:]], strides).constant
            taps.setdefault(part, []).append((offset * CHUNK, number * line))
        if half := self.tiling.chunks // 2:
            return [
                Term(a + n * a_plane, half * a_plane, b + n * b_plane, half * b_plane, part)
                for n in range(half)
                for part, own in taps.items()
                for a, b in own
            ]
        terms, zeros = [], (a_plane, self.b_lines * CHUNK - line)
        for part, own in taps.items():
            while own:  # The gaps cannot be negative.
                a, b = own.pop(0)
                other = next((x for x in own if x[0] >= a), zeros)
                own = [x for x in own if x is not other]
                terms.append(Term(a, other[0] - a, b, other[1] - b, part))
        return terms

    @property
    def multiply(self) -> Multiply:
        blocks = [self.a_offset(ZERO + n, ZERO).constant for n in range(self.row_blocks)]
        width = self.tiling.width // self.tiling.across
        run = self.a_offset(ZERO, ZERO + 1).constant
        operands = self.tiling.unit, self.precision, blocks, width, self._terms()
        return Multiply(
            *operands,
            a_group=run,
            b_group=8 * self.line_bytes,
            rounded=True,
            swizzled=self.swizzled,
        )

    def pipeline(self, resident: int) -> Pipeline:
        stages, is_asynchronous = self.tiling.stages, self.tiling.unit == "wgmma"
        return Pipeline(stages, is_asynchronous, int(is_asynchronous and stages > 3), resident)

    @functools.cached_property
    def tile_shape(self) -> tuple[int, ...]:
        """A block's results have this shape."""
        places = (patch.size * patch.result_phases for patch in self.patches)
        return self.tiling.box[0], self.tiling.width, *places

    def pitch(self, filters_last: bool) -> int:
        """Of the tile's lines. They are padded, so that the lanes' sums go to different banks."""
        batch, width, *places = self.tile_shape
        if filters_last:
            return round_up(width, 16) + 8
        return round_up(batch * math.prod(places), 16) + 4 * (self.type.compute_type is F32)

    def tile_strides(self, filters_last: bool) -> tuple[int, ...]:
        batch, _, *places = self.tile_shape
        first, *rest = dense_strides((batch, *places))
        if filters_last:
            return first * self.pitch(True), 1, *(x * self.pitch(True) for x in rest)
        return first, self.pitch(False), *rest
