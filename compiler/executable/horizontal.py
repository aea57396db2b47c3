"""Finds the kernels that run side by side in one launch, such as those of q, k and v."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ...grammar.kernels.entries import MAX_STATIC_BYTES, Entry
from ...ptx_kernels.launching import round_up
from ..codegen.kernels import Launch
from ..fusion.work import Target
from ..graph.nodes import Node

_MOST_PARTS, _MOST_ARRAYS, _FARTHEST = 8, 128, 32  # The last counts the steps that one may pass.
_THREADS = 1024  # that fit on a multiprocessor, at 64 registers each


class _Step(NamedTuple):
    parts: list[Launch]
    entries: list[Entry]
    read: set[Node]
    written: set[Node]
    origins: set[Node]  # what it reads, and for a matmul what that was laid out from

    @classmethod
    def of(cls, launch: Launch, entry: Entry, made_from: Mapping[Node, set[Node]]) -> "_Step":
        described = zip(launch.arrays, launch.kernel.arrays, strict=False)
        written = {x for x, y in described if y.is_output}
        read = set(launch.arrays) - written
        earlier = (made_from.get(x, ()) for x in read if x.helps and launch.multiplications)
        return cls([launch], [entry], read, written, read.union(*earlier))

    def __or__(self, other: "_Step") -> "_Step":
        lists = self.parts + other.parts, self.entries + other.entries
        sets = self.read | other.read, self.written | other.written, self.origins | other.origins
        return _Step(*lists, *sets)

    def conflicts(self, other: "_Step") -> bool:
        return bool(self.written & (other.read | other.written) or self.read & other.written)


def _gains(first: _Step, second: _Step, target: Target, any_small: bool) -> bool:
    """A launch has the threads, registers and shared memory of its largest part in every block."""
    parts, entries = first.parts + second.parts, first.entries + second.entries
    if len(parts) > _MOST_PARTS or sum(len(x.arrays) for x in parts) > _MOST_ARRAYS:
        return False
    clusters = {(x.cluster, x.block * (x.cluster > 1)) for x in entries}
    if len(clusters) > 1 or any(x.block % 32 for x in entries):
        return False
    block, shared = max(x.block for x in entries), max(x.shared for x in entries)
    static = sum(round_up(size, 1024) for x in entries for size in x.static.values())
    if static > MAX_STATIC_BYTES or shared + static > target.shared_bytes:
        return False
    resident = min(_THREADS // block, target.shared_bytes // (shared + 1))
    resident = min([resident, *(x.resident * x.block // block for x in entries if x.resident)])
    fits = sum(x.grid for x in entries) <= max(resident, 1) * target.multiprocessors
    if first.origins.isdisjoint(second.origins):
        return any_small and fits and not shared and all(x.is_short for x in parts)
    # TMA's loop moves registers between its threads, and so needs its own limits.
    if fits and all(x.block == block for x, y in zip(entries, parts, strict=True) if y.maps):
        return True
    if not shared:
        return all(x.is_short for x in parts) and all(2 * x.block >= block for x in entries)
    is_alike = len({(x.block, x.resident) for x in entries}) == 1
    return is_alike and all(x.multiplications for x in parts)


def _add(steps: list[_Step], new: _Step, gains: Callable[[_Step, _Step], bool]) -> None:
    """If it joins an earlier step, what it needs of those in between moves ahead of both."""
    needed, passed = list[_Step](), list[_Step]()
    for at in reversed(range(len(steps))[-_FARTHEST:]):
        if any(map(steps[at].conflicts, (new, *needed))):
            needed.insert(0, steps[at])
        elif gains(steps[at], new):
            steps[at:] = [*needed, steps[at] | new, *passed]
            return
        else:
            passed.insert(0, steps[at])
    steps.append(new)


def joined(
    steps: Sequence[Launch | Node],
    entry_of: Callable[[Launch], Entry],
    targets: Mapping[str, Target],
    any_small: bool = False,
) -> list[list[Launch] | Node]:
    """Kernels join if they share an input, or with `any_small` if they are small."""
    found, waiting, made_from = list[list[Launch] | Node](), list[_Step](), dict[Node, set[Node]]()

    def gains(first: _Step, second: _Step) -> bool:
        device, other = (x.parts[0].device for x in (first, second))
        return device == other and _gains(first, second, targets[device], any_small)

    for step in steps:
        if isinstance(step, Launch):
            _add(waiting, new := _Step.of(step, entry_of(step), made_from), gains)
            made_from |= dict.fromkeys(new.written, new.read)
        else:  # Nothing passes a call.
            found, waiting = [*found, *(x.parts for x in waiting), step], []
    return [*found, *(x.parts for x in waiting)]
