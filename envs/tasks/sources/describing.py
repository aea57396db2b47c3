"""Learns a function's types from the compiler: their names, and the numbers inside each."""

import io
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from elftools.elf.elffile import ELFFile

from ....runtime.toolchain import compile_for_debugging
from ..signatures import includes_for
from ..types import BF16, F16, F32, S32, U32, TaskError, WordType
from .extraction import Choice

_LARGEST = 4096  # bytes in one object
_DESCRIBER = """
template <class T> struct ptxgym_bare { using type = T; };
template <class T> struct ptxgym_bare<const T> : ptxgym_bare<T> {};
template <class T> struct ptxgym_bare<volatile T> : ptxgym_bare<T> {};
template <> struct ptxgym_bare<void> { using type = unsigned char; };
template <class T> struct ptxgym_object : ptxgym_bare<T> {};
template <class T> struct ptxgym_object<T*> : ptxgym_bare<T> {};
template <class T> struct ptxgym_object<T&> : ptxgym_bare<T> {};
template <class T> struct ptxgym_object<T&&> : ptxgym_bare<T> {};
template <int I, class T> struct ptxgym_part { T object; };
template <int I, class T> __device__ void ptxgym_take(ptxgym_part<I, T> part) {}
template <int I, int Alignment, class T> __device__ void ptxgym_name(const void** out) {
    out[2 * I] = __PRETTY_FUNCTION__;
    out[2 * I + 1] = (const void*)&ptxgym_take<I, typename ptxgym_object<T>::type>;
}
template <int I> __device__ void ptxgym_each(const void**) {}
template <int I, class T, class... More> __device__ void ptxgym_each(const void** out) {
    ptxgym_name<I, alignof(typename ptxgym_object<T>::type), T>(out);
    ptxgym_each<I + 1, More...>(out);
}
template <class R, class... A> __device__ void ptxgym_names(R (*f)(A...), const void** out) {
    out[-1] = (const void*)f;
    ptxgym_each<0, R, A...>(out);
}
template <class T> __device__ T&& ptxgym_any();
"""
_PICKER = """
template <class F> struct ptxgym_pick;
template <class... A> struct ptxgym_pick<void(A...)> {{
    using type = decltype({name}(ptxgym_any<A>()...)) (*)(A...);
}};
{opening} using ptxgym_picked = ::ptxgym_pick<void({parameters})>::type; {closing}
"""
_FLOAT, _BOOLEAN, _SIGNED = 4, 2, (5, 6)  # DWARF's encodings
_HALVES = {"__half": F16, "__half_raw": F16, "__nv_bfloat16": BF16, "__nv_bfloat16_raw": BF16}


class Leaf(NamedTuple):
    """A number within an object. One of 8 bytes has the type of its high word."""

    offset: int
    size: int
    type: WordType


class Described(NamedTuple):
    cuda: str
    size: int  # of the object, which for a pointer is one element
    alignment: int
    leaves: list[Leaf] | str  # or what is wrong with the type


def integer(size: int, signed: bool) -> WordType:
    bits = 8 * min(size, 4)
    return S32(-(1 << bits - 1), (1 << bits - 1) - 1) if signed else U32(0, (1 << bits) - 1)


def _value(entry: Any, name: str, default: Any = None) -> Any:
    found = entry.attributes.get(f"DW_AT_{name}")
    return default if found is None else found.value


def _type_of(entry: Any) -> Any:
    entry = entry.get_DIE_from_attribute("DW_AT_type")
    plain = entry.tag not in ("DW_TAG_typedef", "DW_TAG_const_type", "DW_TAG_volatile_type")
    return entry if plain else _type_of(entry)


def _size(type_: Any) -> int:
    if type_.tag != "DW_TAG_array_type":
        return _value(type_, "byte_size", 8)
    return _size(_type_of(type_)) * math.prod(_value(x, "count", 0) for x in type_.iter_children())


def _offset(member: Any) -> int:
    """Its location is an expression: one operator, and a number in base 128."""
    place = _value(member, "data_member_location", 0)
    if isinstance(place, int):
        return place
    return sum((x & 127) << 7 * at for at, x in enumerate(place[1:]))


