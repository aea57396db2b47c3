"""The menus of a matmul and of attention."""

import math
from typing import Any, NamedTuple

import numpy as np

from ...graph.problems import PRECISIONS, AttentionProblem, Contraction
from ...target import Target
from ..sweeps import Sweep, sweeps
from ..tiling import listing
from ..tiling.epilogue_costs import SPLIT_K, EpilogueCost, EpilogueCosts
from ..tiling.estimates import Estimate, tilings
from ..tiling.listing import WIDTHS, MatmulFacts, exponent
from ..tiling.tilings import TMA, Tiling
from ..tiling.tma_tilings import WHOLE_ROWS
from .menus import REVISION, Menu, menu_of, stacked

_UNITS = ("fma", "mma", "wgmma", TMA)
_AXES = 4  # of a box, at most
_SLOWEST = 3


class TilingFacts(NamedTuple):
    facts: MatmulFacts
    combines: bool
    epilogue_costs: tuple[tuple[int, EpilogueCost], ...]

    @property
    def context(self) -> list[Any]:
        problem, a, b, *flags, _, _ = self.facts
        last = problem.windows[-1]
        return [
            *(problem.batch, problem.groups, problem.channels, problem.filters),
            *(math.prod(problem.shape[2:]), len(problem.windows), last.length),
            *(problem.taps, last.stride, last.dilation, problem.transposed),
            *(problem.precision == "tf32", problem.precision == "split", problem.is_plain_matmul),
            *(*a[1:], *b[1:], *flags, self.combines, *(x & -x for x in (last.size, last.length))),
            *(x & -x for x in (problem.channels, problem.filters)),
            problem.multiplications / (a.bytes_read + b.bytes_read + math.prod(problem.shape)),
        ]


class AttentionFacts(NamedTuple):
    batch: int
    heads: int
    q_len: int
    kv_len: int
    depths: tuple[int, ...]
    widths: tuple[int, ...]
    precision: str
    splits: int
    has_softmax: bool
    skips_first: bool
    skips_last: bool

    @classmethod
    def of(cls, problem: AttentionProblem) -> "AttentionFacts":
        fields: dict[str, Any] = problem._asdict() | {"has_softmax": bool(problem.exponent)}
        return cls(*(fields[name] for name in cls._fields))

    @property
    def context(self) -> tuple[Any, ...]:
        sizes = self.batch * self.heads, self.q_len, self.kv_len, sum(self.depths), sum(self.widths)
        flags = self.has_softmax, self.skips_first, self.skips_last
        return *sizes, self.widths[0] & -self.widths[0], "16" in self.precision, self.splits, *flags

    @property
    def problem(self) -> AttentionProblem:
        """One that has the same sweeps."""
        fields = self._asdict()
        return AttentionProblem(exponent=fields.pop("has_softmax"), **fields)


def tiling_facts(epilogue_costs: EpilogueCosts) -> TilingFacts:
    # Where TMA needs a copy of A, its estimate is often too low. The staged loop must stay in view.
    epilogue_costs.quickest(more=1 if epilogue_costs.tilings.facts.a.suits_tma else 4)
    return TilingFacts(
        epilogue_costs.tilings.facts, epilogue_costs.combines, (*epilogue_costs.known.items(),)
    )


def tiling_of(facts: TilingFacts, numbers: Any) -> Tiling:
    unit, *rest, alternates = map(int, numbers)
    box = rest[0], *rest[_AXES - len(facts.facts.problem.windows) : _AXES]
    return Tiling(_UNITS[unit], box, *rest[_AXES:], alternates=bool(alternates))


def sweep_of(numbers: Any) -> Sweep:
    unit, *rest = map(int, numbers)
    return Sweep(_UNITS[unit], *rest)


def _of_unit(estimate: Estimate, facts: MatmulFacts, target: Target) -> np.ndarray:
    """The choices, the waves of the parts, and then the figures."""
    layout, cycles = estimate.layouts, estimate.cycles
    unit, (batch, *places), *numbers = layout.tiling
    box = (batch, *[1] * (_AXES - 1 - len(places)), *places)
    units = target.multiprocessors
    is_staged = unit != TMA
    count = np.ceil(cycles.tiles / units)
    tile = math.prod(layout.tile_shape)
    problem = facts.problem
    done = cycles.tiles * tile * (layout.depth * layout.step_shape[0] * layout.tiling.parts)
    idle = done / (layout.tiling.parts * math.prod(problem.shape) * problem.channels) - 1
    micro, spans = estimate.seconds * 1e6, layout.tile_shape
    edges = (
        (problem.filters, spans[1]),
        (problem.shape[-1], spans[-1]),
        (problem.channels, layout.depth),
    )
    return stacked(
        *(_UNITS.index(unit), *box, *numbers, estimate.waves),
        *(*(unit == x for x in _UNITS), batch, places[-1], math.prod(box), *numbers),
        *(cycles.total / target.hertz * 16e6 / micro, estimate.before * 16e6 / micro),
        *(estimate.reading * 16e6 / micro, cycles.multiplying, cycles.filling, cycles.fetching),
        *(cycles.epilogue, cycles.tiles / units, cycles.resident),
        *((count * units / cycles.tiles - 1) * 16, np.ceil(count / cycles.resident), layout.steps),
        *(idle.clip(0) * 16, layout.row_blocks, layout.sums, layout.swizzled),
        *(listing.is_stored(layout, facts.a, False), listing.is_stored(layout, facts.b, True)),
        cycles.registers,
        listing.instructions(layout) if is_staged else 0,
        layout.a_lines * layout.depth / layout.threads,
        layout.block_counts[1],
        *(-size % each / size * 16 for size, each in edges),
        layout.a_lines * 4 / math.prod(box),
        layout.b_lines * layout.depth / layout.threads,
        listing.shared_bytes(layout) / 1024 if is_staged else 0,
        np.minimum(count, cycles.resident) * layout.threads / 128,
        layout.tiling.width // layout.tiling.across,
    )


