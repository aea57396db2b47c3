"""Writes a matmul's or a convolution's kernel in the TMA loop.

A block stays on its multiprocessor, and takes one tile after another. One thread asks TMA for the
operands, and the consumer warpgroups multiply them. The blocks of a cluster each fetch a part of
the operand that they share, for all of them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....grammar.kernels.program import GRID, ONCHIP, REGISTERS, THREAD, Body
from ....ptx_kernels.launching import ceil_div, round_up
from ....ptx_kernels.loops import hopper
from ....ptx_kernels.loops.layouts import TF32_FRAGMENTS, SharedTile, wgmma
from ...graph.buffers import placed_at
from ...graph.expressions import as_index, below, value_of, where
from ...graph.indices import ZERO, Index, Variable, delinearize
from ...graph.padding import row_of_tile, times
from ...graph.types import F32, S32
from ...scheduling.loops import WARP
from ...scheduling.matmuls.regions import SPARE_WARPS, TmaMatmul
from ...scheduling.tiling.tilings import GROUP, ROWS
from ...scheduling.tiling.tma_operands import PLANE, Coordinates, Tensor, tf32_parts
from ...scheduling.tiling.tma_tilings import takes_a_from_registers
from ...target import Target
from ..frames import Frame, enclosed
from ..rings import MOST_USES, Ring, run_once, run_slot, swizzled
from ..staging import assigned, cleared
from ..statements import Statements
from .epilogue import EpilogueWriter
from .order import Tile, TileOrder
from .spare_warps import OperandSummer, write_side_jobs

_REGISTERS = {1: (0, 0), 2: (232, 40), 3: (160, 32)}  # of a consumer and a producer, by consumers
_MOST_STAGES, _MOST_BOX_ROWS, _WIDEST_MMA = 12, 256, 256
_BARRIER_BYTES = 16 * _MOST_STAGES
_TURN = 1  # The named barrier of this number plus g tells warpgroup g to multiply, in ping-pong.
_ONE = ZERO + 1


class _Tap(NamedTuple):
    number: Index
    offset: Index  # as im2col takes it


def _looked_up(values: Sequence[int], position: Index) -> Index:
    value = value_of(values[-1] - min(values))
    for number in reversed(range(len(values) - 1)):
        value = where(below(position, number + 1), value_of(values[number] - min(values)), value)
    return as_index(value, max(values) - min(values) + 1) + min(values)


class TmaMatmulWriter:
    def __init__(self, frame: Frame, region: TmaMatmul, target: Target) -> None:
        self.frame, self.tiles, self.tiling = frame, region.tiles, region.tiling
        self.region = region
        self.gemm = gemm = region.tiles.gemm
        self.a, *self.bs = region.operands
        self.is_split = gemm.problem.precision == "split"
        type = "tf32" if self.is_split else gemm.problem.precision
        a_along_k = self.a.along_k and not gemm.unfolding
        self.in_registers = takes_a_from_registers(gemm, a_along_k)
        self.a_tile = SharedTile(type, self.tiles.rows, gemm.depth, a_along_k)
        self.b_tile = SharedTile(type, self.tiling.width, gemm.depth, self.bs[0].along_k)
        self._own_b_tile = self.b_tile._replace(lines=self.tiles.tiling.width)  # of one matmul
        self.thread = Variable("I9", self.tiles.threads)
        self.group = Variable("I2", self.tiles.consumers)
        frame.write_to(region.outputs)
        self.order = TileOrder(frame, region, target)
        self.sums = frame.declare("sum", F32, self.tiles.sums * len(self.bs), REGISTERS)
        self.uses = frame.declare("uses", S32, 1, REGISTERS)
        self.stage_bytes = self.a_tile.size + (1 + self.is_split) * self.b_tile.size
        room = target.shared_bytes - _BARRIER_BYTES
        self.epilogue = EpilogueWriter(region, self.sums, self.stage_bytes, room)
        self.inputs = self.epilogue.inputs
        steps = self.order.most_tiles * (max(gemm.taps) * self.tiles.steps + self.inputs.stages)
        most = min((room - self.epilogue.shared_bytes) // self.stage_bytes, _MOST_STAGES)
        stages = min(most, max(steps, 2))
        end = self.epilogue.place(stages * self.stage_bytes, room)
        self.ring = Ring(frame, "stages", stages, self.stage_bytes, 0, end)

    @property
    def _next_use(self) -> Index:
        return as_index(self.uses.load(ZERO), MOST_USES)

    def _set_uses(self, out: Statements, count: Index) -> None:
        out.put(self.uses, ZERO, value_of(count, S32))

    def _steps(self, out: Statements, number: Index) -> Index:
        """Of the tile with this number."""
        return out.held(_looked_up(self.gemm.taps, self.order.phase(number))) * self.tiles.steps

    # The producer

    def _map(self, tensor: Tensor, tile: SharedTile, sharers: int, is_image: bool = False) -> str:
        rows = tile.box_rows // sharers
        described = tensor.tensor_map(rows // ceil_div(rows, _MOST_BOX_ROWS))
        described = described._replace(rounds=self.gemm.problem.precision == "tf32")
        if is_image:
            described = described._replace(windows=tuple(x.im2col for x in self.gemm.walks))
        return self.frame.add_map(tensor.buffer, described)

    @functools.cached_property
    def _maps(self) -> list[str]:
        down, across = self.tiles.cluster_shape
        a = self._map(self.a, self.a_tile, across, bool(self.gemm.walks))
        return [a, *(self._map(b, self._own_b_tile, down) for b in self.bs)]

    def _load(
        self,
        out: Statements,
        use: Index,
        start: int,
        tile: SharedTile,
        copy: hopper.TmaLoad,
        coordinates: Callable[[Index, Index], Sequence[Index]],
    ) -> None:
        """This block's share of an operand. `coordinates` takes a line and a k within its tile."""
        share = tile.box_rows // copy.multicast
        first = self.order.rank * share if copy.multicast > 1 else ZERO
        for box in range(tile.boxes):
            for row in range(0, share, share // ceil_div(share, _MOST_BOX_ROWS)):
                column = ZERO + box * tile.box_width
                line, k = (first + row, column) if tile.along_k else (column, first + row)
                address = self.ring.at(use, tile.offset(line, k) + start)
                out.use(copy, address, self.ring.full(use), *coordinates(line, k))

    def _in_image(self, place: Index, channel: Index, offsets: Sequence[Index]) -> list[Index]:
        """The coordinates for im2col. `place` counts the samples and their places."""
        walks = self.gemm.walks
        shape = [walk.places for walk in walks]
        place = row_of_tile(place, self.frame.is_padded)
        places = delinearize(place % math.prod(shape), shape)
        corner = [x * walk.stride + walk.im2col[0] for x, walk in zip(places, walks, strict=True)]
        return [channel, *corner[::-1], place // math.prod(shape), *offsets[::-1]]

    def _load_step(self, out: Statements, tile: Tile, taps: Sequence[_Tap], step: Index) -> None:
        gemm, names, use = self.gemm, Coordinates.of(self.gemm), self._next_use
        down, across = self.tiles.cluster_shape
        first_k = (tile.part * self.tiles.steps + step) * gemm.depth
        top, left = tile.top * self.tiles.rows, tile.left * self._own_b_tile.lines
        sample, group = delinearize(tile.matrix, (gemm.samples, gemm.problem.groups))
        known = {names.sample: sample, names.group: group}
        known |= zip(names.taps, (tap.number for tap in taps), strict=False)

        def in_matrix(tensor: Tensor, line: Index, k: Index, plane: int = 0) -> list[Index]:
            values = known | {PLANE: ZERO + plane}
            outer = [placed_at(x.coordinate, values, values.values()) for x in tensor.axes[:-2]]
            inner = [line, first_k + k] if tensor.along_k else [first_k + k, line]
            return [*outer, *inner][::-1]

        def in_a(line: Index, k: Index) -> list[Index]:
            if not gemm.walks:
                return in_matrix(self.a, top + line, k)
            pitch = self.a.axes[-1].size // (gemm.unfolding or gemm.problem).groups
            if gemm.is_convolution:
                offsets = [tap.offset for tap in taps]
                return self._in_image(top + line, group * pitch + first_k + k, offsets)
            windows = [walk.window for walk in gemm.walks]
            shape = *(window.taps for window in windows), gemm.row_shape[1]
            *own, channel = delinearize((top + line) % gemm.rows, shape)
            offsets = [tap * window.dilation for tap, window in zip(own, windows, strict=True)]
            return self._in_image(first_k + k, tile.matrix * pitch + channel, offsets)

        self.ring.acquire(out, use, self.stage_bytes)
        copy = hopper.TmaLoad(self._maps[0], len(gemm.walks), across)
        self._load(out, use, 0, self.a_tile, copy, in_a)
        start = self.a_tile.size
        for b, name in zip(self.bs, self._maps[1:], strict=True):
            for plane in range(1 + self.is_split):

                def in_b(line: Index, k: Index, b: Tensor = b, plane: int = plane) -> list[Index]:
                    return in_matrix(b, left + line, k, plane)

                self._load(out, use, start, self._own_b_tile, hopper.TmaLoad(name, 0, down), in_b)
                start += self._own_b_tile.size
        self._set_uses(out, use + 1)

    def _load_taps(self, out: Statements, tile: Tile, taps: Sequence[_Tap]) -> None:
        """A loop for each window that is not in `taps` yet, and within those one over k."""
        axis, walks = len(taps), self.gemm.walks if self.gemm.is_convolution else []
        if axis == len(walks):
            step = Variable("I8", self.tiles.steps)
            write = functools.partial(self._load_step, tile=tile, taps=taps, step=step.index)
            run_slot(out, hopper.Range(), step, write, ZERO, ZERO + step.size, _ONE)
            return
        walk, phase = walks[axis], delinearize(tile.phase, self.gemm.phase_shape)[axis]
        first, count, shift = (
            out.held(_looked_up(x, phase)) for x in zip(*walk.phases, strict=True)
        )
        own = Variable(f"I{10 + axis}", max(x.taps for x in walk.phases))
        offset = shift + own.index * walk.shift_step - walk.im2col[0]
        tap = _Tap(first + own.index * walk.tap_step, offset)
        write = functools.partial(self._load_taps, tile=tile, taps=[*taps, tap])
        run_slot(out, hopper.Range(), own, write, ZERO, count, _ONE)

    def _produce(self, out: Statements) -> None:
        def load_tile(out: Statements, number: Index) -> None:
            tile = self.order.tile(out, number)
            self._load_taps(out, tile, [])
            if self.inputs.stages:
                use = out.held(self._next_use)
                self.inputs.load(out, self.ring, use, self.epilogue.corner(tile, ZERO))
                self._set_uses(out, use + self.inputs.stages)

        self._set_uses(out, ZERO)
        self.order.for_each(out, load_tile)
        self.ring.drain(out, self._next_use)

    def _sum_operand(self, out: Statements, warp: Index) -> None:
        assert self.region.sums
        is_b, uses = self.region.sums.is_b, self.tiles.steps + self.inputs.stages
        operand = (self.b_tile, self.a_tile.size) if is_b else (self.a_tile, 0)
        summer = OperandSummer(self.region, self.ring, *operand, self.thread.index % WARP)

        def sum_tile(out: Statements, number: Index) -> None:
            first = out.held(self._next_use)
            summer.sum_tile(out, self.order.tile(out, number), warp, first, uses)
            self._set_uses(out, first + uses)

        self._set_uses(out, ZERO)
        self.order.for_each(out, sum_tile)

    def _use_spare_warps(self, out: Statements) -> None:
        warp = out.held(as_index(value_of(self.thread.index % GROUP // WARP - 1), SPARE_WARPS))
        if self.region.sums:
            self._sum_operand(out, warp)
        else:
            lane = self.thread.index % WARP
            write_side_jobs(out, self.region.side_jobs, self.order.block, warp, lane)

    def _produce_with_spare_warps(self, out: Statements) -> None:
        own = value_of(self.thread.index % GROUP)
        run_once(out, {}, self._produce, own.eq(0))
        run_once(out, {}, self._use_spare_warps, own >= WARP)

    # The consumers

    @property
    def _first_row(self) -> Index:
        return ZERO if self.tiling.alternates else self.group.index * self.tiles.blocks * ROWS

    def _multiply_shared(self, out: Statements, use: Index, first: Index) -> None:
        """This step's MMAs run on, while the stage before it is given back."""
        parts = max(len(self.bs), ceil_div(self.b_tile.lines, _WIDEST_MMA))
        parts = 1 if self.tiles.blocks == 1 and self.b_tile.lines <= _WIDEST_MMA else parts
        settings = {"fresh": self._starts_afresh, "is_uniform": True}
        multiply = wgmma(self.a_tile, self.b_tile, self.tiles.blocks, parts, **settings)
        a = self.ring.at(use, self.a_tile.offset(self._first_row, ZERO))
        out.use(multiply, a, self.ring.at(use, self.a_tile.size), use - first)
        out.use(hopper.MmaWait(1))
        self.ring.release(out, use - 1, when=below(first, use))

    def _load_fragments(self, out: Statements, use: Index, first_k: int, depth: int) -> str:
        """Puts a part of A into registers, and returns their name. If split, "low" has the rest."""
        frame, tile = self.frame, self.a_tile
        words = frame.declare("words", F32, self.ring.stages * self.stage_bytes // 4, ONCHIP)
        own = Variable("I4", self.tiles.blocks), Variable("I5", depth // 8), Variable("I6", 2)
        block, step, half = (variable.index for variable in own)
        row, k = TF32_FRAGMENTS.place(self.thread.index % GROUP, half)
        line, k = self._first_row + block * ROWS + row, first_k + step * 8 + k
        # Across k, half of the lanes take their two words in the other order, to use other banks.
        is_swapped = ZERO if tile.along_k else self.thread.index % 32 // 16
        places = (swizzled(tile.offset(line, k + x * 4)) for x in (is_swapped, 1 - is_swapped))
        pair = [words.load(self.ring.at(use, place)[1] // 4) for place in places]
        inner, name = Statements.over(frame, *own), "later" if first_k else "high"
        for number in range(2):
            value = where(below(is_swapped, 1), pair[number], pair[1 - number])
            register = (block * own[1].size + step) * 4 + number * 2 + half
            parts = tf32_parts(value) if self.is_split else [value]
            for array, part in zip((name, "low"), parts, strict=False):
                registers = frame.declare(array, F32, self.tiles.blocks * depth // 2, REGISTERS)
                inner.put(registers, register, part)
        out.extend(inner)
        return name

    def _multiply_registers(self, out: Statements, use: Index, first: Index) -> None:
        """One half of a step's A is loaded while the MMAs of the other run."""
        blocks, depth = self.tiles.blocks, self.gemm.depth
        half = round_up(depth // 2, 8)
        settings = {"parts": len(self.bs) if blocks > 1 else 1, "is_uniform": True}
        for k in range(0, depth, half):
            b_tile = self.b_tile._replace(depth=min(half, depth - k))
            name = self._load_fragments(out, use, k, b_tile.depth)
            multiply = wgmma(name, b_tile, blocks, fresh=self._starts_afresh and not k, **settings)
            b = self.ring.at(use, self.a_tile.size + self.b_tile.offset(0, k))
            out.use(multiply, ZERO, b, use - first)
            out.use(hopper.MmaWait(int(half < depth)))
            if not k:
                self.ring.release(out, use - 1, when=below(first, use))

    def _multiply_split(self, out: Statements, use: Index, first: Index) -> None:
        frame, blocks = self.frame, self.tiles.blocks
        high, low = self._load_fragments(out, use, 0, self.gemm.depth), "low"
        b = self.ring.at(use, self.a_tile.size)
        multiply = functools.partial(wgmma, b=self.b_tile, blocks=blocks, is_uniform=True)
        # Tensor cores cut their sums short, so they start afresh, and with the small terms.
        fresh = frame.declare("fresh", F32, self.sums.storage_size, REGISTERS)
        low_b = self.ring.at(use, self.a_tile.size + self.b_tile.size)
        out.use(multiply(low, sums="fresh", fresh=True), ZERO, b)
        out.use(multiply(high, sums="fresh"), ZERO, low_b)
        out.use(multiply(high, sums="fresh"), ZERO, b)
        out.use(hopper.MmaWait(0))
        self.ring.release(out, use)
        out.extend(assigned(frame, self.sums, lambda n: self.sums.load(n) + fresh.load(n)))

    @property
    def _starts_afresh(self) -> bool:
        """Whether a tile's first MMA overwrites the sums. A phase without taps has none."""
        return not self.is_split and all(self.gemm.taps)

    def _consume_tile(self, out: Statements, number: Index) -> None:
        first, steps = out.held(self._next_use), self._steps(out, number)
        use = Variable("I8", MOST_USES)
        multiply = self._multiply_registers if self.in_registers else self._multiply_shared
        multiply = self._multiply_split if self.is_split else multiply

        def multiply_step(out: Statements) -> None:
            self.ring.wait(out, use.index)
            multiply(out, use.index, first)

        tile = self.order.tile(out, number)
        holder = self.epilogue.begin(out, tile, self.thread.index % GROUP, self.group.index)
        if self._starts_afresh:
            out.use(hopper.Forget("sum", self.sums.storage_size))
        else:
            out.extend(cleared(self.frame, self.sums))
        if self.tiling.alternates:
            out.use(hopper.Sync(2 * GROUP), self.group.index + _TURN)
        loop = hopper.Range(may_be_empty=not all(self.gemm.taps))
        run_slot(out, loop, use, multiply_step, first, first + steps, _ONE)
        after = first + steps + self.inputs.stages
        if self.tiling.alternates:
            out.use(hopper.Sync(2 * GROUP, waits=False), _TURN + 1 - self.group.index)
            after += self._steps(out, number + self.order.stride)
        if not self.is_split:
            out.use(hopper.MmaWait(0))
            self.ring.release(out, first + steps - 1, when=below(ZERO, steps))
        self._set_uses(out, after)
        self.epilogue.write(out, holder, self.ring, first + steps)

    def _consume(self, out: Statements) -> None:
        group = self.group.index
        if self.tiling.alternates:
            self._set_uses(out, times(group, self._steps(out, self.order.first)))
            out.use(hopper.Sync(2 * GROUP, waits=False), ZERO + _TURN, when=below(ZERO, group))
            self.order.for_each(out, self._consume_tile, group, 2)
        else:
            self._set_uses(out, ZERO)
            self.order.for_each(out, self._consume_tile)
        self.epilogue.finish(out)

    def body(self) -> Body:
        out, consumers = Statements.over(self.frame), self.tiles.consumers
        is_last = below(self.tiles.threads - 2 - self.thread.index, 0)
        for name in dict.fromkeys(self._maps):
            out.use(hopper.Prefetch(name), when=is_last)
        readers = 4 * self.tiles.sharing + (SPARE_WARPS if self.region.sums else 0)
        self.ring.init(out, readers, self.tiling.cluster)
        out.use(hopper.Start(self.tiling.cluster))
        most, fewest = _REGISTERS[consumers]
        is_alone = not self.region.sums and not self.region.side_jobs
        producer = hopper.Role(consumers, 1, fewest, grows=False, alone=is_alone)
        produce = self._produce if is_alone else self._produce_with_spare_warps
        run_slot(out, producer, Variable("I2", 1), produce)
        run_slot(out, hopper.Role(0, consumers, most), self.group, self._consume)
        return enclosed([(GRID, self.order.block), (THREAD, self.thread)], tuple(out.outside))
