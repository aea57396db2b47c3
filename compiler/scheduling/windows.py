"""Maps whose neighbours read the same elements, as in pooling and depthwise convolutions.

A thread computes a block of neighbours. Equal expressions are one, so it loads each element once.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...ptx_kernels.launching import ceil_div, round_up
from ..fusion.groups import spread
from ..fusion.work import Access, Store, Work, families_of, instruction_count, loads
from ..graph.buffers import indices_of, variables_of
from ..graph.indices import Index, Quotient, Remainder, Variable
from ..graph.terms import substitution, walk
from ..target import Target

_SIZES = (1, 2, 4, 8)
_MOST_RESULTS, _MOST_FMAS = 16, 2400
_MOST_PERIOD = 4
_LEAST_LOADS = 4  # With fewer, plain vectors are faster.


@dataclass
class Windows:
    """Stores in the variables of `space`, and their loads that differ only by a constant."""

    space: tuple[int, ...]
    stores: tuple[Store, ...]
    families: dict[Access, list[int]]
    phases: int = 1  # the elements that a point of that space stands for

    def _steps(self, access: Access) -> list[int]:
        return [access.offset.step(variable) or 0 for variable in variables_of(self.space)]

    def _overlaps_along(self, axis: int) -> bool:
        for access, starts in self.families.items():
            step = self._steps(access)[axis]
            if step and {start + n * step for start in starts for n in (1, 2, 3)} & {*starts}:
                return True
        return False

    @functools.cached_property
    def instruction_count(self) -> int:
        return instruction_count(*(store.value for store in self.stores))

    @functools.cached_property
    def blocks(self) -> list[tuple[int, ...]]:
        """Those along which some loads overlap."""
        sizes = [
            [size for size in _SIZES if size <= length] if self._overlaps_along(axis) else [1]
            for axis, length in enumerate(self.space)
        ]
        most = max(
            1, min(_MOST_RESULTS // self.phases, 2 * _MOST_FMAS // (self.instruction_count + 1))
        )
        return [block for block in itertools.product(*sizes) if math.prod(block) <= most]

    def _cost(self, block: Sequence[int]) -> float:
        """In instructions for each result. Lanes that lie apart need more trips to the cache."""
        total = 0
        for access, starts in self.families.items():
            moves = [pair for pair in zip(block, self._steps(access), strict=True) if pair[1]]
            points = itertools.product(*(range(0, size * step, step) for size, step in moves))
            distinct = {start + sum(point) for point in points for start in starts}
            apart = min((size * abs(step) for size, step in moves), default=1)
            total += len(distinct) * max(4, min(apart * access.buffer.type.size, 128) / 2)
        axes = zip(self.space, block, strict=True)
        repeats = math.prod(round_up(length, size) / length for length, size in axes)
        return repeats * (total / math.prod(block) + sum(map(len, self.families.values())) / 2)

    @functools.cached_property
    def costs(self) -> dict[tuple[int, ...], float]:
        return {block: self._cost(block) for block in self.blocks}

    def best_block(self, target: Target) -> tuple[int, ...]:
        most = math.prod(self.space) / (512 * target.multiprocessors) if target.is_gpu else 1
        fitting = (block for block in self.blocks if math.prod(block) <= max(most, 1))
        return min(fitting, key=self.costs.__getitem__)

    def in_blocks(self, block: Sequence[int], order: Sequence[int]) -> Work:
        """The last block along an axis overlaps the one before, so that none passes the edge."""
        counts = list(map(ceil_div, self.space, block))
        row = Variable("row", math.prod(counts))
        corner = []
        for axis, number in sorted(spread(row.index, counts, order).items()):
            excess = counts[axis] * block[axis] - self.space[axis]
            corner.append(number * block[axis] - number // max(counts[axis] - 1, 1) * excess)
        return Work(
            row, Variable("column", 1), _at_each_point(self.space, self.stores, corner, block)
        )


def _at_each_point(
    space: tuple[int, ...], stores: Sequence[Store], corner: Sequence[Index], block: Sequence[int]
) -> tuple[Store, ...]:
    each = []
    for point in itertools.product(*map(range, block)):
        indices = map(Index.__add__, corner, point)
        placed = substitution(dict(zip(variables_of(space), indices, strict=True)))
        each += [store.changed(placed) for store in stores]
    return tuple(each)


def _periods(space: tuple[int, ...], stores: tuple[Store, ...], fastest: int) -> list[int]:
    """Along each axis, after how many elements the pattern of their loads repeats."""
    divisors = dict.fromkeys(variables_of(space), 1)
    for term in walk(*(store.value for store in stores)):
        if isinstance(term, Quotient | Remainder) and len(term.of.terms) == 1:
            ((atom, factor),) = term.of.terms
            if atom in divisors and factor == 1:
                divisors[atom] = math.lcm(divisors[atom], term.divisor)
    periods = [
        period if axis != fastest and period <= _MOST_PERIOD and not variable.size % period else 1
        for axis, (variable, period) in enumerate(divisors.items())
    ]
    return periods if math.prod(periods) <= _MOST_RESULTS else [1] * len(space)


def windows_of(
    space: tuple[int, ...], stores: tuple[Store, ...], order: Sequence[int]
) -> Windows | None:
    """`order` has the axes from the slowest to the fastest."""
    if len(loads(*(store.value for store in stores))) < _LEAST_LOADS:
        return None
    fastest = next((axis for axis in reversed(order) if space[axis] > 1), 0)
    periods = _periods(space, stores, fastest)
    if (phases := math.prod(periods)) > 1:
        # A thread takes a whole period, as of a strided gradient, and so knows which taps it has.
        smaller = tuple(size // period for size, period in zip(space, periods, strict=True))
        corner = list(map(Index.__mul__, indices_of(smaller), periods))
        stores = _at_each_point(space, stores, corner, periods)
        space = smaller
    families = families_of(loads(*(store.value for store in stores)))
    windows = Windows(space, stores, families, phases)
    overlaps = max(map(len, families.values())) >= _LEAST_LOADS and windows.blocks[1:]
    return windows if overlaps or phases > 1 else None
