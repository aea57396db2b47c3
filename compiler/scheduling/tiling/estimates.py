"""Estimates the times of a matmul's tilings.

The constants are cycles of one multiprocessor, fitted to timings from an H100. Only the order of
the estimates matters, and the fit was made for that.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ....ptx_kernels.launching import ceil_div
from ....ptx_kernels.loops.staged import CHUNK, LINE
from ...target import Target
from . import tma_tilings
from .gemms import Tiles
from .listing import (
    Layouts,
    MatmulFacts,
    instructions,
    is_stored,
    layouts,
    registers,
    resident,
    units,
)
from .tilings import TMA, Cycles, Layout, Tiling

_SCATTERED_COPY = 1.8  # cycles for each chunk that cp.async takes from a line into a plane


class _Costs(NamedTuple):
    """What the parts of the staged loop cost."""

    wgmma: float = 0.53  # for each column of 64 rows and two chunks
    wgmma_reading: float = 22  # of A, from shared memory
    wgmma_columns: float = 0.31
    mma: float = 0.93
    mma_reading: float = 0.089
    fma: float = 4.7
    copy: float = 0.2  # for each chunk
    load: float = 0.11  # for each element that passes through registers
    fetch: float = 0.38  # for each chunk from the L2 cache
    overhang: float = 47  # bytes that are fetched beside each run
    leave: float = 0.18  # for each result
    ragged: float = 12  # elements that each run of results costs besides
    instruction: float = 0.0052
    reduction: float = 0.25  # for each result. With taps, the main loop hides it.
    fill_share: float = 0.83  # of filling, that holds up the matmuls
    epilogue_share: float = 0.69
    wait: float = 500  # for the loads of a step
    step: float = 82
    start: float = 910
    threads: float = 130  # that an epilogue needs to run at full speed
    overlap: float = 0.46


_COSTS = _Costs()


class Estimate(NamedTuple):
    """It holds arrays, for all the layouts on one unit."""

    layouts: Layouts
    waves: np.ndarray  # that their parts are meant to fill
    cycles: Cycles
    before: Any  # the seconds of the kernels that lay the operands out
    reading: Any  # seconds
    seconds: np.ndarray
    cautious_seconds: np.ndarray  # The rule goes by these. The cost model corrects the others.


class Tilings(Mapping[Tiling, float]):
    """All that can be built, each with its seconds, but for what its epilogue stores."""

    def __init__(self, facts: MatmulFacts, target: Target) -> None:
        self.facts, self.target = facts, target
        every = (layouts(facts, unit, target) for unit in units(facts, target))
        self.units = [_estimate(x, waves, facts, target) for x, waves in every if len(x)]
        self.seconds = np.concatenate([x.seconds for x in self.units])
        self.cautious_seconds = np.concatenate([x.cautious_seconds for x in self.units])

    def at(self, row: int) -> Tiling:
        for layouts_of_unit, *_ in self.units:
            if row < len(layouts_of_unit):
                return layouts_of_unit.one(row)
            row -= len(layouts_of_unit)
        raise IndexError(row)

    @functools.cached_property
    def _rows(self) -> dict[Tiling, int]:
        return {self.at(row): row for row in range(len(self))}

    def __len__(self) -> int:
        return len(self.seconds)

    def __iter__(self) -> Iterator[Tiling]:
        return iter(self._rows)

    def __getitem__(self, tiling: Tiling) -> float:
        return self.seconds[self._rows[tiling]]


tilings = functools.lru_cache(maxsize=16)(Tilings)


def _tma_shortfall(facts: MatmulFacts) -> tuple[float, float]:
    """How much longer than estimated its packing and its loop take, in the shipped timings."""
    gemm = facts.gemm
    if gemm.problem.precision == "split" or facts.unfolding:
        return 1, 1
    if gemm.depth * gemm.element_bytes < LINE:
        return 1.5, 4  # With few channels, a step costs as much as a full one.
    return (1, 1) if gemm.problem.is_pointwise else (1.5, 1.6)


def _estimate(layout: Layouts, waves: np.ndarray, facts: MatmulFacts, target: Target) -> Estimate:
    is_streamed = layout.tiling.unit == TMA
    before = reading = 0
    for side, is_b in ((facts.a, False), (facts.b, True)):
        planes = 1 + (is_b and is_streamed and layout.precision == "split")
        size = side.elements * layout.type.size * planes
        stored = is_stored(layout, side, is_b)
        before += stored * (
            (side.bytes_read + size) / target.bytes_a_second + target.launch_seconds
        )
        reading += np.where(stored, size, side.bytes_read) / target.bytes_a_second
    if is_streamed:
        tiles = Tiles(facts.gemm, layout.tiling)
        cycles = tma_tilings.cycles(tiles, facts.tma_sides, target)
        working, (packing, loop) = cycles.total / target.hertz, _tma_shortfall(facts)
        seconds = before + tma_tilings.seconds(tiles, working, reading, target)
        cautious = packing * before + tma_tilings.seconds(tiles, loop * working, reading, target)
    else:
        cycles = _staged_cycles(layout, facts, target)
        seconds = cautious = before + np.hypot(cycles.total / target.hertz, reading)
    if not target.is_gpu and facts.problem.precision in ("split", "f64"):
        seconds = cautious = _cpu_seconds(layout)
    return Estimate(layout, waves, cycles, before, reading, seconds, cautious)


def _cpu_seconds(layout: Layouts) -> Any:
    """The CPU device compiles slowly, and imitates the tensor cores slowly."""
    if layout.tiling.unit != "fma":
        return np.full(len(layout), math.inf)
    columns = layout.tiling.width // layout.tiling.across
    loads = (2 * layout.row_blocks + columns // 4) / (layout.row_blocks * columns * 2)
    step = instructions(layout) * (1 + 30 * loads) * layout.threads
    step += 10 * (layout.a_lines + layout.b_lines) * layout.depth
    filled = (layout.a_lines + layout.b_lines) * layout.depth / layout.threads
    return (
        2e-4 * (instructions(layout) + 20 * (layout.sums + filled))
        + 4e-11 * step * layout.steps * layout.blocks
    )


def _multiplying(layout: Layout) -> Any:
    """The cycles that a step's MMAs take."""
    tiling, columns = layout.tiling, layout.tiling.width // layout.tiling.across
    reading, slower = 16 + columns / layout.row_blocks, {"split": 3.75, "f64": 2.5}
    if tiling.unit == "wgmma":
        each = _COSTS.wgmma_reading + columns * _COSTS.wgmma_columns
        each = np.maximum(columns * _COSTS.wgmma, each)
    elif tiling.unit == "mma":
        each = np.maximum(columns * _COSTS.mma * slower.get(layout.precision, 1), reading)
        each += reading * _COSTS.mma_reading
    else:
        each = columns * _COSTS.fma + 2 * reading
    return layout.term_count * layout.row_blocks * tiling.down * tiling.across * each


