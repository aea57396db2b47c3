"""The schedules of attention, with what each needs of a card and an estimate of its time."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...ptx_kernels.launching import ceil_div, round_up
from ...ptx_kernels.loops.staged import CHUNK, plane_bytes
from ..graph.problems import PRECISIONS, AttentionProblem, precision_on
from ..graph.types import Type
from ..target import Target
from .tiling.tilings import GROUP, ROWS


class Sweep(NamedTuple):
    """The choices for one kernel of attention."""

    unit: str  # fma, mma or wgmma
    groups: int  # warpgroups
    lines: int  # that are streamed in a step
    stages: int
    width: int  # at most, of a block's sums. Each piece of wider ones computes the scores again.

    def describe(self, problem: AttentionProblem) -> str:
        tiles = f"attention by {self.unit}, tiles of {self.groups * ROWS} x {self.lines}"
        splits = f", {problem.splits} parts" if problem.splits > 1 else ""
        return f"{tiles}, {self.stages} stages{splits}"


class BlockSizes:
    """What a block takes of a problem, in either loop."""

    problem: Any
    sweep: Any

    @property
    def block_m(self) -> int:
        return self.sweep.groups * ROWS

    @functools.cached_property
    def pieces(self) -> int:
        return ceil_div(max(self.problem.widths), self.sweep.width)


@dataclass(frozen=True)
class SweepSizes(BlockSizes):
    problem: AttentionProblem
    sweep: Sweep

    @functools.cached_property
    def precision(self) -> str:
        return precision_on(self.sweep.unit, self.problem.precision)

    @functools.cached_property
    def type(self) -> Type:
        return PRECISIONS[self.precision]

    @property
    def is_narrow(self) -> bool:
        return self.type.bits == 16

    @functools.cached_property
    def widths(self) -> list[int]:
        return [round_up(ceil_div(width, self.pieces), 16) for width in self.problem.widths]

    @functools.cached_property
    def swizzled(self) -> bool:
        return self.is_narrow and min(*self.problem.depths, *self.widths) > 32

    def chunks(self, elements: int) -> int:
        """The number that the matmuls read of a line."""
        return round_up(ceil_div(elements * self.type.size, CHUNK), 2)

    def room(self, elements: int) -> int:
        """The chunks that a line takes in shared memory."""
        return round_up(self.chunks(elements), 8 if self.swizzled else 2)

    @property
    def shared_bytes(self) -> int:
        """An upper bound, since equal operands are loaded once."""
        problem, lines = self.problem, self.sweep.lines
        depth = sum(map(self.room, problem.depths))
        held = depth * plane_bytes(self.block_m)
        stage = depth * plane_bytes(lines)
        if not self.is_narrow:
            held += len(problem.widths) * self.chunks(lines) * plane_bytes(self.block_m)
            stage += self.chunks(lines) * CHUNK * (sum(self.widths) + len(problem.widths))
        elif problem.exponent or problem.sums_others or self.pieces > 1:
            stage += sum(map(self.room, self.widths)) * plane_bytes(lines)
        return held + self.sweep.stages * stage

    @functools.cached_property
    def registers(self) -> int:
        sums = sum(self.widths) + self.sweep.lines * len(self.problem.depths)
        others = {"wgmma": 32, "mma": 64 if self.is_narrow else 110, "fma": 64}[self.sweep.unit]
        return sums // 2 * self.problem.type.size // 4 + others + 16 * (not self.problem.exponent)

    def resident(self, target: Target) -> int:
        by_registers = target.registers // (self.sweep.groups * GROUP * round_up(self.registers, 8))
        fitting = min(by_registers, target.shared_bytes // (self.shared_bytes + 1024))
        return fitting if self.registers < 256 else 0


def _units(problem: AttentionProblem, target: Target) -> list[str]:
    """Gradients need the very scores of the forward pass, and fma rounds them otherwise."""
    if target.arch < 80:
        return ["fma"]
    if PRECISIONS[problem.precision].bits == 16:
        return ["wgmma", "mma"] if target.arch == 90 else ["mma"]
    return ["mma" if target.is_gpu else "fma"]


class SweepCost(NamedTuple):
    cycles: float  # of one multiprocessor
    blocks: int
    resident: int
    steps: float
    registers: int
    pieces: int


@functools.lru_cache(maxsize=256)
def _fitting(
    problem: AttentionProblem, target: Target, *units: str
) -> list[tuple[SweepSizes, int]]:
    """Each comes with its resident blocks. Neither depends on the numbers of lines."""
    widths = [width for width in (256, 128, 64) if width < 2 * max(problem.widths)]
    choices = itertools.product(units, (1, 2, 3, 4), (16, 32, 64, 128), (2, 3), [*widths, 32])
    every = (SweepSizes(problem, Sweep(*choice)) for choice in choices)
    return [(sizes, resident) for sizes in every if (resident := sizes.resident(target))]


def sweeps(problem: AttentionProblem, target: Target) -> dict[Sweep, SweepCost]:
    """All that fit on the card, the likeliest to be fast first."""
    units = _units(problem, target)
    form = problem.depths, problem.widths, problem.precision
    plain = AttentionProblem(1, 1, 1, 1, *form, exponent=bool(problem.exponent))
    plain = plain._replace(sums_others=problem.sums_others)
    costs: dict[Sweep, SweepCost] = {}
    for sizes, resident in _fitting(plain, target, *units):
        sweep, block_m = sizes.sweep, sizes.block_m
        if not problem.is_tiled_by(block_m, sweep.lines):
            continue
        blocks = problem.batch * problem.heads * problem.splits * sizes.pieces
        blocks *= ceil_div(problem.q_len, block_m)
        waves = ceil_div(blocks, target.multiprocessors)
        # Cycles of a step on an H100: the matmuls, and what only other blocks can hide.
        step = block_m * sweep.lines * (sum(problem.depths) + sum(sizes.widths)) / 2048
        step += (3.3 * sweep.groups * sweep.lines + 700) / min(resident, waves)
        steps = ceil_div(problem.kv_len, problem.splits * sweep.lines) + 1
        steps += block_m / sweep.lines if problem.skips_last else 0
        cycles = waves * steps * step
        if not target.is_gpu:  # The CPU device takes minutes to compile a long step.
            cycles *= max(sweep.lines // 32, 1) ** 2
        costs[sweep] = SweepCost(cycles, blocks, resident, steps, sizes.registers, sizes.pieces)
    return dict(sorted(costs.items(), key=lambda item: (units.index(item[0].unit), item[1].cycles)))
