"""Branches become selections, loops are unrolled, and wide values are split into words."""

from collections.abc import Sequence
from typing import NamedTuple

from ...grammar import Body, Program
from ...grammar.allocation import allocated
from ...grammar.lowering import apply_kernel
from ...grammar.ptx import parse_ptx
from ..symbolic.elementwise import inputs_within, unroll
from ..symbolic.execution import MOST_ROUNDS
from ..symbolic.values import Unsupported, Value, resized
from ..tasks.task import Task
from ..tasks.types import FloatType
from .emitter import MAX_LIFTED, TooLong
from .words import Translator

UNBOUNDED = f"a loop has no bound, or runs more than {MOST_ROUNDS} times"


class Lifted(NamedTuple):
    program: Program | None
    obstacle: str = ""  # why there is none
    contracts: bool = False  # whether it takes ptxas to fuse a product into a sum
    lookups: Sequence[int] = ()  # the entries that each load from constant memory chooses among
    loops: bool = False


def _inputs(task: Task) -> list[Value]:
    return inputs_within([type_.word_range for type_ in task.inputs])


def _translated(
    task: Task, inputs: Sequence[Value], outputs: Sequence[Value], fuses: bool = True
) -> Lifted:
    translator = Translator(inputs, task.is_tolerant, fuses)
    widths = (x.bits * len(x.fields) if isinstance(x, FloatType) else 32 for x in task.outputs)
    try:
        results = translator.results(list(map(resized, outputs, widths)))
        steps, numbers = translator.emit.finished(results)
        if len(steps) > MAX_LIFTED:
            raise TooLong
    except RecursionError:
        return Lifted(None, str(TooLong()))
    except Unsupported as error:
        return Lifted(None, str(error))
    return Lifted(allocated(steps, len(inputs), numbers)[0], contracts=translator.contracts)


def lift_body(task: Task, body: Body, fuses: bool = True) -> Lifted:
    """For inputs in the task's ranges. The program still has to be verified.

    With `fuses`, a product and a sum that name no rounding become one multiply-add, as in ptxas.
    """
    try:
        unrolled = unroll(parse_ptx(apply_kernel(body)), inputs := _inputs(task))
    except Unsupported as error:
        return Lifted(None, str(error))
    if unrolled.unbounded:
        return Lifted(None, UNBOUNDED)
    lookups = [x for table, xs in unrolled.lookups.items() if table.space == "const" for x in xs]
    return _translated(task, inputs, unrolled.outputs, fuses)._replace(
        lookups=lookups, loops=unrolled.loops
    )


def lift_task(task: Task) -> Lifted:
    """From the task's function in CUDA or PTX, or else from its reference in NumPy."""
    if task.origin:
        return lift_body(task, task.origin.body)
    if any(isinstance(type_, FloatType) for type_ in (*task.inputs, *task.outputs)):
        return Lifted(None, "a reference in NumPy is traced only on integers")
    from ..proofs.prover import Prover
    from .traces import values_of

    prover, inputs = Prover(task, 1), _inputs(task)
    if isinstance(prover.reference, str):
        return Lifted(None, prover.reference)
    try:
        return _translated(task, inputs, values_of(prover.reference, prover.inputs, inputs))
    except Unsupported as error:
        return Lifted(None, str(error))
