"""Decides which block, warp and lanes run next.

A kernel runs one group of lanes until all of them have exited or must wait. Everything else about
waiting is here: barriers, warp collectives that lanes reach apart, and turns for blocks that poll.
"""

from ..ir import I32, I64, PTR, Record, Unit, Value
from .context import PREFIX, Context
from .layout import (
    BARRIERS,
    NOWHERE,
    SITE_BYTES,
    START,
    WARP_SIZE,
    Barrier,
    Fault,
    Launch,
    Status,
    Worker,
)

_START_FUEL = 16  # for each warp, so that empty kernels pause too


def define(unit: Unit) -> None:
    _pick(Context.define(unit, "pick"))
    _set_place(Context.define(unit, "set_place", I32, I32))
    _start_block(Context.define(unit, "start_block", I64, I32))
    _release_collectives(Context.define(unit, "release_collectives"))
    _release_barrier(Context.define(unit, "release_barrier", I32))
    _arrive(Context.define(unit, "arrive"))
    _settle(Context.define(unit, "settle", I32))
    _run_warp(Context.define(unit, "run_warp"))
    _run_in_step(Context.define(unit, "run_in_step"))
    _run_block(Context.define(unit, "run_block"))
    _run_cluster(Context.define(unit, "run_cluster"))
    _work(unit)
    # A warp may do less work than a call is.
    for name in ("start_block", "arrive", "settle", "run_warp"):
        unit.functions[PREFIX + name].inline = True


def _lowest_place(warp: Record, lanes: Value) -> Value:
    return lanes.to_lanes().select(warp["place"], NOWHERE).reduce("umin")


def _pick(c: Context) -> None:
    """Takes the ready lanes that are furthest behind, so that they catch the others up."""
    warp = c.warp
    place = _lowest_place(warp, warp["ready"])
    warp["mask"] = warp["place"].eq(place).to_mask() & warp["ready"]
    warp["ready"] &= ~warp["mask"]
    warp["next_place"] = _lowest_place(warp, warp["ready"])
    c.b.ret(place)


def _set_place(c: Context) -> None:
    """Out of line, because a copy at every branch makes large kernels slow to compile."""
    lanes, place = c.arguments
    c.warp.address("place").store_lanes(place, lanes)
    c.b.ret(Status.DONE)


def _start_block(c: Context) -> None:
    b, block, launch = c.b, c.block, c.launch
    cluster, rank = c.arguments
    block["cluster_ctarank"], block["next_rank"] = rank, 0
    for field, rest in (("clusterid", cluster), ("cluster_ctaid", rank.resize(64))):
        for axis in range(3):
            size = launch["nclusterid" if field == "clusterid" else "cluster_nctaid", axis]
            block[field, axis] = rest.binary("urem", size.resize(64)).resize(32)
            rest = rest.binary("udiv", size.resize(64))
    for axis in range(3):
        first = block["clusterid", axis] * launch["cluster_nctaid", axis]
        block["ctaid", axis] = first + block["cluster_ctaid", axis]
    block["live_warps"], block["is_new"] = launch["warps"], (~c.checking).resize(32)
    for field in ("cursor", "progressed", "yielded", "arrived", "voted_true", "voters"):
        block[field] = 0
    with b.count(launch["warps"]) as index:
        warp = c.warp_at(index)
        missing = WARP_SIZE - (launch["threads"] - index * WARP_SIZE).min(WARP_SIZE)
        warp["alive"] = warp["released"] = b.constant(I32, -1) >> missing
        warp["index"], warp["cluster_arrivals"] = index, 0
        warp["entry"] = rank * launch["warps"] + index & WARP_SIZE - 1
        for field in ("ready", "yielded", "at_barrier", "at_sync", "spins", "counted"):
            warp[field] = 0
        warp["barrier_votes"], warp["place", 0] = 0, START
    c.worker["fuel"] -= (launch["warps"] * _START_FUEL).resize(64)
    with b.when(c.checking):
        block["number"] = cluster.resize(32) & (1 << 28) - 1
        c.call("check_start")
    b.ret(Status.DONE)


