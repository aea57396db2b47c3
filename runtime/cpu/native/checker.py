"""The checking mode: races, uninitialised reads and barriers that threads miss.

Every shared word remembers its last write and three reads. An earlier access is ordered before the
present one if a barrier, a `bar.warp.sync`, or a fence with a flag lies between them. Vector clocks
keep track of that, so a race is found whichever side happens to run first. In a kernel with
narrower accesses, every byte does. A clock has 32 entries, so in a cluster of more warps some share
one, and a race between those may go unseen.
"""

import ctypes

from ..ir import I32, I64, PTR, Record, Unit, Value
from . import async_checker
from .addresses import ACCESS, has
from .context import Context
from .layout import BARRIERS, RELEASING_BLOCKS, WARP_SIZE, Access, Barrier, Fault, Shadow, Status

_CLOCK = I32.times(WARP_SIZE)
_CLOCK_BYTES = 4 * WARP_SIZE
_IN_FLIGHT, STRONG = 1 << 31, 1 << 30


class Stamp:
    """An access: time (32 bits) | in flight | strong | line (20) | thread (10). Zero is none.

    While a `cp.async` is in flight, its time field holds the number of its group.
    """

    def __init__(self, bits: Value) -> None:
        low = bits.resize(32)
        self.exists, self.time = bits.ne(0), (bits >> 32).resize(32)
        self.in_flight, self.strong = has(low, _IN_FLIGHT), has(low, STRONG)
        self.line, self.thread = low >> 10 & 0xFFFFF, low & 1023

    @staticmethod
    def pack(time: Value, flags: Value | int, line: Value, thread: Value) -> Value:
        return time.resize(64) << 32 | (line.min(0xFFFFF) << 10 | thread | flags).resize(64)


def define(unit: Unit) -> None:
    _start(Context.define(unit, "check_start"))
    _access(Context.define(unit, "check_access", *ACCESS))
    _arrive(Context.define(unit, "check_arrive"))
    _release(Context.define(unit, "check_release", I32))
    _warp_sync(Context.define(unit, "check_warp_sync", I32, PTR))
    _fence(Context.define(unit, "check_fence"))
    _async_wait(Context.define(unit, "check_async_wait", I32, I32))


def _grains(c: Context, nbytes: Value) -> Value:
    return nbytes >> c.launch["shared_grain"].intrinsic("cttz")


def _shadow(c: Context, grain: Value) -> Record:
    start = c.block.pointer.at(c.launch["shadow_at"])
    return Record(Shadow, start.at(grain * ctypes.sizeof(Shadow)))


def _tick(c: Context) -> Value:
    """Returns the time of everything so far, and makes what follows later."""
    now = c.worker["time"]
    c.worker["time"] = now + 1
    return now


def _own_clock(c: Context) -> Value:
    return c.lane_ids.eq(c.warp["entry"]).select(_tick(c), c.warp["seen"])


def _barrier_clock(c: Context, barrier: Value) -> Value:
    return c.block.address("barrier_clocks").at(barrier * _CLOCK_BYTES)


def released_clock(c: Context, block: Value) -> Value:
    """Up to when each warp of a block has made its accesses visible to other blocks."""
    return c.launch["released"].at((block & RELEASING_BLOCKS - 1) * _CLOCK_BYTES)


def is_unordered(c: Context, other: Stamp, lane: Value) -> Value:
    """Whether an earlier access by this block may just as well come after this lane's."""
    warp, its_warp = c.warp, other.thread >> 5
    in_warp = warp["lane_seen", lane * WARP_SIZE + (other.thread & 31)]
    seen = warp["seen", its_warp].max(its_warp.eq(warp["entry"]).select(in_warp, 0))
    return other.thread.ne(c.stamped(lane)) & other.time.gt(seen)


