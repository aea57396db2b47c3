"""The file of an exported model: its programs as data, its kernels and its weights."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...compiler.executable.executable import (
    CompiledKernel,
    Executable,
    Launch,
    from_json,
    to_json,
)
from ...compiler.executable.formulas import Formula, Reading, Symbols
from ...files import FileError, Format

MODEL = Format("ptxgym-model", 1)


class Input(NamedTuple):
    """One of the caller's arguments, or an item in one. Without a type it is a constant."""

    name: str
    type: str = ""
    shape: Formula = ()
    constant: Any = None


class Coverage(NamedTuple):
    """The sizes that a program is right for."""

    ranges: Sequence[tuple[int, int]]
    condition: Formula

    def spans(self, sizes: Symbols) -> bool:
        return all(low <= n <= high for (low, high), n in zip(self.ranges, sizes, strict=True))


class Interface(NamedTuple):
    """A program takes weights, then the inputs that are arrays, further weights, and any sizes."""

    first_input: int  # its position
    inputs: Sequence[Input]
    readings: Sequence[Reading]  # of the sizes, from the inputs that are arrays
    allowed: Coverage
    results: Any  # lists and dictionaries of the outputs' numbers
    programs: Sequence[Coverage]  # The first that fits is used.


class Origin(NamedTuple):
    """Where it was exported. Only such a card can run its machine code."""

    name: str
    arch: int
    driver: int = 0  # The CPU device has none.


def _with_kernels(program: Executable, change: Callable[[CompiledKernel], Any]) -> Executable:
    def changed(step: Any) -> Any:
        is_launch = isinstance(step, Launch)
        return dataclasses.replace(step, kernel=change(step.kernel)) if is_launch else step

    return dataclasses.replace(program, steps=tuple(map(changed, program.steps)))


def _stored(data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.uint8)


def save(
    path: Path,
    interface: Interface,
    programs: Sequence[Executable],
    weights: Sequence[np.ndarray],
    origin: Origin,
    machine_code: Mapping[str, bytes],
) -> None:
    """The weights are bytes. The machine code is by PTX, which is stored once for all programs."""
    numbers: dict[str, int] = {}

    def without_text(kernel: CompiledKernel) -> CompiledKernel:
        number = numbers.setdefault(kernel.ptx, len(numbers))
        return dataclasses.replace(kernel, sass="", ptx=str(number))

    arrays = {f"weight{n}": weight for n, weight in enumerate(weights)}
    for n, program in enumerate(programs):
        arrays[f"program{n}"] = _stored(to_json(_with_kernels(program, without_text)).encode())
    for ptx, n in numbers.items():
        arrays[f"ptx{n}"] = _stored(ptx.encode())
        arrays[f"code{n}"] = _stored(machine_code.get(ptx, b""))
    fields = interface._asdict() | {"results": json.dumps(interface.results), "origin": origin}
    shared = max((kernel.shared for x in programs for kernel in x.kernels), default=0)
    counts = {"num_weights": len(weights), "num_kernels": len(numbers), "shared_bytes": shared}
    MODEL.write_arrays(path, fields | counts, arrays, is_packed=False)


class SavedModel:
    def __init__(self, path: Path) -> None:
        fields, arrays = MODEL.read_arrays(path, is_packed=False)
        try:
            inputs, readings, allowed, programs = from_json(
                json.dumps([fields[x] for x in ("inputs", "readings", "allowed", "programs")])
            )
            self.interface = Interface(
                first_input=int(fields["first_input"]),
                inputs=[Input(*x) for x in inputs],
                readings=[Reading(*x) for x in readings],
                allowed=Coverage(*allowed),
                results=json.loads(fields["results"]),
                programs=[Coverage(*x) for x in programs],
            )
            self.origin, self.shared_bytes = Origin(*fields["origin"]), int(fields["shared_bytes"])
            self.weights = [arrays[f"weight{n}"] for n in range(fields["num_weights"])]
            kernels = range(fields["num_kernels"])
            self.texts = [arrays[f"ptx{n}"].tobytes().decode() for n in kernels]
            self.machine_code = [arrays[f"code{n}"].tobytes() for n in kernels]
            self._programs = [arrays[f"program{n}"].tobytes() for n in range(len(programs))]
        except (KeyError, TypeError, ValueError) as error:
            raise FileError(f"{path} is damaged: {type(error).__name__}: {error}") from None

    def program(self, number: int, location: str) -> Executable:
        @functools.cache
        def for_here(kernel: CompiledKernel) -> CompiledKernel:
            return dataclasses.replace(kernel, ptx=self.texts[int(kernel.ptx)], device=location)

        return _with_kernels(from_json(self._programs[number]), for_here)
