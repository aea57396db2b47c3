"""`cp.async.bulk.tensor` (TMA), for the maps that `Device.tensor_map` makes."""

from ..compiler.op import Op
from ..compiler.steps import Memory, Operand, Several
from ..ir import I8, I32, I64, PTR, Record, Value
from ..native.layout import CHUNK, WARP_SIZE, Access, Fault, Queue, TensorMap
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


def _described(op: Op, operand: Operand) -> tuple[Value, list[Value]]:
    """The map's address, and the box's column, row and matrix."""
    if not isinstance(operand, Several) or operand.kind != "[" or len(operand.items) != 2:
        raise op.error("expected a tensor map and its coordinates")
    coordinates = [op.read(x, "s32") for x in op.items(operand.items[1], 3)]
    return op.read(operand.items[0], "u64"), [x.resize(64, signed=True) for x in coordinates]


def bulk_copy(op: Op) -> None:
    if op.has("prefetch"):
        op.expect(2)
        op.need("L2")
        op.need("global")
        return
    if action := op.pick("commit_group", "wait_group"):
        end_group(op, action, Queue.TMA)
        op.has("read")
        return
    for word in ("tensor", "3d", "global"):
        op.need(word)
    op.need("shared::cluster", "shared::cta")
    op.has("tile")
    drop_cache_hints(op)
    loads = op.need("mbarrier::complete_tx::bytes", "bulk_group") != "bulk_group"
    op.expect(2 + loads)
    box, described = op.operands[:2] if loads else op.operands[1::-1]
    if not isinstance(box, Memory):
        raise op.error("expected an address in brackets")
    site, (pointer, corner) = Site(op, box, "shared", CHUNK, Access(0)), _described(op, described)
    sizes = op.b.variable(op.b.constant(I64.times(WARP_SIZE), 0))
    barriers = offsets(op, op.operands[2], "shared") if loads else None
    with op.b.each_lane(op.lanes) as lane:
        if barriers is not None:
            with op.b.when(op.c.checking, likely=False):
                op.c.call("check_load_start", barriers.lane(lane))
        at, start = pointer.lane(lane), (site.base + site.offset).lane(lane)
        offset = (at - op.c.launch["parameters"].as_int()).min(1 << 20)
        wrong = (offset + _LINE).gt(op.running.parameter_bytes) | (start & _LINE - 1).ne(0)
        op.c.fault_in(wrong.select(1 << lane, 0), Fault.BAD_TENSOR_COPY, op.step.line)
        layout = Record(TensorMap, at.as_pointer())
        _move_box(op, layout, [x.lane(lane) for x in corner], start, site.cache, loads)
        sizes.pointer.at(lane * 8).store(layout["box_rows"] * _LINE)
    if loads:
        complete_copy(op, op.operands[2], sizes.get())


def _move_box(
    op: Op, layout: Record, corner: list[Value], start: Value, cache: Value, loads: bool
) -> None:
    """The lanes of the warp stand in for the engine, with a chunk each."""
    b, c, line = op.b, op.c, op.step.line
    addresses, data, lengths = op.running.addresses, op.running.data, b.buffer(4 * WARP_SIZE)
    with b.count(layout["box_rows"].min(256).resize(32) + 3 >> 2) as step:
        number = step * WARP_SIZE + c.lane_ids
        row, byte = (number >> 3).resize(64), ((number & 7) * CHUNK).resize(64)
        lanes = row.lt(layout["box_rows"]).to_mask()
        row, byte = row + corner[1], byte + corner[0] * layout["size"]
        inside = corner[2].lt(layout["batch"]) & row.lt(layout["rows"]) & byte.lt(layout["width"])
        first = layout["pointer"] + corner[2] * layout["batch_stride"]
        far = first + row * layout["row_stride"] + byte
        wanted = inside.select((layout["width"] - byte).min(CHUNK), 0).resize(32)
        lengths.store(wanted)
        near = swizzled(start + number * CHUNK, _LINE // CHUNK).resize(64)
        if loads:
            addresses.store(far)
            c.call_or_fault("read_partly", addresses, data, lanes, line, cache, lengths, CHUNK)
        addresses.store(near)
        name, flags = ("store", Access.SHARED | Access.WRITE) if loads else ("load", Access.SHARED)
        c.call_or_fault(f"{name}{CHUNK}", addresses, data, lanes, line, flags | Access.TMA, cache)
        if not loads:
            with b.count(b.constant(I32, CHUNK)) as n:
                addresses.store(far + n.resize(64))
                writing, flags = n.lt(wanted).to_mask() & lanes, Access.GLOBAL | Access.WRITE
                c.call_or_fault("resolve", addresses, data, writing, line, flags, cache, 1)
                with b.each_lane(writing) as lane:
                    target = addresses.at(lane * 8).load(PTR)
                    target.store(data.at(lane * CHUNK + n).load(I8))