def report(
    c: Context,
    kind: Fault,
    address: Value,
    access: Value,
    line: Value,
    thread: Value,
    other: Stamp,
    wrote: bool | Value,
) -> None:
    in_block = other.thread.binary("urem", c.launch["warps"] * WARP_SIZE)
    c.worker["fault_address"], c.worker["fault_access"] = address.resize(64), access
    c.worker["other_line"], c.worker["other_thread"] = other.line, in_block
    c.worker["other_wrote"] = wrote.resize(32) if isinstance(wrote, Value) else int(wrote)
    c.fault(kind, line, thread)


def _start(c: Context) -> None:
    b, zeros = c.b, c.b.constant(_CLOCK, 0)
    for field in ("published", "acquired", "barrier_acquired", "cluster_clocks"):
        c.block[field] = 0
    with b.count(b.constant(I32, BARRIERS)) as barrier:
        _barrier_clock(c, barrier).store(zeros)
    with b.count(c.launch["warps"]) as index:
        warp = c.warp_at(index)
        warp["seen"] = warp["fenced"] = warp["committed"] = warp["acquired"] = 0
        with b.count(b.constant(I32, WARP_SIZE)) as lane:
            warp.address("lane_seen").at(lane * _CLOCK_BYTES).store(zeros)
    with b.count(_grains(c, c.launch["shared_bytes"])) as grain:
        _shadow(c, grain).pointer.store(b.constant(I64.times(4), 0))
    async_checker.clear(c)
    b.ret(Status.DONE)


def _access(c: Context) -> None:
    b, warp = c.b, c.warp
    addresses, data, mask, line, access, size = c.arguments
    writes, strong = has(access, Access.WRITE), has(access, Access.STRONG)
    reads, deferred = ~writes | has(access, Access.UPDATE), has(access, Access.ASYNC)
    with b.when(strong):
        with b.when(reads):
            warp["seen"] = warp["seen"].max(c.block["published"])
            warp["acquired"] = warp["acquired"].max(c.block["acquired"])
        with b.when(writes):
            c.block["published"] = c.block["published"].max(warp["fenced"])
            c.block["acquired"] = c.block["acquired"].max(warp["acquired"])
    flags = strong.select(STRONG, 0) | deferred.select(_IN_FLIGHT, 0)
    grain = c.launch["shared_grain"]
    own_bits = grain.eq(4).select(-1, 0xFF)
    with b.each_lane(mask) as lane:
        start = addresses.at(lane * 8).load(I64).resize(32)
        async_checker.follow(c, start, access | Access.SHARED, line, c.thread(lane))
    with b.each_lane(mask) as lane, b.count(_grains(c, size)) as part:
        thread, byte = c.thread(lane), part * grain
        offset = addresses.at(lane * 8).load(I64).resize(32) + byte
        shadow = _shadow(c, _grains(c, offset))

        def refuse(wrong: Value, kind: Fault, other: Stamp, wrote: bool | Value) -> None:
            with b.when(wrong, likely=False):
                report(c, kind, offset, access | Access.SHARED, line, thread, other, wrote)

        def races(other: Stamp) -> Value:
            return is_unordered(c, other, lane) & ~(other.strong & strong)

        last = Stamp(shadow["write"])
        refuse(reads & ~last.exists & c.minds_unwritten, Fault.UNINITIALISED, last, True)
        refuse(
            last.in_flight & (~deferred | last.thread.eq(c.stamped(lane))),
            Fault.IN_FLIGHT,
            last,
            True,
        )
        # Threads that store the same value, as when they raise one flag, give one result.
        old = c.shared.at(offset).load_unaligned(I32)
        changed = (data.at(lane * size + byte).load_unaligned(I32) ^ old) & own_bits
        harmless = ~reads & changed.eq(0)
        refuse((races(last) | last.in_flight) & ~harmless, Fault.RACE, last, True)
        time = deferred.select(warp["committed", lane], c.worker["time"])
        stamp = Stamp.pack(time, flags, line, c.stamped(lane))
        with b.when(writes):
            for index in range(3):
                reader = Stamp(shadow["reads", index])
                refuse(races(reader), Fault.RACE, reader, reader.in_flight)
            # Later atomics must follow a plain write too, so it stays among the reads, marked.
            with b.when(strong & last.exists & ~last.strong):
                shadow["reads", 2] = shadow["write"] | _IN_FLIGHT
            shadow["write"] = stamp
            with b.when(~reads):  # So that the next lane compares its value with this one.
                b.emit(f"store {old ^ changed}, {c.shared.at(offset)}, align 1")
        with b.when(~writes):
            # Keep the newest read, one by another lane, and one by another warp.
            newest = shadow["reads", 0]
            apart = Stamp(newest).thread ^ c.stamped(lane)
            with b.when(apart.ne(0) & newest.ne(0)):
                shadow["reads", apart.lt(WARP_SIZE).select(1, 2)] = newest
            shadow["reads", 0] = stamp
    b.ret(Status.DONE)


