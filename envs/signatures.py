"""How a CUDA function's parameters carry a task's words."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from .types import WordType

HEADERS = "#include <cuda_bf16.h>\n#include <cuda_fp16.h>\n"


class Parameter(NamedTuple):
    cuda: str  # its type, without `*` or `&`
    role: Literal["value", "result", "pointer", "reference"]
    words: tuple[int, ...] = (0,)  # the places within it that are inputs or outputs
    narrow: bool = False  # an integer of fewer than 32 bits, which is converted and not copied

    def declared(self, name: str) -> str:
        return f"{self.cuda}{ {'pointer': '*', 'reference': '&'}.get(self.role, '') } {name}"

    def bytes_at(self, name: str, word: int) -> str:
        return f"(char*){'&' * (self.role != 'pointer')}{name} + {4 * word}"


def plain_signature(inputs: Sequence[WordType], outputs: Sequence[WordType]) -> list[Parameter]:
    """One output is returned, and several go through pointers."""
    role = "pointer" if len(outputs) > 1 else "result"
    return [Parameter(x.cuda, "value") for x in inputs] + [Parameter(x.cuda, role) for x in outputs]


def places(signature: Sequence[Parameter], inputs: bool) -> list[tuple[str, Parameter, int]]:
    """For each input or each output: its variable's name, its parameter and its word."""
    return [
        (f"{'x' if inputs else 'y'}{index}", parameter, word)
        for index, parameter in enumerate(x for x in signature if (x.role == "value") == inputs)
        for word in parameter.words
    ]


def names(signature: Sequence[Parameter]) -> list[str]:
    """The variables, as `places` names them."""
    counts, found = {"x": 0, "y": 0}, []
    for parameter in signature:
        letter = "x" if parameter.role == "value" else "y"
        found.append(f"{letter}{counts[letter]}")
        counts[letter] += 1
    return found


def to_word(word: str, name: str, parameter: Parameter, at: int) -> str:
    if parameter.narrow:
        return f"{word} = (unsigned){name};"
    return f"memcpy(&{word}, {parameter.bytes_at(name, at)}, 4);"


def from_word(word: str, name: str, parameter: Parameter, at: int) -> str:
    if parameter.narrow:
        return f"{name} = ({parameter.cuda}){word};"
    return f"memcpy({parameter.bytes_at(name, at)}, &{word}, 4);"
