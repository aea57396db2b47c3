"""A plan as plain data, which can be printed, checked, stored and run."""

import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...runtime import prepared
from ...runtime.tensor_maps import TensorMap
from ..graph.buffers import Shape, storage_size_of
from ..graph.graph import require
from ..graph.nodes import Symbol
from ..graph.types import Type
from .formulas import Formula


@dataclass(frozen=True)
class CompiledKernel:
    name: str  # of its entry
    operations: Sequence[str]
    steps: Sequence[int]  # the numbers of those operations, with its anchors' first
    schedule: str
    sass: str
    ptx: str
    grid: int
    block: int
    device: str
    sizes: Sequence[int | None]  # of its arrays, in bytes. A number has None.
    bytes_moved: int
    shared: int = 0  # bytes of dynamic shared memory
    maps: Sequence[tuple[int, TensorMap]] = ()  # each with its array's position
    multiplications: int = 0  # on the tensor cores
    precision: str = ""
    overlaps: bool = False  # the end of the launch before it
    lengths: Sequence[tuple[int, int, int]] = ()  # as in `prepared.Shape`
    numbers: Sequence[int] = ()  # likewise

    @property
    def shape(self) -> prepared.Shape:
        maps = [(array, TensorMap(*fields)) for array, fields in self.maps]
        launch = self.grid, self.block, self.shared, maps, self.overlaps
        return prepared.Shape(*launch, self.lengths, self.numbers)


@dataclass(frozen=True)
class Array:
    """Unless it says otherwise, it is allocated for its first step, and freed after its last."""

    name: str
    type: str
    shape: Shape
    strides: Shape
    device: str
    is_given: bool = False  # as an input, or by a call
    offset: int | None = None  # in the arena, or in its host
    alias: int | None = None  # the array whose memory it takes over
    source: int | None = None  # the input that has its real shape and strides, if they vary
    host: int | None = None  # the input that it is a slice of, or lies in once nobody needs that

    @property
    def is_slice(self) -> bool:
        return self.is_given and self.host is not None

    @property
    def nbytes(self) -> int:
        return storage_size_of(self.shape, self.strides) * Type[self.type].size

    def __str__(self) -> str:
        memory = "the arena" if self.host is None else f"array {self.host}"
        where = "" if self.offset is None else f", at {self.offset} in {memory}"
        where += "" if self.alias is None else f", in array {self.alias}"
        return f"{self.name} {self.type}{list(self.shape)} on {self.device}{where}"


@dataclass(frozen=True)
class ArrayView:
    array: int
    shape: Shape
    strides: Shape
    offset: int
    source: int | None = None  # the input that has the real ones, if they vary


def arrays_in(value: Any) -> Iterator[int]:
    if isinstance(value, ArrayView):
        yield value.array
    elif isinstance(value, tuple):
        for item in value:
            yield from arrays_in(item)


@dataclass(frozen=True)
class Launch:
    kernel: CompiledKernel
    arrays: tuple[int, ...]  # its arguments
    writes: tuple[int, ...]

    def __str__(self) -> str:
        return f"launch {self.kernel.grid} x {self.kernel.block} threads: {self.kernel.schedule}"


@dataclass(frozen=True)
class CallResult:
    array: int
    type: Symbol  # the host's own
    is_indexed: bool  # Then it must lie as announced. Otherwise it is only handed on.


@dataclass(frozen=True)
class HostCall:
    """Its arguments are tuples of views, numbers and symbols."""

    function: str
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    results: tuple[CallResult | None, ...]

    @property
    def writes(self) -> tuple[int, ...]:
        return tuple(result.array for result in self.results if result)

    @property
    def arrays(self) -> tuple[int, ...]:
        return *arrays_in((self.arguments, self.keywords)), *self.writes

    def __str__(self) -> str:
        return f"call {self.function}"