def _leaves(type_: Any, start: int) -> Iterator[Leaf]:
    tag, size = type_.tag.removeprefix("DW_TAG_"), _size(type_)
    name, encoding = _value(type_, "name", b"").decode(), _value(type_, "encoding")
    if name in _HALVES:
        yield Leaf(start, 2, _HALVES[name](finite=False))
    elif tag == "base_type" and (size > 8 or (encoding, size) == (_FLOAT, 8)):
        raise TaskError(name)
    elif tag == "base_type" and encoding in (_FLOAT, _BOOLEAN):
        floats = F32(finite=False) if size == 4 else F16(finite=False)
        yield Leaf(start, size, floats if encoding == _FLOAT else U32(0, 1))
    elif tag in ("base_type", "enumeration_type"):
        yield Leaf(start, size, integer(size, encoding in _SIGNED or encoding is None and size > 2))
    elif tag == "array_type":
        element = _type_of(type_)
        for at in range(0, size, _size(element)):
            yield from _leaves(element, start + at)
    elif tag in ("structure_type", "class_type", "union_type"):
        members = [
            x for x in type_.iter_children() if x.tag in ("DW_TAG_member", "DW_TAG_inheritance")
        ]
        members = [x for x in members if _value(x, "declaration") is None]
        if any(_value(x, "bit_size") for x in members):
            raise TaskError(f"{name}, which has bit fields")
        if tag == "union_type":  # Any member may be the one in use, so its bits count.
            yield from (Leaf(start + at, 1, integer(1, False)) for at in range(size))
        for member in members * (tag != "union_type"):
            yield from _leaves(_type_of(member), start + _offset(member))
    else:
        raise TaskError("a pointer inside another type")


def _spelled(name: str) -> str:
    name = name.replace("__nv_bool", "bool")
    name = re.sub(r" ?__restrict__|<unnamed>::", "", name).replace("unsigned int", "unsigned")
    return re.sub(r" ([*&])", r"\1", name)


def describe(unit: str, choice: Choice, arch: int, options: Sequence[str]) -> list[Described]:
    """The result, and then each parameter. Raises `ToolError` if the unit does not build."""
    text, pointer = _DESCRIBER, f"&{choice.name}"
    if choice.parameters is not None:
        opening, closing = " ".join(choice.namespaces), "}" * len(choice.namespaces)
        text += _PICKER.format(**choice._asdict(), opening=opening, closing=closing)
        path = [x for x in re.findall(r"\w+", opening) if x not in ("namespace", "inline")]
        pointer = f"static_cast<{'::'.join([*path, 'ptxgym_picked'])}>({pointer})"
    text += (
        f"__global__ void ptxgym_describe(const void** out) {{ ptxgym_names({pointer}, out); }}\n"
    )
    cubin = compile_for_debugging(includes_for(unit + text) + unit + text, arch, *options)
    debugging = ELFFile(io.BytesIO(cubin)).get_dwarf_info(relocate_dwarf_sections=False)
    objects = {
        int(found[1]): _type_of(next(entry.iter_children()))
        for part in debugging.iter_CUs()
        for entry in part.iter_DIEs()
        if entry.has_children
        and (found := re.match(rb"ptxgym_part<\D*(\d+)", _value(entry, "name", b"")))
    }
    pattern = rb"ptxgym_name\(.*?\) \[with int I = (\d+); int Alignment = (\d+); T = ([^\0]*)\]\0"
    described = {}
    for index, alignment, name in re.findall(pattern, cubin):
        type_ = objects[int(index)]
        try:
            if _size(type_) > _LARGEST:
                raise TaskError(f"larger than {_LARGEST:,} bytes")
            leaves = list(_leaves(type_, 0))
        except TaskError as error:
            leaves = str(error)
        described[int(index)] = Described(
            _spelled(name.decode()), _size(type_), int(alignment), leaves
        )
    return [described[index] for index in sorted(described)]
