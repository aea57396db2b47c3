"""Compiles a call of a CUDA function into PTX that reads and writes a task's words."""

import re
from collections.abc import Sequence

from ....grammar import Body
from ....runtime.toolchain import ToolError, compile_cuda
from ..signatures import (
    ARGUMENTS,
    Parameter,
    call_text,
    from_word,
    includes_for,
    places,
    plain_signature,
    to_word,
)
from ..task import Task

# nvcc checks its own output, so the wrapper declares these. They are taken out again afterwards.
_DECLARATION = ".reg .b32 %in<64>, %out<512>;"
_ENTRY = r"(?ms)^(?:\.visible |\.weak )?\.entry (\w+)\(.*?^\{$(.*?\n\s*\n)^\}$"


def _wrapper(function: str, signature: Sequence[Parameter]) -> str:
    """A kernel that reads `%in0`... and writes `%out0`... around a call."""
    rooms, word = [f"ptxgym_{at}" for at in range(len(signature))], "ptxgym_word"
    lines = [f'asm volatile("{_DECLARATION}");', f"unsigned {word};"]
    for room, parameter in zip(rooms, signature, strict=True):
        lines.append(f"alignas({max(16, parameter.alignment)}) char {room}[{parameter.size}];")
    for index, (at, slot) in enumerate(places(signature, inputs=True)):
        lines.append(f'asm volatile("mov.b32 %0, %%in{index};" : "=r"({word}));')
        lines.append(from_word(word, rooms[at], slot))
    lines.append(call_text(function, signature, rooms))
    for index, (at, slot) in enumerate(places(signature, inputs=False)):
        lines.append(to_word(word, rooms[at], slot))
        lines.append(f'asm volatile("mov.b32 %%out{index}, %0;" :: "r"({word}));')
    text = "\n    ".join(lines)
    return f'\n{ARGUMENTS}extern "C" __global__ void ptxgym_body() {{\n    {text}\n}}\n'


def cuda_body(
    source: str, function: str, signature: Sequence[Parameter], arch: int, options: Sequence[str]
) -> Body:
    text = source + _wrapper(function, signature)
    ptx = compile_cuda(includes_for(text) + text, arch, *options)
    kernel = dict(re.findall(_ENTRY, ptx)).get("ptxgym_body")
    if kernel is None:
        raise ToolError("nvcc's output does not hold the kernel that wraps the baseline")
    text = re.sub(r"\bret;", "bra ptxgym_done;", kernel.replace(_DECLARATION, "")) + "ptxgym_done:"
    inputs, outputs = (len(places(signature, x)) for x in (True, False))
    return Body(text, inputs, outputs, without_entries(ptx))


def without_entries(ptx: str) -> str:
    """A module's functions and variables. Its kernels may use what a device does not have."""
    code, kept, at = re.sub(r"//.*|/\*(?s:.*?)\*/", lambda x: "\n" * x[0].count("\n"), ptx), [], 0
    while entry := re.compile(r"(\.(visible|weak|extern)\s+)?\.entry\b").search(code, at):
        kept.append(code[at : entry.start()])
        depth, at = 0, len(code)
        for mark in re.compile(r"[{};]").finditer(code, entry.end()):
            depth += {"{": 1, "}": -1}.get(mark[0], 0)
            if depth == 0:
                at = mark.end()
                break
    return "".join([*kept, code[at:]])


def compiled_baseline(task: Task, arch: int, *options: str) -> Body:
    """A call of the last `__device__` function in the task's baseline."""
    from .declarations import device_functions

    source, signature = task.baseline or "", plain_signature(task.inputs, task.outputs)
    if not (functions := device_functions(source)):
        raise ToolError("the task's baseline defines no __device__ function")
    return cuda_body(source, functions[-1], signature, arch, options)
