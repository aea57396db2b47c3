"""Checks a kernel that declares its arrays. Its subscripts may come from data, so their bounds are
its writer's concern."""

import math
import re
from collections.abc import Iterator, Sequence

from ..program import SassError
from .checks import block_size, check_loops, check_registers, unrolled_size
from .opcodes import OPCODES
from .program import (
    ADDRESSES,
    ASSERT,
    ATOMIC,
    CLUSTER,
    COPY,
    EXIT,
    GRID,
    LETTERS,
    LOADS,
    ONCHIP,
    REDUCE,
    REGISTERS,
    SCAN,
    SPLIT,
    SPREAD,
    THREAD,
    UNROLLED,
    USE,
    Affine,
    Array,
    Body,
    Kernel,
    Loop,
    Place,
    Statement,
    statements,
)

MAX_INSTRUCTIONS, MAX_CLUSTER, MAX_REGISTERS = 1 << 17, 16, 1024
# The registers that hold each type of element. Narrow ones widen when they are loaded.
HELD_IN = {"BOOL": "p", "U32": "l", "S64": "l", "F64": "d"}
HELD_IN |= dict.fromkeys(("U8", "S8", "U16", "S16", "S32"), "i")
HELD_IN |= dict.fromkeys(("F16", "BF16", "F32"), "f")
WIDTHS = {"f": 32, "i": 32, "d": 64, "l": 64, "p": 1}


def check_declared(kernel: Kernel) -> None:
    """Raises `SassError` with the cause."""
    arrays, kinds = {x.name: x for x in kernel.arrays}, [x.kind for x in kernel.bound]
    if not arrays or len(arrays) < len(kernel.arrays):
        raise SassError("without a task, a kernel declares its arrays, with different names")
    if kernel.shared or any(loop.kind == SPREAD for loop in kernel.loops):
        raise SassError("SHARED and FOR.SPREAD are for a task's kernel")
    check_loops(kernel, {})
    if THREAD not in kinds or kinds.count(CLUSTER) > 1:
        raise SassError("it needs a FOR.THREAD, and may have one FOR.CLUSTER")
    if any(x.kind == CLUSTER and x.count({}) > MAX_CLUSTER for x in kernel.bound):
        raise SassError(f"a cluster has at most {MAX_CLUSTER} blocks")
    if math.prod(x.count({}) for x in kernel.bound if x.kind in (GRID, CLUSTER)) >> 31:
        raise SassError("the grid has 2^31 blocks or more")
    if unrolled_size(kernel, {}) > MAX_INSTRUCTIONS:
        raise SassError(f"it unrolls to more than the limit of {MAX_INSTRUCTIONS:,} instructions")
    for array in kernel.arrays:
        _check_array(array)
    for nest in _splits(kernel.body):
        if math.prod(x.count({}) for x in nest) != block_size(kernel, {}):
            raise SassError(f"the FOR.SPLIT over {nest[0].index} must count the block's threads")
    ranks, widths = {}, {}
    for statement, around in statements(kernel.body):
        try:
            _check_statement(statement, around, arrays, ranks, widths)
        except SassError as error:
            raise SassError(f"{statement} {error}") from None


def _check_array(array: Array) -> None:
    if array.space == REGISTERS and (array.bits < 32 or array.size > MAX_REGISTERS):
        raise SassError(f"{array} may have {MAX_REGISTERS} elements, of 32 or 64 bits")
    if array.space == REGISTERS and not re.fullmatch("[a-z]{3,}", array.name):
        raise SassError(f"{array} needs a name of three or more small letters")
    if array.is_by_value and (array.size != 1 or array.type not in ("S32", "S64", "F64")):
        raise SassError(f"{array} must be one S32, S64 or F64")
    if array.start % 16 or array.start and array.space != ONCHIP:
        raise SassError(f"only an ONCHIP array has a start, a multiple of 16: {array.name}")


def nested(loop: Loop) -> list[Loop]:
    """The loop, and those of its kind that are all of its body."""
    inner = loop.body[0] if len(loop.body) == 1 else None
    return [loop, *(nested(inner) if isinstance(inner, Loop) and inner.kind == loop.kind else ())]


def _splits(body: Body) -> Iterator[list[Loop]]:
    for item in (x for x in body if isinstance(x, Loop)):
        nest = nested(item) if item.kind == SPLIT else [item]
        yield from [nest] * (item.kind == SPLIT)
        yield from _splits(nest[-1].body)


