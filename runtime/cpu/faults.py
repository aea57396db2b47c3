"""Puts a kernel's fault into words."""

from collections.abc import Sequence

from ..errors import LaunchError, Triple
from .native.layout import Access, Fault, Launch, Region, Worker

_FIXED = {
    Fault.TRAP: "it executed trap",
    Fault.ASSERTION: "an assertion failed",
    Fault.DEADLOCK: "deadlock: it waits at a barrier that the other threads can never reach",
    Fault.BAD_BARRIER: "a barrier needs a number below 16 and a count that is a multiple of 32",
    Fault.BAD_TARGET: "an indirect branch or call has no such target",
    Fault.BAD_PRINT: "printf was given an address that is out of bounds",
    Fault.PARTIAL_WARP: "a tensor-core instruction needs the whole warp, and this lane is missing",
    Fault.BAD_TENSOR_COPY: "a tensor copy needs a map among the parameters, and an aligned box",
    Fault.REGISTER_IN_FLIGHT: "it uses a register of a wgmma that it has not waited for",
    Fault.NO_SUCH_BLOCK: "it reaches for a block that has exited, or that its cluster lacks",
    Fault.PARTIAL_BARRIER: "not all threads reach this barrier: this one has exited",
    Fault.SPLIT_BARRIER: "not all threads reach this barrier: others wait at a different one",
}


def _coordinates(number: int, extent: Sequence[int]) -> Triple:
    x, y, _ = extent
    return number % x, number // x % y, number // (x * y)


def explain(kernel: str, worker: Worker, launch: Launch) -> LaunchError:
    x, y, z = worker.fault_block
    line, thread = worker.fault_line, _coordinates(worker.fault_thread, launch.ntid)
    cause = _FIXED.get(Fault(worker.fault)) or _access(worker, launch)
    where = f"{kernel}, line {line}, block {(x, y, z)}, thread {thread}"
    return LaunchError(f"{where}: {cause}", line, (x, y, z), thread)


def _access(worker: Worker, launch: Launch) -> str:
    access, address = Access(worker.fault_access), worker.fault_address
    verb = "write" if access & Access.WRITE else "read"
    moved = f"{verb} of {worker.fault_size} bytes"
    other = f"thread {_coordinates(worker.other_thread, launch.ntid)} at line {worker.other_line}"
    earlier = "write" if worker.other_wrote else "read"
    match Fault(worker.fault):
        case Fault.MISALIGNED:
            return f"misaligned {moved} at address {address:#x}"
        case Fault.READ_ONLY:
            return f"{moved} at address {address:#x}, which is read-only"
        case Fault.RACE if not access & Access.SHARED:
            block = _coordinates(worker.other_block, launch.nclusterid)
            kind = "block" if launch.cluster_nctarank == 1 else "cluster"
            return (
                f"global-memory race at address {address:#x}: nothing orders this {verb} "
                f"and a {earlier} by {kind} {block}, {other}"
            )
        case Fault.UNINITIALISED if not access & Access.SHARED:
            return f"read of uninitialised global memory at address {address:#x}"
        case Fault.RACE:
            return (
                f"shared-memory race at byte {address}: no barrier lies between this {verb} "
                f"and a {earlier} by {other}"
            )
        case Fault.UNINITIALISED:
            return f"read of uninitialised shared memory at byte {address}"
        case Fault.IN_FLIGHT:
            return (
                f"shared-memory race at byte {address}: this {verb} does not wait for "
                f"the cp.async of {other}"
            )
        case Fault.LOAD_IN_FLIGHT | Fault.READ_IN_FLIGHT:
            is_load = worker.fault == Fault.LOAD_IN_FLIGHT
            return (
                f"shared-memory race at byte {address}: this {verb} does not wait for the "
                f"{'TMA load' if is_load else 'wgmma or TMA store'} at line {worker.other_line}"
            )
        case _ if access & (Access.SHARED | Access.LOCAL):
            space = "shared" if access & Access.SHARED else "local"
            offset, size = (address + 2**31) % 2**32 - 2**31, getattr(launch, f"{space}_bytes")
            return f"out of bounds: {moved} at offset {offset} in {size} bytes of {space} memory"
        case _:
            return (
                f"out of bounds: {moved} at address {address:#x}{_nearest_array(address, launch)}"
            )


def _nearest_array(address: int, launch: Launch) -> str:
    arrays = (Region * launch.region_count).from_address(launch.regions)[1:]
    nearest = min(
        arrays, key=lambda x: abs(address - x.start - x.length // 2) - x.length // 2, default=None
    )
    if nearest is None or abs(address - nearest.start) > nearest.length + (1 << 32):
        return ""
    return f", offset {address - nearest.start} in an argument of {nearest.length} bytes"
