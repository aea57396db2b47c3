"""Compiles a `__device__` function from a file as it stands, and finds what it takes and gives."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ....grammar.ptx import PtxError, parse_ptx
from ....runtime.toolchain import ToolError, compile_cuda
from ...symbolic.values import Unsupported
from ..signatures import ARGUMENTS, Parameter, call_text, includes_for
from ..task import Origin
from ..types import TaskError
from .describing import Described, describe
from .effects import Effect, effects_of, output_slots, pointed_to, slots_for, tiled
from .extraction import Choice, Extract, as_given
from .preprocessing import MAIN, definitions, preprocess, search_path, whole_source
from .wrapping import cuda_body

_FLAGS = ("--expt-relaxed-constexpr", "--extended-lambda", "-w")
_REPAIRS = 12  # rounds of leaving out what does not build
_SMALL = 16  # bytes. All of an argument this small is an input, whether it is used or not.


class Unit(NamedTuple):
    """Source that builds, and the function in it."""

    text: str
    options: tuple[str, ...]
    function: str
    types: list[Described]
    notes: tuple[str, ...] = ()


def _errors(error: ToolError) -> list[str]:
    lines = str(error).removeprefix("nvcc: ").splitlines()
    return [x for x in lines if re.search(r"\b(error|fatal)\b", x)] or lines[:1]


def _extracted(
    extract: Extract, choice: Choice, head: str, arch: int, options: tuple[str, ...]
) -> Unit | str:
    """The unit, or the error that stands in its way."""
    errors, last = list[tuple[str, set[str]]](), []
    for _ in range(_REPAIRS):
        text = head + extract.text()
        try:
            return Unit(text, options, choice.name, describe(text, choice, arch, options))
        except ToolError as error:
            last = _errors(error)
            errors += map(extract.located, last)
            if not extract.drop(last):
                break
    # The last error names what was left out, and an earlier one says why it was.
    missed = " ".join([choice.name, *last])
    return next((x for x, names in errors if any(y in missed for y in names)), errors[-1][0])


def _unit(
    path: Path,
    text: str,
    wanted: str | None,
    folders: Sequence[Path],
    macros: Sequence[str],
    arch: int,
    after: str,
) -> Unit:
    before = after.replace("#line 1\n", '#line 1 "reference"\n', 1) + f'#line 1 "{MAIN}"\n'
    whole = before * bool(after) + whole_source(text, macros)
    options = (*_FLAGS, *search_path(folders))
    try:
        source = preprocess(whole, arch, options)
    except ToolError as error:
        raise TaskError(
            f"cannot compile {path}: {_errors(error)[0].replace(MAIN, str(path))}"
        ) from None
    absent = ", ".join(source.missing[:6]) + ", ..." * (len(source.missing) > 6)
    cause = ""
    for standard in ((), ("-std=c++20",)):
        extract = Extract(str(path), source)
        if (choice := extract.choose(wanted)) is None:
            cause = extract.not_found
            break
        found = _extracted(extract, choice, definitions(macros), arch, (*options, *standard))
        if isinstance(found, Unit):
            note = f"these headers were not found, and it builds without them: {absent}"
            return found._replace(notes=(note,) * bool(absent))
        cause = cause or found
    choice = choice or as_given(wanted or "")
    try:
        return Unit(whole, options, choice.name, describe(whole, choice, arch, options))
    except ToolError:
        cause = cause.replace(MAIN, str(path))
    if "ptxgym_names" in cause or cause.startswith("ptxgym("):
        cause = f"{wanted} names no one function: give all that picks it, as in f<4>(int, float)"
    hint = f"; these headers were not found, and -I names their folder: {absent}" * bool(absent)
    raise TaskError(f"cannot compile {path}: {cause}{hint}")


def _bare(index: int, type_: Described, function: str) -> Parameter:
    """Without its slots."""
    where = f"parameter {index} of {function}" if index else f"the result of {function}"
    if isinstance(type_.leaves, str):
        raise TaskError(
            f"{where} is {type_.leaves}, which cannot be handled: use integers, floats of up to "
            "32 bits, and structures and arrays of those"
        )
    mark = re.search(r"[*&](?=$|\)\[)", type_.cuda)
    if mark and not index:
        raise TaskError(f"{function} returns a pointer or a reference, which cannot be handled")
    role = {"*": "pointer", "&": "reference"}[mark[0]] if mark else "value" if index else "result"
    return Parameter(type_.cuda, role, size=type_.size, alignment=type_.alignment)  # pyright: ignore[reportArgumentType]


def _with_slots(parameter: Parameter, type_: Described, effect: Effect) -> Parameter:
    assert not isinstance(type_.leaves, str)
    everything, leaves = range(type_.size), tiled(type_.leaves, type_.size, effect.end)
    if parameter.role == "result":
        return parameter._replace(outputs=tuple(slots_for(leaves, everything, inputs=False)))
    is_value = parameter.role == "value"
    is_constant = parameter.role == "reference" and parameter.cuda.startswith("const")
    is_whole = (is_value or is_constant) and type_.size <= _SMALL
    read = effect.read.union(everything if is_whole else ())
    return parameter._replace(
        inputs=tuple(slots_for(leaves, read, inputs=True)),
        outputs=() if is_value else tuple(output_slots(leaves, effect)),
        size=max(type_.size, *(x.offset + x.size for x in leaves), effect.end),
        alignment=type_.alignment if is_value else max(type_.alignment, effect.alignment),
    )


def _origin(unit: Unit, name: str, arch: int) -> Origin:
    numbered = [(at, x) for at, x in enumerate(unit.types) if at or x.cuda != "void"]
    bare = [_bare(at, x, name) for at, x in numbered]
    rooms = [f"ptxgym_{at}" for at, _ in numbered]
    # The compiler knows nothing of these pointers, so all that is done with them is in the PTX.
    kernel = f"ptxgym_effects({', '.join(f'char* {x}' for x in rooms)})"
    text = f'{unit.text}{ARGUMENTS}extern "C" __global__ void {kernel} {{\n'
    text += f"{call_text(unit.function, bare, rooms)}\n}}\n"
    module = parse_ptx(compile_cuda(includes_for(text) + text, arch, *unit.options))
    regions = [
        pointed_to(f"parameter {at}", x.size * (x.role != "pointer"))
        for (at, _), x in zip(numbered, bare, strict=True)
    ]
    effects = effects_of(module, module.functions["ptxgym_effects"], regions)
    if effects.as_numbers:
        raise Unsupported(f"it tests or computes with the address in {effects.as_numbers[0].name}")
    signature = tuple(map(_with_slots, bare, (x for _, x in numbered), effects.of_parameters))
    body = cuda_body(unit.text, unit.function, signature, arch, unit.options)
    notes = (*unit.notes, *effects.notes)
    origin = Origin(unit.function, body, signature, unit.options, unit.text)
    return origin._replace(notes=notes, unbounded=effects.unbounded)


def from_cuda(
    path: Path,
    text: str,
    wanted: str | None,
    folders: Sequence[Path],
    macros: Sequence[str],
    arch: int,
    after: str = "",
) -> Origin:
    unit = _unit(path, text, wanted, folders, macros, arch, after)
    try:
        return _origin(unit, unit.function, arch)
    except ToolError as error:
        raise TaskError(f"cannot compile a call of {unit.function}: {_errors(error)[0]}") from None
    except (Unsupported, PtxError) as error:
        raise TaskError(f"{unit.function} cannot be a task: {error}") from None
