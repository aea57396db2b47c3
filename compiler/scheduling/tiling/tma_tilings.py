"""The tilings of the TMA loop that can be built, and the cycles that each should take."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from ....ptx_kernels.launching import ceil_div, round_up
from ....ptx_kernels.loops.staged import CHUNK, LINE
from ...target import Target
from .gemms import Gemm, Tiles
from .tilings import ROWS, Cycles

_USUAL_WIDTHS, _WIDEST, WHOLE_ROWS = (64, 128, 192, 256), 256, 384
_MOST_SUMS = {1: 128, 2: 128, 3: 96}  # in a thread, by the consumers. The epilogue needs the rest.
_MOST_SUMS_FOR_A_SHORT_EPILOGUE, _SHORT_EPILOGUE = 160, 6
_MOST_SUMS_FOR_A_LONG_EPILOGUE, _LONG_EPILOGUE = 64, 16  # that reduces too. More would spill.


class Sides(NamedTuple):
    """What the tilings depend on of the operands in shared memory, and of the epilogue."""

    a_along_k: bool
    b_along_k: bool
    stores_rows: bool  # whether a row of a tile is a run in the result
    epilogue_instructions: int
    reductions: int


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
    teams += [] if is_split else [(64, 1, True), (128, 1, True)]
    is_short = sides.epilogue_instructions <= _SHORT_EPILOGUE and not sides.reductions
    is_long = sides.epilogue_instructions >= _LONG_EPILOGUE and sides.reductions
    listed = []
    for (rows, sharing, alternates), width in itertools.product(teams, _widths(gemm.columns)):
        sums, most = rows // ROWS // sharing * width // 2, _MOST_SUMS[sharing + alternates]
        if sharing < 3 and is_short and not in_registers:
            most = _MOST_SUMS_FOR_A_SHORT_EPILOGUE
        most = _MOST_SUMS_FOR_A_LONG_EPILOGUE if is_long else most
        fits = sums * (1 + is_split) <= most and not (is_split and rows > 128)
        if width == WHOLE_ROWS:
            fits = (rows, alternates, in_registers) == (128, False, False) and sides.reductions
        if fits and (rows <= 128 or gemm.rows > 128):
            for cluster, across in clusters:
                shares_b = cluster > across
                if width == WHOLE_ROWS and target.has_clusters and not shares_b:
                    continue  # Alone, a block would wait for the L2 cache.
                if across <= ceil_div(gemm.columns, width) and not (shares_b and width % 16):
                    listed.append((rows, width, cluster, across, alternates))
    return listed


class _Costs(NamedTuple):
    """In cycles of one multiprocessor, fitted to timings from an H100 and an H200."""

    column: float = 0.445  # of an MMA of 64 rows
    reading_a: float = 14.6  # from shared memory, for the same
    reading_b: float = 0.235  # for each column
    through_registers: float = 1.08
    splitting: float = 550
    step: float = 27.5
    least_step: float = 270
    line: float = 2.05  # of 128 bytes, from the L2 cache
    shared_line: float = 0.693  # the share of that for one that is multicast
    missing_line: float = 3.09  # which TMA fills with zeros
    crowding: float = 0.0858  # the share of a line's time that does not depend on the other blocks
    overlap: float = 4.61  # The higher, the better loads hide behind the MMAs.
    tile: float = 166
    result: float = 0.018  # for each element of a tile
    stray_result: float = 0.124  # more for one that leaves in neither a box nor a whole sector
    turned_result: float = 0.1  # more for one whose neighbours lie down the rows, times its bytes
    reduction: float = 0.015
    narrow_pieces: float = 0.8
    instruction: float = 0.00406
    alone: float = 2.27  # how much slower one warpgroup's epilogue is
    start: float = 1390
    cluster: float = 755
    coupling: float = 1.09  # of a cluster's steps, since its blocks wait for each other
    power: float = 0.0523  # of the fetching, which lowers the clock even where it is hidden
    memory_overlap: float = 2.73  # as `overlap`, for the time in global memory


COSTS = _Costs()


def _softly(first: Any, second: Any, power: float) -> Any:
    """The larger of two times, and a little more if the other is near it."""
    return (first**power + second**power) ** (1 / power)


def _multiplying(tiles: Tiles, sides: Sides) -> Any:
    gemm, width = tiles.gemm, tiles.tiling.width
    is_split = gemm.problem.precision == "split"
    terms = gemm.depth * gemm.element_bytes // (2 * CHUNK) * (3 if is_split else 1)
    each = np.maximum(width * COSTS.column, COSTS.reading_a + width * COSTS.reading_b)
    total = tiles.rows // ROWS * terms * each + COSTS.step
    if is_split:
        return (total + COSTS.splitting) * np.where(tiles.sharing == 1, COSTS.alone, 1)
    return total * (COSTS.through_registers if takes_a_from_registers(gemm, sides.a_along_k) else 1)


def _fetching(tiles: Tiles, sides: Sides, target: Target) -> Any:
    gemm, width = tiles.gemm, tiles.tiling.width
    planes = 2 if gemm.problem.precision == "split" else 1
    b_lines = width if sides.b_along_k else round_up(width, LINE // gemm.element_bytes)
    busy = np.minimum(tiles.count / target.multiprocessors, 1)
    each = COSTS.line * (COSTS.crowding + (1 - COSTS.crowding) * busy)
    rounds = ceil_div(tiles.count, target.multiprocessors)
    total = 0
    sizes = (tiles.rows, gemm.rows, 1), (b_lines, gemm.columns, planes)
    for (lines, size, copies), count, sharers in zip(
        sizes, tiles.grid, tiles.cluster_shape[::-1], strict=True
    ):
        # The slowest block has its share of the tiles at the edge, and at least one.
        missing = np.clip(count * lines - size, 0, lines)
        missing = missing * ceil_div(rounds, count) / rounds
        own = (lines - missing) * each * np.where(sharers > 1, COSTS.shared_line, 1)
        total = total + copies * (own + missing * COSTS.missing_line / sharers)
    depth = max(gemm.depth * gemm.element_bytes, LINE // 2) / LINE
    return np.maximum(total * depth, COSTS.least_step)


def _epilogue(tiles: Tiles, sides: Sides) -> Any:
    width, is_whole = tiles.tiling.width, tiles.tiling.parts == 1
    each = sides.epilogue_instructions * COSTS.instruction
    # A reduction down the columns works in pieces, whose width must divide the tile's.
    each += sides.reductions * COSTS.reduction * (64 / np.gcd(width, 64)) ** COSTS.narrow_pieces
    each_row = width * (COSTS.result + each * is_whole)
    if not sides.stores_rows:
        each_row += width * COSTS.turned_result / np.where(is_whole, tiles.gemm.element_bytes, 4)
    elif tiles.gemm.element_bytes == 2:
        each_row += width % 64 * COSTS.stray_result * is_whole
    return COSTS.tile + tiles.rows * each_row * np.where(tiles.sharing == 1, COSTS.alone, 1)


def cycles(tiles: Tiles, sides: Sides, target: Target) -> Cycles:
    gemm, tiling = tiles.gemm, tiles.tiling
    multiplying, fetching = _multiplying(tiles, sides), _fetching(tiles, sides, target)
    step = _softly(multiplying, fetching, COSTS.overlap)
    step = step * np.where(tiling.cluster > 1, COSTS.coupling, 1) + fetching * COSTS.power
    epilogue = _epilogue(tiles, sides)
    total = COSTS.start + COSTS.cluster * (tiling.cluster - 1)
    # The first block has the most tiles. Phases differ in their taps, so it takes the heaviest.
    in_phase, before, in_turn, side_by_side = tiles.count // gemm.phases, 0, 0, 0
    for number, taps in enumerate(sorted(gemm.taps, reverse=True), 1):
        rounds = ceil_div(number * in_phase, target.multiprocessors)
        main = taps * tiles.steps * step
        in_turn = in_turn + (rounds - before) * (main + epilogue)
        hidden = np.maximum(main, (main + epilogue) / 2)
        side_by_side = side_by_side + (rounds - before) * hidden
        before = rounds
    total = total + np.where(tiling.alternates, side_by_side + epilogue, in_turn)
    return Cycles(total, multiplying, 0, fetching, epilogue, tiles.count, resident=1)


def seconds(tiles: Tiles, working: Any, reading: Any, target: Target) -> Any:
    """Of a kernel that works and reads for so long. The time of its stores is counted apart."""
    gemm = tiles.gemm
    storing = math.prod(gemm.problem.shape) * gemm.element_bytes / target.bytes_a_second
    storing = storing * (tiles.tiling.parts == 1)
    total = _softly(working, reading + storing, COSTS.memory_overlap)
    return np.maximum(total - storing, working / 8)
