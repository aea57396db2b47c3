"""Races a program against what nvcc makes of the task's plain formula, or the user's own code."""

import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ..grammar import Body
from ..grammar.lowering import apply_kernel
from ..runtime.toolchain import ToolError, compile_cuda
from .signatures import HEADERS, Parameter, from_word, names, places, plain_signature, to_word
from .task import Task
from .timing import Timer
from .verifier import Verifier

PEERS = {"nvcc -O3": (), "nvcc -O3 --use_fast_math": ("--use_fast_math",)}
POINTED_WORDS = 64  # that an output pointer has room for
_LEAST_NOISE = 0.02
# nvcc checks its own output, so the wrapper declares these. They are taken out again afterwards.
_DECLARATION = ".reg .b32 %in<64>, %out<512>;"
_ENTRY = r"(?ms)^(?:\.visible |\.weak )?\.entry (\w+)\(.*?^\{$(.*?\n\s*\n)^\}$"


def device_functions(source: str) -> list[str]:
    code = re.sub(r"//.*|/\*(?s:.*?)\*/", "", source)
    return re.findall(r"__device__[^(){};=]*?(\w+)\s*\(", code)


def _wrapper(function: str, signature: Sequence[Parameter], filled: bool) -> str:
    """A kernel that reads `%in0`... and writes `%out0`... around a call.

    With `filled`, one more input gives what the outputs hold beforehand.
    """
    inputs, call, arguments = places(signature, inputs=True), function, []
    lines = [f'asm volatile("{_DECLARATION}");', "unsigned word = 0;"]

    def read(index: int) -> str:
        return f'asm volatile("mov.b32 %0, %%in{index};" : "=r"(word));'

    lines += [read(len(inputs))] * filled
    for name, parameter in zip(names(signature), signature, strict=True):
        if parameter.role == "pointer":
            lines.append(f"alignas(16) unsigned {name}_room[{POINTED_WORDS}];")
            lines.append(f"auto {name} = ({parameter.cuda}*){name}_room;")
        else:
            lines.append(f"{parameter.cuda} {name};")
        if parameter.role != "value" and filled:
            lines += [from_word("word", name, parameter, at) for at in parameter.words]
        if parameter.role == "result":
            call = f"{name} = {function}"
        else:
            arguments.append(name)
    for index, place in enumerate(inputs):
        lines += [read(index), from_word("word", *place)]
    lines.append(f"{call}({', '.join(arguments)});")
    for index, place in enumerate(places(signature, inputs=False)):
        lines += [
            to_word("word", *place),
            f'asm volatile("mov.b32 %%out{index}, %0;" :: "r"(word));',
        ]
    # Names of our own, so that none hides the user's function.
    text = re.sub(r"\b(word|[xy]\d+(_room)?)\b(?!\()", r"ptxgym_\1", "\n    ".join(lines))
    return f'\nextern "C" __global__ void ptxgym_body() {{\n    {text}\n}}\n'


def cuda_body(
    source: str,
    function: str,
    signature: Sequence[Parameter],
    arch: int,
    options: Sequence[str],
    filled: bool = False,
) -> Body:
    ptx = compile_cuda(HEADERS + source + _wrapper(function, signature, filled), arch, *options)
    kernel = dict(re.findall(_ENTRY, ptx)).get("ptxgym_body")
    if kernel is None:
        raise ToolError("nvcc's output does not hold the kernel that wraps the baseline")
    text = re.sub(r"\bret;", "bra ptxgym_done;", kernel.replace(_DECLARATION, "")) + "ptxgym_done:"
    inputs, outputs = (len(places(signature, x)) for x in (True, False))
    return Body(text, inputs + filled, outputs, without_entries(ptx))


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


def baseline_body(task: Task, arch: int, *options: str) -> Body:
    source, origin = task.baseline or "", task.origin
    if origin:
        return cuda_body(
            source, origin.function, origin.signature, arch, (*origin.options, *options)
        )
    if not (functions := device_functions(source)):
        raise ToolError("the task's baseline defines no __device__ function")
    return cuda_body(
        source, functions[-1], plain_signature(task.inputs, task.outputs), arch, options
    )


def peer_bodies(task: Task, arch: int) -> dict[str, Body]:
    if task.baseline:
        return {name: baseline_body(task, arch, *options) for name, options in PEERS.items()}
    return {"your PTX": task.origin.body} if task.origin else {}


def checked(timer: Timer, verifier: Verifier, body: Body) -> dict[str, Any]:
    """All that is known of a body without a clock."""
    verdict = verifier.check(apply_kernel(body), enforce_bans=False, prove=False)
    timer.check_chain(body)
    return {
        "right": verdict.right,
        "error": verdict.evidence and verdict.evidence.relative_error,
        "max_error": verdict.evidence and verdict.evidence.max_error,
        "machine_code": timer.machine_code(body),
    }


def timed(timer: Timer, body: Body) -> dict[str, Any]:
    more = {"latency": timer.latency(body), "memory_bound": timer.stream(body)}
    return asdict(timer.time(body)) | {name: x._asdict() for name, x in more.items()}


def advice(timing: dict[str, Any]) -> str | None:
    """Whether the program is worth taking, beside the fastest peer that is right."""
    peers = {name: x for name, x in timing["peers"].items() if x["right"]} or timing["peers"]
    if not peers:
        return None
    name, peer = min(peers.items(), key=lambda pair: pair[1]["seconds"])
    noise = max(_LEAST_NOISE, timing["spread"] + peer["spread"])
    gain = peer["seconds"] / timing["seconds"] - 1
    if gain > noise:
        return f"the gain over {name} is {gain:.0%}, beyond the noise of {noise:.0%}"
    cause = "a loss" if gain < -noise else f"within the noise of {noise:.0%}"
    return (
        f"keep your own code: against {name} this is {1 + gain:.2f} times as fast, which is {cause}"
    )


def race(verifier: Verifier, ours: Body) -> dict[str, Any]:
    """Checks and then times our body and each peer, on the verifier's GPU."""
    timer = Timer(verifier)

    def measure(body: Body) -> dict[str, Any]:
        return checked(timer, verifier, body) | timed(timer, body)

    found: dict[str, Any] = {"device": verifier.device.name, **measure(ours), "peers": {}}
    try:
        for name, body in peer_bodies(verifier.task, verifier.device.arch).items():
            peer = measure(body)
            found["peers"][name] = peer | {"speedup": peer["seconds"] / found["seconds"]}
    except ToolError as error:
        found["note"] = f"no race: {error}"
    return found | {"advice": advice(found)}
