"""Runs a grid on the host's cores.

Native code works in short slices and then returns, so Python can notice Ctrl-C or a time limit.
A small launch starts with a slice on the calling thread alone, and often needs no other.
"""

import contextlib
import ctypes
import functools
import math
import operator
import threading
import time
from array import array as array_of
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..arrays import DeviceArray
from ..errors import LaunchError, TimeLimitError, Triple
from ..parameters import MAX_PARAMETER_BYTES
from .codegen import CompiledKernel
from .faults import explain
from .jit import support
from .native.context import PREFIX
from .native.layout import (
    BLOCK_HEADER,
    CHUNK,
    SITE_BYTES,
    WARP_SIZE,
    ChunkShadow,
    Launch,
    Shadow,
    Status,
    Worker,
    padded,
)
from .printing import PRINT
from .regions import TABLE, Allocation
from .team import Team
from .watching import Counters, Outcomes, Shadows

MAX_RESIDENT_BYTES = 2 << 30  # for the blocks that one thread keeps waiting for each other
_KEPT_ARENA_BYTES = 64 << 20
# Fuel is counted in instructions of a warp.
_FIRST_FUEL, _FUEL, _CHECKING_FUEL = 20_000, 1_000_000, 20_000
_MANY_WARPS = 1024


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    compiled: CompiledKernel
    code: int
    data: int
    cluster: tuple[int, ...]


class _Plan(NamedTuple):
    launch: Launch
    thread_ids: np.ndarray  # which `launch` points to


