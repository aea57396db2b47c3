"""Maps whose neighbours read the same elements, as in pooling and depthwise convolutions.

A thread computes a block of neighbours. Equal expressions are one, so it loads each element once.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..fusion.work import Access, Store, Target, Work, instruction_count, loads
from ..graph.indices import Index, Variable, delinearize
from ..graph.nodes import variables_of
from ..graph.terms import substitution

_SIZES = (1, 2, 4, 8)
_MOST_RESULTS, _MOST_FMAS = 16, 2400
_LEAST_LOADS = 4  # With fewer, plain vectors are faster.


@dataclass
class Windows:
    """Stores in the variables of `space`, and their loads that differ only by a constant."""

    space: tuple[int, ...]
    stores: tuple[Store, ...]
    families: dict[Access, list[int]]

    def _steps(self, access: Access) -> list[int]:
        return [access.offset.step(x) or 0 for x in variables_of(self.space)]

    @functools.cached_property
    def blocks(self) -> list[tuple[int, ...]]:
        """Those along which some loads overlap."""
        sizes, cost = [], instruction_count(*(x.value for x in self.stores))
        for axis, length in enumerate(self.space):
            steps = ((self._steps(x)[axis], set(starts)) for x, starts in self.families.items())
            overlaps = any(
                step and x + n * step in starts
                for step, starts in steps
                for x in starts
                for n in (1, 2, 3)
            )
            sizes.append([x for x in _SIZES if x <= length and (overlaps or x == 1)])
        most = max(1, min(_MOST_RESULTS, 2 * _MOST_FMAS // (cost + 1)))
        return [x for x in itertools.product(*sizes) if math.prod(x) <= most]

    def _cost(self, block: Sequence[int]) -> float:
        """In instructions for each result. Lanes that lie apart need more trips to the cache."""
        total = 0
        for access, starts in self.families.items():
            steps = self._steps(access)
            points = itertools.product(
                *(range(0, n * x or 1, x or 1) for n, x in zip(block, steps, strict=True))
            )
            distinct = {start + sum(x) for x in points for start in starts}
            apart = min((n * abs(x) for n, x in zip(block, steps, strict=True) if x), default=1)
            total += len(distinct) * max(4, min(apart * access.node.type.size, 128) / 2)
        repeats = math.prod(-(-x // n) * n / x for x, n in zip(self.space, block, strict=True))
        return repeats * (total / math.prod(block) + sum(map(len, self.families.values())) / 2)

    @functools.cached_property
    def costs(self) -> dict[tuple[int, ...], float]:
        return {x: self._cost(x) for x in self.blocks}

    def best_block(self, target: Target) -> tuple[int, ...]:
        most = math.prod(self.space) / (512 * target.multiprocessors) if target.is_gpu else 1
        return min(
            (x for x in self.blocks if math.prod(x) <= max(most, 1)), key=self.costs.__getitem__
        )

    def in_blocks(self, block: Sequence[int], order: Sequence[int]) -> Work:
        """The last block along an axis overlaps the one before, so that none passes the edge."""
        counts = [-(-x // n) for x, n in zip(self.space, block, strict=True)]
        row, corner = Variable("row", math.prod(counts)), dict[int, Index]()
        for axis, number in zip(
            order, delinearize(row.index, [counts[x] for x in order]), strict=True
        ):
            excess = counts[axis] * block[axis] - self.space[axis]
            corner[axis] = number * block[axis] - number // max(counts[axis] - 1, 1) * excess
        stores = []
        for point in itertools.product(*map(range, block)):
            own = enumerate(zip(variables_of(self.space), point, strict=True))
            placed = substitution({x: corner[axis] + n for axis, (x, n) in own})
            stores += [
                x._replace(offset=placed(x.offset), value=placed(x.value)) for x in self.stores
            ]
        return Work(row, Variable("column", 1), tuple(stores))


def windows_of(space: tuple[int, ...], stores: tuple[Store, ...]) -> Windows | None:
    families: dict[Access, list[int]] = {}
    for node, offset in loads(*(x.value for x in stores)):
        families.setdefault(Access(node, offset - offset.constant), []).append(offset.constant)
    if max(map(len, families.values()), default=0) < _LEAST_LOADS:
        return None
    found = Windows(space, stores, families)
    return found if found.blocks[1:] else None