def _of_unfolding(convolution: Contraction | None) -> tuple[int, ...]:
    if not convolution:
        return 0, 0, 0
    return convolution.taps, convolution.windows[-1].stride, convolution.channels


def matmul_menu(facts: TilingFacts, target: Target, is_whole: bool = False) -> Menu:
    """Unless it `is_whole`, tilings with a far larger estimate than the least are left out."""
    listed = tilings(facts.facts, target)
    problem = facts.facts.problem
    epilogue_costs = EpilogueCosts(listed, facts.combines, dict(facts.epilogue_costs))
    epilogue_cost = epilogue_costs.table()
    table = np.hstack([_of_unit(x, listed.facts, target) for x in listed.units])
    fields = len(Tiling._fields) - 1 + _AXES
    choices, waves, figures = table[:fields], table[fields], table[fields + 1 :]
    is_split = epilogue_costs.keys == SPLIT_K
    seconds = listed.seconds + epilogue_cost.seconds + target.launch_seconds
    result_bytes = math.prod(problem.shape) * PRECISIONS[problem.precision].size
    again = 1.5 * result_bytes / target.bytes_a_second + target.launch_seconds
    later = epilogue_cost.later_seconds + is_split * facts.combines * again
    total = seconds + later
    rule = epilogue_costs.quickest()
    order = np.flatnonzero(total <= (1e9 if is_whole else max(_SLOWEST * total.min(), total[rule])))
    unit, *box, width, down, across, chunks, stepped, stages, _, cluster, alternates = choices
    is_tma, coarse = unit == _UNITS.index(TMA), np.searchsorted(WIDTHS, width)
    codes = [unit, coarse, stepped, *map(exponent, (math.prod(box), box[3], box[2], box[1]))]
    # TMA has no chunks or teams to choose, so those steps settle its width and its rows.
    narrower = (np.take((*WIDTHS, WHOLE_ROWS), coarse) - width) // np.where(width > 128, 16, 8)
    codes.append(np.where(is_tma, narrower, exponent(chunks)))
    codes.append(np.where(is_tma, box[3] == 192, exponent(down)))
    codes += [across, stages, cluster, alternates, waves]
    micro = np.minimum(seconds, 1) * 1e6
    more = (
        epilogue_cost.stored_bytes / target.bytes_a_second * 16e6 / micro,
        later * 16e6 / micro,
        micro,
        epilogue_cost.absorbed,
        epilogue_cost.loaded_bytes / target.bytes_a_second * 16e6 / micro,
        facts.facts.reductions,
        *_of_unfolding(facts.facts.unfolding),
    )
    columns = {"choices": choices.astype(np.int16), "codes": np.array(codes)}
    columns |= {"figures": np.vstack([figures, stacked(*more)])}
    columns |= {
        "revisions": is_tma * REVISION,
        "seconds": seconds,
        "later_seconds": later,
        "branches": np.int64(epilogue_cost.absorbed * facts.combines),
    }  # pyright: ignore
    return menu_of("product", facts, columns, rule, order[total[order].argsort()])


def attention_menu(facts: AttentionFacts, target: Target, is_whole: bool = False) -> Menu:
    costs = sweeps(facts.problem, target)
    choices = np.array([(_UNITS.index(cost.unit), *cost[1:]) for cost in costs]).T
    cycles, blocks, resident, *rest = np.array([*costs.values()]).T
    (unit, groups, lines, stages, width), units = choices, target.multiprocessors
    slower = np.array([16, 1.5 if "16" in facts.precision else 8, 1])[unit]
    seconds = cycles * slower / target.hertz + target.launch_seconds
    each = np.ceil(blocks / units)
    idle = [
        (-size % step) / size * 16
        for size, step in ((facts.q_len, 64 * groups), (facts.kv_len, lines))
    ]
    figures = stacked(
        *(unit == 0, unit == 1, *choices[1:], blocks / units, resident, *rest, *idle),
        *((each * units / blocks - 1) * 16, np.ceil(each / resident), seconds * 1e6),
    )
    codes = np.array([unit, groups, exponent(lines), exponent(width), stages])
    columns = {"figures": figures, "choices": choices, "codes": codes, "seconds": seconds}
    order = np.flatnonzero(seconds <= (1e9 if is_whole else 2 * _SLOWEST * seconds[0]))
    return menu_of("attention", facts, columns, 0, order[seconds[order].argsort()])
