"""Checks a kernel that declares its arrays. Its subscripts may come from data, so their bounds are
its writer's concern."""

import math
from collections.abc import Sequence

from ..program import SassError
from .checks import check_loops, check_registers, unrolled_size
from .opcodes import OPCODES
from .program import (
    ADDRESSES,
    ASSERT,
    ATOMIC,
    CLUSTER,
    GRID,
    LOADS,
    REDUCE,
    SCAN,
    SPREAD,
    THREAD,
    Affine,
    Array,
    Kernel,
    Loop,
    Place,
    Statement,
    statements,
)

MAX_INSTRUCTIONS, MAX_CLUSTER = 1 << 17, 16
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
    ranks, widths = {}, {}
    for statement, around in statements(kernel.body):
        try:
            _check_statement(statement, around, arrays, ranks, widths)
        except SassError as error:
            raise SassError(f"{statement} {error}") from None


def _check_statement(
    statement: Statement,
    around: Sequence[Loop],
    arrays: dict[str, Array],
    ranks: dict[str, int],
    widths: dict[str, int],
) -> None:
    element = statement.element
    sums = [x for x in statement.operands if isinstance(x, Affine)]
    sums += element.subscripts if element else ()
    known, terms = {loop.index for loop in around}, [x for y in sums for x in y.registers]
    if statement.guards:
        raise SassError("must use a predicate in place of a guard")
    if any(name not in known and name[0] != "R" for x in sums for name, _ in x.terms):
        raise SassError("uses an index that no loop around it has")
    read = [*statement.read, *terms, *filter(None, [statement.predicate])]
    check_registers(
        statement, read + statement.places[:1] * (statement.family == SCAN), around, ranks
    )
    for operand, type in zip(statement.operands, _types(statement, around, arrays), strict=False):
        if isinstance(operand, Place) and operand is not element:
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
        array = arrays.get(element.name)
        if array is None or len(element.subscripts) != 1 or opcode in ("LDS", "STS"):
            raise SassError(f"must name one of {', '.join(arrays)}, with one subscript")
        if opcode not in LOADS and not array.is_output:
            raise SassError("writes to an input")
        whole = array.type in ("F32", "F64", "S32", "S64") and combined == HELD_IN[array.type] * 3
        if statement.family == ATOMIC and not whole:
            raise SassError("needs an array of the operation's own type")
        return HELD_IN[array.type] * 2
    if statement.family in (REDUCE, SCAN):
        _check_collective(statement, around, combined)
        return combined
    if statement.predicate and opcode not in (*ADDRESSES, ASSERT):
        raise SassError("all threads must reach a barrier")
    return {"LEA": "i", "LEA.64": "l", ASSERT: "p"}.get(opcode, "")


def _check_collective(statement: Statement, around: Sequence[Loop], types: str) -> None:
    threads = [loop for loop in around if loop.kind == THREAD]
    allowed = threads[-1:] if statement.family == SCAN else threads
    allowed += [loop for loop in around if loop.kind == CLUSTER and statement.family == REDUCE]
    counts = [loop.count({}) for loop in threads]
    if statement.operands[2] not in [Affine.named(loop.index) for loop in allowed]:
        raise SassError(f"must name one of: {', '.join(loop.index for loop in allowed)}")
    if any(count.bit_count() > 1 for count in counts) or math.prod(counts) < 32:
        raise SassError("needs a block of whole warps, whose counts are powers of two")
    if statement.predicate or len(set(types)) > 1 or "p" in types:
        raise SassError("takes no predicate, and combines numbers of one type")
