"""Counts what a launch would cost a GPU: instructions, sectors, cache lines and bank conflicts."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..ir import I32, I64, Record, Unit, Value
from .addresses import ACCESS, has
from .context import Context
from .layout import REUSE_CLASSES, SECTOR_SLOTS, WARP_SIZE, Access, Status, Traffic

_NEAR = 64  # sectors. A warp that reads so recent a sector again needs no more of the cache.


def define(unit: Unit) -> None:
    _global(Context.define(unit, "count_global", *ACCESS))
    _shared(Context.define(unit, "count_shared", *ACCESS))
    _pass(Context.define(unit, "count_pass", I32, I32, I32))


@contextmanager
def _each_distinct(keys: Value, mask: Value) -> Iterator[Value]:
    b, stored = keys.b, keys.b.variable(keys)
    rest = b.variable(mask)
    with b.loop() as done:
        b.leave_if(rest.get().eq(0), done)
        key = stored.pointer.at(rest.get().intrinsic("cttz") * 4).load(I32)
        rest.set(rest.get() & keys.ne(key).to_mask())
        yield key


def _pass(c: Context) -> None:
    """A warp goes through a piece of its kernel."""
    piece, steps, mask = c.arguments
    Record(Traffic, c.launch["traffic"])["warp_steps", c.warp["index"]] += steps.resize(64)
    for column, amount in enumerate((mask.like(1), mask.intrinsic("ctpop"))):
        counter = c.launch["passes"].at(piece * 16 + column * 8)
        counter.store(counter.load(I64) + amount.resize(64))
    c.b.ret(Status.DONE)


def _global(c: Context) -> None:
    b, traffic = c.b, Record(Traffic, c.launch["traffic"])
    buffer, _, mask, _, access, size = c.arguments
    addresses, lanes = buffer.load(I64.times(WARP_SIZE)), mask.intrinsic("ctpop").resize(64)

    def pieces_of(bits: int) -> Value:
        return (addresses >> bits).resize(32) + (addresses >> 37).resize(32) * 0x2545F491

    with _each_distinct(pieces_of(7), mask):
        traffic["lines"] += 1
    with b.when(has(access, Access.WRITE)):
        traffic["stored_bytes"] += lanes * size.resize(64)
        traffic["atomics"] += has(access, Access.UPDATE).select(lanes, 0)
        with _each_distinct(pieces_of(5), mask):
            traffic["stored_sectors"] += 1
        b.ret(Status.DONE)
    traffic["loaded_bytes"] += lanes * size.resize(64)
    # Warps run one after another here, and side by side on a GPU. So each has a clock of its own,
    # which counts the sectors that it brings in, and a reuse distance is read off those clocks.
    warp, furthest = c.warp["index"], b.variable(b.constant(I32, 0))
    with _each_distinct(pieces_of(5), mask) as sector:
        slot = c.launch["sectors"].at((sector & SECTOR_SLOTS - 1) * 8)
        now, last = traffic["clocks", warp], slot.at(4).load(I32)
        distance = ((now << 5) - (last & ~31)).intrinsic("abs") >> 5
        kind = (32 - distance.intrinsic("ctlz")).min(REUSE_CLASSES - 2)
        is_known = slot.load(I32).eq(sector)
        kind = is_known.select(kind, REUSE_CLASSES - 1)
        traffic["reuses", kind] += 1
        furthest.set(furthest.get().max(kind))
        is_near = is_known & (last & 31).eq(warp) & distance.lt(_NEAR)
        traffic["clocks", warp] = now + (~is_near).resize(32)
        slot.store(sector)
        slot.at(4).store(now << 5 | warp)
    traffic["requests", furthest.get()] += 1
    b.ret(Status.DONE)


def _shared(c: Context) -> None:
    """An access takes as many wavefronts as its busiest bank has different words."""
    b, traffic = c.b, Record(Traffic, c.launch["traffic"])
    buffer, _, mask, _, access, size = c.arguments
    words = buffer.load(I64.times(WARP_SIZE)).resize(32) >> 2
    active = mask.to_lanes()
    with b.when(has(access, Access.UPDATE)):
        with _each_distinct(words, mask):
            traffic["shared_repeats"] -= 1
        traffic["shared_repeats"] += mask.intrinsic("ctpop").resize(64)
    span = active.select(words, 0).reduce("umax") - active.select(words, -1).reduce("umin")
    with b.when(span.lt(WARP_SIZE)):
        traffic["wavefronts"] += 1
        b.ret(Status.DONE)
    banks = b.variable(b.constant(words.type, 0))
    with _each_distinct(words, mask) as word:
        banks.set(banks.get() + (c.lane_ids - word & 31).lt(size + 3 >> 2).resize(32))
    traffic["wavefronts"] += banks.get().reduce("umax").resize(64)
    b.ret(Status.DONE)