def _arrive(c: Context) -> None:
    b, block, warp = c.b, c.block, c.warp
    barrier, first = warp["barrier"], warp["alive"].intrinsic("cttz")
    place = warp["place", first]
    whole_block = warp["barrier_threads"].eq(0)
    with b.when(has(warp["barrier_flags"], Barrier.ALIGNED)):
        elsewhere = warp["place"].ne(place).to_mask() & warp["alive"]
        apart = block["arrived", barrier].ne(0) & block["barrier_place", barrier].ne(place)
        lanes = (whole_block & apart).select(warp["alive"], elsewhere)
        c.fault_in(lanes, Fault.SPLIT_BARRIER, warp["wait_line"])
    block["barrier_place", barrier] = place
    clock = _barrier_clock(c, barrier)
    clock.store(clock.load(_CLOCK).max(_own_clock(c)))
    block["barrier_acquired", barrier] = block["barrier_acquired", barrier].max(warp["acquired"])
    b.ret(Status.DONE)


def _release(c: Context) -> None:
    b, launch = c.b, c.launch
    (barrier,) = c.arguments
    clock, line = _barrier_clock(c, barrier), b.variable(b.constant(I32, 0))
    with b.count(launch["warps"]) as index:
        warp = c.warp_at(index)
        with b.when(warp["counted"].ne(0) & warp["barrier"].eq(barrier)):
            warp["seen"] = warp["seen"].max(clock.load(_CLOCK))
            warp["acquired"] = warp["acquired"].max(c.block["barrier_acquired", barrier])
            line.set(warp["wait_line"])
    clock.store(b.constant(_CLOCK, 0))
    with b.when(c.block["expected", barrier].eq(0)), b.count(launch["warps"]) as index:
        warp = c.warp_at(index)
        gone = c.thread(c.lane_ids, warp).lt(launch["threads"]).to_mask() & ~warp["alive"]
        with b.when(gone.ne(0)):
            c.fault(Fault.PARTIAL_BARRIER, line.get(), c.thread(gone.intrinsic("cttz"), warp))
    b.ret(Status.DONE)


def _warp_sync(c: Context) -> None:
    mask, members = c.arguments
    now = _tick(c)
    with c.b.each_lane(mask) as lane:
        clock = c.warp.address("lane_seen").at(lane * _CLOCK_BYTES)
        clock.store_lanes(now, members.at(lane * 4).load(I32))
    c.b.ret(Status.DONE)


def _fence(c: Context) -> None:
    c.warp["fenced"] = _own_clock(c)
    c.b.ret(Status.DONE)


def _async_wait(c: Context) -> None:
    """Lands the lanes' copies, but for their newest `pending` groups, as writes made now."""
    b = c.b
    mask, pending = c.arguments
    with b.count(_grains(c, c.launch["shared_bytes"])) as grain:
        shadow = _shadow(c, grain)
        copy = Stamp(shadow["write"])
        with b.when(copy.in_flight & (copy.thread >> 5).eq(c.warp["entry"])):
            lane = copy.thread & 31
            old_enough = (copy.time + pending).lt(c.warp["committed", lane])
            with b.when(has(mask >> lane, 1) & old_enough):
                shadow["write"] = Stamp.pack(c.worker["time"], 0, copy.line, copy.thread)
    b.ret(Status.DONE)
