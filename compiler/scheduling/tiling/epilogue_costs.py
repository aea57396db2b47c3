"""What a matmul's epilogue costs under each tiling. Most tilings agree on it."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .estimates import Tilings
from .listing import Layouts, exponent
from .tilings import TMA, Tiling

SPLIT_K = -1  # the key of a matmul that is cut into parts, whose epilogue only stores


class EpilogueCost(NamedTuple):
    stored_bytes: Any
    seconds: Any  # for storing, and for combining the blocks' shares
    later_seconds: Any  # for the followers that need kernels of their own
    absorbed: Any  # how many nodes it does, wholly or in shares
    loaded_bytes: Any = 0  # beside the operands


def _keys(layout: Layouts, combines: bool) -> np.ndarray:
    tiling = layout.tiling
    key = np.full(len(layout), int(tiling.unit == TMA))
    if combines:
        key = key * 4 + tiling.stepped * layout.problem.transposed
        for count, size in zip(layout.block_counts, layout.tile_shape, strict=True):
            key = key * 16 + (count == 1) * 8 + exponent(np.minimum(size, 16))
    return np.where(tiling.parts > 1, SPLIT_K, key)


class EpilogueCosts:
    """Tilings with equal keys have one cost. Working one out is slow, so few are `known`."""

    def __init__(
        self,
        tilings: Tilings,
        combines: bool,
        known: Mapping[int, EpilogueCost] = {},
        work_out: Callable[[Tiling], EpilogueCost] | None = None,
    ) -> None:
        """`combines` says whether a follower reduces or pools."""
        self.tilings, self.combines, self.known = tilings, combines, dict(known)
        self.keys = np.concatenate([_keys(x.layouts, combines) for x in tilings.units])
        self._work_out = work_out

    def table(self) -> EpilogueCost:
        """Each field has a number for each tiling. Unknown costs take for ever."""
        problem = self.tilings.facts.problem
        units, target = self.tilings.units, self.tilings.target
        parts = np.concatenate([x.layouts.tiling.parts for x in units])  # pyright: ignore
        stored = parts * math.prod(problem.shape) * units[0].layouts.type.compute_type.size
        costs = np.zeros((len(EpilogueCost._fields), len(parts)))
        costs[0] = stored
        costs[1] = np.where(
            parts > 1, 2 * stored / target.bytes_a_second + target.launch_seconds, math.inf
        )
        for key, epilogue_cost in self.known.items():
            costs[:, self.keys == key] = np.array(epilogue_cost)[:, None]
        return EpilogueCost(*costs)

    def quickest(self, more: int = 0) -> int:
        """The row whose cautious estimate is least. It works out `more` costs than that takes."""
        own, table = self.tilings.cautious_seconds, self.table()
        totals = own + table.seconds + table.later_seconds
        while self._work_out and (unknown := np.flatnonzero(np.isinf(totals) & (own < 1e9))).size:
            row = int(unknown[own[unknown].argmin()])
            if own[row] >= totals.min() and (more := more - 1) < 0:
                break
            cost = self.known[int(self.keys[row])] = self._work_out(self.tilings.at(row))
            alike = self.keys == self.keys[row]
            totals[alike] = own[alike] + cost.seconds + cost.later_seconds
        return int(totals.argmin())
