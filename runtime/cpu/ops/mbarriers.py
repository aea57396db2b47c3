"""`mbarrier`: barriers in shared memory that count arrivals and the bytes of copies.

The word holds the phase (1 bit), the bytes still awaited (23), the count (20) and the arrivals
still awaited (20). Accesses to it are strong, so the checking mode sees what it orders.
"""

from ..compiler.op import Op, handles
from ..compiler.steps import Operand
from ..ir import I32, I64, PTR, Value
from ..native.layout import WARP_SIZE, Access
from .access import Site
from .memory import release

_COUNT, _BYTES, _PHASE = 20, 40, 63  # where each field starts
_FIELD, _BYTE_FIELD = (1 << 20) - 1, (1 << 23) - 1
_UPDATING = Access.WRITE | Access.UPDATE


def _site(op: Op, address: Operand, space: str, flags: Access) -> Site:
    return Site(op, address, space, 8, flags | Access.STRONG)


def offsets(op: Op, address: Operand, space: str) -> Value:
    """Of each lane's barrier, in shared memory."""
    site = _site(op, address, space, Access(0))
    return (site.base + site.offset).resize(32)


def _advanced(word: Value, arrivals: Value, awaited: Value) -> Value:
    count, phase = word >> _COUNT & _FIELD, word >> _PHASE
    pending, left = word - arrivals & _FIELD, (word >> _BYTES) + awaited & _BYTE_FIELD
    done = (pending | left).eq(0)
    phase, pending = phase ^ done.resize(64), done.select(count, pending)
    return phase << _PHASE | left << _BYTES | count << _COUNT | pending


def _advance(op: Op, site: Site, arrivals: Value, awaited: Value) -> Value:
    """Changes the word for each lane in turn, and returns the words that the lanes found."""
    b = op.b
    found = b.variable(b.constant(I64.times(WARP_SIZE), 0))
    release(op, "release")
    site.call("resolve", 8)
    with b.each_lane(op.lanes) as lane:
        word = op.running.addresses.at(lane * 8).load(PTR)
        found.pointer.at(lane * 8).store(before := word.load(I64))
        word.store(_advanced(before.spread(WARP_SIZE), arrivals, awaited).lane(lane))
    return found.get()


def complete_copy(op: Op, address: Operand, size: Value, mapped: Value) -> None:
    """`mapped` moves the address into a block of the cluster."""
    site = _site(op, address, "shared::cluster", _UPDATING).scattered(mapped)
    _advance(op, site, op.b.constant(I64, 0), -size.resize(64))


def _end_loads(op: Op, barriers: Value, lanes: Value) -> None:
    last = op.b.variable(op.b.constant(I32, -1))
    with op.b.when(op.c.checking, likely=False), op.b.each_lane(lanes) as lane:
        with op.b.when((barrier := barriers.lane(lane)).ne(last.get())):
            op.c.call("check_loads_end", barrier)
        last.set(barrier)


@handles("mbarrier")
def barrier(op: Op) -> None:
    action = op.need("init", "inval", "arrive", "expect_tx", "try_wait", "test_wait")
    space = op.pick("shared", "shared::cta", "shared::cluster")
    op.need("b64")
    op.pick("release", "acquire", "relaxed")
    op.pick("cta", "cluster")
    zero = op.b.constant(I64, 0)
    if action == "init":
        op.expect(2)
        count = op.read(op.operands[1], "u32").resize(64) & _FIELD
        _site(op, op.operands[0], space, Access.WRITE).store([count << _COUNT | count])
    elif action == "inval":
        op.expect(1)
        _site(op, op.operands[0], space, Access.WRITE).store([zero])
    elif action == "expect_tx":
        op.expect(2)
        size = op.read(op.operands[1], "u32").resize(64)
        _advance(op, _site(op, op.operands[0], space, _UPDATING), zero, size)
    elif action == "arrive":
        op.expect(2, 3)
        given = op.read(op.operands[2], "u32").resize(64) if op.operands[2:] else zero + 1
        amounts = (zero + 1, given) if op.has("expect_tx") else (given, zero)
        op.result(_advance(op, _site(op, op.operands[1], space, _UPDATING), *amounts))
    else:
        op.expect(3, 4)
        by_parity = op.has("parity")
        given = op.read(op.operands[2], "u32" if by_parity else "b64").resize(64)
        (word,) = _site(op, op.operands[1], space, Access(0)).load(I64, 1)
        has_ended = (word >> _PHASE).ne(given & 1 if by_parity else given >> _PHASE)
        _end_loads(op, offsets(op, op.operands[1], space), has_ended.to_mask() & op.lanes)
        op.result(has_ended)
