"""Barriers and warp collectives.

The members of a collective usually arrive together, and then work on each other's registers. Where
they may arrive apart, each group deposits its operand in the warp's memory and waits for the rest.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ....grammar.ptx.syntax import TYPE_BITS, Number
from ..compiler.divergence import is_broadcast
from ..compiler.op import Op, handles
from ..compiler.steps import Operand, Register
from ..ir import I1, I32, I64, Value
from ..native.layout import WARP_SIZE, Barrier

_IDENTITIES = {"add": 0, "or": 0, "xor": 0, "and": -1, "umin": -1, "umax": 0}
_IDENTITIES |= {"smin": 2**31 - 1, "smax": -(2**31)}


def is_plain_barrier(op: Op) -> bool:
    """Whether it is `bar.sync 0`. If so, it uses up the modifiers."""
    if plain := op.operands == (Number(0),) and {*op.modifiers} - {"cta"} == {"sync", "aligned"}:
        op.modifiers.clear()
    return plain


def describe_barrier(op: Op) -> None:
    """Tells the scheduler which barrier the running lanes are about to wait at."""
    warp, operands = op.c.warp, list(op.operands)
    kind = op.need("sync", "arrive", "red")
    op.has("cta")
    op.expect(*{"sync": (1, 2), "arrive": (2,), "red": (2, 3)}[kind])
    if kind == "red":
        warp["barrier_votes"] |= op.read(operands.pop(), "pred").to_mask() & op.lanes
    first = op.lanes.intrinsic("cttz")
    barrier, *threads = (op.read(operand, "u32").lane(first) for operand in operands)
    warp["barrier"], warp["barrier_threads"] = barrier, threads[0] if threads else 0
    warp["barrier_flags"] = Barrier.WAITS * (kind != "arrive") | Barrier.ALIGNED * op.has("aligned")
    warp["wait_line"] = op.step.line


@handles("bar.red")
def barrier_result(op: Op) -> None:
    true, voters = op.c.warp["voted_true"], op.c.warp["voters"]
    results = {"popc": true, "and": true.eq(voters), "or": true.ne(0)}
    reduction = op.need(*results)
    op.need("u32" if reduction == "popc" else "pred")
    op.result(results[reduction])


def deposit(op: Op) -> Value:
    """Leaves the lanes' operand for the other members. Returns whether any member is missing."""
    warp, mask = op.c.warp, op.lanes
    members = op.read(op.operands[0], "b32") & warp["alive"]
    for operand in op.operands[1:]:
        bits = operand.bits if isinstance(operand, Register) else 64
        value = op.read(
            operand, "pred" if bits == 1 else "f32" if _is_single(operand) else f"b{bits}"
        )
        warp.address("deposit").store_lanes(value.as_int().resize(64), mask)
    warp.address("members").store_lanes(members, mask)
    warp["from_exchange"], warp["wait_line"] = 0, op.step.line
    return ((members & ~mask).ne(0).to_mask() & mask).ne(0)


def _is_single(operand: Operand) -> bool:
    return isinstance(operand, Number) and operand.float_bits == 32


def _members(op: Op) -> Value:
    members = op.read(op.operands[-1], "b32")
    return op.c.warp["members"] if op.running.members_apart else members & op.lanes


def _offered(op: Op, type_: str, count: int = 3) -> Value:
    """The operand of every lane that takes part."""
    op.need("sync")
    op.expect(count)
    own, warp = op.read(op.operands[1], type_), op.c.warp
    if not op.running.members_apart:
        return own
    source = warp["from_exchange"].ne(0).select(warp.address("exchange"), warp.address("deposit"))
    return source.load(I64.times(WARP_SIZE)).resize(TYPE_BITS[type_])


