"""A task in words, for a language model."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING

import numpy as np

from ...grammar import TABLE
from .bans import usable_instructions
from .inputs import random_inputs

if TYPE_CHECKING:
    from .task import Task

_EXAMPLES, _ARCH = 12, 90
_LANGUAGE = """\
Write one statement a line, as `OPCODE result, sources;`, and end with `RET` and the results:

    ISETP.LT P0, R0, RZ;
    SEL R1, 0x10, R0, P0;
    RET R1;

Registers are R0 to R254, and predicates P0 to P6. A source is a register, RZ (zero), hexadecimal
bits, or a decimal of the operand's type. There are no branches. Answer with the program alone."""


def _definition(task: Task) -> list[str]:
    if task.origin:
        return [
            f"It is the function {task.origin.function} in:",
            "",
            task.baseline or task.origin.body.header,
        ]
    if task.summary:
        return [f"It is: {task.summary}."]
    try:
        return ["In NumPy it is:", "", inspect.cleandoc("\n" + inspect.getsource(task.reference))]
    except (OSError, TypeError):
        return []


def prompt_for(task: Task) -> str:
    words = random_inputs(task, np.random.default_rng(0), _EXAMPLES)
    results = [x.words(y) for x, y in zip(task.outputs, task.expected(words), strict=True)]
    examples = [
        " -> ".join(
            ", ".join(type_.show(int(row[at])) for type_, row in zip(types, rows, strict=True))
            for types, rows in ((task.inputs, words), (task.outputs, results))
        )
        for at in range(_EXAMPLES)
    ]
    inputs = (
        f"R{at} ({type(x).__name__}, {x.low} to {x.high})" for at, x in enumerate(task.inputs)
    )
    outputs = ", ".join(type(x).__name__ for x in task.outputs)
    opcodes = [
        f"{row.name} d, {', '.join(row.placeholders)} [{row.cost:g}]: "
        + (row.immediate_ptx or row.ptx).replace("$", "")
        for row in usable_instructions(task, TABLE, _ARCH)
    ]
    lines = [
        f"Write the fastest GPU program that computes the function {task.name}.",
        *_definition(task),
        "",
        f"The inputs are in {', '.join(inputs)}.",
        *["They meet a precondition, as the examples do."] * bool(task.where),
        f"It returns {outputs}, which must be {task.tolerance}.",
        *["A pair is two 16-bit floats in one register, the first in the low half."]
        * any(x.shape for x in (*task.inputs, *task.outputs)),
        *("", "Examples:", *examples, "", _LANGUAGE, ""),
        "The opcodes, each with its cost in cycles and its meaning in PTX:",
        *opcodes,
    ]
    return "\n".join(lines) + "\n"
