"""A task in words, for a language model."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING

import numpy as np

from ...grammar import TABLE
from .bans import usable_instructions
from .inputs import random_inputs

if TYPE_CHECKING:
    from .kernel_task import KernelTask
    from .task import Task

_EXAMPLES, _ARCH = 12, 90
_LANGUAGE = """\
Write one statement a line, as `OPCODE result, sources;`, and end with `RET` and the results:

    ISETP.LT P0, R0, RZ;
    SEL R1, 0x10, R0, P0;
    RET R1;

Registers are R0 to R254, and predicates P0 to P6. A source is a register, RZ (zero), hexadecimal
bits, or a decimal of the operand's type. There are no branches. Answer with the program alone."""
_C_TYPES = {"float32": "float", "int64": "long long", "int32": "int", "uint8": "unsigned char"}
_KERNELS = """\
End your reply with one fenced block of CUDA C++ that has device code only. No host code is run.
Comments in the block say how to launch it, in their order. They may use the arrays and the sizes
above by name, numbers, integer arithmetic, min, max, sizeof and dim3, and no macro:

    // scratch: float partial[({size} + 255) / 256]
    // launch: my_kernel<<<dim3(({size} + 255) / 256, 1, 1), 256, 0>>>({arguments})

The third setting is the bytes of dynamic shared memory. Scratch arrays are optional. They and the
outputs start uninitialised, and the inputs must not be changed. You may include math.h,
cuda_fp16.h, cuda_bf16.h, cuda_pipeline.h, mma.h and cooperative_groups.h. PTX with the same
comments is accepted too. A race, or an access out of bounds, makes an answer wrong."""


def _definition(task: Task) -> list[str]:
    if task.origin:
        source = task.baseline or task.origin.body.header
        return [f"It is the function {task.origin.function} in:", "", source]
    return reference_in_words(task)


def reference_in_words(task: Task | KernelTask) -> list[str]:
    if task.summary:
        return [f"It is: {task.summary}."]
    try:
        return ["In NumPy it is:", "", inspect.cleandoc("\n" + inspect.getsource(task.reference))]
    except (OSError, TypeError):
        name = getattr(task.reference, "__name__", "")
        return [f"It is numpy.{name}."] if getattr(np, name, None) is task.reference else []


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


def kernel_prompt(task: KernelTask, definition: list[str]) -> str:
    def declared(name: str) -> str:
        axes = "".join(f"[{axis}]" for axis in task.shapes.arrays[name]) or "[1]"
        type_ = _C_TYPES.get(task.dtype(name).name, task.dtype(name).name)
        if name in task.outputs:
            return f"    {type_} {name}{axes};  // output"
        limits = ", from {} to {}".format(*task.ranges[name]) if name in task.ranges else ""
        return f"    const {type_} {name}{axes};  // input{limits}"

    free = [name for name in task.sizes if name not in task.fixed]
    lines = [f"Write the fastest GPU kernels that compute {task.name}.", *definition, ""]
    lines += ["The arrays are dense and row-major, and each is passed as a pointer:", ""]
    lines += [*map(declared, task.shapes.arrays), ""]
    if task.sizes:
        lines.append(f"Speed counts at {', '.join(f'{x} = {y}' for x, y in task.sizes.items())}.")
    if free:
        lines.append(
            f"It must also be right at other values of {', '.join(free)}, odd ones too, so take "
            "those as arguments. Code that only very large sizes reach may count as wrong."
        )
    absolute = f", plus {task.atol:g}" if task.atol else ""
    lines.append(
        f"A result may be off by {task.rtol:g} of its size{absolute}. Inputs may be negative, "
        "zero, tiny or large."
    )
    arguments = ", ".join([*task.shapes.arrays, *free])
    return "\n".join([*lines, "", _KERNELS.format(size=(*free, 1000)[0], arguments=arguments), ""])