def _release_collectives(c: Context) -> None:
    """Frees the lanes of each collective that all its living members have reached."""
    b, warp = c.b, c.warp
    members = warp["members"] & warp["alive"]
    warp["members"] = members
    waiting, freed = warp["at_sync"], b.variable(b.constant(I32, 0))
    with b.each_lane(waiting) as lane:
        wanted = warp["members", lane]
        present = members.eq(wanted).to_mask() & waiting
        freed.set(freed.get() | (wanted & ~present).eq(0).select(present, 0))
    warp["exchange"] = warp["deposit"]
    warp["at_sync"] = waiting & ~freed.get()
    warp["released"] = freed.get()
    b.ret(freed.get())


def _awaited(block: Record, barrier: Value) -> Value:
    expected = block["expected", barrier]
    return expected.eq(0).select(block["live_warps"] * WARP_SIZE, expected)


def _release_barrier(c: Context) -> None:
    """Frees the warps at a barrier if it is complete. Threads that have exited count as there."""
    b, block = c.b, c.block
    (barrier,) = c.arguments
    arrived = block["arrived", barrier]
    with b.when(arrived.eq(0) | arrived.lt(_awaited(block, barrier))):
        b.ret(Status.DONE)
    with b.when(c.checking):
        c.call_or_fault("check_release", barrier)
    with b.count(c.launch["warps"]) as index:
        warp = c.warp_at(index)
        with b.when(warp["counted"].ne(0) & warp["barrier"].eq(barrier)):
            warp["released"] = warp["at_barrier"]
            warp["at_barrier"] = warp["counted"] = 0
            warp["voted_true"] = block["voted_true", barrier]
            warp["voters"] = block["voters", barrier]
    for field in ("arrived", "voted_true", "voters"):
        block[field, barrier] = 0
    b.ret(Status.DONE)


def _arrive(c: Context) -> None:
    """Counts a warp whose living lanes are all at a barrier."""
    b, block, warp = c.b, c.block, c.warp
    barrier, threads = warp["barrier"], warp["barrier_threads"]
    invalid = barrier.ge(BARRIERS) | (threads & WARP_SIZE - 1).ne(0)
    c.fault_in(invalid.select(warp["alive"], 0), Fault.BAD_BARRIER, warp["wait_line"])
    with b.when(c.checking):
        c.call_or_fault("check_arrive")
    block["arrived", barrier] += WARP_SIZE
    block["expected", barrier] = threads
    block["voted_true", barrier] += warp["barrier_votes"].intrinsic("ctpop")
    block["voters", barrier] += warp["alive"].intrinsic("ctpop")
    warp["barrier_votes"] = 0
    warp["counted"] = warp["barrier_flags"] & Barrier.WAITS
    with b.when(warp["counted"].eq(0)):
        warp["released"], warp["at_barrier"] = warp["at_barrier"], 0
    with b.when(block["arrived", barrier].lt(_awaited(block, barrier)), likely=True):
        b.ret(Status.DONE)
    b.ret(c.call("release_barrier", barrier))


def _settle(c: Context) -> None:
    """Does the bookkeeping for a warp whose kernel has returned a status."""
    b, block, warp = c.b, c.block, c.warp
    (status,) = c.arguments
    with b.when(status.eq(Status.SYNCED)):
        warp["place"], warp["at_barrier"] = warp["place", 0], warp["alive"]
        warp["barrier"] = warp["barrier_threads"] = 0
        warp["barrier_flags"] = Barrier.WAITS | Barrier.ALIGNED
    c.return_unless_done(status.eq(Status.SYNCED).select(Status.DONE, status))
    with b.when(warp["alive"].eq(0)):
        block["live_warps"] -= 1
        with b.when(block["arrived"].reduce("or").ne(0), likely=False):
            with b.count(b.constant(I32, BARRIERS)) as barrier:
                c.call_or_fault("release_barrier", barrier)
        b.ret(Status.DONE)
    with b.when(warp["at_barrier"].eq(warp["alive"])):
        c.call_or_fault("arrive")
    b.ret(Status.DONE)


