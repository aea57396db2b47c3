"""A schedule is a record of choices. This file lists those that can be built, and has the rule."""

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ...ptx_kernels.launching import ceil_div
from ..fusion.work import Access, Work, bytes_moved, first_step
from ..graph.buffers import Buffer
from ..graph.indices import Variable
from ..target import Target
from .vectors import moves_in_vectors, row_start

WARP, MOST_THREADS = 32, 1024
_MOST_INSTRUCTIONS = 6000  # in a thread's tile, beyond which assembling it takes long
_MOST_ELEMENTS = 64  # that a thread keeps in registers
_MOST_LOADED = 128  # elements in flight, beyond which a map's registers spill
_EXCHANGED_BYTES = 16 << 10
UNROLLS = (1, 2, 3, 4, 8)


class Schedule(NamedTuple):
    """How a kernel's threads share its work. A map's unrolled vectors lie down the rows."""

    along_columns: bool  # whether neighbouring threads, and a vector, lie along a row
    width: int  # the elements of a vector
    unroll: int  # the vectors that a thread takes at a time
    row_threads: int
    column_threads: int = 1
    cluster: int = 1  # the blocks that share a row

    @classmethod
    def of(cls, numbers: Iterable[int]) -> "Schedule":
        along, *rest = map(int, numbers)
        return cls(bool(along), *rest)

    @property
    def threads(self) -> int:
        return self.row_threads * self.column_threads

    @property
    def exchanged_bytes(self) -> int:
        """Of shared memory, through which the warps combine a reduction."""
        return self.threads // WARP * np.minimum(self.row_threads, WARP) * self.width * 8

    @property
    def columns_at_once(self) -> int:
        vector = self.width if self.along_columns else 1
        return vector * self.unroll * self.column_threads * self.cluster

    def steps(self, work: Work) -> int:
        width = self.width if self.along_columns else 1
        return ceil_div(reach(work, width), self.columns_at_once)

    def describe(self, work: Work) -> str:
        tile = f"{self.unroll} x {self.width} elements a thread"
        if work.column.size == 1:
            copies = ", into copies in shared memory" if work.band else ""
            return f"map, {self.row_threads} threads, {tile}{copies}"
        steps = self.steps(work)
        kind = "scan" if work.scans else "reduce" if work.collectives else "map"
        facts = [f"{kind} {'along' if self.along_columns else 'across'}"]
        facts.append(f"{self.column_threads} threads a row, {self.row_threads} side by side")
        if self.cluster > 1:
            facts.append(f"a cluster of {self.cluster}")
        if work.band:
            facts.append(f"and down bands of {work.band} rows")
        return ", ".join([*facts, tile, f"{steps} steps" if steps > 1 else "in registers"])


def reach(work: Work, width: int) -> int:
    """The columns, and those before a row in its first vector."""
    return work.column.size + (row_start(work, width) % width).high


