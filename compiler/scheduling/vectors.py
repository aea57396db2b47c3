"""Which accesses can move whole, aligned vectors.

A row that starts within a vector is counted from that vector's start, and its ends are masked.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from ..fusion.groups import spread
from ..fusion.work import Access, Store, Work, bytes_moved, loads
from ..graph.buffers import Buffer, flipping, variables_of
from ..graph.indices import ZERO, Index, Variable
from ..graph.terms import substitution

_LEAST_VECTORS = 16  # in a row, for the masks at its ends to pay
_WIDEST, _LONG_ROW, _MANY_ROWS = 8, 2048, 256


def in_whole_vectors(buffer: Buffer, width: int) -> bool:
    """Then a vector that holds one of its elements lies inside it."""
    memory = buffer.memory
    if layout := memory.layout:
        return memory.aligned and layout.is_prefix and layout.length % width is ZERO
    return memory.aligned and not memory.storage_size % width


def holds_vectors(buffer: Buffer, width: int) -> bool:
    """Whether its ragged rows can move in vectors, but for their ends."""
    has_gaps = not buffer.is_dense and not buffer.memory.layout
    return in_whole_vectors(buffer, width) or buffer.memory.aligned and has_gaps


def row_start(work: Work, width: int) -> Index:
    """In the largest array, if its rows may be shifted to the vectors' edges. Otherwise zero."""
    buffer, offset = max(work.accesses, key=bytes_moved)
    plain = offset.step(work.column) == 1 and not offset.is_from_data
    pays = work.column.size >= _LEAST_VECTORS * width and not work.scans and not work.band
    return (
        offset - work.column.index if plain and pays and in_whole_vectors(buffer, width) else ZERO
    )


def by_rows(space: tuple[int, ...], stores: tuple[Store, ...], order: Sequence[int]) -> Work | None:
    """A map over long rows that no vector divides, if it loads something once for each row.

    In one flat run, each element of a vector might lie in another row, and need its own load.
    """
    is_padded = not all(store.buffer.is_dense for store in stores)
    least = _LEAST_VECTORS * _WIDEST if is_padded else _LONG_ROW
    if len(space) < 2 or space[order[-1]] < least or not space[order[-1]] % _WIDEST:
        return None
    variables = variables_of(space)
    fastest = variables[order[-1]]
    offsets = [offset for _, offset in loads(*(store.value for store in stores))]
    if all(fastest in offset.variables or not offset.variables for offset in offsets):
        return None
    row = Variable("row", math.prod(space) // fastest.size)
    column = Variable("column", fastest.size)
    indices = spread(row.index, space, order[:-1]) | {order[-1]: column.index}
    placed = substitution({variables[axis]: index for axis, index in indices.items()})
    each = tuple(store.changed(placed)._replace(in_every_column=True) for store in stores)
    return Work(row, column, each) if row.size >= _MANY_ROWS else None


def aligned(offset: Index, lane: Variable, start: Index) -> Index | None:
    """The same offset, spelled so that it is plainly a lane of an aligned vector, if it is one."""
    width = lane.size
    for spelling in (offset, offset + start % width - start + start // width * width):
        factors = [factor for atom, factor in spelling.terms if atom is not lane]
        if spelling.step(lane) == 1 and not math.gcd(spelling.constant, *factors) % width:
            return spelling
    return None


def shared_vectors(accesses: Iterable[Access]) -> dict[Access, int]:
    """The single elements that lie in one aligned vector with others, each with its width."""
    vectors = {}
    for access in accesses:
        buffer, offset = access
        width = math.gcd(16 // buffer.type.size, *(factor for _, factor in offset.terms))
        if in_whole_vectors(buffer, width) and not offset.is_from_data:
            vectors[access] = width, buffer, offset - offset.constant % width
    counts = Counter(vectors.values())
    return {access: vector[0] for access, vector in vectors.items() if counts[vector] > 1}


def moves_in_vectors(access: Access, work: Work, variable: Variable, width: int) -> bool:
    along = variable is work.column
    start = row_start(work, width) if along else ZERO
    is_ragged = bool(variable.size % width) or start % width is not ZERO
    if is_ragged and not (along and variable.size >= _LEAST_VECTORS * width):
        return False
    lane, rest = Variable("lane", width), Variable("rest", variable.size // width + 2 * is_ragged)
    placed = substitution({variable: rest.index * width + lane.index - start % width})
    buffer = access.buffer
    offset, _ = buffer.located(placed(access.offset))
    if offset.step(lane) == -1 and not is_ragged:  # A flip takes the same vector in reverse.
        offset = flipping(lane)(offset)
    fits = holds_vectors(buffer, width) if is_ragged else buffer.memory.aligned
    return offset.step(lane) == 0 or fits and aligned(offset, lane, start) is not None
