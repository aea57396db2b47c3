"""The checking mode's view of TMA and `wgmma`: each is in flight until something waits for it.

Their data moves at once, and every 16 bytes of shared memory remember what is still in flight
there. A TMA load ends when a thread sees its `mbarrier`'s phase end. The reads of a `wgmma` or a
TMA store end when their warp waits for their group, and a later write must be ordered after that.
"""

import ctypes

from ..ir import I32, I64, Record, Unit, Value
from .addresses import has
from .context import Context
from .layout import CHUNK, Access, ChunkShadow, Fault, Queue, Status

_IN_FLIGHT, _QUEUE_SHIFT = 1 << 31, 30  # of a reader, above its group's number


def define(unit: Unit) -> None:
    _start_load(Context.define(unit, "check_load_start", I32))
    _end_loads(Context.define(unit, "check_loads_end", I32))
    _end_reads(Context.define(unit, "check_reads_end", I32, I32))


def _chunks(c: Context) -> Value:
    return c.launch["shared_bytes"] + (CHUNK - 1) >> 4


def _chunk(c: Context, number: Value) -> Record:
    start = c.block.pointer.at(c.launch["chunks_at"])
    return Record(ChunkShadow, start.at(number * ctypes.sizeof(ChunkShadow)))


def clear(c: Context) -> None:
    """As a block starts."""
    with c.b.count(c.launch["warps"]) as index:
        warp = c.warp_at(index)
        warp["groups"] = warp["fragments"] = warp["finished_groups"] = 0
    with c.b.count(_chunks(c)) as number:
        chunk = _chunk(c, number)
        chunk["readers"] = chunk["phase"] = 0


def follow(c: Context, offset: Value, access: Value, line: Value, thread: Value) -> None:
    """One lane's access to shared memory."""
    b, warp, chunk = c.b, c.warp, _chunk(c, offset >> 4)

    def refuse(wrong: Value, kind: Fault) -> None:
        with b.when(wrong, likely=False):
            c.worker["fault_address"], c.worker["fault_access"] = offset.resize(64), access
            c.worker["other_line"] = chunk["line"]
            c.fault(kind, line, thread)

    refuse(chunk["phase"].ne(0), Fault.LOAD_IN_FLIGHT)
    with b.when(has(access, Access.WRITE)):
        seen = c.lane_ids.eq(warp["entry"]).select(_IN_FLIGHT - 1, warp["seen"])
        refuse(chunk["readers"].gt(seen).to_mask().ne(0), Fault.READ_IN_FLIGHT)
    with b.when(has(access, Access.TMA | Access.WGMMA)):
        chunk["line"] = line
        with b.when(has(access, Access.WRITE)):
            chunk["phase"] = warp["loading_phase"]
        with b.when(~has(access, Access.WRITE)):
            queue = has(access, Access.TMA).resize(32)
            chunk["readers", warp["entry"]] = _reader(queue, warp["groups", queue])


def _reader(queue: Value, group: Value) -> Value:
    return queue << _QUEUE_SHIFT | group | _IN_FLIGHT


def _phase(c: Context, barrier: Value) -> Value:
    """Names an `mbarrier`'s present phase: never zero, and with the parity as its last bit."""
    word = c.shared.at(barrier.min(c.launch["shared_bytes"]) & -8).load(I64)
    return barrier | 2 | (word >> 63).resize(32)


def _start_load(c: Context) -> None:
    c.warp["loading_phase"] = _phase(c, *c.arguments)
    c.b.ret(Status.DONE)


def _end_loads(c: Context) -> None:
    ended = _phase(c, *c.arguments) ^ 1
    with c.b.count(_chunks(c)) as number:
        chunk = _chunk(c, number)
        with c.b.when(chunk["phase"].eq(ended)):
            chunk["phase"] = 0
    c.b.ret(Status.DONE)


def _end_reads(c: Context) -> None:
    """Those of all but the newest `pending` groups in a queue."""
    b, warp, (queue, pending) = c.b, c.warp, c.arguments
    finished = warp["groups", queue].max(pending) - pending
    with b.when(queue.eq(Queue.WGMMA)):
        warp["finished_groups"] = warp["finished_groups"].max(finished)
    oldest = _reader(queue, b.constant(I32, 0))
    with b.count(_chunks(c)) as number:
        chunk = _chunk(c, number)
        with b.when((chunk["readers", warp["entry"]] - oldest).lt(finished)):
            chunk["readers", warp["entry"]] = c.worker["time"]
    b.ret(Status.DONE)