def power_above(x: float) -> int:
    return 1 << (max(int(-(-x // 1)), 1) - 1).bit_length()


def power_below(x: float) -> int:
    return 1 << max(int(x), 1).bit_length() - 1


@functools.cache
def _all_schedules(is_map: bool) -> np.ndarray:
    """An unroll of 0 stands for as many vectors as hold a whole row."""
    powers = [1 << n for n in range(11)]
    choices = (False, True), powers[:4], (0, *UNROLLS), powers, powers, powers[:4]
    possible = (
        schedule
        for schedule in itertools.starmap(Schedule, itertools.product(*choices))
        if WARP <= schedule.threads <= MOST_THREADS
        and (schedule.along_columns or schedule.unroll and schedule.cluster == 1)
        and (schedule.cluster == 1 or schedule.row_threads == 1)
        and not (is_map and (schedule.along_columns or schedule.column_threads > 1))
    )
    return np.array(list(possible), np.int32).T.copy()


def schedules(
    columns: int, instructions: int, scans: bool, target: Target, slack: int = 0
) -> np.ndarray:
    """All that can be built, by field, without those whose tiles are far larger than the work.

    `slack` is by how many columns a row may start inside its first vector.
    """
    table = _all_schedules(columns == 1).copy()
    along, width, unroll, _, column_threads, cluster = table
    vectors = (1 + along * (width - 1)) * column_threads * cluster
    enough = ceil_div(min(columns + slack, 1 << 24), vectors)  # pyright: ignore
    is_new = (unroll > 0) | (enough > 4) & (enough != 8) & (enough <= 16)
    unroll += enough * (unroll == 0)
    tile = width * unroll
    fits = is_new & ((tile == 1) | (tile <= _MOST_INSTRUCTIONS // max(instructions, 1)))
    if columns > 1:
        few = min(columns, 1 << 24)
        fits &= (column_threads < 2 * few) & (vectors * unroll < 4 * few) & (tile <= _MOST_ELEMENTS)
        fits &= (cluster == 1) | (cluster <= target.largest_cluster) & (
            target.has_clusters and not scans
        )
        exchanged = Schedule(*table).exchanged_bytes
        fits &= (along == 1) | (column_threads == 1) | (exchanged <= _EXCHANGED_BYTES) & (not scans)
    return table.compress(fits, 1)


def _is_packed(access: Access, variable: Variable) -> bool:
    return not access.buffer.type.is_float and first_step(access.offset, variable) < 1


def widest_vector(work: Work, variable: Variable) -> int:
    """That half of the bytes can move in, of 16 bytes of the narrowest large array."""
    moving = [access for access in work.accesses if variable in access.offset.variables]
    total = sum(map(bytes_moved, moving))
    large = [access for access in moving if 8 * bytes_moved(access) >= total]
    # A word that holds several elements counts as a narrow one.
    sizes = [2 if _is_packed(access, variable) else access.buffer.type.size for access in large]
    sizes = sizes or [4]
    width = min(
        16 // min(sizes),
        32 // max(sizes),
        power_below(_MOST_INSTRUCTIONS / (work.instruction_count + 1)),
    )
    while width > 1:
        whole = (access for access in moving if moves_in_vectors(access, work, variable, width))
        if 2 * sum(map(bytes_moved, whole)) >= total:
            break
        width //= 2
    return width


def streams(work: Work) -> int:
    """The loads that differ for nearly every element, and at least 1."""
    reached = (bytes_moved(access) // access.buffer.type.size for access in work.reads)
    return max(sum(2 * count >= work.row.size * work.column.size for count in reached), 1)


def by_rule(work: Work, target: Target) -> Schedule:
    """Fills the card with threads first, and then gives each thread more elements."""
    rows, columns, along = work.row.size, work.column.size, work.runs_along_columns
    share = power_below(rows * columns / (target.multiprocessors * MOST_THREADS))
    most = max(1, min(_MOST_INSTRUCTIONS // (work.instruction_count + 1), _MOST_ELEMENTS))
    width = widest_vector(work, work.column if along else work.row)
    if columns == 1:
        is_streaming = all(first_step(offset, work.row) <= 1 for _, offset in work.accesses)
        most = min(most, power_below(_MOST_LOADED / len(work.accesses)))
        width = min(width, 2 * share if rows > 4096 else 1, max(most, 4 // len(work.stores), 1))
        if width == 4 and share >= 64 and is_streaming:
            return Schedule(False, width, 1, 512)
        unroll = power_below(min(share, most, 16 if width > 2 else 8, 2 * width + 6) / width)
        return Schedule(False, width, min(unroll, 2 if width > 2 else 8), 128)
    if along:
        return _along(work, target, width, share, most)
    width = min(width, share, 8)
    unroll = min(power_below(most / width / streams(work)), power_below(columns), 8)
    if work.scans:
        return Schedule(False, 1 if rows < 1 << 18 else width, unroll, 64)
    if width == 1 and rows >= 512 * target.multiprocessors and columns >= 256:
        return Schedule(False, 1, min(unroll, 4), 128, 4)  # Wide, since the lines are not aligned.
    row_threads = min(power_above(rows / width), WARP)
    if rows * columns >= 1 << 20 and row_threads == WARP:  # Narrower blocks fill more of the card.
        row_threads = min(max(power_above(rows / width / target.multiprocessors), 8), WARP)
    column_threads = min(power_above(columns / unroll), 256 // row_threads)
    if rows >= target.multiprocessors * MOST_THREADS * width:
        column_threads = 1
    return Schedule(False, width, unroll, max(row_threads, 128 // column_threads), column_threads)


def _along(work: Work, target: Target, width: int, share: int, most: int) -> Schedule:
    columns = work.column.size
    is_packed = _is_packed(max(work.accesses, key=bytes_moved), work.column)
    held = _MOST_ELEMENTS if is_packed else 32 // power_below(streams(work))
    wanted = max(width, min(share, most, held))
    width = min(width, power_below(columns / WARP)) if columns < 256 and share < 8 else width
    threads = min(power_above(columns / wanted), MOST_THREADS)
    unroll = ceil_div(reach(work, width), threads * width)
    registers = held + width * (threads < MOST_THREADS)
    worth_keeping = columns <= 16384 or work.passes > 1 and work.row.size >= target.multiprocessors
    if unroll * width > min(most, registers, wanted * 2) or not worth_keeping:
        return _long_rows(work, target, width, power_below(min(most, 32) / width))
    row_threads = max(1, min(128 // threads, power_above(work.row.size)), WARP // threads)
    return Schedule(True, width, unroll, row_threads, threads)


def _long_rows(work: Work, target: Target, width: int, unroll: int) -> Schedule:
    """Rows that are read twice are spread widely, so that few are open and they stay in L2."""
    rows, columns = work.row.size, work.column.size
    if target.has_clusters and work.passes > 1 and not work.scans and width == 4:
        vectors = ceil_div(reach(work, width), width * 512 * target.largest_cluster)
        if 4 <= vectors <= unroll // streams(work) and rows >= target.multiprocessors:
            return Schedule(True, width, vectors, 1, 512, target.largest_cluster)  # in registers
        if vectors > 16 and rows * target.largest_cluster > target.multiprocessors:
            return Schedule(
                True, width, max(unroll // 2, 1), 1, MOST_THREADS, target.largest_cluster
            )
    needed = 2 * target.multiprocessors / rows if work.passes == 1 else columns / 8192
    is_few = rows * target.largest_cluster <= target.multiprocessors
    cluster = min(power_below(needed), power_below(columns / 4096), target.largest_cluster)
    cluster = cluster if target.has_clusters and not work.scans else 1
    threads = 512 if is_few or work.passes > 1 and cluster == 1 else 256
    # Larger blocks with shorter tiles are faster, unless a partly empty step leaves some waiting.
    if work.passes > 1 and not is_few and not columns % (256 * unroll * width * cluster):
        threads, unroll = 512, max(unroll // 2, 1)
    threads = min(threads, power_above(columns / width / unroll))
    return Schedule(True, width, unroll, max(WARP // threads, 1), threads, cluster)


def in_one_block(work: Work, threads: int, tile: Buffer) -> Schedule:
    """For a matmul's epilogue, whose operands are in shared memory."""
    rows, columns = work.row.size, work.column.size
    most = power_below(min(16, _MOST_INSTRUCTIONS / 4 / (work.instruction_count + 1)))
    tile_loads = sum(access.buffer is tile for access in work.reads)
    if columns == 1 and rows < tile.storage_size and tile_loads >= 4:
        return Schedule(False, 1, 1, threads)  # A window's neighbouring loads become vectors.
    if columns == 1:
        width = min(widest_vector(work, work.row), power_below(rows / threads))
        return Schedule(False, width, power_below(min(most, rows / threads) / width), threads)
    leaves = any(store.in_every_column for store in work.stores)
    along = work.runs_along_columns
    if along:
        width = min(widest_vector(work, work.column), power_below(columns / 4))
        sharing = max(power_above(threads / rows), power_above(columns / 32), 4)
        sharing = max(sharing, 64 // width // 2) if leaves else sharing
        sharing = min(sharing, power_above(columns / width), threads)
    else:
        width = 1
        sharing = min(power_below(threads / min(rows, threads)), power_above(columns))
        sharing = max(sharing, min(power_above(columns / 64), threads // WARP))
    unroll = min(ceil_div(columns, sharing * width), max(most * 4 // width, 1))
    return Schedule(along, width, unroll, threads // sharing, sharing)


def parts_by_rule(work: Work, target: Target) -> int:
    """Into how many parts to cut the rows of a reduction or scan that would leave the card idle."""
    return (_parts_along if work.runs_along_columns else _parts_across)(work, target)


def _parts_along(work: Work, target: Target) -> int:
    rows, columns = work.row.size, work.column.size
    together = target.largest_cluster if target.has_clusters and not work.scans else 1
    if rows * together >= 2 * target.multiprocessors or columns <= together * 32768:
        return 1
    return power_below(min(8 * target.multiprocessors / rows, columns / 8192))


def _parts_across(work: Work, target: Target) -> int:
    """The rows of all parts come to a power of two for each multiprocessor.

    Otherwise a few blocks would be left for a last wave, which takes as long as a full one.
    """
    rows, columns, width = work.row.size, work.column.size, widest_vector(work, work.row)
    blocks, length = ceil_div(rows, WARP * width), 128 * max(1, WARP // power_above(rows))
    if blocks >= 2 * target.multiprocessors or columns <= 4 * length:
        return 1
    wanted = min(min(16 / width, 8) * target.multiprocessors / blocks, columns / length)
    most = 256 if streams(work) >= 4 else 512  # Many loads leave registers for fewer threads.
    each = min(power_above(wanted * rows / target.multiprocessors), most)
    return max(min(each * target.multiprocessors // rows, int(2 * wanted)), 1)
