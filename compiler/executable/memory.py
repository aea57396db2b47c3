"""Plans memory: which kernels overwrite what they read, and where arrays lie in one arena.

A CUDA graph needs all its addresses before its first kernel starts, so no allocator can reuse
memory between its kernels. Here all sizes and lifetimes are known beforehand.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...ptx_kernels.launching import round_up
from ..codegen.kernels import GeneratedKernel
from ..fusion.regions import LoopRegion
from ..graph.buffers import Buffer
from ..graph.nodes import Call, Map

_ALIGNMENT = 512  # as in PyTorch's allocator
_LEAST_DONATED_BYTES, _LEAST_GUEST_BYTES = 16 << 20, 1 << 18
Step = list[GeneratedKernel] | Call  # The kernels of a list share one launch.


class Arena(NamedTuple):
    size: int = 0
    offsets: Mapping[Buffer, int] = {}
    hosts: Mapping[Buffer, Buffer] = {}  # of the arrays that lie in a donated input instead


def arrays_of(step: Step) -> list[Buffer]:
    if isinstance(step, Call):
        return [buffer.memory for buffer in (*step.inputs, *step.outputs)]
    return [buffer for kernel in step for buffer in kernel.arrays]


def _seen_by_calls(steps: Sequence[Step]) -> set[Buffer]:
    return {buffer for step in steps if isinstance(step, Call) for buffer in arrays_of(step)}


def aliases_for(
    steps: Sequence[Step], donated: Collection[Buffer], results: Collection[Buffer]
) -> dict[Buffer, Buffer]:
    """Large maps, each with the donated array that it is the last to read, element by element."""
    last = {buffer: step for step in steps for buffer in arrays_of(step)}
    # A call's result may be a view of its argument.
    donated = set(donated).difference(results, _seen_by_calls(steps))
    aliases = {}
    for step in steps:
        region = step[0].scheduled.region if isinstance(step, list) and len(step) == 1 else None
        if not isinstance(region, LoopRegion) or region.work.passes > 1:
            continue
        store, *others = sorted(region.work.stores, key=lambda store: -store.buffer.nbytes)
        made = store.buffer
        # Timing repeats a kernel, which in place would drive indices out of range.
        is_large = made.nbytes >= _LEAST_DONATED_BYTES and made.type.is_float
        is_alone = not any(other.in_every_column or not other.node.axes for other in others)
        if (
            not is_alone
            or region.work.scans
            or not isinstance(store.node, Map)
            or made in results
            or not is_large
        ):
            continue
        for old in (buffer for buffer, _ in region.work.reads if buffer in donated):
            is_alike = old.type is made.type and old.nbytes == made.nbytes and old.aligned
            is_alike &= not old.layout and not made.layout
            offsets = {offset for buffer, offset in region.work.reads if buffer.memory is old}
            if is_alike and last[old] is step and offsets == {store.offset}:
                aliases[made] = old
    return aliases


def _padded_bytes(buffer: Buffer) -> int:
    return round_up(buffer.nbytes, _ALIGNMENT)


def _hosts_for(
    guests: Sequence[Buffer], inputs: Sequence[Buffer], lives: Mapping[Buffer, range]
) -> dict[Buffer, Buffer]:
    """A backward pass needs fewer and fewer of its saved tensors, and works in the others.

    Each array takes the smallest that is free, and of those the last to have been needed.
    """
    inputs = sorted(inputs, key=lambda host: (host.nbytes, -lives[host].stop))
    busy = {host: [range(lives[host].stop)] for host in inputs}
    hosts = {}
    for guest in (guest for guest in guests if guest.nbytes >= _LEAST_GUEST_BYTES):
        life = lives[guest]
        for host in (host for host in inputs if host.nbytes >= guest.nbytes):
            if all(other.stop <= life.start or life.stop <= other.start for other in busy[host]):
                hosts[guest] = host
                busy[host].append(life)
                break
    return hosts


def arena_for(
    steps: Sequence[Step],
    results: Collection[Buffer],
    aliases: Mapping[Buffer, Buffer],
    donated: Collection[Buffer],
) -> Arena:
    """Each array, the largest first, takes the lowest place that is free for all its life."""
    owners: dict[Buffer, Buffer] = {}
    for new, old in aliases.items():
        owners[new] = owners.get(old, old)
    lives: dict[Buffer, range] = {}
    for at, step in enumerate(steps):
        for buffer in arrays_of(step):
            owner = owners.get(buffer, buffer)
            lives[owner] = range(lives[owner].start if owner in lives else at, at + 1)
    tensors = {*results, *(owners.get(buffer, buffer) for buffer in _seen_by_calls(steps))}
    inner = (buffer for buffer in lives if buffer not in tensors and buffer.position is None)
    order = sorted(inner, key=_padded_bytes, reverse=True)
    inputs = [x for x in lives if x.position is not None and x in donated and x not in tensors]
    hosts = _hosts_for(order, [x for x in inputs if x.aligned and not x.layout], lives)
    order = [buffer for buffer in order if buffer not in hosts]
    first = np.array([lives[buffer].start for buffer in order])
    stop = np.array([lives[buffer].stop for buffer in order])
    starts, ends = np.zeros((2, len(order)), np.int64)
    for n, buffer in enumerate(order):
        others = np.flatnonzero((first[:n] < stop[n]) & (first[n] < stop[:n]))
        others = others[starts[others].argsort()]
        gaps = np.maximum.accumulate(np.append(0, ends[others]))  # where each gap starts
        fits = np.append(gaps[:-1] + _padded_bytes(buffer) <= starts[others], True)
        starts[n] = gaps[fits.argmax()]
        ends[n] = starts[n] + _padded_bytes(buffer)
    offsets = dict(zip(order, starts.tolist(), strict=True)) | dict.fromkeys(hosts, 0)
    offsets |= {new: offsets[old] for new, old in owners.items() if old in offsets}
    hosts |= {new: hosts[old] for new, old in owners.items() if old in hosts}
    return Arena(int(ends.max(initial=0)), offsets, hosts)
