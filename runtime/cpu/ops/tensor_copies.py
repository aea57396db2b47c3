"""TMA: `cp.async.bulk.tensor` for the maps that `Device.tensor_map` makes, and a bulk sum."""

import functools
from collections.abc import Callable

from ..compiler.op import Op
from ..compiler.steps import Memory, Operand, Several
from ..ir import I8, I32, I64, PTR, Record, Value
from ..native.layout import CHUNK, RANK_SHIFT, WARP_SIZE, Access, Fault, Queue, TensorMap
from .access import Site
from .mbarriers import complete_copy, offsets
from .memory import drop_cache_hints

_LINE = 128


def swizzled(address: Value, chunks: Value | int) -> Value:
    """A line has so many chunks of 16 bytes, and their order depends on the line's place."""
    return address ^ (address >> 7 & chunks - 1) << 4


def end_group(op: Op, action: str, queue: Queue) -> None:
    """Commits a group, or waits for all but the newest."""
    op.expect(int(action == "wait_group"))
    pending = op.read(op.operands[0], "u32").lane(0) if op.operands else 0
    with op.b.when(op.c.checking & op.lanes.ne(0), likely=False):
        if action == "commit_group":
            op.c.warp["groups", queue] += 1
        elif action == "wait_group":
            op.c.call("check_reads_end", queue, pending)


def _described(op: Op, operand: Operand, rank: int) -> tuple[Value, list[Value]]:
    """The map's address, and the box's coordinates."""
    if not isinstance(operand, Several) or operand.kind != "[" or len(operand.items) != 2:
        raise op.error("expected a tensor map and its coordinates")
    coordinates = [op.read(x, "s32") for x in op.items(operand.items[1], rank)]
    return op.read(operand.items[0], "u64"), coordinates


def bulk_copy(op: Op) -> None:
    if op.has("prefetch"):
        op.expect(1 if op.has("tensor") and op.need("2d", "3d", "4d", "5d") else 2)
        op.need("L2")
        op.need("global")
        return
    if action := op.pick("commit_group", "wait_group"):
        end_group(op, action, Queue.TMA)
        op.has("read")
        return
    op.need("tensor")
    op.need("global")
    rank = int(op.need("2d", "3d", "4d", "5d")[0])
    op.need("shared::cluster", "shared::cta")
    is_im2col = op.pick("tile", "im2col") == "im2col"
    drop_cache_hints(op)
    loads = op.need("mbarrier::complete_tx::bytes", "bulk_group") != "bulk_group"
    is_multicast = loads and op.has("multicast::cluster")
    op.expect(2 + loads + is_im2col + is_multicast)
    box, described = op.operands[:2] if loads else op.operands[1::-1]
    if not isinstance(box, Memory):
        raise op.error("expected an address in brackets")
    site = Site(op, box, "shared", CHUNK, Access(0))
    pointer, corner = _described(op, described, rank)
    taps = [op.read(x, "u16") for x in op.items(op.operands[3], rank - 2)] if is_im2col else []
    sizes = op.b.variable(op.b.constant(I64.times(WARP_SIZE), 0))
    barriers = offsets(op, op.operands[2], "shared") if loads else None
    b, c = op.b, op.c
    receivers = 1 << c.block["cluster_ctarank"]
    if is_multicast:
        receivers = op.read(op.operands[-1], "u16").lane(op.lanes.intrinsic("cttz") & 31).resize(32)
    with b.when(op.lanes.ne(0)), b.each_lane(receivers) as receiver:
        missing = receiver.ge(c.launch["cluster_nctarank"]).select(op.lanes, 0)
        c.fault_in(missing, Fault.NO_SUCH_BLOCK, op.step.line)
        mapped = receiver.eq(c.block["cluster_ctarank"]).select(0, receiver + 1 << RANK_SHIFT)
        with b.each_lane(op.lanes) as lane:
            if barriers is not None:
                with b.when(c.checking, likely=False):
                    c.of_rank(receiver).call("check_load_start", barriers.lane(lane))
            at, start = pointer.lane(lane), (site.base + site.offset).lane(lane)
            offset = (at - c.launch["parameters"].as_int()).min(1 << 20)
            wrong = (offset + _LINE).gt(op.running.parameter_bytes) | (start & _LINE - 1).ne(0)
            c.fault_in(wrong.select(1 << lane, 0), Fault.BAD_TENSOR_COPY, op.step.line)
            layout = Record(TensorMap, at.as_pointer())
            own = [x.lane(lane) for x in corner]
            shifts = [x.lane(lane).resize(32) for x in taps]
            rows = functools.partial(_unfolded if is_im2col else _tiled, layout, own, shifts)
            _move_box(op, layout, rows, start + mapped, site.cache, loads)
            sizes.pointer.at(lane * 8).store(layout["box_rows"].resize(64) * _LINE)
        if loads:
            complete_copy(op, op.operands[2], sizes.get(), mapped)


