"""Lays a plan's intermediate arrays out in one allocation.

PyTorch's allocator cuts small arrays out of freed large ones, and a CUDA graph keeps every block
that this leads to. Here all sizes and lifetimes are known beforehand.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ...ptx_kernels.launching import round_up
from ..codegen.kernels import Launch, arrays_of
from ..graph.nodes import INPUT, Node

_ALIGNMENT = 512  # as in PyTorch's allocator
_LEAST_RATIO = 8  # of its size to that of the results, which cannot take over its freed memory


class Arena(NamedTuple):
    size: int = 0
    offsets: Mapping[Node, int] = {}


def _bytes(array: Node) -> int:
    return round_up(array.storage_size * array.type.size, _ALIGNMENT)


def arena_for(
    steps: Sequence[list[Launch] | Node], outputs: Collection[Node], aliases: Mapping[Node, Node]
) -> Arena:
    """Each array, the largest first, takes the lowest place that is free for all its life."""

    def owner(array: Node) -> Node:
        return owner(aliases[array]) if array in aliases else array

    lives, tensors = dict[Node, range](), set(outputs)
    for number, step in enumerate(steps):
        for array in map(owner, arrays_of(step)):
            lives[array] = range(lives[array].start if array in lives else number, number + 1)
            if array.kind == INPUT or isinstance(step, Node):
                tensors.add(array)
    taken, offsets, size = [list[tuple[int, int]]() for _ in steps], dict[Node, int](), 0
    for array in sorted((x for x in lives if x not in tensors), key=_bytes, reverse=True):
        at, length = 0, _bytes(array)
        for start, end in sorted({x for number in lives[array] for x in taken[number]}):
            if at + length <= start:
                break
            at = max(at, end)
        for number in lives[array]:
            taken[number].append((at, at + length))
        offsets[array], size = at, max(size, at + length)
    if size < _LEAST_RATIO * sum(_bytes(x) for x in outputs if x.kind != INPUT):
        return Arena()
    return Arena(size, offsets | {x: offsets[owner(x)] for x in aliases if owner(x) in offsets})
