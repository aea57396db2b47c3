"""Lists the tilings of a matmul that can be built. There are thousands, so they come as arrays."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from ....ptx_kernels.launching import ceil_div, round_up
from ....ptx_kernels.loops.staged import CHUNK
from ...graph.problems import PRECISIONS, Contraction, Window
from ...target import Target
from ..loops import power_above
from .gemms import Gemm, Tiles
from .tilings import ROWS, TMA, Layout, Patch, Tiling
from .tma_tilings import Sides, choices

WIDTHS = (8, 16, 24, 32, 48, 64, 96, 128, 256)
_LEAST_SPLIT_TERMS = {"mma": 48, TMA: 96}  # With fewer, float32's own sums are more exact.
_MOST_PHASES, _MOST_INSTRUCTIONS = 16, 5000


class Side(NamedTuple):
    """What an estimate needs to know of an operand."""

    elements: int
    bytes_read: int
    instruction_count: int
    along_k: bool
    is_plain: bool  # whether it can be copied as it lies
    suits_tma: bool


class MatmulFacts(NamedTuple):
    problem: Contraction
    a: Side
    b: Side
    b_is_batched: bool
    filters_last: bool  # in the result
    epilogue_instructions: int
    unfolding: Contraction | None = None  # as a `Matmul` has it
    reductions: int = 0  # that are likely to join its epilogue

    @property
    @functools.lru_cache(maxsize=64)  # noqa: B019
    def gemm(self) -> Gemm:
        """A's samples stay apart if each has a B of its own, or if merging them needs a copy."""
        needs_copy = self.problem.is_pointwise and not self.a.along_k
        stays_apart = self.b_is_batched or self.unfolding or needs_copy
        return Gemm(self.problem, not stays_apart, self.unfolding)

    @property
    def tma_sides(self) -> Sides:
        a_along_k = not self.unfolding if self.gemm.walks else self.a.along_k
        b_along_k = self.b.along_k or self.gemm.element_bytes > 2
        return Sides(
            a_along_k, b_along_k, self.filters_last, self.epilogue_instructions, self.reductions
        )


def units(facts: MatmulFacts, target: Target) -> list[str]:
    problem = facts.problem
    terms = problem.channels * problem.taps
    if target.arch < 80:
        return ["fma"]
    precision, is_hopper = problem.precision, target.arch == 90
    is_able = {
        TMA: is_hopper and precision != "f64" and facts.gemm.is_possible,
        "wgmma": is_hopper and precision not in ("f64", "split"),
        "mma": True,
        "fma": precision in ("split", "f64"),
    }
    least_terms = _LEAST_SPLIT_TERMS if precision == "split" else {}
    return [unit for unit in is_able if is_able[unit] and terms >= least_terms.get(unit, 0)]


def exponent(powers: Any) -> Any:
    return np.frexp(powers)[1] - 1


@functools.lru_cache(maxsize=1024)
def _patches(window: Window, transposed: bool) -> np.ndarray:
    """Of one place. By field, and then by whether the patch is stepped."""
    patches = (Patch(window, transposed, 1, x) for x in (False, True))
    return np.array([(*x.shape, x.taps, x.steps, x.result_phases, x.spacing) for x in patches]).T


class _Patches(NamedTuple):
    window: Window
    size: Any
    shape: tuple[Any, Any]
    taps: Any
    steps: Any
    result_phases: Any
    spacing: Any

    blocks = Patch.blocks


class Layouts(Layout):
    """Many layouts on one unit. Each number of the tiling is an array, as is all that follows."""

    @functools.cached_property
    def patches(self) -> list[Any]:
        patches, (_, *sizes) = [], self.tiling.box
        for n, (window, size) in enumerate(zip(self.problem.windows, sizes, strict=True)):
            table = _patches(window._replace(size=1, length=1), self.problem.transposed)
            phases, length, *rest = table.take(n < self.tiling.stepped, 1)
            patches.append(_Patches(window, size, (phases, length + size - 1), *rest))
        return patches

    @functools.cached_property
    def _filters(self) -> Any:
        if self.problem.groups == 1:
            return self.tiling.width
        sizes = np.arange(1, WIDTHS[-1] + 1)
        divisors = np.maximum.accumulate(sizes * (self.problem.filters % sizes == 0))
        return divisors.take(self.tiling.width - 1, mode="clip")

    def __len__(self) -> int:
        return np.size(self.tiling.width)

    def only(self, rows: Any, **changes: Any) -> "Layouts":
        unit, box, *numbers = self.tiling
        tiling = Tiling(unit, tuple(np.take(x, rows) for x in box), *(x[rows] for x in numbers))  # pyright: ignore
        return Layouts(self.problem, tiling._replace(**changes))

    def one(self, row: int) -> Tiling:
        unit, box, *numbers, alternates = self.only(row).tiling
        return Tiling(unit, tuple(map(int, box)), *map(int, numbers), bool(alternates))  # pyright: ignore


