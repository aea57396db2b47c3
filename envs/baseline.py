"""Races a program against what nvcc makes of the task's plain formula."""

import re
from dataclasses import asdict
from typing import Any

from ..grammar import Body
from ..grammar.lowering import apply_kernel
from ..runtime.toolchain import ToolError, compile_cuda
from .task import Task
from .timing import Timer
from .verifier import Verifier

PEERS = {"nvcc -O3": (), "nvcc -O3 --use_fast_math": ("--use_fast_math",)}
# nvcc checks its own output, so the wrapper declares these. They are taken out again afterwards.
_DECLARATION = ".reg .b32 %in<8>, %out<8>;"
_WRAPPER = """
template <class To, class From> __device__ To ptxgym_bits(From from) {{
    To to; memcpy(&to, &from, 4); return to;
}}
extern "C" __global__ void ptxgym_body() {{
    unsigned word;
    asm volatile("{declaration}");
    {statements}
}}
"""


def _wrapped(task: Task) -> str:
    """A kernel that reads `%in0`... and writes `%out0`..., around the baseline's last function."""
    source = task.baseline or ""
    names = re.findall(
        r"__device__[^(){};]*?(\w+)\s*\(", re.sub(r"//.*|/\*(?s:.*?)\*/", "", source)
    )
    if not names:
        raise ToolError("the task's baseline defines no __device__ function")
    statements, arguments = [], [f"x{index}" for index in range(len(task.inputs))]
    for index, type_ in enumerate(task.inputs):
        statements.append(f'asm volatile("mov.b32 %0, %%in{index};" : "=r"(word));')
        statements.append(f"{type_.cuda} x{index} = ptxgym_bits<{type_.cuda}>(word);")
    statements += [f"{type_.cuda} y{index};" for index, type_ in enumerate(task.outputs)]
    several = len(task.outputs) > 1
    arguments += [f"&y{index}" for index in range(len(task.outputs))] * several
    statements.append(f"{'' if several else 'y0 = '}{names[-1]}({', '.join(arguments)});")
    for index in range(len(task.outputs)):
        statements.append(
            f'asm volatile("mov.b32 %%out{index}, %0;" :: "r"(ptxgym_bits<unsigned>(y{index})));'
        )
    includes = "#include <cuda_bf16.h>\n#include <cuda_fp16.h>\n"
    return (
        includes
        + source
        + _WRAPPER.format(declaration=_DECLARATION, statements="\n    ".join(statements))
    )


def baseline_body(task: Task, arch: int, *options: str) -> Body:
    ptx = compile_cuda(_wrapped(task), arch, *options)
    kernel = re.search(r"(?ms)^\.visible \.entry ptxgym_body\(\)\s*^\{$(.*?\n\s*\n)^\}$", ptx)
    if kernel is None:
        raise ToolError("nvcc's output does not hold the kernel that wraps the baseline")
    text = (
        re.sub(r"\bret;", "bra ptxgym_done;", kernel[1].replace(_DECLARATION, "")) + "ptxgym_done:"
    )
    return Body(
        text, len(task.inputs), len(task.outputs), ptx[: kernel.start()] + ptx[kernel.end() :]
    )


def race(verifier: Verifier, ours: Body) -> dict[str, Any]:
    """Checks and then times our body and each peer, on the verifier's GPU."""
    timer, task = Timer(verifier), verifier.task

    def measure(body: Body) -> dict[str, Any]:
        verdict = verifier.check(apply_kernel(body), enforce_bans=False)
        timer.check_chain(body)
        return {
            **asdict(timer.time(body)),
            "right": verdict.right,
            "error": verdict.evidence and verdict.evidence.relative_error,
            "machine_code": timer.machine_code(body),
        }

    found: dict[str, Any] = {"device": verifier.device.name, **measure(ours), "peers": {}}
    try:
        for name, options in PEERS.items() if task.baseline else ():
            peer = measure(baseline_body(task, verifier.device.arch, *options))
            found["peers"][name] = peer | {"speedup": peer["seconds"] / found["seconds"]}
    except ToolError as error:
        found["note"] = f"no race: {error}"
    return found
