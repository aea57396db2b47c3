"""A matmul with its tiling and its epilogue, in the staged loop or in TMA's."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ....ptx_kernels.launching import round_up
from ....ptx_kernels.loops.staged import CHUNK
from ...fusion.regions import MatmulRegion
from ...fusion.work import Work
from ...graph.buffers import Buffer
from ...graph.expressions import TRUE, Expr
from ...graph.indices import Index
from ..loops import Schedule
from ..schedules import Footprint, ScheduledRegion
from ..tiling.epilogue_costs import EpilogueCosts
from ..tiling.gemms import Tiles
from ..tiling.listing import registers, resident
from ..tiling.tilings import Layout, Tiling
from ..tiling.tma_tilings import cycles

_EXCHANGE_BYTES = 4096  # of shared memory, through which a reduction's warps combine
SPARE_WARPS = 3  # in the producer's warpgroup of the TMA loop


def on_chip_starts(tile: Buffer, works: Sequence[Work]) -> tuple[dict[Buffer, int], int]:
    """In bytes, of the tile and of what its epilogue keeps beside it. Also returns their end."""
    starts, end = {}, 0
    for buffer in (tile, *(store.buffer for work in works for store in work.stores)):
        if buffer.is_on_chip:
            starts[buffer] = round_up(end, CHUNK)
            end = starts[buffer] + buffer.nbytes
    return starts, end


def staged_bytes(layout: Layout, tile: Buffer, works: Sequence[Work]) -> int:
    exchanged = _EXCHANGE_BYTES if any(work.collectives for work in works) else 0
    return max(layout.stages_bytes, on_chip_starts(tile, works)[1]) + exchanged


class TiledMatmul(MatmulRegion):
    tiling: Tiling
    operands: tuple[Any, ...]
    costs: EpilogueCosts

    @functools.cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        operands = [buffer for operand in self.operands for buffer in operand.buffers]
        others = [x for node in self.epilogue for x in node.inputs if not x.is_on_chip]
        return tuple(dict.fromkeys(operands + others))

    @property
    def footprint(self) -> Footprint:
        raise NotImplementedError

    @property
    def matmuls(self) -> int:
        return len(self.operands) - 1

    def scheduled(self) -> ScheduledRegion:
        facts = self.costs.tilings.facts
        stored = sum(buffer.nbytes for buffer in self.outputs)
        return ScheduledRegion(
            origins=self.origins,
            region=self,
            schedule=self.tiling,
            description=self.tiling.describe() + ", two side by side" * (self.matmuls > 1),
            footprint=self.footprint,
            subject=self.costs,
            bytes_moved=facts.a.bytes_read + self.matmuls * facts.b.bytes_read + stored,
            multiplications=self.matmuls * facts.problem.multiplications,
            precision=facts.problem.precision,
        )


class StagedMatmul(TiledMatmul):
    layout: Layout
    works: tuple[Work, ...]  # Its epilogue runs them in turn.

    @property
    def resident(self) -> int:
        facts, target = self.costs.tilings.facts, self.costs.tilings.target
        return int(resident(self.layout, registers(self.layout, facts), target))

    @property
    def footprint(self) -> Footprint:
        needed = int(registers(self.layout, self.costs.tilings.facts))
        shared_bytes = staged_bytes(self.layout, self.tile, self.works)
        return Footprint(self.layout.threads, needed, shared_bytes)


class SideJob(NamedTuple):
    work: Work
    schedule: Schedule  # Each of its blocks is one warp.


class PartialSums(NamedTuple):
    """Of an operand along k. Each spare warp of the tiles that share it leaves a row."""

    buffer: Buffer
    is_b: bool


class TmaMatmul(TiledMatmul):
    """Its operands are A, and a B for each matmul in its tile."""

    tiles: Tiles  # of one matmul
    sums: PartialSums | None = None  # Its spare warps compute these, or else do the side jobs.
    side_jobs: tuple[SideJob, ...] = ()

    @functools.cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        read = (buffer for job in self.side_jobs for buffer, _ in job.work.reads)
        return tuple(dict.fromkeys([*super().inputs, *read]))

    def writes(self) -> Iterator[tuple[Buffer, Index, Expr]]:
        yield from super().writes()
        if self.sums:
            yield self.sums.buffer, self.sums.buffer.place, TRUE
        for job in self.side_jobs:
            yield from ((store.buffer, store.offset, store.guard) for store in job.work.stores)

    @property
    def seconds(self) -> float:
        """An estimate, without the kernels that pack its operands."""
        facts, target = self.costs.tilings.facts, self.costs.tilings.target
        return (
            self.matmuls * float(cycles(self.tiles, facts.tma_sides, target).total) / target.hertz
        )

    @property
    def footprint(self) -> Footprint:
        target, threads = self.costs.tilings.target, self.tiles.threads
        at_launch = min(target.registers // threads // 8 * 8, 255)
        return Footprint(threads, at_launch, target.shared_bytes, self.tiling.cluster)
