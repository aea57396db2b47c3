"""A program in the forms that go back into a user's code: CUDA C++ and Triton."""

import functools
import keyword
import re
from collections.abc import Sequence

import numpy as np

from ..grammar import Body, Program, lower_body
from ..grammar.program import Immediate, Statement
from ..grammar.table import Kind
from .tasks.guards import guarded, inline_original, range_test
from .tasks.inputs import edge_inputs, random_inputs
from .tasks.signatures import (
    Parameter,
    from_word,
    includes_for,
    names,
    places,
    plain_signature,
    to_word,
)
from .tasks.sources.wrapping import cuda_body
from .tasks.task import Origin, Task
from .tasks.types import F32, S32, BF16x2, F16x2, FloatType

_TRITON = {S32: "tl.int32", F32: "tl.float32"}
_TRITON_PAIRS = {F16x2: "tl.float16", BF16x2: "tl.bfloat16"}


def function_name(task: Task) -> str:
    name = (
        re.sub(r"\W+", "_", task.name.partition("(")[0], flags=re.ASCII).strip("_")[:60] + "_fast"
    )
    return name if name[0].isalpha() and not keyword.iskeyword(name) else f"task_{name}"


def _assembly(text: str, outputs: int, mark: str) -> list[str]:
    """Operands are `mark` and a number, the outputs first. Other names lose their `%` and `$`."""

    def renamed(found: re.Match[str]) -> str:
        if operand := re.fullmatch(r"(in|out)(\d+)", found[1]):
            return f"{mark}{int(operand[2]) + outputs * (operand[1] == 'in')}"
        return f"g_{found[1]}"

    lines = text.replace("$", "g_").splitlines()
    code = [re.sub(r"%(\w+)", renamed, line) for line in lines if not line.startswith("//")]
    return ["{", *(f"  {line}" for line in code), "}"]


def _body(task: Task, program: Program, guard: bool, arch: int) -> Body:
    body = lower_body(program, len(task.inputs), len(task.outputs))
    return guarded(task, body, arch) if guard else body


def about_guard(task: Task, arch: int) -> str:
    """What an export with the original's PTX inside it does outside the range."""
    if inline_original(task, arch):
        return "a guard sends the inputs outside the range to the original"
    if task.gives_floats:
        return "a guard returns NaN outside the range, as there is no original in PTX to run"
    return "nothing is promised outside the range, as there is no original in PTX to run"


def _notice(task: Task, program: Program, evidence: str, guard: str) -> list[str]:
    ranges = ", ".join(type_.span for type_ in task.inputs)
    met = " that meet the precondition" * bool(task.where)
    return [
        f"Found by ptxgym. It needs sm_{program.arch} or later.",
        f"It is {task.tolerance} for inputs from {ranges}{met}.",
        *([f"{guard[0].upper()}{guard[1:]}."] if guard else []),
        *(f"Note: {note}." for note in (task.origin.notes if task.origin else ())),
        *f"Evidence: {evidence}".splitlines(),
        "",
        *(f"    {line}" for line in str(program).splitlines()),
    ]


def _function(
    task: Task, signature: Sequence[Parameter], notice: list[str], lines: list[str]
) -> str:
    named = list(zip(names(signature), signature, strict=True))
    result = next((x.cuda for x in signature if x.role == "result"), "void")
    parameters = ", ".join(x.declared(name) for name, x in named if x.role != "result")
    head = f"{result} {function_name(task)}({parameters})"
    # A backslash at a line's end would take the next line into the comment.
    comment = "".join(
        f"// {x}".rstrip("\\ ") + "\n" for line in notice for x in line.splitlines() or [""]
    )
    body = "".join(f"    {line}\n" for line in lines)
    function = f"__device__ __forceinline__ {head} {{\n{body}}}\n"
    return f"{comment}#pragma once\n{includes_for(head)}\n{function}"


def _asm(text: str, written: Sequence[str], inputs: int) -> list[str]:
    outputs = ", ".join(f'"=r"({name})' for name in written)
    read = ", ".join(f'"r"(in[{at}])' for at in range(inputs))
    code = (f'    "{line}\\n"' for line in _assembly(text, len(written), "%"))
    return ["asm(", *code, f"    : {outputs} : {read});"]


def _call_of_original(origin: Origin) -> str:
    arguments = ", ".join(
        f"static_cast<{x.cuda}>({name})" if x.cuda.endswith("&&") else name
        for name, x in zip(names(origin.signature), origin.signature, strict=True)
        if x.role != "result"
    )
    return f"return {origin.function}({arguments});"


