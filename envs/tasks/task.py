"""A function to find a program for, and the error that is acceptable."""

import math
import numbers
import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from ...grammar import Body
from ...grammar.mask import MAX_INPUTS
from .base import BaseTask, coarse, digest
from .prompt import prompt_for
from .signatures import Parameter
from .types import FloatType, TaskError, WordType

MAX_OUTPUTS = 8
MAX_SOURCE_WORDS = 16  # in and out of a function in CUDA or PTX


class Origin(NamedTuple):
    function: str
    body: Body  # a call of it, in PTX
    signature: tuple[Parameter, ...]
    options: Sequence[str] = ()  # for nvcc
    unit: str = ""  # CUDA source with the function and what it uses
    run: Callable[[np.ndarray], list[np.ndarray]] | None = None  # from words to words
    notes: Sequence[str] = ()  # what was assumed of it
    settings: tuple[Sequence[str], Sequence[str]] = ((), ())  # its folders for headers, and macros
    constants: Sequence[int] = ()  # the words that its PTX names
    unbounded: bool = False  # whether a loop may not end for some input of its types


@dataclass(frozen=True, eq=False)
class Task(BaseTask):
    """An elementwise function of 32-bit words.

    reference: takes one NumPy array for each input, and returns one for each output. Integers have
        their own type, and floats are float64.
    atol, rtol: a float result is right within `atol + rtol * |reference|`, and also when it is the
        reference rounded to nearest. With both at 0, its bits must be those.
    where: a precondition, called like the reference, that returns booleans.
    sample: a function of `rng, n` that returns more inputs, for those that chance would not find.
    banned: opcodes (`"MUFU"`, `"IMAD.HI"`) or PTX instructions (`"cvt"`) that are not allowed.
    baseline: CUDA source whose last `__device__` function is the code to race.
    origin: set by `find_task` for a function in a `.cu` or a `.ptx` file.
    """

    KIND = "an elementwise function"

    reference: Callable[..., Any]
    inputs: Sequence[WordType]
    outputs: Sequence[WordType]
    _: KW_ONLY
    atol: float = 0.0
    rtol: float = 0.0
    where: Callable[..., Any] | None = None
    sample: Callable[[np.random.Generator, int], Any] | None = None
    banned: Sequence[str] = ()
    baseline: str | None = None
    name: str = "task"
    summary: str = ""
    origin: Origin | None = None

    def __post_init__(self) -> None:
        for role, limit in (("inputs", MAX_INPUTS), ("outputs", MAX_OUTPUTS)):
            types, limit = getattr(self, role), MAX_SOURCE_WORDS if self.origin else limit
            if not isinstance(types, list | tuple) or not all(
                isinstance(x, WordType) for x in types
            ):
                raise TaskError(f"{role} must be a list of types, such as [U32()] or [F32(-1, 1)]")
            if not 1 <= len(types) <= limit:
                raise TaskError(f"a task has 1 to {limit} {role}, not {len(types)}")
        for role in ("reference", "where", "sample"):
            function = getattr(self, role)
            if not callable(function) and (function is not None or role == "reference"):
                raise TaskError(f"{role} must be a function, not {type(function).__name__}")
        for role in ("atol", "rtol"):
            value = getattr(self, role)
            if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
                raise TaskError(f"{role} must be a number that is not negative, not {value!r}")
        if self.is_tolerant and not self.gives_floats:
            raise TaskError("atol and rtol apply to float outputs, and this task has none")
        banned = (self.banned,) if isinstance(self.banned, str) else tuple(self.banned)
        if not all(isinstance(name, str) and re.fullmatch(r"[\w.]+", name) for name in banned):
            raise TaskError(f"banned must list opcodes, not {self.banned!r}")
        object.__setattr__(self, "banned", banned)

    @property
    def gives_floats(self) -> bool:
        return any(isinstance(type_, FloatType) for type_ in self.outputs)

    @property
    def is_tolerant(self) -> bool:
        return bool(self.atol or self.rtol)

    @property
    def tolerance(self) -> str:
        """In words."""
        return (
            f"within {self.atol:g} + {self.rtol:g} * |reference|" if self.is_tolerant else "exact"
        )

    def describe(self) -> str:
        """A prompt that asks a language model for a program, which `envs.score` can check."""
        return prompt_for(self)

    def identity(self) -> dict[str, Any]:
        found = self.first_identity()
        if self.origin or not self.gives_floats:
            return found
        parts = []
        for type_, values in self._answers():
            if not isinstance(type_, FloatType):
                parts.append(type_.words(values).tobytes())
            elif self.is_tolerant:  # Only some, since each might fall on the edge of a step.
                parts.append(coarse(values[::13]))
            else:
                parts.append(type_.words(np.where(np.isnan(values), np.nan, values)).tobytes())
        del found["answers"]
        return found | {"values": digest(*parts)}

    def first_identity(self) -> dict[str, Any]:
        if self.origin:  # Its answers may differ between devices, so its text stands for them.
            parts = [(self.baseline or self.origin.body.header).encode()]
        else:
            parts = [type_.words(values).tobytes() for type_, values in self._answers()]
        return {
            "name": self.name,
            "types": f"{list(self.inputs)} -> {list(self.outputs)}",
            "tolerance": [float(self.atol), float(self.rtol)],
            "banned": list(self.banned),
            "answers": digest(*parts),
        }

    def _answers(self) -> list[tuple[WordType, np.ndarray]]:
        """Edge values are combined without a random generator, whose draws may change."""
        edges, steps = enumerate(x.edges() for x in self.inputs), np.arange(4096)
        words = np.stack([x.take(steps // (1 + 3 * i) + i, mode="wrap") for i, x in edges])
        words = words[:, self.admits(words)]
        return list(zip(self.outputs, self.expected(words), strict=True)) if words.size else []

    def expected(self, words: np.ndarray) -> list[np.ndarray]:
        """The reference's values for words of shape [input, n]."""
        if self.origin and self.origin.run:  # On the way through float64, a NaN's bits may change.
            return [x.values(y) for x, y in zip(self.outputs, self.origin.run(words), strict=True)]
        returned = self._call("reference", *self._values(words))
        return _arrays("the reference", returned, self.outputs, words.shape[1])

    def admits(self, words: np.ndarray) -> np.ndarray:
        """Which of the inputs are in range and meet the precondition."""
        inside = np.logical_and.reduce(
            [t.contains(x) for t, x in zip(self.inputs, words, strict=True)]
        )
        if self.where is not None and inside.any():
            met = np.asarray(self._call("where", *self._values(words[:, inside])))
            if met.dtype != bool or met.shape != (inside.sum(),):
                raise TaskError(
                    f"where must return a boolean for each input, not {met.dtype} {met.shape}"
                )
            inside[inside] = met
        return inside

    def sampled(self, rng: np.random.Generator, count: int) -> np.ndarray:
        arrays = _arrays("sample", self._call("sample", rng, count), self.inputs, count)
        return np.stack([type_.words(x) for type_, x in zip(self.inputs, arrays, strict=True)])

    def _values(self, words: np.ndarray) -> list[np.ndarray]:
        return [type_.values(x) for type_, x in zip(self.inputs, words, strict=True)]

    def _call(self, role: str, *arguments: Any) -> Any:
        try:
            with np.errstate(all="ignore"):
                return getattr(self, role)(*arguments)
        except (Exception, SystemExit) as error:
            raise TaskError(f"the task's {role} raised {type(error).__name__}: {error}") from error


def _arrays(who: str, returned: Any, types: Sequence[WordType], count: int) -> list[np.ndarray]:
    stacked = (
        isinstance(returned, np.ndarray) and returned.ndim > 1 and len(returned) == len(types) > 1
    )
    parts = list(returned) if stacked or isinstance(returned, tuple | list) else [returned]
    if len(parts) != len(types):
        raise TaskError(f"{who} must return {len(types)} arrays, and returned {len(parts)}")
    return [_array(who, part, type_, count) for part, type_ in zip(parts, types, strict=True)]


def _array(who: str, part: Any, type_: WordType, count: int) -> np.ndarray:
    name, shape = type(type_).__name__, (count, *type_.shape)
    if not isinstance(part, np.ndarray | np.generic | numbers.Number):
        raise TaskError(f"{who} returned {type(part).__name__}, not a NumPy array")
    array = np.asarray(part)
    if array.shape != shape:
        raise TaskError(
            f"{who} returned shape {array.shape} for {count} inputs; {name} needs {shape}"
        )
    if array.dtype.kind not in ("f" if isinstance(type_, FloatType) else "biu"):
        raise TaskError(f"{who} returned the type {array.dtype} for {name}")
    if isinstance(type_, FloatType):
        return array.astype(np.float64)
    converted = type_.values(type_.words(array))
    if (converted != array).any():
        value = array[converted != array][0]
        raise TaskError(f"{who} returned {value} (type {array.dtype}), which {name} cannot hold")
    return converted