def _layouts(problem: Contraction, unit: str, box: Any, **fields: Any) -> Layouts:
    count = len(fields["width"])
    others: Any = {name: np.full(count, x) for name, x in Tiling._field_defaults.items()}
    return Layouts(problem, Tiling(unit, tuple(box), **others | fields))


def _boxes(facts: MatmulFacts) -> np.ndarray:
    """The boxes that a block may take, with a row for each axis."""
    problem = facts.problem
    lengths = [ceil_div(x.length, x.stride if problem.transposed else 1) for x in problem.windows]
    limits = [1 if facts.b_is_batched else problem.batch, *lengths]
    limits = [power_above(limit) for limit in limits]
    if limits[-1] < ROWS and max(limits[:-1]) < 8:  # Then 64 rows must be made up somehow.
        limits[-2 if limits[-1] <= 8 and problem.windows[1:] else -1] = 0
        limits = [x or (ROWS if n == len(lengths) else 8) for n, x in enumerate(limits)]
    limits[0] = 1 if math.prod(lengths) > 4096 else limits[0]
    counts = [min(limit, 512).bit_length() for limit in limits]
    boxes = 1 << np.indices([*counts[:-1], max(counts[-1] - 3, 1)]).reshape(len(counts), -1)
    boxes[-1] *= 8
    rows = boxes.prod(0)
    has_runs = (boxes[-1] >= ROWS) | (boxes[:-1].max(0) >= 8)
    return boxes[:, (ROWS <= rows) & (rows <= 512) & has_runs]


def _staged(facts: MatmulFacts, unit: str) -> Layouts:
    problem, size = facts.problem, 4 if unit == "fma" else PRECISIONS[facts.problem.precision].size
    needed = ceil_div(problem.channels * (8 if problem.precision == "f64" else size), CHUNK)
    enough = next((x for x in WIDTHS if x >= problem.filters), 256)
    widths = [x for x in WIDTHS if x == enough or 16 <= x < enough and not x & x - 1][-3:]
    if widths[0] > 32 and (unit == "fma" or problem.transposed):
        widths.append(32)
    plain = all(x.taps == 1 and not (problem.transposed and x.stride > 1) for x in problem.windows)
    teams = [(1, 1), (2, 1), (4, 1)] + ([] if unit == "wgmma" else [(1, 2)])
    loops = []
    for stepped in range(1 if plain else len(problem.windows) + 1):
        is_deep = plain or stepped == len(problem.windows)
        depths = sorted({min(x, power_above(needed)) for x in ((4, 8) if is_deep else (2, 4))})
        each = itertools.product(depths, teams, (2, 3, 4) if is_deep else (2,))
        loops += [(stepped, chunks, *team, stages) for chunks, team, stages in each]
    names = ("stepped", "chunks", "down", "across", "stages")
    columns = np.array(loops).T
    (_, _, down, across, _) = columns
    boxes = _boxes(facts)
    width = np.array(widths)
    rows = boxes.prod(0)[:, None, None] // ROWS
    fits = (down <= rows) & (rows <= 4 * down) & ((across == 1) | (width[:, None] % 16 == 0))
    box, wide, loop = fits.nonzero()
    fields = dict(zip(names, columns.take(loop, 1), strict=True))
    return _layouts(problem, unit, boxes.take(box, 1), width=width[wide], **fields)


def _streamed(facts: MatmulFacts, target: Target) -> Layouts:
    problem = facts.problem
    rows, *numbers = np.array(choices(facts.gemm, facts.tma_sides, target)).T
    fields = dict[str, Any](zip(("width", "cluster", "across", "alternates"), numbers, strict=True))
    if facts.gemm.is_convolution:
        fields["stepped"] = np.full(len(rows), len(problem.windows))
    return _layouts(problem, TMA, (*[np.ones_like(rows)] * len(problem.windows), rows), **fields)


