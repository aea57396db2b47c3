"""Finds out from nvcc what a `__device__` function takes and gives."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...runtime import Device
from ...runtime.toolchain import ToolError, compile_cuda
from ..baseline import cuda_body, device_functions
from ..signatures import HEADERS, Parameter, places
from ..task import MAX_OUTPUTS, Origin
from ..types import F32, S32, U32, BF16x2, F16x2, TaskError, WordType
from .running import Runner

_NARROW: dict[str, WordType] = {
    "bool": U32(0, 1),
    "unsigned char": U32(0, 255),
    "unsigned short": U32(0, 65535),
    "char": S32(-128, 127),
    "signed char": S32(-128, 127),
    "short": S32(-32768, 32767),
}
# Each type's words, and how many it has.
_WHOLE: dict[str, tuple[WordType, int]] = {
    **{x.cuda: (x, 1) for x in (U32(), S32(), F32(), F16x2(), BF16x2())},
    **{
        f"{x}{n}": (y, n)
        for x, y in (("uint", U32()), ("int", S32()), ("float", F32()))
        for n in (2, 3, 4)
    },
    **dict.fromkeys(("uchar4", "char4", "ushort2", "short2"), (U32(), 1)),
}
# Behind a pointer these fill whole words.
_PACKED: dict[str, WordType] = {"__half": F16x2(), "__nv_bfloat16": BF16x2()}
_PACKED |= dict.fromkeys(_NARROW, U32())
_REFUSED = ("double", "long", "unsigned long", "long long", "unsigned long long")
_TYPES = ["another type", "void", *dict.fromkeys([*_WHOLE, *_PACKED, *_REFUSED])]
_ROLES = ("value", "pointer", "reference", "constant pointer")
_DESCRIBER = """
template <class T> struct ptxgym_type {{ enum {{ code = 0, role = 0 }}; }};
{types}
template <class T> struct ptxgym_type<const T> : ptxgym_type<T> {{}};
template <class T> struct ptxgym_type<const T&> : ptxgym_type<T> {{}};
template <class T> struct ptxgym_type<T*> {{ enum {{ code = ptxgym_type<T>::code, role = 1 }}; }};
template <class T> struct ptxgym_type<T&> {{ enum {{ code = ptxgym_type<T>::code, role = 2 }}; }};
template <class T> struct ptxgym_type<const T*> {{ enum {{ code = 0, role = 3 }}; }};
template <class T> __device__ int ptxgym_name() {{
    using Type = ptxgym_type<T>;
    asm volatile("// ptxgym %0 %1" :: "n"((int)Type::code), "n"((int)Type::role));
    return 0;
}}
template <class R, class... A> __device__ void ptxgym_names(R (*)(A...)) {{
    int each[] = {{ptxgym_name<R>(), ptxgym_name<A>()...}};
    (void)each;
}}
extern "C" __global__ void ptxgym_describe() {{ ptxgym_names(&{function}); }}
"""


def _definitions(macros: Sequence[str]) -> str:
    """They go in the source, because nvcc hands its own arguments to a shell."""
    lines = []
    for macro in macros:
        found = re.fullmatch(r"([A-Za-z_]\w*(?:\([\w, ]*\))?)(?:=(.*[^\\\n]|))?", macro, re.ASCII)
        if not found:
            raise TaskError(f"-D takes NAME or NAME=VALUE, not {macro[:60]!r}")
        lines.append(f"#define {found[1]} {1 if found[2] is None else found[2]}\n")
    return "".join(lines)


def _search_path(folders: Sequence[Path]) -> tuple[str, ...]:
    """The first is the file's own folder, which is left out if nvcc would misread its name."""
    options = []
    for index, folder in enumerate(folders):
        if not folder.is_dir():
            raise TaskError(f"-I {folder} is not a folder")
        if not re.search(r'[$`",\\\n]', name := folder.resolve().as_posix()):
            options.append(f"-I{name}")
        elif index:
            raise TaskError(f"nvcc would misread the folder {name!r}: rename it, or link to it")
    return tuple(options)


def _complaint(path: Path, function: str, error: ToolError) -> TaskError:
    lines = str(error).removeprefix("nvcc: ").splitlines()
    first = next((x for x in lines if re.search(r"\b(error|fatal)\b", x)), lines[0])
    if "ptxgym_names" in first:
        first = f"{function} is overloaded or a template: name one, as in {function}<4>, or wrap it"
    elif first.startswith("ptxgym(") and "undefined" in first:
        first = f"it has no function named {function}"
    return TaskError(f"cannot compile {path}: {first.replace('input.cu', str(path))}")