def cuda_header(
    task: Task, program: Program, evidence: str, guard: bool = True, arch: int = 90
) -> str:
    """A `__device__` function. For a task from a `.cu` file it has that function's parameters.

    With `guard`, inputs outside the range go to the original. A baseline is compiled for `arch`.
    """
    signature = task.origin.signature if task.origin else plain_signature(task.inputs, task.outputs)
    inputs, outputs = places(signature, inputs=True), places(signature, inputs=False)
    named = list(zip(names(signature), signature, strict=True))
    results = [(name, x.cuda) for name, x in named if x.role == "result"]
    # Without the alignment, nvcc would move single bytes.
    starts = [
        f"(char*)__builtin_assume_aligned({'&' * (x.role != 'pointer')}{name}, {x.alignment})"
        if x.role in ("pointer", "reference")
        else f"(char*)&{name}"
        for name, x in named
    ]
    lines = [f"unsigned in[{len(inputs)}], out[{len(outputs)}];"]
    lines += [to_word(f"in[{index}]", starts[at], slot) for index, (at, slot) in enumerate(inputs)]
    test, about = range_test(task) if guard else [], ""
    if test and task.origin and task.origin.unit:  # C++ can call the function itself.
        flag = "\n".join([*test, "selp.b32 %out0, 1, 0, %outside;"])
        lines += ["unsigned outside;", *_asm(flag, ["outside"], len(inputs))]
        lines.append(f"if (__builtin_expect(outside, 0)) {_call_of_original(task.origin)}")
        about = f"outside that range it calls {task.origin.function}, so include it after that"
    elif test:
        about = about_guard(task, arch)
    text = _body(task, program, guard and not (task.origin and task.origin.unit), arch).text
    lines += _asm(text, [f"out[{at}]" for at in range(len(outputs))], len(inputs))
    lines += [f"alignas({type_}) char {name}[sizeof({type_})];" for name, type_ in results]
    for index, (at, slot) in enumerate(outputs):
        store = from_word(f"out[{index}]", starts[at], slot)
        if not slot.always:  # Writing the old value back could undo another thread's store.
            old = to_word("old", starts[at], slot)
            store = f"{{ unsigned old; {old} if (old != out[{index}]) {store} }}"
        lines.append(store)
    lines += [f"return *({type_}*){name};" for name, type_ in results]
    notice = _notice(task, program, evidence, about)
    if sum(x.role in ("pointer", "reference") for x in signature) and task.origin:
        notice.insert(
            2, "It reads all its inputs first, so its pointers must be valid and must not overlap."
        )
    return _function(task, signature, notice, lines)


def keeping_header(task: Task, verdict: str) -> str:
    """A function with the same name and parameters as `cuda_header`'s, which calls the user's."""
    assert task.origin
    signature, function = task.origin.signature, task.origin.function
    notice = [f"ptxgym's verdict: {verdict}.", f"This calls {function}, so include it after that."]
    return _function(task, signature, notice, [_call_of_original(task.origin)])


def header_body(task: Task, header: str, arch: int) -> Body:
    """What nvcc makes of a call of `best.cuh`, after the user's function."""
    origin = task.origin
    assert origin
    return cuda_body(
        origin.unit + header, function_name(task), origin.signature, arch, origin.options
    )


def _works_on_each_half(statement: Statement) -> bool:
    row, numbers = statement.instruction, (x for x in statement.sources if isinstance(x, Immediate))
    is_packed = {row.result, *row.sources} <= {Kind.F16X2, Kind.BF16X2} or row.name == "MOV"
    return (
        is_packed and not statement.guard and all(x.bits >> 16 == x.bits & 0xFFFF for x in numbers)
    )


@functools.lru_cache(maxsize=1)
def _treats_halves_alike(task: Task) -> bool:
    """Whether the reference's result for a half depends on neither its place nor its mate."""
    rng, every = np.random.default_rng(0), np.arange(1 << 16, dtype=np.uint32)
    drawn = random_inputs(task, rng, every.size)
    swept = drawn & 0xFFFF | every << 16
    words = np.hstack([drawn, edge_inputs(task, rng), swept[:, task.admits(swept)]])
    order = rng.permutation(words.shape[1])
    repaired = words >> 16 | words[:, order] << 16  # Each half changes its place and its mate.
    return bool(task.admits(repaired).all()) and all(
        np.array_equal(new, np.c_[old[:, 1], old[order, 0]], equal_nan=True)
        for old, new in zip(task.expected(words), task.expected(repaired), strict=True)
    )


def triton_snippet(
    task: Task, program: Program, evidence: str, guard: bool = True, arch: int = 90
) -> str:
    """A `triton.jit` function. A pair is two elements only where it is no matter which two.

    Triton cannot call the original, so with `guard` its PTX is inlined.
    """
    words = *task.inputs, *task.outputs
    pairs = all(isinstance(x, FloatType) and x.shape for x in words) and (
        all(map(_works_on_each_half, program.statements)) or _treats_halves_alike(task)
    )
    types = [(_TRITON_PAIRS if pairs else _TRITON).get(type(x), "tl.uint32") for x in task.outputs]
    arguments = ", ".join(f"x{index}" for index in range(len(task.inputs)))
    constraints = ",".join(["=r"] * len(task.outputs) + ["r"] * len(task.inputs))
    about = about_guard(task, arch) if guard and range_test(task) else ""
    notice = _notice(task, program, evidence, about)
    assembly = _assembly(_body(task, program, guard, arch).text, len(task.outputs), "$")
    if not pairs and any(x.shape for x in words):
        notice += ["", "Each pair of 16-bit floats is one uint32, with its first in the low half."]
    if any(isinstance(x, FloatType) and x.word_range[1] < 1 << 16 for x in words):
        notice += [
            "",
            "A single 16-bit float is the low half of a uint32, whose rest is 0 in an input.",
        ]
    lines = [
        *(f"# {line}".rstrip() for line in notice),
        *("import triton", "import triton.language as tl", "", "", "@triton.jit"),
        f"def {function_name(task)}({arguments}):",
        "    return tl.inline_asm_elementwise(",
        '        asm="""',
        *(f"        {line}" for line in assembly),
        '        """,',
        f'        constraints="{constraints}",',
        f"        args=[{arguments}],",
        f"        dtype={types[0] if len(types) == 1 else '(' + ', '.join(types) + ')'},",
        "        is_pure=True,",
        f"        pack={1 + pairs},",
        "    )",
    ]
    return "".join(f"{line}\n" for line in lines)
