"""Traps, sleeps, and the two library calls that CUDA C++ makes: `assert` and `printf`."""

from ..compiler.op import Op, handles
from ..ir import I32
from ..native.layout import WARP_SIZE, Fault


@handles("trap", "brkpt", "assert")
def trap(op: Op) -> None:
    if op.opcode != "assert":
        op.expect(0)
    kind = Fault.ASSERTION if op.opcode == "assert" else Fault.TRAP
    op.c.fault_in(op.lanes, Fault.BAD_TARGET if op.has("target") else kind, op.step.line)


@handles("nanosleep")
def sleep(op: Op) -> None:
    """A sleep may be as short as zero. A loop that sleeps gives other blocks their turn."""
    op.expect(1)
    op.read(op.operands[0], op.need("u32"))


@handles("griddepcontrol")
def depend_on_launches(op: Op) -> None:
    """Here a launch never starts before the one ahead of it has ended."""
    op.expect(0)
    op.need("wait", "launch_dependents")


@handles("printf")
def print_formatted(op: Op) -> None:
    """Calls back into Python, which reads the format and its arguments for each lane."""
    b, c = op.b, op.c
    text, arguments = op.sources("b64", "b64")
    counts = b.variable(b.constant(I32.times(WARP_SIZE), 0))
    with b.each_lane(op.lanes) as lane:
        frame = c.block.pointer.at(c.launch["local_at"]).at(
            c.thread(lane) * c.launch["local_stride"]
        )
        pointers = (c.launch.pointer, text.lane(lane), arguments.lane(lane), frame, c.shared)
        count = b.call(c.launch["print"], I32, *pointers)
        c.fault_in(count.lt(0, signed=True).select(1 << lane, 0), Fault.BAD_PRINT, op.step.line)
        counts.pointer.at(lane * 4).store(count)
    op.result(counts.get())