def _check_statement(
    statement: Statement,
    around: Sequence[Loop],
    arrays: dict[str, Array],
    ranks: dict[str, int],
    widths: dict[str, int],
) -> None:
    element = statement.element
    sums = [x for x in statement.operands if isinstance(x, Affine)]
    elements = statement.places[:2] if statement.opcode == COPY else filter(None, [element])
    sums += [x for place in elements for x in place.subscripts]
    known, terms = {loop.index for loop in around}, [x for y in sums for x in y.registers]
    if statement.family == USE:
        known |= {name for name, array in arrays.items() if array.space == ONCHIP}
    if statement.guards:
        raise SassError("must use a predicate in place of a guard")
    if any(name not in known and name[0] != "R" for x in sums for name, _ in x.terms):
        raise SassError("uses an index that no loop around it has")
    read = [*statement.read, *terms, *filter(None, [statement.predicate])]
    check_registers(
        statement, read + statement.places[:1] * (statement.family == SCAN), around, ranks
    )
    for operand, type in zip(statement.operands, _types(statement, around, arrays), strict=False):
        if isinstance(operand, Place) and operand is not element and type != "-":
            width = widths.setdefault(operand.name, WIDTHS[type])
            if width != WIDTHS[type] or (type == "p") != (operand.name[0] == "P"):
                needed = "a predicate" if type == "p" else f"a register of {WIDTHS[type]} bits"
                raise SassError(f"needs {needed} in place of {operand.name}")


def _types(statement: Statement, around: Sequence[Loop], arrays: dict[str, Array]) -> str:
    """A letter for each operand."""
    opcode, element = statement.opcode, statement.element
    if opcode in OPCODES:
        if statement.predicate and opcode in ("DREM", "PSEL"):
            raise SassError("cannot have a predicate")
        return OPCODES[opcode].types
    combined = OPCODES[statement.operation].types if statement.operation in OPCODES else ""
    if element:
        array = _array_of(element, "GS" if statement.family == ATOMIC else opcode[2], arrays)
        unrolled = {loop.index for loop in around if loop.kind in UNROLLED}
        if array.space == REGISTERS and not unrolled.issuperset(dict(element.subscripts[0].terms)):
            raise SassError("must index registers by unrolled loops")
        if opcode not in LOADS and not array.is_output:
            raise SassError("writes to an input")
        whole = array.type in ("F32", "F64", "S32", "S64") and combined == HELD_IN[array.type] * 3
        if statement.family == ATOMIC and not whole:
            raise SassError("needs an array of the operation's own type")
        return HELD_IN[array.type] * 2
    if opcode == COPY:
        pair = [_array_of(x, y, arrays) for x, y in zip(statement.places, "SG", strict=False)]
        if pair[0].type != pair[1].type:
            raise SassError("copies between arrays of one type")
        return "--p"
    if statement.family in (REDUCE, SCAN):
        _check_collective(statement, around, combined)
        return combined
    if statement.predicate and opcode not in (*ADDRESSES, ASSERT) and statement.family != USE:
        raise SassError("all threads must reach a barrier")
    return {"LEA": "i", "LEA.64": "l", ASSERT: "p", EXIT: "p"}.get(opcode, "")


def _array_of(element: Place, letters: str, arrays: dict[str, Array]) -> Array:
    fitting = {name: x for name, x in arrays.items() if LETTERS[x.space] in letters}
    if element.name not in fitting or len(element.subscripts) != 1:
        raise SassError(f"must name one of {', '.join(fitting) or 'no array'}, with one subscript")
    return fitting[element.name]


def _check_collective(statement: Statement, around: Sequence[Loop], types: str) -> None:
    kind = SPLIT if any(loop.kind == SPLIT for loop in around) else THREAD
    threads = [loop for loop in around if loop.kind == kind]
    allowed = threads[-1:] if statement.family == SCAN else threads
    allowed += [loop for loop in around if loop.kind == CLUSTER and statement.family == REDUCE]
    counts = [loop.count({}) for loop in threads]
    if statement.operands[2] not in [Affine.named(loop.index) for loop in allowed]:
        raise SassError(f"must name one of: {', '.join(loop.index for loop in allowed)}")
    spans_all = statement.operands[2] == Affine.named(threads[0].index)
    if any(count.bit_count() > 1 for count in counts[not spans_all :]) or math.prod(counts) % 32:
        raise SassError("needs a block of whole warps, whose counts are powers of two")
    if statement.predicate or len(set(types)) > 1 or "p" in types:
        raise SassError("takes no predicate, and combines numbers of one type")