def shared_bytes(layout: Layout) -> Any:
    stages = np.minimum(layout.tiling.stages, layout.steps) * layout.stage_bytes
    tile = math.prod(layout.tile_shape) * layout.type.compute_type.size
    return np.maximum(stages, tile * 5 // 4) + 1024


def is_stored(layout: Layout, side: Side, is_b: bool) -> Any:
    """Whether so many blocks read an operand that it pays to lay it out for them first."""
    if layout.tiling.unit == TMA:
        return not side.suits_tma
    if is_b:
        return layout.shares_b & ((side.is_plain & layout.swizzled) ^ True)
    is_read_often = layout.block_counts[1] >= 4 * layout.problem.groups
    return is_read_often & (layout.problem.is_plain_matmul and not side.is_plain)


def registers(layout: Layout, facts: MatmulFacts) -> Any:
    words, fetched = layout.type.compute_type.size // 4, 0
    for side, lines, is_b in ((facts.a, layout.a_lines, False), (facts.b, layout.b_lines, True)):
        if not side.is_plain:
            own = ceil_div(lines * layout.depth, layout.threads) * words * 5 // 4
            fetched += own * (is_stored(layout, side, is_b) ^ True)
    columns = layout.tiling.width // layout.tiling.across
    operands = {"wgmma": 0, "fma": 8 * layout.row_blocks + 8, "mma": columns // 4 + 16}
    more = 3 * columns // 2 * (layout.precision == "split")
    return layout.sums * words + fetched + operands[layout.tiling.unit] + more + 36


def resident(layout: Layout, needed: Any, target: Target) -> Any:
    """The blocks that fit on a multiprocessor, if a thread needs so many registers."""
    by_registers = target.registers // layout.threads // np.maximum(round_up(needed, 8), 64)
    return np.minimum(by_registers, target.shared_bytes // shared_bytes(layout))


def instructions(layout: Layout) -> Any:
    """A step of the main loop has about so many."""
    tiles = layout.row_blocks * layout.tiling.width // layout.tiling.across // 8
    each = {"fma": 1024 // layout.type.bits, "mma": 8 if layout.precision == "split" else 2}
    return layout.term_count * (tiles * each.get(layout.tiling.unit, 0) + 4 * layout.row_blocks)


def _fits(layout: Layout, facts: MatmulFacts, target: Target) -> Any:
    lines = math.prod(layout.tile_shape) // layout.tiling.width
    padded = layout.pitch(facts.filters_last) * (
        lines if facts.filters_last else layout.tiling.width
    )
    return (
        (math.prod(layout.phases) <= _MOST_PHASES)
        & (instructions(layout) <= _MOST_INSTRUCTIONS)
        & (padded * layout.type.compute_type.size <= target.shared_bytes)
        & (layout.tiling.stages <= np.maximum(2, layout.steps))
        & ((needed := registers(layout, facts)) < 256)
        & (resident(layout, needed, target) > 0)
    )


def layouts(facts: MatmulFacts, unit: str, target: Target) -> tuple[Layouts, np.ndarray]:
    """Also returns how many waves of blocks each one's parts are meant to fill, or 0."""
    if unit == TMA:
        whole, gemm = _streamed(facts, target), facts.gemm
        tiles = Tiles(gemm, whole.tiling._replace(cluster=1, across=1))
        steps, blocks = tiles.steps, tiles.count
        # A part that passed the end of a group's channels would multiply the next group's.
        may_split = gemm.phases == 1 and not (gemm.is_convolution and facts.problem.groups > 1)
        most = steps * gemm.taps[0] // 4 * may_split
    else:
        whole = _staged(facts, unit)
        steps, blocks, most = whole.step_shape[0], whole.blocks, whole.steps // 4
    room = target.multiprocessors / blocks
    wanted = np.minimum((np.arange(3)[:, None] * room).astype(int), most).clip(1)
    parts = ceil_div(steps, ceil_div(steps, wanted))  # pyright: ignore  # so that none is empty
    is_new = np.diff(parts, axis=0, prepend=0) > 0  # pyright: ignore
    rows, waves = (is_new & (unit == TMA or _fits(whole, facts, target))).T.nonzero()
    return whole.only(rows, parts=parts[waves, rows]), waves  # pyright: ignore