@dataclass(frozen=True)
class Executable:
    """Steps refer to arrays by number. A step depends on the earlier ones that share its arrays."""

    arrays: tuple[Array | None, ...] = ()  # The inputs come first. One that no step reads is None.
    num_inputs: int = 0
    arena_bytes: int = 0
    steps: tuple[Launch | HostCall, ...] = ()
    outputs: tuple[Any, ...] = ()
    # They give the last inputs. Before those comes the tuple of the call's sizes, if there are any.
    formulas: tuple[Formula, ...] = ()

    @property
    def kernels(self) -> list[CompiledKernel]:
        return [step.kernel for step in self.steps if isinstance(step, Launch)]

    @property
    def changed_inputs(self) -> list[int]:
        return sorted({n for step in self.steps for n in step.writes if n < self.num_inputs})

    @functools.cached_property
    def lives(self) -> dict[int, range]:
        """The steps during which each array is needed. Returning counts as one more step."""
        lives: dict[int, range] = {}
        for at, arrays in enumerate(
            [*(step.arrays for step in self.steps), arrays_in(self.outputs)]
        ):
            for number in self.with_wholes(arrays):
                lives[number] = range(lives[number].start if number in lives else at, at + 1)
        return lives

    def with_wholes(self, numbers: Iterable[int]) -> Iterator[int]:
        """Whoever needs a slice also needs its input."""
        for number in numbers:
            array = self.array(number)
            yield from (number, array.host or 0) if array.is_slice else (number,)

    def array(self, number: int) -> Array:
        array = self.arrays[number]
        assert array
        return array

    def __str__(self) -> str:
        lines = [f"array {number}: {array}" for number, array in enumerate(self.arrays) if array]
        for step in self.steps:
            reads = [number for number in step.arrays if number not in step.writes]
            lines.append(f"{step}\n    reads {reads}, writes {list(step.writes)}")
        return "\n".join([*lines, f"return {list(arrays_in(self.outputs))}"])


_RECORDS = Array, ArrayView, CallResult, CompiledKernel, Executable, HostCall, Launch, Symbol
_TEXTS, _LONG_TEXT = ("sass", "ptx"), 64


def to_json(value: Any) -> str:
    """Of an executable, or of lists that hold some.

    A model's layers repeat their kernels, so a long text that comes again is only a number.
    """
    numbers: dict[str, int] = {}

    def once(text: str) -> str | int:
        if text in numbers:
            return numbers[text]
        if len(text) >= _LONG_TEXT:
            numbers[text] = len(numbers)
        return text

    def fields(record: Any) -> dict[str, Any]:
        own = {name: getattr(record, name) for name in record.__dataclass_fields__}
        own |= {name: once(own[name]) for name in _TEXTS if name in own}
        return {"record": type(record).__name__, **own}

    return json.dumps(value, default=fields)


def from_json(text: str | bytes) -> Any:
    kinds = {kind.__name__: kind for kind in _RECORDS}
    texts: list[str] = []

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    def record(fields: dict[str, Any]) -> Any:
        for name in (name for name in _TEXTS if name in fields):
            if isinstance(fields[name], int):
                fields[name] = texts[fields[name]]
            elif len(fields[name]) >= _LONG_TEXT:
                texts.append(fields[name])
        return kinds[fields.pop("record")](**{name: frozen(x) for name, x in fields.items()})

    return frozen(json.loads(text, object_hook=record))


def _validate_arena(executable: Executable) -> None:
    starts, ends, stops = np.zeros((3, len(executable.arrays)), np.int64)  # of those placed so far
    occupants: dict[int, int] = {}  # the latest in each host
    for number, life in executable.lives.items():
        array = executable.array(number)
        if array.is_slice:
            end = (array.offset or 0) + array.nbytes
            require(end <= executable.array(array.host or 0).nbytes, array, "outgrows its host")
        elif array.host is not None:
            before = occupants.get(array.host, array.host)
            is_free = executable.lives[before].stop <= life.start or before == array.alias
            require(is_free, array, f"overwrites array {before}")
            require(array.nbytes <= executable.array(array.host).nbytes, array, "outgrows its host")
            occupants[array.host] = number
        elif array.offset is not None:
            end = array.offset + array.nbytes
            require(end <= executable.arena_bytes, array, "passes the end of the arena")
            hit = np.flatnonzero((stops > life.start) & (starts < end) & (ends > array.offset))
            require({*hit} <= {array.alias}, array, f"overwrites array {hit}")
            starts[number], ends[number], stops[number] = array.offset, end, life.stop


def validate(executable: Executable) -> None:
    """Nothing is read before it is written, or overwritten while it is live."""
    for number, life in executable.lives.items():
        array = executable.array(number)
        first = executable.steps[life.start : life.start + 1]
        is_input = number < executable.num_inputs or array.is_slice
        is_written = is_input or first and number in first[0].writes
        require(is_written or not array.nbytes, array, "is read before it is written")
        if array.alias is not None:
            is_last = executable.lives[array.alias].stop == life.start + 1
            require(is_last, array, "overwrites an array that is still needed")
    _validate_arena(executable)
