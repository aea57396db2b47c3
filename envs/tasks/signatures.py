"""How a CUDA function's parameters carry a task's words."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from ...grammar import Body
from .types import S32, FloatType, WordType

# What a source may use without including it, by the names that give it away.
_HEADERS = {
    r"bfloat16": "cuda_bf16.h",
    r"half|__h[a-z]|\bh2?(exp|log|sqrt|rcp|tanh)": "cuda_fp16.h",
    r"fp8": "cuda_fp8.h",
    r"int\w*_t\b|INT\d+_M": "cstdint",
    r"(FLT|DBL)_[A-Z]": "cfloat",
    r"CUDART_[A-Z_]+_F": "math_constants.h",
    r"\bassert\b": "cassert",
    r"numeric_limits": "limits",
    r"std::(is_|enable_if|conditional|make_)": "type_traits",
}
# An argument of any type, from the bytes that hold its object.
ARGUMENTS = """
template <class T> struct ptxgym_as { static __device__ T& at(char* p) { return *(T*)p; } };
template <class T> struct ptxgym_as<T&> : ptxgym_as<T> {};
template <class T> struct ptxgym_as<T&&> { static __device__ T&& at(char* p) { return (T&&)*p; } };
template <class T> struct ptxgym_as<T*> { static __device__ T* at(char* p) { return (T*)p; } };
"""


def includes_for(source: str) -> str:
    return "".join(f"#include <{x}>\n" for name, x in _HEADERS.items() if re.search(name, source))


class Slot(NamedTuple):
    """The bytes of a parameter that one word carries. A narrow integer is extended to the word."""

    offset: int
    size: int
    type: WordType
    is_high: bool = False  # of a 64-bit integer, whose low word is the slot before
    always: bool = True  # An output that is not always written is an input too.

    @property
    def carrier(self) -> str:
        if self.size == 4:
            return "unsigned"
        sign = "signed" if isinstance(self.type, S32) else "unsigned"
        return f"{sign} {'char' if self.size == 1 else 'short'}"


class Parameter(NamedTuple):
    cuda: str  # its type as declared
    role: Literal["value", "result", "pointer", "reference"]
    inputs: tuple[Slot, ...] = ()
    outputs: tuple[Slot, ...] = ()
    size: int = 4  # of its object, and all that the function reaches from there
    alignment: int = 4

    def declared(self, name: str) -> str:
        head, bracket, tail = re.split(r"(?<=[&*])(\))(?=\[)|$", self.cuda, maxsplit=1)
        return f"{head}{name}){tail}" if bracket else f"{head} {name}"


def plain_signature(inputs: Sequence[WordType], outputs: Sequence[WordType]) -> list[Parameter]:
    """One output is returned, and several go through pointers."""

    def parameter(type_: WordType, role: Literal["value", "result", "pointer"]) -> Parameter:
        size = type_.bits * len(type_.fields) // 8 if isinstance(type_, FloatType) else 4
        slots = (Slot(0, size, type_),)
        reads, writes = (slots, ()) if role == "value" else ((), slots)
        return Parameter(type_.cuda + "*" * (role == "pointer"), role, reads, writes, size, size)

    role = "pointer" if len(outputs) > 1 else "result"
    return [parameter(x, "value") for x in inputs] + [parameter(x, role) for x in outputs]


def names(signature: Sequence[Parameter]) -> list[str]:
    """The variables: x0 and so on, and y0 and so on for those that hold outputs."""
    letters = ["y" if x.outputs else "x" for x in signature]
    return [f"{x}{letters[:at].count(x)}" for at, x in enumerate(letters)]


def places(signature: Sequence[Parameter], inputs: bool) -> list[tuple[int, Slot]]:
    """For each input or each output: its parameter's number, and its slot."""
    return [
        (at, slot) for at, x in enumerate(signature) for slot in (x.inputs if inputs else x.outputs)
    ]


def to_word(word: str, bytes_: str, slot: Slot) -> str:
    if slot.size == 4:
        return f"memcpy(&{word}, {bytes_} + {slot.offset}, 4);"
    copy = f"memcpy(&part, {bytes_} + {slot.offset}, {slot.size});"
    return f"{{ {slot.carrier} part; {copy} {word} = part; }}"


def from_word(word: str, bytes_: str, slot: Slot) -> str:
    if slot.size == 4:
        return f"memcpy({bytes_} + {slot.offset}, &{word}, 4);"
    return (
        f"{{ {slot.carrier} part = {word}; memcpy({bytes_} + {slot.offset}, &part, {slot.size}); }}"
    )


def narrowed(body: Body, signature: Sequence[Parameter]) -> Body:
    """Each word goes through its slot's type, as it does in a call."""

    def cuts(name: str, inputs: bool) -> list[str]:
        slots = enumerate(slot for _, slot in places(signature, inputs))
        signs = [(at, "s" if isinstance(x.type, S32) else "u", x.size) for at, x in slots]
        return [
            f"cvt.{sign}32.{sign}{8 * size} %{name}{at}, %{name}{at};"
            for at, sign, size in signs
            if size < 4
        ]

    return replace(body, text="\n".join([*cuts("in", True), body.text, *cuts("out", False)]))


def call_text(function: str, signature: Sequence[Parameter], rooms: Sequence[str]) -> str:
    """A statement that calls it on the bytes in `rooms`. It needs `ARGUMENTS`."""
    pairs = list(zip(signature, rooms, strict=True))
    arguments = (f"ptxgym_as<{x.cuda}>::at({y})" for x, y in pairs if x.role != "result")
    call = f"{function}({', '.join(arguments)})"
    for room in (room for x, room in pairs if x.role == "result"):
        return f"auto ptxgym_result = {call}; memcpy({room}, &ptxgym_result, sizeof ptxgym_result);"
    return f"{call};"
