"""The choices that a plan is made of, and two agents that make them: the rule, and chance."""

import random

from ..fusion.choices import Activation, Chain, Cut, Follower, Handover, Rows
from ..fusion.work import Work
from ..graph.graph import Graph
from ..graph.problems import PRECISIONS, AttentionProblem
from ..target import Target
from .bands import band_by_rule, band_schedules
from .loops import Schedule, by_rule, parts_by_rule, schedules
from .sweeps import Sweep, sweeps
from .tiling.epilogue_costs import EpilogueCosts
from .tiling.tilings import Tiling
from .tma_sweeps import TmaOptions, TmaSweep
from .windows import Windows


class Rule:
    """Makes each choice by a plain rule. Another agent overrides any of its methods."""

    def begin(self) -> None:
        """Is called before each plan."""

    def study(self, graph: Graph) -> None:
        """Is shown the whole graph, after `chains` and before all other questions."""

    def stores(self, cut: Cut) -> bool:
        """A stored map that only its own kernel reads still stays in registers."""
        if cut.evaluations <= cut.elements:
            return False
        if cut.weight > 30 or cut.loads > 8:
            return True
        is_repeated = cut.evaluations * cut.weight >= 50 * cut.bytes_stored  # as in a window
        if is_repeated and cut.evaluations >= 1 << 22 and cut.weight > 4:
            return True
        is_packed = cut.bytes_read < cut.bytes_stored and cut.weight <= 12
        if cut.is_operand and cut.readers > 1 and not is_packed:
            return True  # Each matmul would store a copy of its own.
        return cut.readers > 1 and cut.bytes_read >= 2.5 * cut.bytes_stored

    def saves(self, activation: Activation) -> bool | None:
        """Whether it is saved, or computed again. With None, the cut with the fewest bytes says."""
        return None

    def chains(self, chain: Chain) -> bool:
        """Whether its matmuls become one kernel, which does not store what lies between them."""
        problem = chain.problem
        widest = max(*problem.depths, *problem.widths)
        bits = PRECISIONS[problem.precision].bits
        if chain.has_softmax:  # Beyond 16 bits, attention's kernels have only `mma.sync`.
            return widest <= (512 if bits == 16 else 128)
        rows = problem.heads * problem.q_len * problem.splits
        return bits == 16 and widest <= min(256, problem.kv_len) and rows >= 4096

    def dequantises(self) -> bool:
        """Whether four-bit weights become floats by the search's routine."""
        return True

    def turns(self, handover: Handover) -> bool:
        """Whether its channels move from first to last, or from last to first."""
        return False

    def parts(self, work: Work, target: Target, is_spread: bool) -> int:
        """Into how many parts a reduction or a scan is cut, for different blocks.

        `is_spread` says whether its results go into a map over the whole rows, as in a softmax.
        """
        return parts_by_rule(work, target)

    def band(self, rows: int, columns: int, target: Target) -> int:
        """How many rows a block takes, of a kernel that reduces both along and down them.

        With 0, the reductions down the columns get a kernel of their own.
        """
        return band_by_rule(rows, columns, target)

    def fuses(self) -> bool:
        """Whether a node joins a kernel that it could join."""
        return True

    def sums_operands(self) -> bool:
        """Whether a bias gradient is summed in the weight gradient's kernel, from its stages."""
        return True

    def adopts(self, seconds: float, spare_seconds: float) -> bool:
        """Whether a matmul's spare warps, which have so much time left, do a small kernel's job."""
        return seconds <= 0.8 * spare_seconds

    def absorbs(self, follower: Follower) -> bool:
        """Whether a matmul's epilogue tries to take it in. After a no, it takes no later node."""
        return True

    def finishes(self, rows: Rows) -> bool:
        """Whether a reduction's kernel goes on to a map over its whole rows."""
        return True

    def schedule(self, work: Work, target: Target) -> Schedule:
        return by_rule(work, target)

    def band_schedule(self, work: Work, target: Target) -> Schedule:
        """One of `band_schedules(work)`, for a kernel whose blocks each take a band of rows."""
        return next(iter(band_schedules(work)))

    def tiling(self, outcomes: EpilogueCosts) -> Tiling:
        """One of `outcomes.tilings`, which maps each to an estimate of its seconds."""
        return outcomes.tilings.at(outcomes.quickest())

    def sweep(self, form: AttentionProblem, target: Target) -> Sweep:
        return next(iter(sweeps(form, target)))

    def tma_sweep(self, options: TmaOptions, target: Target) -> TmaSweep | None:
        """How attention runs on Hopper. With None it takes the staged loop, and a `sweep`."""
        return min(options.seconds, key=options.seconds.__getitem__)

    def block(self, windows: Windows, target: Target) -> tuple[int, ...]:
        """How many neighbours along each axis a thread computes, of a map whose loads overlap."""
        return windows.best_block(target)


class Chance(Rule):
    """Makes any choice that is allowed."""

    def __init__(self, seed: int | None = None) -> None:
        self._random = random.Random(seed)

    def stores(self, cut: Cut) -> bool:
        return self._random.random() < 0.3

    def saves(self, activation: Activation) -> bool | None:
        return self._random.choice([None, None, True, False])

    def chains(self, chain: Chain) -> bool:
        return self._random.random() < 0.7

    def turns(self, handover: Handover) -> bool:
        return self._random.random() < 0.5

    def parts(self, work: Work, target: Target, is_spread: bool) -> int:
        return self._random.choice([1, 1, 1, 2, 3, 8]) if work.column.size > 32 else 1

    def band(self, rows: int, columns: int, target: Target) -> int:
        return self._random.choice([0, 10, 16, 37])

    def band_schedule(self, work: Work, target: Target) -> Schedule:
        return self._random.choice(list(band_schedules(work)))

    def fuses(self) -> bool:
        return self._random.random() < 0.8

    def absorbs(self, follower: Follower) -> bool:
        return self._random.random() < 0.95

    def schedule(self, work: Work, target: Target) -> Schedule:
        table = schedules(work.column.size, work.instruction_count, work.scans, target)
        return Schedule.of(self._random.choice(table.T))

    def tiling(self, outcomes: EpilogueCosts) -> Tiling:
        layouts = self._random.choice(outcomes.tilings.units).layouts
        return layouts.one(self._random.randrange(len(layouts)))

    def sweep(self, form: AttentionProblem, target: Target) -> Sweep:
        return self._random.choice(list(sweeps(form, target)))

    def tma_sweep(self, options: TmaOptions, target: Target) -> TmaSweep | None:
        return self._random.choice(list(options.seconds)) if self._random.random() < 0.6 else None

    def block(self, windows: Windows, target: Target) -> tuple[int, ...]:
        return self._random.choice(windows.blocks)
