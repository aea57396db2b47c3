"""Proves that a kernel, at given sizes, stays in bounds, ends, and writes no result twice."""

import math
from collections.abc import Mapping, Sequence

from ..program import SassError
from .opcodes import FOR_TASKS
from .program import (
    BARRIER,
    BOUND,
    CLUSTER,
    SLOT,
    SPLIT,
    SPREAD,
    THREAD,
    UNROLLED,
    Affine,
    Guard,
    Kernel,
    Loop,
    Place,
    Shapes,
    Statement,
    statements,
    walk,
)

MAX_THREADS, MAX_SHARED_FLOATS, MAX_INSTRUCTIONS = 1024, 12 << 10, 8192
MAX_STEPS = 1 << 44  # of all threads together
_MAX_INDEX, _MAX_GUARDS = 1 << 31, 8

Counts = Mapping[str, int]


def largest(value: Affine, counts: Counts, guards: Sequence[Guard] = ()) -> int:
    """An upper bound, given each index's count and guards whose limits are numbers."""
    bounds = [value.constant + sum(factor * (counts[name] - 1) for name, factor in value.terms)]
    for number, (part, limit) in enumerate(guards):
        times = min((value[name] // factor for name, factor in part.terms), default=0)
        if times:
            rest = largest(value + part * -times, counts, [*guards[:number], *guards[number + 1 :]])
            bounds.append(rest + times * (limit.constant - 1))
    return min(bounds)


def block_size(kernel: Kernel, sizes: Counts) -> int:
    """Of the thread coordinates, or 0 if there are none."""
    counts = [loop.count(sizes) for loop in kernel.bound if loop.kind == THREAD]
    return math.prod(counts) * bool(counts)


def unrolled_size(kernel: Kernel, sizes: Counts) -> int:
    threads, total = block_size(kernel, sizes) or 1, 0
    for _, around in statements(kernel.body):
        copies, spread = (
            math.prod(x.count(sizes) for x in around if x.kind in kinds)
            for kinds in (UNROLLED, [SPREAD])
        )
        total += copies * -(-spread // threads)
    return total


def check(kernel: Kernel, shapes: Shapes, sizes: Counts) -> None:
    """Checks a kernel against its arrays and sizes. Raises `SassError` with the cause."""
    _check_plain(kernel)
    check_loops(kernel, sizes)
    if math.prod(loop.count(sizes) for loop in kernel.bound) >= _MAX_INDEX:
        raise SassError("the grid has 2^31 threads or more")
    if unrolled_size(kernel, sizes) > MAX_INSTRUCTIONS:
        raise SassError(f"it unrolls to more than the limit of {MAX_INSTRUCTIONS:,} instructions")
    shared = {array.name: array.subscripts for array in kernel.shared}
    lengths = [x for axes in shared.values() for x in axes]
    if len(shared) < len(kernel.shared) or any(x.terms or x.constant < 0 for x in lengths):
        raise SassError("shared arrays need different names, and sizes that are numbers")
    if sum(math.prod(x.constant for x in axes) for axes in shared.values()) > MAX_SHARED_FLOATS:
        raise SassError(f"the shared arrays pass the limit of {MAX_SHARED_FLOATS:,} floats")
    threads = block_size(kernel, sizes)
    spaces = {"LDG": shapes.inputs, "STG": shapes.outputs, "LDS": shared, "STS": shared}
    written, stored = {}, []
    for statement, around in statements(kernel.body):
        is_spread = any(loop.kind == SPREAD for loop in around)
        try:
            if (is_spread or statement.opcode in (BARRIER, "LDS", "STS")) and not threads:
                raise SassError("it needs a block, which FOR.THREAD makes")
            if statement.opcode == BARRIER and (statement.guards or is_spread):
                raise SassError("all threads must reach a barrier")
            check_registers(statement, statement.read, around, written)
            _check_indices(statement, around, spaces.get(statement.opcode, {}), sizes)
        except SassError as error:
            raise SassError(f"{statement} {error}") from None
        stored += [x.name for x in statement.places[:1] if statement.opcode == "STG"]
    if sorted(stored) != sorted(shapes.outputs):
        raise SassError(f"each output ({', '.join(shapes.outputs)}) needs exactly one STG")


def _check_plain(kernel: Kernel) -> None:
    """The bounds are proved only for float32, and for sums of indices."""
    if kernel.arrays or any(loop.kind in (CLUSTER, SPLIT, SLOT) for loop in kernel.loops):
        raise SassError("a task's kernel declares no arrays, and has no cluster, split or slot")
    for x in kernel.statements:
        known = x.opcode in (*FOR_TASKS, "LDG", "LDS", "STG", "STS", BARRIER)
        registers = filter(None, (*x.read, x.written))
        if not known or x.predicate or any(register.name[0] == "P" for register in registers):
            raise SassError(f"{x} is only for a kernel that declares its arrays")
        values = [y for parts in (*x.guards, *(z.subscripts for z in x.places)) for y in parts]
        if any(min([y.constant, *dict(y.terms).values()]) < 0 for y in values):
            raise SassError(f"{x} subtracts in a subscript or a guard, which a task's may not")


def check_loops(kernel: Kernel, sizes: Counts) -> None:
    bound = kernel.bound
    for item, around in walk(kernel.body):
        if isinstance(item, Loop):
            _check_loop(
                item, around, sizes, item.kind not in BOUND or any(item is x for x in bound)
            )
    if (threads := block_size(kernel, sizes)) > MAX_THREADS:
        raise SassError(f"a block has {threads:,} threads, over the limit of {MAX_THREADS:,}")


def _check_loop(loop: Loop, around: Sequence[Loop], sizes: Counts, well_placed: bool) -> None:
    name = f"the loop over {loop.index}"
    if loop.extent.given(sizes).terms or loop.divisor < 1 or not 0 < loop.count(sizes) < _MAX_INDEX:
        raise SassError(
            f"{name} needs a positive count of numbers and dimensions ({', '.join(sizes)})"
        )
    repeats = (x.count(sizes) for x in (*around, loop) if x.kind not in (SPLIT, SLOT))
    if math.prod(repeats) > MAX_STEPS:
        raise SassError(f"{name} makes more than the limit of {MAX_STEPS:,} steps")
    if any(x.index == loop.index for x in around):
        raise SassError(f"{name} lies within another over the same index")
    if loop.kind in (THREAD, SPREAD, *UNROLLED) and loop.extent.terms:
        raise SassError(f"{name} is {loop.kind}, so its count must be a number")
    if not well_placed:
        raise SassError(f"{name} is {loop.kind}, so it must enclose all else")


def check_registers(
    statement: Statement, read: Sequence[Place], around: Sequence[Loop], written: dict[str, int]
) -> None:
    unrolled = {loop.index for loop in around if loop.kind in UNROLLED}
    for register in read:
        if register.name not in written:
            raise SassError(f"reads {register.name} before it holds a value")
    for register in filter(None, (*read, statement.written)):
        rank = written.setdefault(register.name, len(register.subscripts))
        names = {name for x in register.subscripts for name, _ in x.terms}
        if rank != len(register.subscripts) or not names <= unrolled:
            raise SassError(f"must index {register.name} alike everywhere, by unrolled loops")


def _check_indices(
    statement: Statement,
    around: Sequence[Loop],
    arrays: Mapping[str, Sequence[Affine]],
    sizes: Counts,
) -> None:
    counts, element = {loop.index: loop.count(sizes) for loop in around}, statement.element
    guards = [Guard(value.given(sizes), limit.given(sizes)) for value, limit in statement.guards]
    subscripts = [x.given(sizes) for x in element.subscripts] if element else []
    values = [*(guard.value for guard in guards), *subscripts]
    if len(guards) > _MAX_GUARDS or any(guard.limit.terms for guard in guards):
        raise SassError(
            f"may have {_MAX_GUARDS} guards, with dimensions and numbers as their limits"
        )
    if any(value.given(counts).terms for value in values):
        raise SassError("uses an index that no loop around it has, or an unknown dimension")
    if any(largest(x, counts) >= _MAX_INDEX for x in (*values, *(x.limit for x in guards))):
        raise SassError("has an index of 2^31 or more")
    if element is None:
        return
    if element.name not in arrays or len(arrays[element.name]) != len(element.subscripts):
        known = ", ".join(f"{name}[{', '.join(map(str, axes))}]" for name, axes in arrays.items())
        raise SassError(f"must name one of: {known or 'no array'}")
    for subscript, axis in zip(element.subscripts, arrays[element.name], strict=True):
        if largest(subscript.given(sizes), counts, guards) >= axis.given(sizes).constant:
            raise SassError(f"can be out of bounds: {subscript} may reach {axis}")
    if statement.opcode == "STG":
        distinct = {
            name for x in subscripts if _is_one_to_one(x, counts, guards) for name, _ in x.terms
        }
        if repeated := [
            name for name, count in counts.items() if count > 1 and name not in distinct
        ]:
            raise SassError(f"can write one element for several values of {repeated[0]}")


def _is_one_to_one(value: Affine, counts: Counts, guards: Sequence[Guard]) -> bool:
    """Whether each term steps over all that the smaller ones can add, as digits do."""
    terms = sorted((x for x in value.terms if counts[x[0]] > 1), key=lambda term: term[1])
    return all(largest(Affine.of(terms[:n]), counts, guards) < x[1] for n, x in enumerate(terms))