@functools.lru_cache(maxsize=256)
def _plan(
    program: Program, grid: Triple, block: Triple, shared: int, threads: int, check: bool
) -> _Plan:
    """The part of a launch that does not depend on its arguments."""
    compiled, launch = program.compiled, Launch(code=program.code, data=program.data)
    launch.nctaid[:], launch.ntid[:] = grid, block
    if any(map(operator.mod, grid, program.cluster)):
        raise LaunchError(f"{program.name}: the grid {grid} is no multiple of {program.cluster}")
    launch.cluster_nctaid[:], launch.cluster_nctarank = program.cluster, math.prod(program.cluster)
    launch.nclusterid[:] = list(map(operator.floordiv, grid, program.cluster))
    # The scheduler hands out whole clusters.
    launch.blocks, launch.threads = math.prod(launch.nclusterid), math.prod(block)
    launch.warps, launch.warp_bytes = -(-launch.threads // WARP_SIZE), compiled.warp_bytes
    launch.batch = max(1, min(64, launch.blocks // (32 * threads)))
    launch.sites, launch.checking, launch.local_bytes = compiled.sites, check, compiled.local_bytes
    launch.shared_bytes, launch.dynamic_shared_bytes = compiled.static_shared_bytes + shared, shared
    launch.local_stride = padded(compiled.local_bytes, 32)
    launch.shared_at = BLOCK_HEADER + launch.warps * compiled.warp_bytes
    launch.local_at = launch.shared_at + padded(launch.shared_bytes)
    launch.shadow_at = launch.local_at + padded(launch.warps * WARP_SIZE * launch.local_stride)
    launch.shared_grain = compiled.shared_grain
    shadows = check * launch.shared_bytes // compiled.shared_grain
    launch.chunks_at = launch.shadow_at + padded(shadows * ctypes.sizeof(Shadow))
    chunks = check * padded(launch.shared_bytes) // CHUNK
    launch.block_bytes = launch.chunks_at + padded(chunks * ctypes.sizeof(ChunkShadow))
    launch.slot_bytes = launch.cluster_nctarank * launch.block_bytes
    index = np.arange(launch.warps * WARP_SIZE, dtype=np.uint32).reshape(-1, WARP_SIZE)
    axes = [index % block[0], index // block[0] % block[1], index // (block[0] * block[1])]
    thread_ids = np.stack(axes, axis=1)
    launch.thread_ids, launch.all_regions = thread_ids.ctypes.data, TABLE.pointer
    launch.print = ctypes.cast(PRINT, ctypes.c_void_p)
    return _Plan(launch, thread_ids)


class _Core:
    """One host thread's state. Its memory is kept from launch to launch."""

    def __init__(self) -> None:
        self.state = Worker()
        self._arena, self._sites = Allocation(0), Allocation(0)
        signature = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)
        self._work = signature(support().symbols[PREFIX + "work"])

    def prepare(self, launch: Launch, fuel: int) -> None:
        state, slot = self.state, launch.slot_bytes
        if state.fault:
            ctypes.memset(ctypes.addressof(state), 0, ctypes.sizeof(state))
        if not slot <= self._arena.size <= max(slot, _KEPT_ARENA_BYTES):
            self._arena = Allocation(slot)
        if self._sites.size < launch.sites * SITE_BYTES:
            self._sites = Allocation(launch.sites * SITE_BYTES)
        state.launch, state.started, state.fuel = ctypes.addressof(launch), 0, fuel
        state.arena, state.site_cache = self._arena.pointer, self._sites.pointer
        state.capacity = self._arena.size // slot

    def run_slice(self, fuel: int) -> int:
        self.state.fuel = fuel
        return self._work(ctypes.addressof(self.state))

    def has_more(self, status: int, launch: Launch, name: str) -> bool:
        """Says whether work remains after a slice with this status. A fault is raised."""
        state = self.state
        if not status:
            return False
        if status == Status.FAULTED:
            raise explain(name, state, launch)
        if (
            status == Status.CROWDED
            and 2 * state.capacity * launch.slot_bytes <= MAX_RESIDENT_BYTES
        ):
            state.capacity *= 2
            self._arena = self._arena.grown(state.capacity * launch.slot_bytes)
            state.arena = self._arena.pointer
        return True


class Launcher:
    def __init__(self, threads: int, check: bool) -> None:
        self._threads, self._check = threads, check
        self._only_block: int | None = None
        self._races_only = False
        self._counting, self._most_fuel = False, math.inf
        self._shadows = Shadows() if check else None
        self.outcomes = Outcomes()
        self._fuel = _CHECKING_FUEL if check else _FUEL
        self._cores = [_Core() for _ in range(threads)]
        self._team = Team([core.state for core in self._cores])
        self._lock, self._parameters = threading.Lock(), Allocation(MAX_PARAMETER_BYTES)

    @functools.cached_property
    def counters(self) -> Counters:
        return Counters()

    @contextlib.contextmanager
    def running_only(self, block: int | None, races_only: bool = False) -> Iterator[None]:
        """Within it, a launch runs only this block of its grid, with its cluster, or else all.

        With `races_only`, the checker lets reads of uninitialised memory pass.
        """
        self._only_block, self._races_only = block, races_only
        try:
            yield
        finally:
            self._only_block, self._races_only = None, False

    def counted(self, launch: Callable[[], None], fuel: float = math.inf) -> dict[str, Any]:
        """Runs one launch for up to about `fuel` instructions of a warp, and returns its counts."""
        self._counting, self._most_fuel, is_finished = True, fuel, True
        self.counters.clear()
        try:
            launch()
        except TimeLimitError:
            is_finished = False
        finally:
            self._counting, self._most_fuel = False, math.inf
        return self.counters.counts() | {"is_finished": is_finished}

    def run(
        self,
        program: Program,
        packed: bytes,
        arrays: list[DeviceArray],
        grid: Triple,
        block: Triple,
        shared: int,
        time_limit: float | None,
    ) -> None:
        plan = _plan(program, grid, block, shared, self._threads, self._check)
        launch = Launch.from_buffer_copy(plan.launch)
        if self._only_block is not None:
            launch.next_block = self._only_block // launch.cluster_nctarank
            launch.blocks = launch.next_block + 1
        regions = [0, len(packed), 0]
        for array in arrays:
            # Writable ones go first, in case a read-only argument is a view of the same memory.
            at = 3 if array.writable else len(regions)
            regions[at:at] = array.pointer, array.nbytes, array.writable
        with self._lock:
            ctypes.memmove(self._parameters.pointer, packed, len(packed))
            launch.parameters = regions[0] = self._parameters.pointer
            table = array_of("Q", regions)
            launch.regions, launch.region_count = table.buffer_info()[0], len(arrays) + 1
            launch.all_region_count = TABLE.count
            if self._shadows:
                launch.races_only = self._races_only
                self._shadows.attach(launch)
            if program.compiled.decisions:
                self.outcomes.attach(launch, program.name, program.compiled)
            if self._counting:
                launch.counting = True
                self.counters.attach(launch, program.compiled)
            deadline = time.monotonic() + (time_limit or float("inf"))
            first = self._cores[0]
            first.prepare(launch, self._fuel)
            small = launch.blocks * launch.warps < _MANY_WARPS
            if not small or first.has_more(first.run_slice(_FIRST_FUEL), launch, program.name):
                self._finish(launch, program.name, deadline, time_limit)

    def _finish(self, launch: Launch, name: str, deadline: float, time_limit: float | None) -> None:
        """Runs the rest on all cores."""
        size = min(self._threads, 1 + launch.blocks - min(launch.next_block, launch.blocks))
        for core in self._cores[1:size]:
            core.prepare(launch, self._fuel)

        def carry_on(member: int, status: int) -> None:
            core, spent = self._cores[member], 0
            while core.has_more(status, launch, name) and not self._team.stopping:
                spent += self._fuel
                if time.monotonic() > deadline or spent >= self._most_fuel:
                    raise TimeLimitError(name, time_limit or 0)
                status = core.run_slice(self._fuel)

        self._team.run(size, lambda: carry_on(0, self._cores[0].run_slice(self._fuel)), carry_on)
