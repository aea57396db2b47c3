"""The checking mode in global memory: races within a launch, and reads of what nothing wrote.

Every word remembers its last plain write, its last atomic one and two reads, in shadow pages.
Within a cluster, accesses are ordered as in shared memory. Between two, the earlier access needs
a fence and then an atomic or volatile write after it, and the later one such a read before it.
"""

import ctypes

from ...hard_data import UNWRITTEN
from ..ir import I32, I64, Record, Unit, Value
from .addresses import ACCESS, has
from .checker import STRONG, Stamp, is_unordered, released_clock, report
from .context import Context
from .layout import (
    PAGE_SLOTS,
    PAGE_WORDS,
    SHADOW_PAGES,
    Access,
    Fault,
    Status,
    WordShadow,
)

_CELL = ctypes.sizeof(WordShadow)
_WRITE, _STRONG_WRITE, _NEWEST_READ, _OTHER_READ = range(4)


def define(unit: Unit) -> None:
    _find_page(Context.define(unit, "find_page", I64))
    _access(Context.define(unit, "check_global", *ACCESS))


def _find_page(c: Context) -> None:
    """Returns the number of an address's shadow page, or -1 if they have run out."""
    b, worker = c.b, c.worker
    page = c.arguments[0].binary("udiv", 4 * PAGE_WORDS)
    slot = b.variable(page * 0x9E3779B97F4A7C15 >> 40)
    with b.loop():
        entry = c.launch["page_table"].at((slot.get() & PAGE_SLOTS - 1) * 16)
        with b.when(entry.load(I64).eq(page), likely=True):
            b.ret(entry.at(8).load(I32))
        with b.when(entry.load(I64).eq(0)):
            number = worker["pages"]
            with b.when(number.eq(SHADOW_PAGES)):
                b.ret(-1)
            worker["pages"] = number + 1
            entry.store(page)
            entry.at(8).store(number)
            start = c.launch["shadow_pages"].at(number * (PAGE_WORDS * _CELL))
            with b.count(b.constant(I32, PAGE_WORDS * _CELL // 64)) as line:
                start.at(line * 64).store(b.constant(I64.times(8), 0))
            b.ret(number)
        slot.set(slot.get() + 1)


def _access(c: Context) -> None:
    b, warp = c.b, c.warp
    addresses, data, mask, _, access, size = c.arguments
    with b.when(has(access, Access.STRONG)):
        with b.when(~has(access, Access.WRITE) | has(access, Access.UPDATE)):
            warp["acquired"] = c.worker["time"]
            c.worker["time"] += 1
        with b.when(has(access, Access.WRITE)):
            clock = released_clock(c, c.block["number"])
            clock.store(clock.load(warp["fenced"].type).max(warp["fenced"]))
    with b.each_lane(mask) as lane:
        start = addresses.at(lane * 8).load(I64)
        page = c.call("find_page", start)
        with b.when(page.ne(-1)), b.count(size + 3 >> 2) as word:
            address = start + (word * 4).resize(64)
            place = page * PAGE_WORDS + (address.resize(32) >> 2 & PAGE_WORDS - 1)
            shadow = Record(WordShadow, c.launch["shadow_pages"].at(place * _CELL))
            _word(c, shadow, lane, address, data.at(lane * size + word * 4))
    b.ret(Status.DONE)


def _word(c: Context, shadow: Record, lane: Value, address: Value, data: Value) -> None:
    """One lane's access to a word, or to a part of one."""
    b, thread = c.b, c.thread(lane)
    line, access, size = c.arguments[3:]
    writes, strong = has(access, Access.WRITE), has(access, Access.STRONG)
    reads = ~writes | has(access, Access.UPDATE)
    first, length = address.resize(32) & 3, size.min(4)
    own_bytes = (1 << length) - 1 << first
    own_bits = b.constant(I32, -1) >> 32 - length * 8 << first * 8
    memory = (address & ~3).as_pointer()
    old = memory.load(I32)
    new = old & ~own_bits | data.load_unaligned(I32) << first * 8 & own_bits

    def look_at(index: int, matters: Value) -> None:
        other, origin = Stamp(shadow["stamps", index]), shadow["origins", index]
        with b.when((origin & own_bytes).ne(0) & matters & ~(other.strong & strong)):
            block = origin >> 4
            released = released_clock(c, block).at((other.thread >> 5) * 4).load(I32)
            across = other.time.gt(released.min(c.warp["acquired"]))
            races = block.eq(c.block["number"]).select(is_unordered(c, other, lane), across)
            with b.when(races, likely=False):
                c.worker["other_block"] = block
                report(c, Fault.RACE, address, access, line, thread, other, index < _NEWEST_READ)

    # Threads that store the same value give one result, as in shared memory.
    for index in (_WRITE, _STRONG_WRITE):
        look_at(index, reads | new.ne(old))
    stamp = Stamp.pack(c.worker["time"], strong.select(STRONG, 0), line, c.stamped(lane))
    origin = c.block["number"] << 4 | own_bytes
    with b.when(reads & old.eq(UNWRITTEN) & c.minds_unwritten, likely=False):
        report(c, Fault.UNINITIALISED, address, access, line, thread, Stamp(stamp), False)
    with b.when(writes):
        for index in (_NEWEST_READ, _OTHER_READ):
            look_at(index, writes)
        slot = strong.select(_STRONG_WRITE, _WRITE)
        shadow["stamps", slot], shadow["origins", slot] = stamp, origin
        with b.when(~reads):  # So that the next lane compares its value with this one.
            memory.store(new)
    with b.when(~writes):
        # The other read is the one that is furthest from this thread: by block, and then by warp.
        def distance(index: int) -> Value:
            its_origin = shadow["origins", index]
            threads = Stamp(shadow["stamps", index]).thread ^ c.stamped(lane)
            apart = (its_origin >> 4).ne(origin >> 4).select(1024, threads)
            return its_origin.eq(0).select(0, 32 - apart.intrinsic("ctlz"))

        with b.when(distance(_NEWEST_READ).ge(distance(_OTHER_READ).max(1))):
            for field in ("stamps", "origins"):
                shadow[field, _OTHER_READ] = shadow[field, _NEWEST_READ]
        shadow["stamps", _NEWEST_READ], shadow["origins", _NEWEST_READ] = stamp, origin
