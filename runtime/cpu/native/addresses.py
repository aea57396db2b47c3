"""The general path of a memory access: any addresses, any lanes, every check.

Kernels handle full warps with regular addresses themselves, and call this for the rest.
"""

import ctypes

from ..ir import I8, I32, I64, PTR, Record, Type, Unit, Value, integer
from .context import Context
from .layout import (
    FOLD_BYTES,
    FOLDED,
    FOLDED_ARRAY_BITS,
    LOCAL_WINDOW,
    MOST_CLUSTER,
    MOST_FOLDED,
    RANK_SHIFT,
    SHARED_WINDOW,
    WARP_SIZE,
    Access,
    Fault,
    Region,
    Status,
)

SIZES = (1, 2, 4, 8, 16, 32)
# The addresses, the lanes' data side by side, the mask, the line, `Access` flags, the site's cache.
_ACCESS = (PTR, PTR, I32, I32, I32, PTR)
ACCESS = (*_ACCESS[:-1], I32)  # for those who watch it: the size, in place of the cache


def define(unit: Unit) -> None:
    _find_region(Context.define(unit, "find_region", I64, I64, PTR))
    _resolve(Context.define(unit, "resolve", *_ACCESS, I32))
    for size in SIZES:
        _transfer(Context.define(unit, f"load{size}", *_ACCESS), size, write=False)
        _transfer(Context.define(unit, f"store{size}", *_ACCESS), size, write=True)
    _read_partly(Context.define(unit, "read_partly", PTR, PTR, I32, I32, PTR, PTR, I32))


def has(flags: Value, flag: int) -> Value:
    return (flags & flag).ne(0)


def _holds(start: Value, length: Value, first: Value, last: Value) -> Value:
    """Regions may overlap, so one that has only a part of an access does not count."""
    return (first - start).lt(length) & (last - start).lt(length)


def _find_region(c: Context) -> None:
    """Caches a region around an access. Returns 0 if there is none, and 2 if it is writable."""
    b = c.b
    first, last, cache = c.arguments
    for table, count in (("regions", "region_count"), ("all_regions", "all_region_count")):
        with b.count(c.launch[count]) as index:
            region = Record(Region, c.launch[table].at(index * ctypes.sizeof(Region)))
            with b.when(_holds(region["start"], region["length"], first, last)):
                cache.store(region.pointer.load(I64.times(2)))
                b.ret(region["writable"].resize(32) + 1)
    b.ret(0)