def _run_in_step(c: Context) -> None:
    """Runs a new block with no bookkeeping, for as long as all its warps do the same.

    That is, all reach `bar.sync 0`, or all exit. Then it leaves the rest to `run_block`.
    """
    b, block, count, code = c.b, c.block, c.launch["warps"], c.launch["code"]
    expected = b.variable(I32)
    with b.loop():
        with b.count(count) as index:
            warp = c.warp_at(index)
            warp["mask"], warp["released"] = warp["alive"], 0
            warp["next_place"], warp["from_exchange"] = NOWHERE, 1
            pointers = (c.worker.pointer, block.pointer, warp.pointer)
            status = b.call(code, I32, *pointers, warp["place", 0])
            expected.set(index.eq(0).select(status, expected.get()))
            is_plain = status.eq(Status.SYNCED) | status.eq(Status.DONE) & warp["alive"].eq(0)
            with b.when(~is_plain | status.ne(expected.get()), likely=False):
                with b.count(count, start=index + 1) as later:
                    other = c.warp_at(later)
                    other["place"], other["released"] = other["place", 0], other["alive"]
                with b.count(index) as earlier:
                    c.call_or_fault("settle", expected.get(), warp=c.warp_at(earlier))
                block["progressed"] = 1
                b.ret(c.call("settle", status, warp=warp))
        with b.when(expected.get().eq(Status.DONE)):
            block["live_warps"] = 0
            b.ret(Status.DONE)


def _run_warp(c: Context) -> None:
    """Runs a warp until none of its lanes can go on."""
    b, block, warp = c.b, c.block, c.warp
    place = b.variable(I32)
    with b.loop() as stuck:
        run = b.label()
        with b.when(warp["ready"].ne(0), likely=False):  # It was paused.
            place.set(c.call("pick"))
            b.jump(run)
        with b.when(warp["released"].eq(0) & warp["at_sync"].ne(0), likely=False):
            c.call("release_collectives")
        released = warp["released"]
        b.leave_if(released.eq(0), stuck)
        # One group at a time: the compiler's analysis of who may be waiting relies on it.
        place.set(warp["place", released.intrinsic("cttz")])
        warp["mask"] = released
        with b.when(place.get().ne(START)):
            warp["mask"] = warp["place"].eq(place.get()).to_mask() & released
        warp["released"] = released & ~warp["mask"]
        warp["next_place"], warp["from_exchange"] = NOWHERE, 1
        b.begin(run)
        block["progressed"] = 1
        pointers = (c.worker.pointer, block.pointer, warp.pointer)
        status = b.call(c.launch["code"], I32, *pointers, place.get())
        c.return_unless_done(c.call("settle", status))
        with b.when(warp["alive"].eq(0)):
            b.ret(Status.DONE)
    with b.when(warp["yielded"].ne(0), likely=False):
        warp["spins"] = 0
        warp["released"], warp["yielded"] = warp["yielded"], 0
        block["yielded"] = 1
    b.ret(Status.DONE)


def _run_block(c: Context) -> None:
    b, block = c.b, c.block
    with b.when(block["is_new"].ne(0)):
        block["is_new"] = 0
        c.return_unless_done(c.call("run_in_step"))
        with b.when(block["live_warps"].eq(0)):
            b.ret(Status.DONE)
    with b.loop():
        with b.count(c.launch["warps"], start=block["cursor"]) as index:
            status = c.call("run_warp", warp=c.warp_at(index))
            with b.when(status.ne(Status.DONE), likely=False):
                block["cursor"] = index
                b.ret(status)
        progressed, yielded = block["progressed"], block["yielded"]
        block["cursor"] = block["progressed"] = block["yielded"] = 0
        with b.when(block["live_warps"].eq(0)):
            b.ret(Status.DONE)
        with b.when(yielded.ne(0)):
            b.ret(Status.YIELDED)
        with b.when(progressed.eq(0), likely=False), b.count(c.launch["warps"]) as index:
            warp = c.warp_at(index)
            with b.when(warp["alive"].ne(0)):
                thread = c.thread(warp["alive"].intrinsic("cttz"), warp)
                c.fault(Fault.DEADLOCK, warp["wait_line"], thread)


