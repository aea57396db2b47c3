"""The menu of a map, a reduction or a scan."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...fusion.work import Access, Work, bytes_moved, first_step
from ...graph.indices import Gathered, Quotient, Remainder, Variable
from ...graph.terms import walk
from ...target import Target
from ..loops import UNROLLS, WARP, Schedule, by_rule, reach, schedules, streams
from ..tiling.listing import exponent
from ..vectors import moves_in_vectors
from .menus import REVISION, Menu, menu_of, stacked

_SLOWEST, _LONGEST_TILE = 6, 2500  # times the least estimate, and instructions
_TRIP_SECONDS, _BLOCK_SECONDS = 6e-7, 6e-10  # to memory, and for the card to start a block
_UNROLL_CODES = np.array([UNROLLS.index(x) if x in UNROLLS else len(UNROLLS) for x in range(65)])


class Lie(NamedTuple):
    """How the largest array that is read, and the largest that is written, lie along a variable."""

    read_vector: int  # the widest that moves whole, in elements
    written_vector: int
    read_step: float  # in bytes, and at most a page
    written_step: float


class WorkFacts(NamedTuple):
    rows: int
    columns: int
    bytes_read: int
    bytes_written: int
    read_size: int  # of an element
    written_size: int
    instruction_count: int
    divisions: int  # in its offsets
    loads: int
    streams: int
    stores: int
    collectives: int
    passes: int
    scans: bool
    gathers: bool
    slack: int
    down: Lie
    along: Lie
    rule: Schedule

    @property
    def context(self) -> tuple[float, ...]:
        *numbers, down, along, _ = self
        return *numbers, *down, *along, self.rows & -self.rows, self.columns & -self.columns  # pyright: ignore[reportReturnType]

    def of_first(self, rows: int) -> "WorkFacts":
        """The same kernel does this work when only its first blocks are launched."""
        read, written = (x * rows // self.rows for x in (self.bytes_read, self.bytes_written))
        return self._replace(rows=rows, bytes_read=read, bytes_written=written)


def _lie(work: Work, pair: tuple[Access, Access], variable: Variable) -> Lie:
    def widest(access: Access) -> int:
        widths = (8, 4, 2) if variable in access.offset.variables else ()
        return next((x for x in widths if moves_in_vectors(access, work, variable, x)), 1)

    steps = (first_step(x.offset, variable) * x.buffer.type.size for x in pair)
    return Lie(*map(widest, pair), *(0 if step == math.inf else min(step, 4096) for step in steps))


def facts_of(work: Work, target: Target) -> WorkFacts:
    loads, stores = work.reads, work.writes
    pair = max(loads or stores, key=bytes_moved), max(stores, key=bytes_moved)
    atoms = walk(*(access.offset for access in work.accesses))
    written = sum(map(bytes_moved, stores))
    return WorkFacts(
        *(work.row.size, work.column.size, work.bytes_moved - written, written),
        *(pair[0].buffer.type.size, pair[1].buffer.type.size, work.instruction_count),
        sum(isinstance(atom, Quotient | Remainder) for atom in atoms),
        *(len(loads), streams(work), len(stores), len(work.collectives), work.passes, work.scans),
        any(isinstance(atom, Gathered) for atom in atoms),
        reach(work, 8) - work.column.size,
        *(_lie(work, pair, work.row), _lie(work, pair, work.column), by_rule(work, target)),
    )


def rows_in_block(facts: WorkFacts, schedule: Schedule) -> int:
    along, width, unroll, row_threads, *_ = schedule
    return row_threads * (width - along * (width - 1)) * (unroll if facts.columns == 1 else 1)


def _estimated(
    facts: WorkFacts, table: np.ndarray, target: Target
) -> tuple[np.ndarray, np.ndarray]:
    """A roofline with the waits that too few threads leave open, and the figures behind it."""
    along, width, unroll, row_threads, column_threads, cluster = fields = table.astype(np.float32)
    threads, tile, units = row_threads * column_threads, width * unroll, target.multiprocessors
    held = rows_in_block(facts, Schedule(*fields))
    blocks = np.ceil(facts.rows / held) * cluster
    at_once = (1 + along * (width - 1)) * unroll * column_threads * cluster
    steps = np.ceil((facts.columns + along * np.minimum(facts.slack, width - 1)) / at_once)
    passes = np.where(steps > 1, np.float32(facts.passes), np.float32(1))
    idle = blocks * threads * tile * steps / np.float32(facts.rows * facts.columns) - 1
    lie = np.array([facts.down, facts.along], np.float32).T.take(table[0], 1)
    vectors = np.minimum(lie[:2], width)
    sizes = np.array([[facts.read_size], [facts.written_size]], np.float32)
    neighbours = np.minimum(np.where(along, column_threads, row_threads), WARP) * width
    # The share of each sector that a warp's neighbouring lanes use.
    used = np.minimum(sizes / np.maximum(lie[2:], sizes), neighbours * sizes / 32).clip(0.25, 1)
    registers = 24 + tile * min(facts.streams * facts.read_size / 4 + 0.5, 4)
    resident = np.floor(np.minimum(2048, target.registers / registers) / threads).clip(1, 32)
    each, waves = np.ceil(blocks / units), np.ceil(blocks / (units * resident))
    moved = facts.bytes_read * np.sqrt(passes) / used[0] + facts.bytes_written / used[1]
    memory = moved / target.bytes_a_second / np.minimum(1, 3 * blocks / units)
    exchanges = facts.collectives * (np.log2(column_threads) * 6 + (cluster > 1) * 60)
    exchanges *= (held / row_threads) * (steps * unroll if facts.scans else 1)
    moves = facts.loads / vectors[0] + facts.stores / vectors[1] + facts.divisions * 2 / width
    own = steps * (tile * (facts.instruction_count + moves * passes) + 6) + exchanges + 20
    issuing = each * np.maximum(threads, 128) / 128 * own / target.hertz
    waiting = waves * (steps * passes * _TRIP_SECONDS + (own + 8 * exchanges) / target.hertz)
    starting = blocks * _BLOCK_SECONDS
    limits = np.stack([memory, issuing, waiting, starting]) * np.float32(1e6)
    micro = np.sqrt(np.sqrt(np.square(np.square(limits)).sum(0))) + 0.8e6 * target.launch_seconds
    in_flight = np.minimum(blocks / units, resident) * threads * tile * facts.read_size
    figures = stacked(
        *(*fields, threads, tile, held, blocks / units, steps, passes, idle.clip(0) * 16),
        *(*vectors, *used, neighbours * facts.read_size, width * facts.read_size, resident),
        *(registers * threads / 1024, waves, (each * units / blocks - 1) * 16),
        *((waves * units * resident / blocks - 1) * 16, in_flight / 1024, own, exchanges),
        *(tile * facts.loads, *(limits * 16 / micro), micro),
    )
    return micro / 1e6, figures


def work_menu(facts: WorkFacts, target: Target, only: Sequence[Sequence[int]] = ()) -> Menu:
    """With `only`, it has just those schedules, in their order."""
    rule = np.array(facts.rule, np.int32)[:, None]
    if only:
        table = np.array(only, np.int32).T
    else:
        table = schedules(facts.columns, facts.instruction_count, facts.scans, target, facts.slack)
        is_short = table[1] * table[2] <= max(
            _LONGEST_TILE // (facts.instruction_count + facts.loads + 1), 1
        )
        # Threads across the elements that lie side by side pay only if there are few of those.
        is_apt = (table[0] == rule[0]) | (min(facts.rows, facts.columns) <= 128)
        table = np.hstack([rule, table.compress(is_short & is_apt & (table != rule).any(0), 1)])
    seconds, figures = _estimated(facts, table, target)
    order = np.arange(len(seconds))
    if not only:
        order = order[(seconds <= _SLOWEST * seconds.min()) | (order == 0)]
        distance = np.abs(figures[:6] - figures[:6, :1]) / (figures[:6] + figures[:6, :1] + 1)
        order = order[(seconds * (1 + distance.sum(0) / 8))[order].argsort()]
    powers = exponent(table)
    codes = [table[0], powers[1], powers[4], powers[5], _UNROLL_CODES[table[2]], powers[3]]
    columns = {"figures": figures, "choices": table, "codes": np.array(codes), "seconds": seconds}
    is_map_by_rows = facts.columns > 1 and not facts.collectives
    columns["revisions"] = np.array([REVISION * is_map_by_rows])
    return menu_of("reduce" if facts.columns > 1 else "map", facts, columns, 0, order)
