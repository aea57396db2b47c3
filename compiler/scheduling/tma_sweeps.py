"""The schedules of attention on Hopper, where a producer warp feeds the warpgroups by TMA."""

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

from ...ptx_kernels.launching import ceil_div, round_up
from ...ptx_kernels.loops.staged import LINE
from ..graph.problems import PRECISIONS, AttentionProblem
from ..target import Target
from .sweeps import BlockSizes, Sweep
from .tiling.tilings import GROUP, ROWS, TMA

BOX = 64  # the coordinates in a row of TMA's box
WARP_ROWS, WARP_BOX = 16, 16 * LINE  # of a warp's sums, and the bytes of a box of those rows
BARRIER_BYTES = 256
_ROLE_REGISTERS = {2: (240, 24), 3: (160, 32)}  # of consumers and of the producer, by warpgroups
_RESERVED_BYTES = 1024  # that the driver keeps of each block's shared memory


class TmaFacts(NamedTuple):
    """What a schedule depends on of a node."""

    problem: AttentionProblem
    vectors: int  # the numbers that the weights need of each streamed line
    instructions: int  # for the weights of one pair
    pair_loads: int  # the arrays that have an element for each pair


class TmaSweep(NamedTuple):
    groups: int  # warpgroups that multiply
    lines: int  # that are streamed in a step
    stages: int
    width: int  # at most, of a block's sums. Each piece of wider ones computes the scores again.
    resident: int = 1  # blocks on a multiprocessor
    takes_twin: bool = False
    lags: bool = False  # whether the twin's sums come a step late, so that no warpgroup waits

    def describe(self, problem: AttentionProblem) -> str:
        twin = ", with the queries' gradient" if self.takes_twin else ""
        return Sweep(TMA, self.groups, self.lines, self.stages, self.width).describe(problem) + twin


class TmaOptions(NamedTuple):
    """The ways to run a node of attention. None stands for the staged loop."""

    problem: AttentionProblem
    seconds: dict[TmaSweep | None, float]  # estimates, with the twin's wherever it stays apart
    twin_seconds: float = 0