def bulk_reduce(op: Op) -> None:
    """Adds a stretch of float32 in shared memory to one in global memory."""
    for word in ("async", "bulk", "global", "shared::cta", "bulk_group", "add", "f32"):
        op.need(word)
    op.expect(3)
    target = Site(op, op.operands[0], "global", CHUNK, Access(0))
    source = Site(op, op.operands[1], "shared", CHUNK, Access(0))
    b, c, line, size = op.b, op.c, op.step.line, op.read(op.operands[2], "u32")
    addresses, data = op.running.addresses, op.running.data
    reading = Access.SHARED | Access.TMA
    adding = Access.GLOBAL | Access.WRITE | Access.STRONG | Access.UPDATE
    with b.each_lane(op.lanes) as lane:
        far, near = ((site.base + site.offset).lane(lane) for site in (target, source))
        with b.count(size.lane(lane) + (CHUNK * WARP_SIZE - 1) >> 9) as step:
            byte = (step * WARP_SIZE + c.lane_ids) * CHUNK
            lanes = byte.lt(size.lane(lane)).to_mask()
            addresses.store((near + byte).resize(64))
            c.call_or_fault(f"load{CHUNK}", addresses, data, lanes, line, reading, source.cache)
            addresses.store(far + byte.resize(64))
            c.call_or_fault("resolve", addresses, data, lanes, line, adding, target.cache, CHUNK)
            with b.each_lane(lanes) as own:
                for word in range(0, CHUNK, 4):
                    total = addresses.at(own * 8).load(PTR).at(word)
                    term = data.at(own * CHUNK + word).load(I32).as_float()
                    b.value(term.type, f"atomicrmw fadd {total}, {term} monotonic")


def _tiled(layout: Record, corner: list[Value], _: list[Value], row: Value) -> list[Value]:
    """The coordinates at which a row of a box starts."""
    group = layout["group"].gt(1).select(layout["group"], layout["box_rows"])
    moves = 0, row.binary("urem", group), row.binary("udiv", group), 0, 0
    return [place + move for place, move in zip(corner, moves, strict=False)]


def _unfolded(layout: Record, corner: list[Value], shifts: list[Value], row: Value) -> list[Value]:
    """As `_tiled`, for im2col. A row that passes a window's last place carries into the next."""
    coordinates, carry = [corner[0]], row
    for axis, shift in enumerate(shifts):
        first, count, step = (layout[name, axis] for name in ("firsts", "counts", "steps"))
        place = (corner[1 + axis] - first).binary("udiv", step) + carry
        coordinates.append(first + place.binary("urem", count) * step + shift)
        carry = place.binary("udiv", count)
    return [*coordinates, corner[-1] + carry]


def _round_to_tf32(data: Value) -> None:
    """To nearest even. Infinities stay, and so do NaNs."""
    words = data.load(I32.times(WARP_SIZE * CHUNK // 4))
    rounded = words + 0xFFF + (words >> 13 & 1) & -0x2000
    data.store((words & 0x7FFFFFFF).gt(0x7F800000).select(0x7FFFE000, rounded))


def _move_box(
    op: Op,
    layout: Record,
    rows: Callable[[Value], list[Value]],
    start: Value,
    cache: Value,
    loads: bool,
) -> None:
    """The lanes of the warp stand in for the engine, with a chunk each."""
    b, c, line = op.b, op.c, op.step.line
    addresses, data, lengths = op.running.addresses, op.running.data, b.buffer(4 * WARP_SIZE)
    size = layout["size"].resize(64)
    width = layout["shape", 0].resize(64) * size
    with b.count(layout["box_rows"].min(256) + 3 >> 2) as step:
        number = step * WARP_SIZE + c.lane_ids
        lanes = (number >> 3).lt(layout["box_rows"]).to_mask()
        column, *others = rows(number >> 3)
        byte = ((number & 7) * CHUNK).resize(64) + column.resize(64, signed=True) * size
        inside, far = byte.lt(width), layout["pointer"] + byte
        for axis, place in enumerate(others):
            inside &= place.lt(layout["shape", axis + 1])
            far += place.resize(64) * layout["strides", axis]
        wanted = inside.select((width - byte).min(CHUNK), 0).resize(32)
        lengths.store(wanted)
        near = swizzled(start + number * CHUNK, _LINE // CHUNK).resize(64)
        if loads:
            addresses.store(far)
            c.call_or_fault("read_partly", addresses, data, lanes, line, cache, lengths, CHUNK)
            with b.when(layout["rounds"].ne(0)):
                _round_to_tf32(data)
        else:  # What a store clips need not have been written.
            lanes &= wanted.ne(0).to_mask()
        addresses.store(near)
        name, flags = ("store", Access.SHARED | Access.WRITE) if loads else ("load", Access.SHARED)
        flags |= Access.TMA | Access.CLUSTER
        c.call_or_fault(f"{name}{CHUNK}", addresses, data, lanes, line, flags, cache)
        if not loads:
            with b.count(b.constant(I32, CHUNK)) as n:
                addresses.store(far + n.resize(64))
                writing, flags = n.lt(wanted).to_mask() & lanes, Access.GLOBAL | Access.WRITE
                c.call_or_fault("resolve", addresses, data, writing, line, flags, cache, 1)
                with b.each_lane(writing) as lane:
                    target = addresses.at(lane * 8).load(PTR)
                    target.store(data.at(lane * CHUNK + n).load(I8))
