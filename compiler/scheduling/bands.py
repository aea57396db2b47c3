"""Kernels whose blocks each go through a band of rows, and keep results from one row to the next.

A norm's backward pass keeps the sums of its columns in registers. A scatter into a small array,
such as a histogram, keeps a private copy of the array in shared memory.
"""

import dataclasses
import itertools

from ...ptx_kernels.launching import ceil_div, round_up
from ..fusion.work import Store, Work
from ..graph.nodes import Scatter
from ..target import Target
from .loops import MOST_THREADS, WARP, Schedule, power_above, streams, widest_vector

_BLOCK_THREADS, _RESIDENT_THREADS = 128, 512  # of a block at least, and of a multiprocessor
_ELEMENTS, _MOST_ELEMENTS = 16, 32  # of a row, that a thread keeps
_LEAST_ROWS, _LEAST_BAND = 1024, 8
_OWN_REGISTERS, _WANTED_REGISTERS = 32, 128  # of a thread: without its elements, and with them
_EXCHANGED_BYTES, _PRIVATE_BYTES = 16 << 10, 32 << 10
_UPDATES_A_COPY = 8  # for each element of a private copy, so that adding up the copies costs little
_LEAST_COPIES, _LEAST_UPDATES = 16, 1 << 14  # With fewer, too few blocks would share the work.


def band_by_rule(rows: int, columns: int, target: Target) -> int:
    """All blocks run at once. A block takes short rows side by side."""
    if rows < _LEAST_ROWS:
        return 0
    threads = power_above(columns / _ELEMENTS)  # for a row
    blocks = target.multiprocessors * _RESIDENT_THREADS // max(threads, _BLOCK_THREADS)
    return round_up(max(ceil_div(rows, blocks), _LEAST_BAND), max(_BLOCK_THREADS // threads, 1))


def private_stores(work: Work) -> list[Store]:
    """The scatters that would gain from a private copy in each block."""
    stores, room = [], _PRIVATE_BYTES
    for store in work.stores if work.column.size == 1 else ():
        memory = store.buffer.memory
        is_atomic = isinstance(store.node, Scatter) and store.node.op and not memory.layout
        least = max(_LEAST_COPIES * _UPDATES_A_COPY * memory.storage_size, _LEAST_UPDATES)
        is_crowded = work.row.size >= least
        if is_atomic and is_crowded and (size := round_up(memory.nbytes, 16)) <= room:
            stores.append(store)
            room -= size
    return stores


def private_bytes(work: Work) -> int:
    return sum(round_up(store.buffer.nbytes, 16) for store in private_stores(work))


def with_private_copies(work: Work, target: Target) -> Work:
    if not (stores := private_stores(work)):
        return work
    least = _UPDATES_A_COPY * max(store.buffer.storage_size for store in stores)
    band = max(ceil_div(work.row.size, 2 * target.multiprocessors), least)
    return dataclasses.replace(work, band=round_up(band, 4 * MOST_THREADS))


def band_schedules(work: Work) -> dict[Schedule, float]:
    """Each with its relative cost, the least first. A whole row is in registers."""
    if work.column.size == 1:
        width = min(widest_vector(work, work.row), 4)
        return {Schedule(False, width, 4 // width, threads): 1 for threads in (MOST_THREADS, 256)}
    columns, widest = work.column.size, widest_vector(work, work.column)
    kept = [store.buffer.type.size for store in work.stores if store.is_for_band]
    each = sum(kept) // 4 + streams(work) + 1  # the registers for an element
    costs = {}
    for width, power in itertools.product((8, 4, 2, 1), range(MOST_THREADS.bit_length())):
        threads = 1 << power
        side_by_side = max(_BLOCK_THREADS // threads, 1)
        unroll = ceil_div(columns, threads * width)
        at_once = width if width > 1 else unroll
        exchanged = _BLOCK_THREADS * at_once * max(kept) if side_by_side > 1 else 0
        is_apt = threads < 2 * columns and width * unroll <= _MOST_ELEMENTS
        if width <= widest and is_apt and exchanged <= _EXCHANGED_BYTES:
            registers = _OWN_REGISTERS + each * width * unroll
            spilled = max(registers / min(_WANTED_REGISTERS, Target.registers / threads), 1)
            # A thread's fixed work counts as a few elements, and a vector's access as one.
            instructions = threads * (unroll * (width + 1) + 2 + 2 * (threads > WARP))
            wastes_sectors = threads * width < min(columns, 16)
            schedule = Schedule(True, width, unroll, side_by_side, threads)
            costs[schedule] = instructions * spilled**2 * (2 if wastes_sectors else 1)
    return {schedule: costs[schedule] for schedule in sorted(costs, key=costs.__getitem__)}
