"""A cluster's barrier, and addresses in its other blocks' shared memory."""

from ..compiler.op import Op, handles
from ..ir import I1, I32, Value
from ..native.layout import RANK_SHIFT, WARP_SIZE
from .memory import release


def _type(op: Op) -> str:
    op.has("shared::cluster")
    return op.need("u32", "u64")


@handles("mapa")
def map_address(op: Op) -> None:
    address, rank = op.sources(_type(op), "u32")
    tag = (rank + 1).min(255).resize(address.type.bits) << RANK_SHIFT
    op.result(address & ~(255 << RANK_SHIFT) | tag)


@handles("getctarank")
def rank_of_address(op: Op) -> None:
    (address,) = op.sources(_type(op))
    tag = address.resize(32) >> RANK_SHIFT
    op.result(tag.eq(0).select(op.c.block["cluster_ctarank"], tag - 1))


def _arrivals(op: Op) -> Value:
    """How often the running lanes have arrived."""
    return op.lanes.to_lanes().select(op.c.warp["cluster_arrivals"], 0).reduce("umax")


def _clock(op: Op) -> Value:
    clocks = op.c.of_rank(0).block.address("cluster_clocks")
    return clocks.at((_arrivals(op) & 1) * (4 * WARP_SIZE))


@handles("cluster.arrive")
def arrive(op: Op) -> None:
    """A relaxed arrival passes on only what an earlier fence has released."""
    op.has("aligned")
    release(op, op.pick("release", "relaxed") or "release")
    warp = op.c.warp
    warp["cluster_arrivals"] += op.lanes.to_lanes().resize(32)
    with op.b.when(op.c.checking, likely=False):
        clock = _clock(op)
        clock.store(clock.load(I32.times(WARP_SIZE)).max(warp["fenced"]))


@handles("cluster.test")
def has_everyone_arrived(op: Op) -> None:
    """Threads that have exited count as there. A wait is a loop around this."""
    op.has("aligned")
    op.has("acquire")
    b, c, count = op.b, op.c, _arrivals(op)
    is_complete = b.variable(b.constant(I1, 1))
    with b.count(c.launch["cluster_nctarank"]) as rank, b.count(c.launch["warps"]) as index:
        warp = c.of_rank(rank).warp_at(index)
        late = warp["cluster_arrivals"].lt(count).to_mask() & warp["alive"]
        is_complete.set(is_complete.get() & late.eq(0))
    with b.when(c.checking & is_complete.get(), likely=False):
        c.warp["seen"] = c.warp["seen"].max(_clock(op).load(I32.times(WARP_SIZE)))
    op.result(is_complete.get())
