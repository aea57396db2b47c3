"""A kernel's parameters, and the check of each argument against its parameter."""

import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..grammar.ptx.syntax import Function, PtxError

MAX_PARAMETER_BYTES = 32764
_FLOAT_CODES = {"f16": "<e", "f32": "<f", "f64": "<d"}


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str  # "bytes" for a structure or an array
    offset: int
    size: int

    def __str__(self) -> str:
        return f"{self.name} ({f'{self.size} bytes' if self.type == 'bytes' else '.' + self.type})"

    @cached_property
    def takes_pointer(self) -> bool:
        return self.type in ("u64", "s64", "b64")

    def encode(self, value: Any) -> bytes:
        """The bytes of a scalar argument. Raises ValueError with the reason if it does not fit."""
        floating = "f" in self.type
        if isinstance(value, np.generic):
            untyped = self.type in ("bytes", f"b{8 * self.size}")
            if value.itemsize != self.size or not (
                untyped or floating == (value.dtype.kind == "f")
            ):
                raise ValueError(f"a {value.dtype} does not fit it")
            return value.tobytes()
        if self.type == "bytes":
            if not isinstance(value, bytes) or len(value) != self.size:
                raise ValueError(f"pass a NumPy record or bytes, {self.size} bytes long")
            return value
        if not isinstance(value, (int, float)):
            raise ValueError(f"a {type(value).__name__} is neither a number nor an array")
        try:
            if self.type in _FLOAT_CODES:
                return struct.pack(_FLOAT_CODES[self.type], value)
            if isinstance(value, int) and not floating:
                # nvcc declares signed parameters as unsigned, so either range is right.
                return value.to_bytes(self.size, "little", signed=value < 0)
        except (OverflowError, struct.error):
            raise ValueError(f"{value} is out of its range") from None
        raise ValueError(f"a Python {type(value).__name__} does not fit it")


@dataclass(frozen=True)
class Signature:
    name: str
    parameters: tuple[Parameter, ...]
    max_threads: int = 1024
    required_block: tuple[int, ...] = ()
    cluster: tuple[int, ...] = (1, 1, 1)

    @classmethod
    def of(cls, entry: Function, start: int = 0) -> "Signature":
        x, y, z = (*entry.directives.get("maxntid", (1024,)), 1, 1, 1)[:3]
        required = entry.directives.get("reqntid", ())
        required = (*required, 1, 1)[:3] if required else ()
        cluster = (*entry.directives.get("reqnctapercluster", ()), 1, 1, 1)[:3]
        parameters = lay_out_parameters(entry, start)
        return cls(entry.name, parameters, min(x * y * z, 1024), required, cluster)

    @property
    def size(self) -> int:
        return self.parameters[-1].offset + self.parameters[-1].size if self.parameters else 0


def lay_out_parameters(entry: Function, start: int = 0) -> tuple[Parameter, ...]:
    """`start` is the address of the first byte, from which alignments count."""
    parameters, end = [], 0
    for variable in entry.parameters:
        offset = end + -(start + end) % variable.align
        end = offset + variable.size
        if end > MAX_PARAMETER_BYTES:
            raise PtxError(f"the parameters pass {MAX_PARAMETER_BYTES:,} bytes", variable.line)
        type_ = "bytes" if variable.shape or variable.vector > 1 else variable.type
        parameters.append(Parameter(variable.name, type_, offset, variable.size))
    return tuple(parameters)
