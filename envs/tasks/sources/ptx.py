"""Calls a `.func` of a PTX module as a task's reference."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ....grammar import Body
from ....grammar.ptx import PtxError, parse_ptx, syntax
from ...symbolic.values import Unsupported, unknown
from ..signatures import Parameter, places
from ..task import Origin
from ..types import BF16, F16, F32, S32, U32, BF16x2, F16x2, FloatType, TaskError, WordType
from .describing import Leaf, integer
from .effects import Effect, Effects, effects_of, output_slots, pointed_to, slots_for, tiled
from .wrapping import without_entries

_BY_SIZE = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "unsigned long long"}
_BY_SIZE |= {12: "uint3", 16: "uint4"}
_FLOATS = {"f32": F32, "f16x2": F16x2, "bf16x2": BF16x2, "f16": F16, "bf16": BF16}
TYPES: dict[str, WordType] = {"u32": U32(), "s32": S32()}
TYPES |= {name: type_(finite=False) for name, type_ in _FLOATS.items()}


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
    for x in _accesses(function):
        address = x.operands[x.opcode == "ld"]
        if isinstance(address, syntax.Address) and address.base == syntax.Name(variable.name):
            seen.append(x.modifiers[-1])
    return next((TYPES[name] for name in seen if name in TYPES), U32())


def _accesses(function: syntax.Function) -> list[syntax.Instruction]:
    code = function.body.walk() if function.body else ()
    return [x for x in code if isinstance(x, syntax.Instruction) and x.opcode in ("ld", "st")]


def _effects(
    module: syntax.Module, function: syntax.Function
) -> tuple[Effects, list[Effect | None]]:
    """For each parameter of 64 bits that is used as a pointer, what is done there."""
    pointers = {at for at, x in enumerate(function.parameters) if x.size == 8 and not x.shape}
    while True:
        regions = {at: pointed_to(function.parameters[at].name) for at in sorted(pointers)}
        arguments = [
            regions.get(at) or unknown(8 * x.size) for at, x in enumerate(function.parameters)
        ]
        effects = effects_of(module, function, arguments)
        found = dict(zip(regions, effects.of_parameters, strict=True))
        numbers = {at for at, x in regions.items() if x in effects.as_numbers or not found[at].end}
        if not numbers:
            return effects, [found.get(at) for at in range(len(arguments))]
        pointers -= numbers


def _by_value(function: syntax.Function, variable: syntax.Variable, is_result: bool) -> Parameter:
    size, type_ = variable.size, _guess(function, variable)
    if variable.type == "f64" or size not in _BY_SIZE:
        raise TaskError(
            f"{variable.name} of {function.name} has {8 * size} bits, which cannot be handled: "
            "use integers, floats of up to 32 bits, and structures of up to four words"
        )
    if size < 4:
        type_ = type_ if isinstance(type_, FloatType) else integer(size, variable.type[0] == "s")
    is_long = size == 8 and not variable.shape
    leaves = [Leaf(0, 8, U32())] if is_long else tiled([Leaf(0, min(size, 4), type_)], 4, size)
    slots = tuple(slots_for(leaves, range(size), not is_result))
    cuda = type_.cuda if size == 4 else _BY_SIZE[size]
    role = "result" if is_result else "value"
    return Parameter(cuda, role, slots * (not is_result), slots * is_result, size, size & -size)


def _by_pointer(function: syntax.Function, effect: Effect) -> Parameter:
    used = {x.modifiers[-1] for x in _accesses(function) if not {"param", "local"} & {*x.modifiers}}
    type_ = TYPES["f32"] if used == {"f32"} else U32()
    leaves = tiled([Leaf(0, 4, type_)], 4, effect.end)
    inputs, outputs = slots_for(leaves, effect.read, inputs=True), output_slots(leaves, effect)
    return Parameter(f"{type_.cuda}*", "pointer", tuple(inputs), tuple(outputs), 4 * len(leaves))


def _retyped(signature: list[Parameter], given: Sequence[str], name: str) -> list[Parameter]:
    count = sum(len(places(signature, x)) for x in (True, False))
    if len(given) != count or set(given) - set(TYPES):
        raise TaskError(
            f"--types needs {count} of {', '.join(TYPES)} for {name}: its inputs, then its outputs"
        )
    types = (TYPES[x] for x in given)
    for side in ("inputs", "outputs"):
        for at, parameter in enumerate(signature):
            slots = tuple(x._replace(type=next(types)) for x in getattr(parameter, side))
            cuda = parameter.cuda
            if slots and parameter.size == 4:
                cuda = slots[0].type.cuda + "*" * (parameter.role == "pointer")
            signature[at] = parameter._replace(cuda=cuda, **{side: slots})
    return signature


def _calling(function: syntax.Function, signature: Sequence[Parameter]) -> str:
    """PTX that calls it on `%in0`... and sets `%out0`..."""
    variables = [*function.results, *function.parameters]
    own, lines, last = [f"ptxgym_{at}" for at in range(len(variables))], [], []
    for name, variable, parameter in zip(own, variables, signature, strict=True):
        bits = 8 * variable.size
        shape = f".align {variable.align} .b8 {name}[{variable.size}]"
        lines.append(f".{variable.space} {shape if variable.shape else f'.b{bits} {name}'};")
        if parameter.role == "pointer":
            lines.append(
                f".local .align 16 .b8 {name}_room[{parameter.size}]; .reg .b64 {name}_at;"
            )
            lines.append(f"mov.u64 {name}_at, {name}_room; cvta.local.u64 {name}_at, {name}_at;")
            in_memory = variable.space == "param"
            last.append(
                f"st.param.b64 [{name}], {name}_at;" if in_memory else f"mov.b64 {name}, {name}_at;"
            )

    def moves(inputs: bool) -> Iterator[str]:
        for index, (at, slot) in enumerate(places(signature, inputs)):
            word, name, variable = f"%{'in' if inputs else 'out'}{index}", own[at], variables[at]
            type_ = f"{'s' if isinstance(slot.type, S32) else 'u'}{8 * slot.size}"
            if signature[at].role == "pointer" or variable.space == "param":
                space = "local" if signature[at].role == "pointer" else "param"
                place = f"[{name}{'_room' * (space == 'local')}+{slot.offset}]"
                put = f"st.{space}.{type_} {place}, {word};"
                get = f"ld.{space}.{type_} {word}, {place};"
            elif variable.size == 8 and slot.is_high:
                pair = f"{{{word[: -len(str(index))]}{index - 1}, {word}}}"
                put, get = f"mov.b64 {name}, {pair};", f"mov.b64 {pair}, {name};"
            elif variable.size < 8:
                put, get = f"cvt.{type_}.u32 {name}, {word};", f"cvt.u32.{type_} {word}, {name};"
            else:
                continue  # A low word moves with its high one.
            yield put if inputs else get

    results = ", ".join(own[: len(function.results)])
    arguments = ", ".join(own[len(function.results) :])
    call = f"call {f'({results}), ' * bool(results)}{function.name}, ({arguments});"
    return "\n".join([*lines, *last, *moves(inputs=True), call, *moves(inputs=False)])


def from_ptx(path: Path, text: str, name: str | None, types: Sequence[str]) -> Origin:
    """A parameter of 64 bits is a pointer if the function uses it as one, and else an integer."""
    try:
        module = parse_ptx(text)
        function = _function(path, module, name)
        signature = [_by_value(function, x, is_result=True) for x in function.results]
        effects, pointed = _effects(module, function)
    except PtxError as error:
        raise TaskError(f"{path}: {error}") from None
    except Unsupported as error:
        raise TaskError(f"{name or path} cannot be a task: {error}") from None
    for variable, effect in zip(function.parameters, pointed, strict=True):
        signature.append(
            _by_pointer(function, effect) if effect else _by_value(function, variable, False)
        )
    name = name or function.name
    signature = _retyped(signature, types, name) if types else signature
    inputs, outputs = (len(places(signature, x)) for x in (True, False))
    body = Body(_calling(function, signature), inputs, outputs, without_entries(text))
    return Origin(name, body, tuple(signature), notes=effects.notes, unbounded=effects.unbounded)