def _run_cluster(c: Context) -> None:
    """Gives each block that has not ended a turn."""
    b, ranks = c.b, c.launch["cluster_nctarank"]
    with b.count(ranks, start=c.block["next_rank"]) as rank:
        own = c.of_rank(rank)
        with b.when(own.block["live_warps"].ne(0)):
            status = own.call("run_block")
            with b.when(status.eq(Status.PAUSED) | status.eq(Status.FAULTED), likely=False):
                c.block["next_rank"] = rank
                b.ret(status)
    c.block["next_rank"] = 0
    with b.count(ranks) as rank, b.when(c.of_rank(rank).block["live_warps"].ne(0)):
        b.ret(Status.YIELDED)
    b.ret(Status.DONE)


def _work(unit: Unit) -> None:
    """Runs clusters until none is left or the fuel is spent.

    One is resident at a time, until all the resident ones are polling. Then another joins.
    """
    b = unit.function(PREFIX + "work", I32, PTR)
    worker = Record(Worker, b.arguments[0])
    launch = Record(Launch, worker["launch"])

    def slot(index: Value) -> Value:
        return worker["arena"].at(index.resize(64) * launch["slot_bytes"])

    def call(name: str, block: Value, *more: Value) -> Value:
        return b.call(PREFIX + name, I32, worker.pointer, block, block, *more)

    with b.when(worker["started"].eq(0)):
        worker["started"] = 1
        for field in "clock claimed claimed_end resident cursor idle_turns pages".split():
            worker[field] = 0
        worker["time"] = 1
        with b.count(launch["sites"]) as site:
            worker["site_cache"].at(site * SITE_BYTES).store(b.constant(I64.times(2), 0))
    with b.loop():
        with b.when(worker["fuel"].le(0, signed=True)):
            b.ret(Status.PAUSED)
        with b.when(worker["idle_turns"].ge(worker["resident"])):
            with b.when(worker["claimed"].eq(worker["claimed_end"])):
                batch = launch["batch"].resize(64)
                claim = f"atomicrmw add {launch.address('next_block')}, {batch} monotonic"
                first = b.value(I64, claim)
                worker["claimed"] = first.min(launch["blocks"])
                worker["claimed_end"] = (first + batch).min(launch["blocks"])
            more = worker["claimed"].ne(worker["claimed_end"])
            with b.when(~more & worker["resident"].eq(0)):
                b.ret(Status.DONE)
            worker["idle_turns"] = 0
            with b.when(more):
                with b.when(worker["resident"].eq(worker["capacity"])):
                    b.ret(Status.CROWDED)
                with b.count(launch["cluster_nctarank"]) as rank:
                    block = slot(worker["resident"]).at(rank.resize(64) * launch["block_bytes"])
                    call("start_block", block, worker["claimed"], rank)
                worker["claimed"] += 1
                worker["cursor"] = worker["resident"]
                worker["resident"] += 1
        status = call("run_cluster", slot(worker["cursor"]))
        with b.when(status.eq(Status.PAUSED) | status.eq(Status.FAULTED)):
            b.ret(status)
        worker["idle_turns"] += 1
        with b.when(status.eq(Status.DONE)):
            worker["resident"] -= 1
            worker["idle_turns"] = 0
            with b.when(worker["cursor"].ne(worker["resident"])):
                _move_slot(slot(worker["resident"]), slot(worker["cursor"]), launch["slot_bytes"])
        following = worker["cursor"] + 1
        worker["cursor"] = following.lt(worker["resident"]).select(following, 0)


def _move_slot(source: Value, target: Value, size: Value) -> None:
    with source.b.count(size >> 6) as line:
        target.at(line << 6).store(source.at(line << 6).load(I64.times(8)))
