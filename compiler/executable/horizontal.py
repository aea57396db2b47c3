"""Horizontal fusion: finds the kernels that can share a launch, such as those of q, k and v."""

from collections.abc import Callable
from typing import NamedTuple

from ...grammar.kernels.entries import MAX_STATIC_BYTES, Entry
from ...ptx_kernels.launching import round_up
from ..codegen.kernels import GeneratedKernel, Kernels
from ..fusion.regions import LoopRegion
from ..graph.buffers import Buffer
from ..graph.nodes import Call
from ..target import Target, Targets
from .memory import Step

_MOST_PARTS, _MOST_ARRAYS, _FARTHEST = 8, 128, 32  # The last counts the steps that one may pass.
_THREADS = 1024  # that fit on a multiprocessor, at 64 registers each


class _Bundle(NamedTuple):
    parts: list[GeneratedKernel]
    entries: list[Entry]
    read: set[Buffer]
    written: set[Buffer]
    sources: set[Buffer]  # what it reads, and for a matmul what its operands were packed from

    def __or__(self, other: "_Bundle") -> "_Bundle":
        lists = self.parts + other.parts, self.entries + other.entries
        sets = self.read | other.read, self.written | other.written, self.sources | other.sources
        return _Bundle(*lists, *sets)

    def conflicts(self, other: "_Bundle") -> bool:
        return bool(self.written & (other.read | other.written) or self.read & other.written)


def _gains(first: _Bundle, second: _Bundle, target: Target, any_small: bool) -> bool:
    """A launch has the threads, registers and shared memory of its largest part in every block."""
    parts = first.parts + second.parts
    entries = first.entries + second.entries
    if len(parts) > _MOST_PARTS or sum(len(part.arrays) for part in parts) > _MOST_ARRAYS:
        return False
    clusters = {(entry.cluster, entry.block) if entry.cluster > 1 else None for entry in entries}
    if len(clusters) > 1 or any(entry.block % 32 for entry in entries):
        return False
    if any(entry.maps for entry in entries) and any(entry.asserts for entry in entries):
        return False  # ptxas serialises the wgmma of a kernel that calls a function.
    block = max(entry.block for entry in entries)
    shared = max(entry.shared for entry in entries)
    static = sum(round_up(size, 1024) for entry in entries for size in entry.static.values())
    if static > MAX_STATIC_BYTES or shared + static > target.shared_bytes:
        return False
    limits = [entry.resident * entry.block // block for entry in entries if entry.resident]
    resident = min(_THREADS // block, target.shared_bytes // (shared + 1), *limits)
    fits = sum(entry.grid for entry in entries) <= max(resident, 1) * target.multiprocessors
    are_short = all(part.scheduled.is_short for part in parts)
    if first.sources.isdisjoint(second.sources):
        return any_small and fits and not shared and are_short
    # TMA's loop moves registers between its threads, and so needs its own limits.
    if fits and all(entry.block == block for entry in entries if entry.maps):
        return True
    if not shared:
        return are_short and all(2 * entry.block >= block for entry in entries)
    is_alike = len({(entry.block, entry.resident) for entry in entries}) == 1
    return is_alike and all(part.scheduled.multiplications for part in parts)


def _add(bundles: list[_Bundle], new: _Bundle, gains: Callable[[_Bundle, _Bundle], bool]) -> None:
    """If it joins an earlier bundle, what it needs of those in between moves ahead of both."""
    needed: list[_Bundle] = []
    passed: list[_Bundle] = []
    for at in reversed(range(len(bundles))[-_FARTHEST:]):
        if any(map(bundles[at].conflicts, (new, *needed))):
            needed.insert(0, bundles[at])
        elif gains(bundles[at], new):
            bundles[at:] = [*needed, bundles[at] | new, *passed]
            return
        else:
            passed.insert(0, bundles[at])
    bundles.append(new)


def fused_horizontally(
    kernels: Kernels,
    entry_of: Callable[[GeneratedKernel], Entry],
    targets: Targets,
    any_small: bool,
) -> list[Step]:
    """Kernels share a launch if they share an input, or with `any_small` if they are small."""
    steps: list[Step] = []
    waiting: list[_Bundle] = []
    packed_from: dict[Buffer, set[Buffer]] = {}

    def gains(first: _Bundle, second: _Bundle) -> bool:
        device = first.parts[0].device
        return device == second.parts[0].device and _gains(
            first, second, targets[device], any_small
        )

    for step in kernels.steps:
        if isinstance(step, Call):  # Nothing passes it.
            steps += [*(bundle.parts for bundle in waiting), step]
            waiting.clear()
            continue
        read = {array for array in step.arrays if not array.is_by_value} - step.written
        packs = read & packed_from.keys() if step.scheduled.multiplications else ()
        sources = read.union(*map(packed_from.__getitem__, packs))
        _add(waiting, _Bundle([step], [entry_of(step)], read, step.written, sources), gains)
        if isinstance(region := step.scheduled.region, LoopRegion):
            packed_from |= {store.buffer: read for store in region.work.stores if store.node.serves}
    return [*steps, *(bundle.parts for bundle in waiting)]
