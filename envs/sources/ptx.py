"""Calls a `.func` of a PTX module as a task's reference."""

import re
from collections.abc import Sequence
from pathlib import Path

from ...grammar import Body
from ...grammar.ptx import PtxError, parse_ptx, syntax
from ..baseline import without_entries
from ..signatures import plain_signature
from ..task import Origin
from ..types import F32, S32, U32, BF16x2, F16x2, TaskError, WordType
from .running import refuse_other_effects

TYPES: dict[str, WordType] = {"u32": U32(), "s32": S32(), "f32": F32()}
TYPES |= {"f16x2": F16x2(), "bf16x2": BF16x2()}


def _function(path: Path, module: syntax.Module, name: str | None) -> syntax.Function:
    defined = [x for x in module.functions.values() if x.body and not x.is_entry]
    # nvcc mangles a name unless it is extern "C".
    named = [x for x in defined if x.name == name] or [
        x for x in defined if name is None or re.match(rf"_ZL?{len(name)}{re.escape(name)}", x.name)
    ]
    if len(named) != 1:
        listed = ", ".join(x.name for x in (named or defined)[:8]) or "none"
        raise TaskError(f"name one .func of {path}, as in {path}:NAME; it has {listed}")
    return named[0]


def _guess(function: syntax.Function, variable: syntax.Variable) -> WordType:
    """By its declaration, or else by how the function loads or stores it."""
    seen = [variable.type]
    for x in function.body.walk() if function.body else ():
        if isinstance(x, syntax.Instruction) and x.opcode in ("ld", "st"):
            address = x.operands[x.opcode == "ld"]
            if isinstance(address, syntax.Address) and address.base == syntax.Name(variable.name):
                seen.append(x.modifiers[-1])
    return next((TYPES[name] for name in seen if name in TYPES), U32())


def _named_types(given: Sequence[str], count: int, name: str) -> list[WordType]:
    if len(given) != count or set(given) - set(TYPES):
        raise TaskError(
            f"--types needs {count} of {', '.join(TYPES)} for {name}: its inputs, then its outputs"
        )
    return [TYPES[x] for x in given]


def from_ptx(
    path: Path, text: str, name: str | None, types: Sequence[str]
) -> tuple[Origin, list[WordType], list[WordType]]:
    """A parameter of 64 bits is taken for a pointer to one output."""
    try:
        module = parse_ptx(text)
    except PtxError as error:
        raise TaskError(f"{path}: {error}") from None
    function = _function(path, module, name)
    name, lines, after, inputs, outputs = name or function.name, [], [], [], []
    assert function.body
    code = [x for x in function.body.walk() if isinstance(x, syntax.Instruction)]
    refuse_other_effects(
        name, " ".join(f"{x.opcode}.{'.'.join(x.modifiers)} {x.operands}" for x in code)
    )
    variables = [*function.results, *function.parameters]
    for index, variable in enumerate(variables):
        own, is_result = f"ptxgym_{index}", index < len(function.results)
        if variable.size != 4 and (is_result or variable.size != 8 or variable.type == "f64"):
            raise TaskError(
                f"{variable.name} of {name} has {8 * variable.size} bits, which cannot be "
                "handled: use 32-bit words, and pointers for more outputs"
            )
        shape = "[4]" * bool(variable.shape)
        declared = f".align 4 .b8 {own}{shape}" if shape else f".b{8 * variable.size} {own}"
        lines.append(f".{variable.space} {declared};")
        in_memory, out = variable.space == "param", f"%out{len(outputs)}"
        if is_result:
            after.append(f"ld.param.b32 {out}, [{own}];" if in_memory else f"mov.b32 {out}, {own};")
            outputs.append(_guess(function, variable))
            continue
        value = f"%in{len(inputs)}"
        if variable.size == 8:
            value = f"{own}_address"
            lines.insert(0, f".local .align 4 .b32 {own}_room; .reg .b64 {value};")
            lines.append(f"mov.u64 {value}, {own}_room; cvta.local.u64 {value}, {value};")
            after.append(f"ld.local.b32 {out}, [{own}_room];")
            stored = [
                x.modifiers[-1] for x in code if x.opcode == "st" and "param" not in x.modifiers
            ]
            outputs.append(F32() if stored and set(stored) == {"f32"} else U32())
        else:
            inputs.append(_guess(function, variable))
        move = "st.param.b{} [{}], {};" if in_memory else "mov.b{} {}, {};"
        lines.append(move.format(8 * variable.size, own, value))
    if types:
        named = _named_types(types, len(inputs) + len(outputs), name)
        inputs, outputs = named[: len(inputs)], named[len(inputs) :]
    own = [f"ptxgym_{index}" for index in range(len(variables))]
    results, arguments = (
        ", ".join(own[: len(function.results)]),
        ", ".join(own[len(function.results) :]),
    )
    lines.append(f"call {f'({results}), ' * bool(results)}{function.name}, ({arguments});")
    body = Body("\n".join(lines + after), len(inputs), len(outputs), without_entries(text))
    return Origin(name, body, tuple(plain_signature(inputs, outputs))), inputs, outputs