@dataclass(frozen=True)
class TmaSizes(BlockSizes):
    facts: TmaFacts
    sweep: TmaSweep
    target: Target

    @property
    def problem(self) -> AttentionProblem:
        return self.facts.problem

    @functools.cached_property
    def widths(self) -> list[int]:
        step = 16 if self.pieces == 1 else BOX
        return [round_up(ceil_div(width, self.pieces), step) for width in self.problem.widths]

    @property
    def sums_others(self) -> bool:
        return bool(self.problem.exponent) or self.problem.sums_others

    @functools.cached_property
    def depth_boxes(self) -> list[int]:
        """Of each score's operands. One that is summed too has room for all of the last piece."""
        sizes = list(self.problem.depths)
        for number, width in enumerate(() if self.sums_others else self.widths):
            sizes[number] = width * self.pieces
        return [ceil_div(size, BOX) for size in sizes]

    @property
    def width_boxes(self) -> list[int]:
        """Of the summed operands that are loaded by themselves."""
        return [ceil_div(width, BOX) for width in self.widths if self.sums_others]

    @property
    def held_bytes(self) -> int:
        return sum(self.depth_boxes) * self.block_m * LINE

    @property
    def vector_bytes(self) -> int:
        return round_up(self.sweep.stages * self.facts.vectors * self.sweep.lines * 4, 16)

    @property
    def slope_bytes(self) -> int:
        """Of a step's first weights, which pass through shared memory for the twin's sums."""
        return self.block_m * self.sweep.lines * 2 if self.sweep.takes_twin else 0

    @property
    def slope_stages(self) -> int:
        return 3 if self.sweep.lags else 2

    @property
    def twin_width(self) -> int:
        """Of a part of the twin's sums, which has 64 streamed lines."""
        return min(self.widths[0], BOX)

    @property
    def twin_parts(self) -> int:
        return self.sweep.lines // ROWS * ceil_div(self.widths[0], BOX)

    @property
    def _least_bytes(self) -> int:
        stage = (sum(self.depth_boxes) + sum(self.width_boxes)) * self.sweep.lines * LINE
        others = self.slope_stages * self.slope_bytes + self.vector_bytes + BARRIER_BYTES
        return self.held_bytes + self.sweep.stages * stage + others

    @property
    def _room(self) -> int:
        whole = self.target.shared_bytes + _RESERVED_BYTES
        return whole // self.sweep.resident - _RESERVED_BYTES

    @property
    def _warp_boxes_bytes(self) -> int:
        return self.block_m // WARP_ROWS * WARP_BOX

    @functools.cached_property
    def leaving_boxes(self) -> int:
        """Through so many, each warp's results go to TMA. With none, its threads store them."""
        if self.sweep.takes_twin:
            return 2
        fitting = max(self._room - self._least_bytes, 0) // self._warp_boxes_bytes
        return min(fitting, ceil_div(max(self.widths), BOX), 2)

    @functools.cached_property
    def held_stages(self) -> int:
        left = self._room - self._least_bytes - self.leaving_boxes * self._warp_boxes_bytes
        return 2 if left >= self.held_bytes else 1

    @functools.cached_property
    def shared_bytes(self) -> int:
        leaving = self.leaving_boxes * self._warp_boxes_bytes
        return self._least_bytes + leaving + (self.held_stages - 1) * self.held_bytes

    @property
    def role_registers(self) -> tuple[int, int]:
        """Of a consumer and of the producer, or zeros if both keep what the launch gave them."""
        return _ROLE_REGISTERS.get(self.sweep.groups, (0, 0))

    @property
    def threads(self) -> int:
        """Only a whole warpgroup can give its registers away."""
        producer = GROUP if self.role_registers[0] else 64 if self.facts.vectors else 32
        return self.sweep.groups * GROUP + producer

    @property
    def launch_registers(self) -> int:
        warps = round_up(self.threads // 32 * self.sweep.resident, 4)
        return min(self.target.registers // (32 * warps) // 8 * 8, 248)

    @property
    def registers(self) -> int:
        """An estimate, of a consumer's."""
        problem, lines = self.problem, self.sweep.lines
        scores = len(problem.depths) * lines // 2
        packed = len(problem.widths) * lines // 4
        if len(problem.depths) == 1:  # The next scores arrive while the weights are still in use.
            own = scores + packed
        else:
            own = max(scores, packed + self.sweep.takes_twin * self.twin_width // 2)
        extra = min(self.facts.pair_loads, 2) * lines // 4 + (self.facts.instructions > 12) * max(
            lines // 6, 12
        )
        return sum(self.widths) // 2 + own + extra + 28

    @property
    def fits(self) -> bool:
        sweep = self.sweep
        if sweep.takes_twin and (sweep.lines % ROWS or self.twin_parts % sweep.groups):
            return False
        if not self.problem.is_tiled_by(self.block_m, sweep.lines):
            return False
        most = self.role_registers[0] or self.launch_registers
        return self.registers <= most and self.shared_bytes <= self._room

    @property
    def tiles(self) -> int:
        problem = self.problem
        blocks = ceil_div(problem.q_len, self.block_m) * problem.splits * self.pieces
        return problem.batch * problem.heads * blocks


def _step_cycles(sizes: TmaSizes, together: int) -> float:
    """So many warpgroups share a multiprocessor. The constants were fitted on an H100."""
    problem, sweep = sizes.problem, sizes.sweep
    # With few lines, reading the held ones from shared memory takes longer than multiplying.
    depth = sum(round_up(size, 16) for size in problem.depths) * max(0.5 + 32 / sweep.lines, 1)
    depth += sum(sizes.widths) + sweep.takes_twin * round_up(sizes.widths[0], sizes.twin_width)
    multiplying = depth / 2048
    if len(problem.depths) == 1:
        weighing = (8 + 0.55 * sizes.facts.instructions) / 128 * (1, 1.5, 1.2, 1)[min(together, 3)]
        pair = max(1.15 * multiplying, weighing + multiplying / 2)
        pair += 0.005 * sizes.widths[0] / sweep.lines if problem.exponent else 0  # to rescale
    else:
        weighing = (3 + 0.55 * sizes.facts.instructions + 4 * sweep.takes_twin) / 128
        pair = 1.15 * multiplying + weighing * (2 if together == 1 else 1)
        pair *= 1.04 if sweep.takes_twin and sweep.groups > 1 and not sweep.lags else 1
    computing = pair * sizes.block_m * sweep.lines + 140 + 60 * sweep.groups
    # TMA is slow where a line ends within a sector of 32 bytes.
    loaded = (*problem.depths, *(problem.widths if sizes.sums_others else ()))
    line = sum(3.5 * ceil_div(size, BOX) + 5.5 * bool(size % 16) for size in loaded)
    loading = sweep.lines * (line + sweep.takes_twin * sizes.widths[0] / 8)
    return max(computing, loading + computing / 8)


def _seconds(sizes: TmaSizes) -> float:
    """Of the kernel's arithmetic."""
    problem, sweep, target = sizes.problem, sizes.sweep, sizes.target
    waves = ceil_div(sizes.tiles, target.multiprocessors)
    blocks = min(sweep.resident, waves)
    step = _step_cycles(sizes, sweep.groups * blocks)
    ends = (1200 * len(problem.depths) + 800 * sweep.takes_twin + 1500 * sweep.lags) / blocks
    ends += 500 * (sizes.held_stages == 1) + 6 * sum(sizes.widths) * (not sizes.leaving_boxes)
    steps = longest = ceil_div(problem.kv_len, problem.splits * sweep.lines)
    if (problem.skips_first or problem.skips_last) and not problem.granule:  # as if it were causal
        span = sizes.block_m * problem.kv_len / problem.q_len
        is_aligned = not span % sweep.lines or not sweep.lines % span
        overhang = (max(span, sweep.lines) if is_aligned else span + sweep.lines) / 2
        steps = min(steps, (problem.kv_len / 2 + overhang) / problem.splits / sweep.lines)
        waves = sizes.tiles / target.multiprocessors + 0.25
    return max(waves * (steps * step + ends), longest * step + ends) / target.hertz


@functools.lru_cache(maxsize=256)
def tma_sweeps(facts: TmaFacts, target: Target, takes_twin: bool) -> dict[TmaSweep, float]:
    """All that fit on the card, each with an estimate of its arithmetic's seconds."""
    problem = facts.problem
    if target.arch != 90 or PRECISIONS[problem.precision].bits != 16:
        return {}
    teams = [(1, 1, False), (1, 2, False), (1, 3, False), (2, 1, False), (3, 1, False)]
    teams += [(2, 1, True)] if takes_twin else []
    widths = [256, 128] if max(problem.widths) > 128 else [128]
    seconds, most = {}, 208 if target.is_gpu else 64  # The CPU device compiles long steps slowly.
    for team, lines, width in itertools.product(teams, range(32, most + 1, 16), widths):
        groups, resident, lags = team
        for stages in (3, 2):
            sweep = TmaSweep(groups, lines, stages, width, resident, takes_twin, lags)
            sizes = TmaSizes(facts, sweep, target)
            if sizes.fits and (stages == 2 or sizes.leaving_boxes and sizes.held_stages > 1):
                seconds[sweep] = _seconds(sizes)
                break
    return seconds