def _over_members(
    values: Value, members: Value, start: Value, combine: Callable[[Value, Value, Value], Value]
) -> Value:
    """Folds each lane's members into a total, with `combine(total, their value, their lane)`."""
    b = values.b
    total, stored = b.variable(start.spread(WARP_SIZE)), b.variable(values.spread(WARP_SIZE))
    with b.count(b.constant(I32, WARP_SIZE)) as lane:
        value = stored.pointer.at(lane * (values.type.bits // 8)).load(values.type.times(0))
        total.set(
            (members >> lane & 1).ne(0).select(combine(total.get(), value, lane), total.get())
        )
    return total.get()


@handles("shfl")
def shuffle(op: Op) -> None:
    mode, broadcast = op.need("up", "down", "bfly", "idx"), is_broadcast(op.step)
    values = _offered(op, op.need("b32"), 5)
    distance, control = (op.read(operand, "b32") for operand in op.operands[2:4])
    _members(op)
    if broadcast and not distance.type.lanes:
        op.result(values.lane(distance & 31), distance.eq(distance))
        return
    values = result = values.spread(WARP_SIZE)
    if distance.number is not None and control.number is not None:
        own = np.arange(WARP_SIZE)
        source, limit = _source_lanes(mode, own, int(distance.number) & 31, int(control.number))
        inside = source >= limit if mode == "up" else source <= limit
        op.result(values.shuffle(np.where(inside, source, own)), op.b.vector(I1, inside))
        return
    lane = op.c.lane_ids
    source, limit = _source_lanes(mode, lane, distance & 31, control)
    inside = source.ge(limit, signed=True) if mode == "up" else source.le(limit, signed=True)
    source = inside.select(source, lane)
    for index in range(WARP_SIZE):
        picked = values.lane(source.lane(index) & 31)
        result = op.b.value(result.type, f"insertelement {result}, {picked}, i32 {index}")
    op.result(result, inside)


def _source_lanes(mode: str, lane: Any, distance: Any, control: Any) -> tuple[Any, Any]:
    """Which lane each would read, and the furthest that it may. It takes numbers or IR values."""
    segment = control >> 8 & 31
    source = {
        "up": lane - distance,
        "down": lane + distance,
        "bfly": lane ^ distance,
        "idx": lane & segment | distance & ~segment,
    }[mode]
    return source, lane & segment | control & 31 & ~segment


@handles("vote")
def vote(op: Op) -> None:
    mode = op.need("all", "any", "uni", "ballot")
    votes = _offered(op, op.need("b32" if mode == "ballot" else "pred").replace("b32", "pred"))
    members = _members(op)
    ballot = members & votes.to_mask()
    everyone, nobody = ballot.eq(members), ballot.eq(0)
    op.result({"all": everyone, "any": ~nobody, "uni": everyone | nobody, "ballot": ballot}[mode])


@handles("match")
def match(op: Op) -> None:
    mode, values = op.need("any", "all"), _offered(op, op.need("b32", "b64"))
    members = _members(op)
    equal = _over_members(
        values,
        members,
        members.like(0),
        lambda total, other, lane: total | values.eq(other).resize(32) << lane,
    )
    if mode == "any":
        op.result(equal)
    else:
        op.result(equal.eq(members).select(members, 0), equal.eq(members))


@handles("redux")
def reduce(op: Op) -> None:
    operation = op.need("add", "min", "max", "and", "or", "xor")
    type_ = op.need(*(("b32",) if operation in ("and", "or", "xor") else ("u32", "s32")))
    operation = type_[0] + operation if operation in ("min", "max") else operation
    values, members = _offered(op, type_), _members(op)
    identity = values.like(_IDENTITIES[operation])

    def combine(total: Value, other: Value, _: Value) -> Value:
        extreme = operation[1:] in ("min", "max")
        return total.intrinsic(operation, other) if extreme else total.binary(operation, other)

    if members.type.lanes:
        op.result(_over_members(values, members, identity, combine))
    else:
        op.result(members.to_lanes().select(values, identity).reduce(operation))


@handles("warp.synced")
def warp_synced(op: Op) -> None:
    members = _members(op)
    with op.b.when(op.c.checking, likely=False):
        op.running.data.store(members.spread(WARP_SIZE))
        op.c.call("check_warp_sync", op.lanes, op.running.data)


@handles("activemask")
def active_mask(op: Op) -> None:
    op.need("b32")
    op.expect(1)
    op.result(op.lanes)
