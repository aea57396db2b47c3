"""The tilings of the TMA loop that can be built, and the cycles that each should take."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from ...ptx_kernels.launching import ceil_div, round_up
from ...ptx_kernels.loops.staged import CHUNK, LINE
from ..target import Target
from .gemms import Gemm, Tiles
from .tilings import ROWS

_USUAL_WIDTHS, _WIDEST, WHOLE_ROWS = (64, 128, 192, 256), 256, 384
_MOST_SUMS = {1: 128, 2: 128, 3: 96}  # in a thread, by the consumers. The epilogue needs the rest.
_MOST_SUMS_FOR_A_SHORT_EPILOGUE, _SHORT_EPILOGUE = 160, 6


class Sides(NamedTuple):
    """What the tilings depend on of the operands in shared memory, and of the epilogue."""

    a_along_k: bool
    b_along_k: bool
    epilogue_instructions: int


def takes_a_from_registers(gemm: Gemm, a_along_k: bool) -> bool:
    """wgmma cannot transpose a 32-bit operand, or split one."""
    precision = gemm.problem.precision
    return precision == "split" or precision == "tf32" and not a_along_k


def _widths(columns: int) -> list[int]:
    """Beside the usual ones, the narrowest that gives each count of tiles."""
    every = [*range(8, 128, 8), *range(128, _WIDEST + 1, 16)]
    narrowest = {ceil_div(columns, width): width for width in reversed(every)}
    useful = [width for width in narrowest.values() if width >= min(columns, 32)]
    if _WIDEST < columns <= WHOLE_ROWS:  # Then the epilogue can finish a norm of the rows.
        useful.append(WHOLE_ROWS)
    return sorted({*useful, *_USUAL_WIDTHS})


def choices(gemm: Gemm, sides: Sides, target: Target) -> list[tuple[int, int, int, int, bool]]:
    """Each has a tile's rows and width, the cluster, its blocks across, and if it alternates."""
    in_registers = takes_a_from_registers(gemm, sides.a_along_k)
    is_split = gemm.problem.precision == "split"
    clusters = [(1, 1), (2, 1), (2, 2)] if target.has_clusters else [(1, 1)]
    teams = [(64, 1, False), (128, 2, False), (192, 3, False), (256, 2, False)]
    teams += [] if in_registers else [(64, 1, True), (128, 1, True)]
    listed = []
    for (rows, sharing, alternates), width in itertools.product(teams, _widths(gemm.columns)):
        sums, most = rows // ROWS // sharing * width // 2, _MOST_SUMS[sharing + alternates]
        if sharing < 3 and sides.epilogue_instructions <= _SHORT_EPILOGUE and not in_registers:
            most = _MOST_SUMS_FOR_A_SHORT_EPILOGUE
        fits = sums * (1 + is_split) <= most and not (is_split and rows > 128)
        if width == WHOLE_ROWS:
            fits = (rows, alternates, in_registers) == (128, False, False)
        if fits and (rows <= 128 or gemm.rows > 128):
            for cluster, across in clusters:
                shares_b = cluster > across
                if across <= ceil_div(gemm.columns, width) and not (shares_b and width % 16):
                    listed.append((rows, width, cluster, across, alternates))
    return listed


class _Costs(NamedTuple):
    """In cycles of one multiprocessor, fitted to timings from an H100."""

    column: float = 0.52  # of an MMA of 64 rows
    reading_a: float = 17  # from shared memory, for the same
    reading_b: float = 0.27  # for each column
    through_registers: float = 1.08
    splitting: float = 550
    step: float = 40
    least_step: float = 130
    line: float = 2.5  # of 128 bytes, from the L2 cache
    shared_line: float = 0.55  # the share of that for one that is multicast
    overlap: float = 6  # The higher, the better loads hide behind the MMAs.
    tile: float = 450
    result: float = 0.035  # for each element of a tile
    instruction: float = 0.0055
    ping_pong: float = 1.02
    alone: float = 1.5  # how much slower one warpgroup's epilogue is
    start: float = 2500
    cluster: float = 400


COSTS = _Costs()


class TileCycles(NamedTuple):
    total: Any
    multiplying: Any  # in a step
    fetching: Any
    epilogue: Any  # of a tile


def cycles(tiles: Tiles, sides: Sides, target: Target, costs: _Costs = COSTS) -> TileCycles:
    gemm, tiling, width = tiles.gemm, tiles.tiling, tiles.tiling.width
    is_split = gemm.problem.precision == "split"
    terms = gemm.depth * gemm.element_bytes // (2 * CHUNK)
    each = np.maximum(width * costs.column, costs.reading_a + width * costs.reading_b)
    multiplying = tiles.rows // ROWS * terms * each * (3 if is_split else 1) + costs.step
    if takes_a_from_registers(gemm, sides.a_along_k):
        multiplying = multiplying * costs.through_registers + is_split * costs.splitting
        multiplying = multiplying * np.where(tiles.sharing == 1, costs.alone, 1)
    b_lines = width if sides.b_along_k else round_up(width, LINE // gemm.element_bytes)
    down, across = tiles.cluster_shape
    lines = np.minimum(tiles.rows, gemm.rows) * np.where(across > 1, costs.shared_line, 1)
    lines += (
        np.minimum(b_lines, gemm.columns)
        * (1 + is_split)
        * np.where(down > 1, costs.shared_line, 1)
    )
    busy = np.clip(tiles.count / target.multiprocessors, 0.7, 1)
    fetching = np.maximum(costs.line * lines * busy * max(terms, 2) / 4, costs.least_step)
    step = (multiplying**costs.overlap + fetching**costs.overlap) ** (1 / costs.overlap)
    instructions = np.where(tiling.parts > 1, 0, sides.epilogue_instructions)
    epilogue = tiles.rows * width * (costs.result + instructions * costs.instruction)
    epilogue = costs.tile + epilogue * np.where(tiles.sharing == 1, costs.alone, 1)
    total = costs.start + costs.cluster * (tiling.cluster - 1) + epilogue * tiling.alternates
    # The first block has the most tiles. Phases differ in their taps, and the heaviest come last.
    in_phase, before = tiles.count // gemm.phases, 0
    for number, taps in enumerate(sorted(gemm.taps, reverse=True), 1):
        rounds = ceil_div(number * in_phase, target.multiprocessors)
        main = taps * tiles.steps * step
        hidden = np.maximum(main * costs.ping_pong, (main + epilogue) / 2)
        total = total + (rounds - before) * np.where(tiling.alternates, hidden, main + epilogue)
        before = rounds
    return TileCycles(total, multiplying, fetching, epilogue)
