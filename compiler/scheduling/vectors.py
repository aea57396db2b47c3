"""Which accesses can move whole, aligned vectors.

A row that starts within a vector is counted from that vector's start, and its ends are masked.
"""

import math
from collections import Counter
from collections.abc import Iterable

from ..fusion.work import Access, Work, bytes_moved
from ..graph.indices import ZERO, Index, Variable
from ..graph.nodes import Node
from ..graph.terms import substitution

_LEAST_VECTORS = 16  # in a row, for the masks at its ends to pay


def in_whole_vectors(node: Node, width: int) -> bool:
    """Then a vector that holds one of its elements lies inside it."""
    return node.memory.aligned and not node.memory.storage_size % width


def row_start(work: Work, width: int) -> Index:
    """In the largest array, if its rows may be shifted to the vectors' edges. Otherwise zero."""
    node, offset = max(work.accesses, key=bytes_moved)
    plain = offset.step(work.column) == 1 and not offset.is_from_data
    pays = work.column.size >= _LEAST_VECTORS * width and not work.scans
    return offset - work.column.index if plain and pays and in_whole_vectors(node, width) else ZERO


def aligned(offset: Index, lane: Variable, start: Index) -> Index | None:
    """The same offset, spelled so that it is plainly a lane of an aligned vector, if it is one."""
    width = lane.size
    for found in (offset, offset + start % width - start + start // width * width):
        others = [found.constant, *(factor for atom, factor in found.terms if atom is not lane)]
        if found.step(lane) == 1 and not any(x % width for x in others):
            return found
    return None


def shared_vectors(accesses: Iterable[Access]) -> dict[Access, int]:
    """The single elements that lie in one aligned vector with others, each with its width."""
    found = {}
    for access in accesses:
        node, offset = access
        width = math.gcd(16 // node.type.size, *(factor for _, factor in offset.terms))
        if in_whole_vectors(node, width) and not offset.is_from_data:
            found[access] = width, node, offset - offset.constant % width
    counts = Counter(found.values())
    return {x: vector[0] for x, vector in found.items() if counts[vector] > 1}


def moves_in_vectors(access: Access, work: Work, variable: Variable, width: int) -> bool:
    along = variable is work.column
    start = row_start(work, width) if along else ZERO
    is_ragged = bool(variable.size % width) or start % width is not ZERO
    if is_ragged and not (along and variable.size >= _LEAST_VECTORS * width):
        return False
    lane, rest = Variable("lane", width), Variable("rest", variable.size // width + 2 * is_ragged)
    placed = substitution({variable: rest.index * width + lane.index - start % width})
    offset, node = placed(access.offset), access.node
    fits = in_whole_vectors(node, width) if is_ragged else node.memory.aligned
    return offset.step(lane) == 0 or fits and aligned(offset, lane, start) is not None
