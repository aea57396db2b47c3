"""`cp.async`. The copy is made at once; the checking mode finds reads that did not wait for it."""

from ....grammar.ptx.syntax import Number
from ..compiler.op import Op, handles
from ..compiler.steps import Register
from ..ir import I32
from ..native.layout import WARP_SIZE, Access
from .access import GENERIC, Site
from .memory import drop_cache_hints
from .tensor_copies import bulk_copy, bulk_reduce


@handles("cp")
def copy(op: Op) -> None:
    if op.has("reduce"):
        bulk_reduce(op)
        return
    op.need("async")
    if op.has("bulk"):
        bulk_copy(op)
        return
    action = op.pick("commit_group", "wait_group", "wait_all")
    if not action:
        _start(op)
        return
    op.expect(int(action == "wait_group"))
    pending = op.read(op.operands[0], "u32") if op.operands else 0
    lanes = op.lanes
    with op.b.when(op.c.checking, likely=False):
        if action != "wait_group":
            op.c.warp["committed"] += lanes.to_lanes().resize(32)
        if action != "commit_group":
            op.c.call("check_async_wait", lanes, pending)


def _start(op: Op) -> None:
    sizes = (16,) if op.need("ca", "cg") == "cg" else (4, 8, 16)
    op.need("shared", "shared::cta")
    op.need("global")
    drop_cache_hints(op)
    op.expect(3, 4)
    target, source, size, *length = op.operands
    if not isinstance(size, Number) or size.value not in sizes:
        raise op.error(f"copies {' or '.join(map(str, sizes))} bytes")
    size, running = int(size.value), op.running
    origin = Site(op, source, "global", size, GENERIC)
    destination = Site(op, target, "shared", size, Access.WRITE | Access.ASYNC)
    if length:
        if isinstance(length[0], Register) and length[0].bits == 1:
            wanted = op.read(length[0], "pred").select(0, size)
        else:
            wanted = op.read(length[0], "u32")
        lengths = op.b.variable(I32.times(WARP_SIZE))
        lengths.set(wanted)
        origin.store_addresses()
        arguments = (running.addresses, running.data, origin.lanes, op.step.line, origin.cache)
        op.c.call_or_fault("read_partly", *arguments, lengths.pointer, size)
    else:
        origin.call(f"load{size}")
    destination.call(f"store{size}")