def _resolve(c: Context) -> None:
    """Checks each lane's address, and replaces it with the host's address for the same byte."""
    b, launch = c.b, c.launch
    buffer, data, mask, line, access, cache, size = c.arguments
    with b.when(mask.eq(0)):
        b.ret(Status.DONE)
    addresses = buffer.load(I64.times(WARP_SIZE))

    def refuse(lanes: Value, kind: Fault, flags: Value | int = 0) -> None:
        with b.when(lanes.ne(0), likely=False):
            lane = lanes.intrinsic("cttz")
            c.worker["fault_address"] = buffer.at(lane * 8).load(I64)
            c.worker["fault_access"], c.worker["fault_size"] = access | flags, size
            c.fault(kind, line, c.thread(lane))

    def outside(offsets: Value, limit: Value) -> Value:
        length = size.resize(limit.type.bits)
        return limit.lt(length).to_mask() | offsets.gt(limit - length).to_mask()

    offsets = addresses.resize(32)
    refuse((offsets & size - 1).ne(0).to_mask() & mask, Fault.MISALIGNED)
    shared = b.variable(has(access, Access.SHARED).select(mask, 0))
    local = b.variable(has(access, Access.LOCAL).select(mask, 0))
    with b.when(~has(access, Access.GLOBAL | Access.SHARED | Access.LOCAL)):
        window = (addresses >> 32).resize(32)
        shared.set(window.eq(SHARED_WINDOW >> 32).to_mask() & mask)
        local.set(window.eq(LOCAL_WINDOW >> 32).to_mask() & mask)
    in_global = mask & ~shared.get() & ~local.get()
    rest, writable = b.variable(in_global), b.variable(mask.like(0))
    with b.loop() as done:
        b.leave_if(rest.get().eq(0), done)
        first = 1 << rest.get().intrinsic("cttz")
        address = buffer.at(rest.get().intrinsic("cttz") * 8).load(I64)
        last = address + size.resize(64) - 1
        with b.when(~_holds(cache.load(I64), cache.at(8).load(I64), address, last)):
            found = c.call("find_region", address, last, cache)
            refuse(found.eq(0).select(first, 0), Fault.OUT_OF_BOUNDS)
            refuse((found.eq(1) & has(access, Access.WRITE)).select(first, 0), Fault.READ_ONLY)
            with b.when(c.checking & found.eq(2), likely=False):
                beyond = outside(addresses - cache.load(I64), cache.at(8).load(I64))
                writable.set(writable.get() | rest.get() & ~beyond)
        rest.set(rest.get() & outside(addresses - cache.load(I64), cache.at(8).load(I64)))
        refuse(rest.get() & first, Fault.OUT_OF_BOUNDS)
    with b.when(c.watching & in_global.ne(0), likely=False):
        cache.at(8).store(b.constant(I64, 0))  # So that the site's next access comes here too.
        with b.when(writable.get().ne(0) & ~has(access, Access.UNCHECKED)):
            c.call_or_fault("check_global", buffer, data, writable.get(), line, access, size)
        with b.when(c.counting):
            with b.when(~has(access, Access.UNCOUNTED)):
                c.call("count_global", buffer, data, in_global, line, access, size)
            array = addresses >> FOLDED_ARRAY_BITS & MOST_FOLDED - 1
            host = launch["folds"].as_int() + array * FOLD_BYTES + (addresses & FOLD_BYTES - 1)
            buffer.store_lanes(host, addresses.ge(FOLDED).to_mask() & in_global)
    may_be_remote = has(access, Access.CLUSTER) | ~has(access, Access.SHARED)
    ranks = offsets >> RANK_SHIFT
    remote = may_be_remote.select((ranks - 1).lt(MOST_CLUSTER).to_mask() & shared.get(), 0)
    with b.each_lane(remote) as lane:
        rank, flags = ranks.lane(lane) - 1, access & ~int(Access.CLUSTER) | Access.SHARED
        refuse(rank.ge(launch["cluster_nctarank"]).select(1 << lane, 0), Fault.NO_SUCH_BLOCK)
        other = c.of_rank(rank)
        refuse(other.block["live_warps"].eq(0).select(1 << lane, 0), Fault.NO_SUCH_BLOCK)
        buffer.at(lane * 8).store((offsets.lane(lane) & (1 << RANK_SHIFT) - 1).resize(64))
        other.call_or_fault("resolve", buffer, data, 1 << lane, line, flags, cache, size)
    shared.set(shared.get() & ~remote)
    with b.when(shared.get().ne(0)):
        beyond = outside(offsets, launch["shared_bytes"])
        refuse(beyond & shared.get(), Fault.OUT_OF_BOUNDS, Access.SHARED)
        with b.when(c.checking, likely=False):
            c.call_or_fault("check_access", buffer, data, shared.get(), line, access, size)
        with b.when(c.counting, likely=False):
            c.call("count_shared", buffer, data, shared.get(), line, access, size)
        buffer.store_lanes(offsets.resize(64) + c.shared.as_int(), shared.get())
    with b.when(local.get().ne(0)):
        beyond = outside(offsets, launch["local_bytes"])
        refuse(beyond & local.get(), Fault.OUT_OF_BOUNDS, Access.LOCAL)
        frames = c.thread(c.lane_ids) * launch["local_stride"]
        base = c.block.pointer.at(launch["local_at"]).as_int()
        buffer.store_lanes((frames + offsets).resize(64) + base, local.get())
    b.ret(Status.DONE)


def _transfer(c: Context, size: int, write: bool) -> None:
    b = c.b
    buffer, data, mask = c.arguments[:3]
    type_: Type = integer(8 * size) if size <= 8 else I64.times(size // 8)
    c.call_or_fault("resolve", *c.arguments, size)

    def move(lane: Value | int) -> None:
        memory, value = buffer.at(lane * 8).load(PTR), data.at(lane * size)
        if write:
            memory.store(value.load(type_), volatile=True)
        else:
            value.store(memory.load(type_, volatile=True))

    with b.when(mask.eq(-1)):
        for lane in range(WARP_SIZE):
            move(lane)
        b.ret(Status.DONE)
    with b.each_lane(mask) as lane:
        move(lane)
    b.ret(Status.DONE)


def _read_partly(c: Context) -> None:
    """The source of a `cp.async`: each lane reads its own number of bytes, and zeros follow."""
    b = c.b
    buffer, data, mask, line, cache, lengths, size = c.arguments
    addresses, wanted = buffer.load(I64.times(WARP_SIZE)), lengths.load(I32.times(WARP_SIZE))
    reading = wanted.ne(0).to_mask() & mask
    last = addresses + (wanted.min(size) - 1).resize(64)
    for ends, flags in ((last, Access.GLOBAL | Access.UNCOUNTED), (addresses, Access.GLOBAL)):
        buffer.store(ends)
        c.call_or_fault("resolve", buffer, data, reading, line, flags, cache, 1)
    crooked = (addresses.resize(32) & size - 1).ne(0).to_mask() & reading
    with b.when(crooked.ne(0), likely=False):
        c.call_or_fault("resolve", buffer, data, crooked, line, Access.GLOBAL, cache, size)
    with b.each_lane(mask) as lane, b.count(size) as byte:
        target = data.at(lane * size + byte)
        target.store(b.constant(I8, 0))
        with b.when(byte.lt(lengths.at(lane * 4).load(I32))):
            target.store(buffer.at(lane * 8).load(PTR).at(byte).load(I8))
    b.ret(Status.DONE)
