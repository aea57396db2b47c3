"""A program in the forms that go back into a user's code: CUDA C++ and Triton."""

import keyword
import re

from ..grammar import Program, lower_body
from .signatures import HEADERS, from_word, names, places, plain_signature, to_word
from .task import Task
from .types import F32, S32, BF16x2, F16x2, FloatType

_TRITON = {S32: "tl.int32", F32: "tl.float32"}
_TRITON_PAIRS = {F16x2: "tl.float16", BF16x2: "tl.bfloat16"}


def function_name(task: Task) -> str:
    name = re.sub(r"\W+", "_", task.name, flags=re.ASCII).strip("_")[:60] + "_fast"
    return name if name[0].isalpha() and not keyword.iskeyword(name) else f"task_{name}"


def _assembly(task: Task, program: Program, mark: str) -> list[str]:
    """Operands are `mark` and a number, the outputs first. Registers lose their `%`."""
    outputs = len(task.outputs)

    def renamed(found: re.Match[str]) -> str:
        if operand := re.fullmatch(r"(in|out)(\d+)", found[1]):
            return f"{mark}{int(operand[2]) + outputs * (operand[1] == 'in')}"
        return f"g_{found[1]}"

    lines = lower_body(program, len(task.inputs), outputs).text.splitlines()
    code = [re.sub(r"%(\w+)", renamed, line) for line in lines if not line.startswith("//")]
    return ["{", *(f"  {line}" for line in code), "}"]


def _notice(task: Task, program: Program, evidence: str) -> list[str]:
    ranges = ", ".join(f"{type_.low} to {type_.high}" for type_ in task.inputs)
    met = " that meet the precondition" * bool(task.where)
    return [
        f"Found by ptxgym. It needs sm_{program.arch} or later.",
        f"It is {task.tolerance} for inputs from {ranges}{met}.",
        *f"Evidence: {evidence}".splitlines(),
        "",
        *(f"    {line}" for line in str(program).splitlines()),
    ]


def cuda_header(task: Task, program: Program, evidence: str) -> str:
    """A `__device__` function. For a task from a `.cu` file it has that function's parameters."""
    signature = task.origin.signature if task.origin else plain_signature(task.inputs, task.outputs)
    named = list(zip(names(signature), signature, strict=True))
    results = [(name, x) for name, x in named if x.role == "result"]
    inputs, outputs = places(signature, inputs=True), places(signature, inputs=False)
    written = ", ".join(f'"=r"(out[{at}])' for at in range(len(outputs)))
    read = ", ".join(f'"r"(in[{at}])' for at in range(len(inputs)))
    lines = [
        f"unsigned in[{len(inputs)}], out[{len(outputs)}];",
        *(to_word(f"in[{at}]", *place) for at, place in enumerate(inputs)),
        "asm(",
        *(f'    "{line}\\n"' for line in _assembly(task, program, "%")),
        f"    : {written} : {read});",
        *(f"{x.declared(name)};" for name, x in results),
        *(from_word(f"out[{at}]", *place) for at, place in enumerate(outputs)),
        *(f"return {name};" for name, _ in results),
    ]
    parameters = ", ".join(x.declared(name) for name, x in named if x.role != "result")
    head = f"{results[0][1].cuda if results else 'void'} {function_name(task)}({parameters})"
    notice = "".join(f"// {line}".rstrip() + "\n" for line in _notice(task, program, evidence))
    includes = HEADERS * any(x.cuda.startswith("__") for x in signature)
    body = "".join(f"    {line}\n" for line in lines)
    return f"{notice}#pragma once\n{includes}\n__device__ __forceinline__ {head} {{\n{body}}}\n"


def triton_snippet(task: Task, program: Program, evidence: str) -> str:
    """A `triton.jit` function. A pair is two elements if all types are pairs, or else one word."""
    pairs = all(isinstance(x, FloatType) and x.shape for x in (*task.inputs, *task.outputs))
    types = [(_TRITON_PAIRS if pairs else _TRITON).get(type(x), "tl.uint32") for x in task.outputs]
    arguments = ", ".join(f"x{index}" for index in range(len(task.inputs)))
    constraints = ",".join(["=r"] * len(task.outputs) + ["r"] * len(task.inputs))
    notice = _notice(task, program, evidence)
    if not pairs and any(x.shape for x in (*task.inputs, *task.outputs)):
        notice += ["", "Each pair of 16-bit floats is one uint32, with its first in the low half."]
    lines = [
        *(f"# {line}".rstrip() for line in notice),
        *("import triton", "import triton.language as tl", "", "", "@triton.jit"),
        f"def {function_name(task)}({arguments}):",
        "    return tl.inline_asm_elementwise(",
        '        asm="""',
        *(f"        {line}" for line in _assembly(task, program, "$")),
        '        """,',
        f'        constraints="{constraints}",',
        f"        args=[{arguments}],",
        f"        dtype={types[0] if len(types) == 1 else '(' + ', '.join(types) + ')'},",
        "        is_pure=True,",
        f"        pack={1 + pairs},",
        "    )",
    ]
    return "".join(f"{line}\n" for line in lines)
