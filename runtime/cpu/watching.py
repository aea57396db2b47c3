"""The memory of the two modes that watch every access: checking, and counting."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from .codegen import CompiledKernel
from .compiler.costs import Costs
from .compiler.decisions import OUTCOMES
from .native.layout import (
    FOLD_BYTES,
    FOLDED,
    FOLDED_ARRAY_BITS,
    MOST_FOLDED,
    PAGE_SLOTS,
    PAGE_WORDS,
    RELEASING_BLOCKS,
    SECTOR_SLOTS,
    SHADOW_PAGES,
    WARP_SIZE,
    Launch,
    Traffic,
    WordShadow,
)


class Shadows:
    """What the checker remembers of global memory during one launch. Unused pages are free."""

    def __init__(self) -> None:
        self._pages = np.zeros(SHADOW_PAGES * PAGE_WORDS * ctypes.sizeof(WordShadow), np.uint8)
        self._table = np.zeros((PAGE_SLOTS, 2), np.uint64)
        self._released = np.zeros((RELEASING_BLOCKS, WARP_SIZE), np.uint32)

    def attach(self, launch: Launch) -> None:
        self._table.fill(0)
        self._released[: launch.blocks] = 0
        launch.shadow_pages, launch.page_table = self._pages.ctypes.data, self._table.ctypes.data
        launch.released = self._released.ctypes.data


class Outcomes:
    """How the decisions of a device's kernels have come out, over any number of launches."""

    def __init__(self) -> None:
        self._tables: dict[str, tuple[Sequence[int], np.ndarray]] = {}

    def attach(self, launch: Launch, name: str, kernel: CompiledKernel) -> None:
        lines = kernel.decisions
        if name not in self._tables or self._tables[name][0] is not lines:
            self._tables[name] = lines, np.zeros(OUTCOMES * len(lines), np.uint32)
        launch.outcomes = self._tables[name][1].ctypes.data

    def taken(self) -> list[tuple[str, int, int]]:
        """Returns and forgets the outcomes so far, each as its kernel, its line and its number."""
        tables, self._tables = self._tables, {}
        return [
            (name, lines[number // OUTCOMES], number)
            for name, (lines, words) in tables.items()
            for number in np.flatnonzero(words).tolist()
        ]


class Counters:
    """What one launch did. It also lends arrays of any size, which need next to no memory."""

    def __init__(self) -> None:
        self._sectors = np.zeros(SECTOR_SLOTS, np.uint64)
        self._folds = np.zeros((MOST_FOLDED + 1, FOLD_BYTES), np.uint8)
        self.clear()

    def clear(self) -> None:
        self._sectors.fill(0)
        self._traffic, self._passes = Traffic(), np.zeros((0, 2), np.uint64)
        self._costs = np.zeros((0, len(Costs._fields)))
        self._needs = {"registers": 0, "shared_bytes": 0}

    def folded(self, arrays: Sequence[np.ndarray]) -> list[int]:
        """Addresses of endless arrays, in each of which the first few values come round again."""
        for fold, values in zip(self._folds, arrays, strict=False):
            fold[:] = np.resize(values.ravel().view(np.uint8), FOLD_BYTES)
        return [FOLDED + (number << FOLDED_ARRAY_BITS) for number in range(len(arrays))]

    def attach(self, launch: Launch, kernel: CompiledKernel) -> None:
        self._costs = np.array(kernel.pieces)
        self._passes = np.zeros((len(kernel.pieces), 2), np.uint64)
        self._needs = {"registers": kernel.registers, "shared_bytes": launch.shared_bytes}
        launch.traffic, launch.passes = ctypes.addressof(self._traffic), self._passes.ctypes.data
        launch.sectors, launch.folds = self._sectors.ctypes.data, self._folds.ctypes.data

    def counts(self) -> dict[str, Any]:
        """The fields of `Costs` and `Traffic`, summed over the launch, and a block's needs."""
        by_warps, by_lanes = self._passes.T.astype(float) @ self._costs
        counts = Costs(*by_warps.tolist())._replace(products=Costs(*by_lanes.tolist()).products)
        traffic = np.frombuffer(bytes(self._traffic), np.dtype(Traffic))[0]
        return (
            self._needs | counts._asdict() | {x: traffic[x].tolist() for x, *_ in Traffic._fields_}
        )