def _filling(layout: Layout, facts: MatmulFacts) -> tuple[Any, Any]:
    """In a step: the multiprocessor's own part, and the L2 cache's."""
    own, fetching, chunks = 0, 0, layout.tiling.chunks
    for side, lines, is_b in ((facts.a, layout.a_lines, False), (facts.b, layout.b_lines, True)):
        run = chunks * CHUNK if side.along_k or is_b else layout.patch_shape[-1] * layout.type.size
        is_laid_out = is_stored(layout, side, is_b)
        waste = np.where(is_laid_out, 1, 1 + _COSTS.overhang / run)
        if side.is_plain:
            each = np.where(layout.swizzled, _COSTS.copy, _SCATTERED_COPY)
        else:
            element = _COSTS.load + side.instruction_count * _COSTS.instruction
            each = CHUNK / layout.type.size * element * waste
        own += lines * chunks * np.where(is_laid_out, _COSTS.copy, each)
        fetching += lines * chunks * waste * _COSTS.fetch
    return own, fetching


def _staged_cycles(layout: Layout, facts: MatmulFacts, target: Target) -> Cycles:
    tiling, steps = layout.tiling, layout.steps
    multiplying = _multiplying(layout)
    (filling, fetching) = _filling(layout, facts)
    run = tiling.width if facts.filters_last else layout.tile_shape[-1]
    apart = 1 if facts.filters_last else layout.patches[-1].spacing
    each = _COSTS.leave * apart * (1 + _COSTS.ragged / run)
    each += facts.epilogue_instructions * _COSTS.instruction
    each += facts.reductions * _COSTS.reduction * facts.problem.is_pointwise
    epilogue = math.prod(layout.tile_shape) * each
    busy = steps * (multiplying + filling * _COSTS.fill_share) + epilogue * _COSTS.epilogue_share
    busy = np.maximum(busy, np.maximum(steps * fetching, steps * filling + epilogue))
    waiting = _COSTS.wait / (tiling.stages - 1) + _COSTS.step
    alone = steps * (multiplying + filling + waiting) + _COSTS.start
    alone += epilogue * np.maximum(1, _COSTS.threads / layout.threads)
    count = ceil_div(layout.blocks, target.multiprocessors)
    fitting = resident(layout, needed := registers(layout, facts), target)
    total = count * np.hypot(busy, (alone - busy * _COSTS.overlap) / np.minimum(fitting, count))
    return Cycles(total, multiplying, filling, fetching, epilogue, layout.blocks, fitting, needed)