def _declared(
    source: str, function: str, arch: int, options: Sequence[str]
) -> list[tuple[str, str]]:
    """The type and role of the result, and then of each parameter."""
    types = "\n".join(
        f"template <> struct ptxgym_type<{name}> {{ enum {{ code = {code}, role = 0 }}; }};"
        for code, name in list(enumerate(_TYPES))[1:]
    )
    describer = _DESCRIBER.format(types=types, function=function)
    ptx = compile_cuda(HEADERS + source + describer, arch, *options)
    return [(_TYPES[int(x)], _ROLES[int(y)]) for x, y in re.findall(r"// ptxgym (\d+) (\d)", ptx)]


def _parameter(where: str, name: str, role: str) -> tuple[Parameter, WordType]:
    if role == "constant pointer":
        raise TaskError(f"{where} is a pointer to inputs: pass them by value")
    if role == "pointer" and name in _WHOLE | _PACKED:
        type_ = _PACKED.get(name) or _WHOLE[name][0]
        return Parameter(name, role, tuple(range(2 * MAX_OUTPUTS))), type_
    assert role in ("value", "result", "reference", "pointer")
    if name in _NARROW:
        return Parameter(name, role, narrow=True), _NARROW[name]
    if name not in _WHOLE:
        raise TaskError(
            f"{where} is {name}, which cannot be handled: use integers of up to 32 bits, float, "
            "__half2, __nv_bfloat162, or vectors such as uint4"
        )
    return Parameter(name, role, tuple(range(_WHOLE[name][1]))), _WHOLE[name][0]


def _written(runner: Runner, inputs: Sequence[WordType], name: str) -> list[bool]:
    """Which output words the function sets, from two runs with different old contents."""
    words = [type_.draw(np.random.default_rng(index), 256) for index, type_ in enumerate(inputs)]
    fills = [np.full(256, x, np.uint32) for x in (0x5AC3963C, 0xA53C69C3)]
    first, second = (runner.words([*words, fill]) for fill in fills)
    written = [bool((a == b).all()) for a, b in zip(first, second, strict=True)]
    for set_, a, b in zip(written, first, second, strict=True):
        if not set_ and not ((a == fills[0]).all() and (b == fills[1]).all()):
            raise TaskError(
                f"{name} reads an output before it writes it, or does not always write a whole "
                "32-bit word of it"
            )
    return written


def from_cuda(
    path: Path,
    text: str,
    function: str | None,
    folders: Sequence[Path],
    macros: Sequence[str],
    device: Device,
) -> tuple[Origin, list[WordType], list[WordType], str]:
    """The compiled function, its inputs and outputs, and the source to race."""
    defined = list(dict.fromkeys(device_functions(text)))
    if function is None and len(defined) != 1:
        raise TaskError(f"name a __device__ function, as in {path}:{(defined or ['name'])[-1]}")
    function = function or defined[0]
    if re.search(rf"__global__[^(){{}};]*\b{re.escape(function)}\s*\(", text):
        raise TaskError(f"{function} is a kernel: name a __device__ function that it calls")
    source, options = (
        f'{_definitions(macros)}#line 1\n{text}\n#line 1 "ptxgym"\n',
        _search_path(folders),
    )
    try:
        (result, result_role), *declared = _declared(source, function, device.arch, options)
        if result_role != "value":
            raise TaskError(f"{function} returns a pointer or a reference, which cannot be handled")
        pairs = [
            _parameter(f"the result of {function}", result, "result")
            for _ in range(result != "void")
        ]
        pairs += [
            _parameter(f"parameter {at} of {function}", *x) for at, x in enumerate(declared, 1)
        ]
        inputs = [type_ for x, type_ in pairs if x.role == "value" for _ in x.words]
        if not inputs:
            raise TaskError(f"{function} takes no input by value")
        signature = [parameter for parameter, _ in pairs]
        if any(x.role in ("pointer", "reference") for x in signature):
            probe = cuda_body(source, function, signature, device.arch, options, filled=True)
            written = iter(_written(Runner(function, probe, device), inputs, function))
            signature = [
                x
                if x.role == "value"
                else x._replace(words=tuple(y for y in x.words if next(written)))
                for x in signature
            ]
        if not places(signature, inputs=False):
            raise TaskError(f"{function} gives no result, and writes none through a pointer")
        body = cuda_body(source, function, signature, device.arch, options)
    except ToolError as error:
        raise _complaint(path, function, error) from None
    outputs = [
        y for x, (_, y) in zip(signature, pairs, strict=True) if x.role != "value" for _ in x.words
    ]
    return Origin(function, body, tuple(signature), options), inputs, outputs, source
