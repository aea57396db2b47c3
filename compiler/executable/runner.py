"""Runs an executable. Its host has the memory, the streams and the functions to call."""

import dataclasses
import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from ..graph.nodes import Symbol
from .executable import (
    Array,
    ArrayView,
    CallResult,
    CompiledKernel,
    Executable,
    HostCall,
    Launch,
    arrays_in,
)
from .formulas import remembering
from .replaying import KernelGraph, Replayer

Tensor = Any  # the host's object for an array
Getter = Callable[[list[Tensor]], Any]  # It takes the tensors, by their arrays' numbers.


class Lender(Protocol):
    """Of memory for one call. A CUDA graph has less to update if it is the same each time."""

    def take(self, stream: int) -> Tensor: ...
    def give_back(self, stream: int, arena: Tensor) -> None: ...


class Host(Protocol):
    address: Callable[[Tensor], int]
    view: Callable[..., Tensor]  # It takes a tensor, a shape, strides and a further offset.
    tracked_view: Callable[..., Tensor]  # The same, but the host notices writes to the tensor.

    def allocator(self, array: Array) -> Callable[..., Tensor]:
        """If the array has a `source`, the function takes the shape and the strides."""
        ...

    def arena_lender(self, arena: Array) -> Lender: ...
    def stream_getter(self, device: str) -> Callable[[], int]: ...
    def is_capturing(self) -> bool: ...
    def function(self, name: str) -> Callable[..., Any]: ...
    def value_of(self, symbol: Symbol) -> Any: ...
    def conformed(self, tensor: Tensor, array: Array, result: CallResult) -> Tensor: ...


Allocation = tuple[int, Callable[..., Tensor], int | None]  # with the source of its layout
GraphMaker = Callable[[Sequence[CompiledKernel], list[list[int]]], KernelGraph]
_LEAST_REPLAYED = 3  # launches in a row, for a graph to pay
# The caller's own CUDA graph may be replayed at any time, so its kernels must stay loaded.
_captured = set[Callable[..., None]]()
_CUTS, _LEAST_CUT_BYTES = 8, 16 << 20  # about how many there are, and the results between two


class _Step(NamedTuple):
    allocations: list[Allocation]
    action: Callable[[list[Tensor], list[int], list[int]], None]  # on tensors, pointers and streams
    frees: list[int]


def _getter_of(numbers: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(numbers) > 1:
        return operator.itemgetter(*numbers)
    return lambda items: tuple([items[number] for number in numbers])


def _rows(executable: Executable, is_cut: bool) -> Iterator[list[Any]]:
    """Of launches, or of calls. A cut comes before a row would allocate much of the results."""
    allocated = [0] * (len(executable.steps) + 1)
    for number, life in executable.lives.items():
        array = executable.array(number)
        if not array.is_given and array.offset is None and array.alias is None:
            allocated[life.start] += array.nbytes
    most = max(sum(allocated) / _CUTS, _LEAST_CUT_BYTES) if is_cut else math.inf
    row, total = [], 0
    for step, size in zip(executable.steps, allocated, strict=False):
        if row and (type(step) is not type(row[0]) or size and total + size > most):
            yield row
            row, total = [], 0
        row.append(step)
        total += size
    if row:
        yield row


class Runner:
    """`launches` are the kernels, loaded. All that does not change between calls is done here.

    With `make_graph`, each row of launches between two calls is replayed as a CUDA graph. If it
    `frees_inputs`, as a backward pass does, rows are cut so that later results reuse that memory.
    """

    def __init__(
        self,
        executable: Executable,
        host: Host,
        launches: Sequence[Callable[..., None]],
        make_graph: GraphMaker | None = None,
        frees_inputs: bool = False,
    ) -> None:
        self._executable, self._host, self._launches = executable, host, launches
        self._devices = list(dict.fromkeys(kernel.device for kernel in executable.kernels))
        self._stream_getters = list(map(host.stream_getter, self._devices))
        self._arena = len(executable.arrays)  # its number
        self._num_given = executable.num_inputs - len(executable.formulas)
        self._computed = remembering(executable.formulas) if executable.formulas else None
        self._blanks = [None] * (self._arena + 1 - executable.num_inputs)
        self._offsets: dict[int, tuple[int, int]] = {}  # as `_place` gives them, where needed
        self._steps: list[_Step] = []
        self._places: list[_Step] = []  # for each of the executable's steps
        loaded = iter(launches)
        for row in _rows(executable, frees_inputs):
            if not isinstance(row[0], Launch):
                for call in row:
                    self._add(self._call(call))
            elif make_graph and len(row) >= _LEAST_REPLAYED:
                self._add(self._replayed(row, [next(loaded) for _ in row], make_graph), len(row))
            else:
                for launch in row:
                    self._add(self._launch(launch, next(loaded)))
        self._empty_results: list[Allocation] = []
        lives = dict(executable.lives)
        for number, life in executable.lives.items():
            if (owner := executable.array(number).host) is not None:
                lives[owner] = range(lives[owner].start, max(lives[owner].stop, life.stop))
        for number, life in lives.items():
            self._plan_life(number, life)
        launched = {n for step in executable.steps if isinstance(step, Launch) for n in step.arrays}
        self._read_inputs = sorted(
            {n for n in executable.with_wholes(launched) if n < self._num_given}
        )
        self._outputs = list(self._output_getters())
        self._lender = None
        if executable.arena_bytes:
            arena = Array("arena", "U8", (executable.arena_bytes,), (1,), self._devices[0])
            self._lender = host.arena_lender(arena)

    def _add(self, action: Callable[..., None], count: int = 1) -> None:
        self._steps.append(_Step([], action, []))
        self._places += self._steps[-1:] * count

    def _plan_life(self, number: int, life: range) -> None:
        array = self._executable.array(number)
        if array.offset is not None or not array.device:  # A number has no device.
            return
        if not array.is_given and array.alias is None:
            is_used = life.start < len(self._places)
            allocations = self._places[life.start].allocations if is_used else self._empty_results
            allocations.append((number, self._host.allocator(array), array.source))
        if life.stop <= len(self._places):
            self._places[life[-1]].frees.append(number)

    def _output_getters(self) -> Iterator[Getter]:
        """The caller may write to an input or a result while a view of it is saved for later."""
        outputs = self._executable.outputs
        holders = Counter([*range(self._executable.num_inputs), *arrays_in(tuple(outputs))])
        for output in outputs:
            yield self._getter(output, is_tracked=any(holders[x] > 1 for x in arrays_in(output)))

    def _getter(self, value: Any, is_tracked: bool = False) -> Getter:
        if isinstance(value, ArrayView):
            view = self._host.tracked_view if is_tracked else self._host.view
            array = self._executable.array(value.array)
            layout = value.shape, value.strides, value.offset
            source = value.source
            if source == array.source and (source or layout == (array.shape, array.strides, 0)):
                return operator.itemgetter(value.array)
            if source:
                return lambda tensors: view(tensors[value.array], *tensors[source])
            return lambda tensors: view(tensors[value.array], *layout)
        if isinstance(value, tuple):
            items = list(map(self._getter, value))
            return lambda tensors: [item(tensors) for item in items]
        if isinstance(value, Symbol) and value.kind == "input":
            return operator.itemgetter(value.name)
        constant = self._host.value_of(value) if isinstance(value, Symbol) else value
        return lambda _: constant

    def _with_aliases(
        self, row: Sequence[Launch], action: Callable[..., None]
    ) -> Callable[..., None]:
        """An array that takes over a tensor's memory becomes a view of that tensor."""
        made = ((n, self._executable.array(n)) for step in row for n in step.writes)
        aliases = [(number, x) for number, x in made if x.alias is not None and x.offset is None]

        def in_place(tensors: list[Tensor], pointers: list[int], streams: list[int]) -> None:
            for number, array in aliases:
                assert array.alias is not None
                if tensors[number] is None:
                    old = tensors[array.alias]
                    tensors[number] = self._host.view(old, array.shape, array.strides, 0)
                    pointers[number] = pointers[array.alias]
            action(tensors, pointers, streams)

        return in_place if aliases else action

    def _place(self, number: int) -> tuple[int, int]:
        """The number of the tensor in which an array lies, and its offset there."""
        array = self._executable.array(number)
        if array.offset is None:
            return number, 0
        return self._arena if array.host is None else array.host, array.offset

    def _launch(self, step: Launch, launch: Callable[..., None]) -> Callable[..., None]:
        device = self._devices.index(step.kernel.device)
        arguments = _getter_of(step.arrays)
        for number in step.arrays:
            if self._executable.array(number).offset is not None:
                self._offsets[number] = self._place(number)

        def action(_: list[Tensor], pointers: list[int], streams: list[int]) -> None:
            launch(streams[device], *arguments(pointers))

        return self._with_aliases([step], action)

    def _replayed(
        self, row: Sequence[Launch], launches: Sequence[Callable[..., None]], make_graph: GraphMaker
    ) -> Callable[..., None]:
        """They are all on one device."""
        words: dict[int, int] = {}  # by the arrays' numbers

        def argument(number: int) -> tuple[int, int]:
            owner, offset = self._place(number)
            return words.setdefault(owner, len(words)), offset

        arguments = [list(map(argument, step.arrays)) for step in row]
        build = functools.partial(make_graph, [step.kernel for step in row])
        replay, words_of = Replayer(launches, arguments, build), _getter_of(list(words))

        def action(_: list[Tensor], pointers: list[int], streams: list[int]) -> None:
            replay(streams[0], tuple(words_of(pointers)), self._host.is_capturing())

        return self._with_aliases(row, action)

    def _call(self, step: HostCall) -> Callable[..., None]:
        host = self._host
        function = host.function(step.function)
        arguments = self._getter(step.arguments)
        keywords = {name: self._getter(value) for name, value in step.keywords}

        def call(tensors: list[Tensor], pointers: list[int], _: list[int]) -> None:
            given = function(
                *arguments(tensors), **{x: get(tensors) for x, get in keywords.items()}
            )
            given = given if isinstance(given, list | tuple) else [given]
            for tensor, result in zip(given, step.results, strict=False):
                if result:
                    array = self._executable.array(result.array)
                    if array.source:
                        shape, strides, _ = tensors[array.source]
                        array = dataclasses.replace(array, shape=shape, strides=strides)
                    tensor = host.conformed(tensor, array, result)
                    tensors[result.array] = tensor
                    pointers[result.array] = host.address(tensor) if result.is_indexed else 0

        return call

    def __call__(self, inputs: list[Any], addresses: list[int] | None = None) -> list[Any]:
        """It empties the list, so that each input is freed after its last use.

        A caller that has the inputs' addresses saves it the time to find them.
        """
        address = self._host.address
        if addresses is None:
            addresses = [0] * self._num_given
            for number in self._read_inputs:
                addresses[number] = address(inputs[number])
        computed = self._computed(inputs[-1]) if self._computed else ()
        tensors = [*inputs, *computed, *self._blanks]
        pointers: list[Any] = [*addresses, *computed, *self._blanks]
        inputs.clear()
        streams = [get() for get in self._stream_getters]
        if any(streams) and self._host.is_capturing():  # The default stream cannot be captured.
            _captured.update(self._launches)
        if self._lender:
            tensors[-1] = self._lender.take(streams[0])
            pointers[-1] = address(tensors[-1])
        for number, (owner, offset) in self._offsets.items():
            pointers[number] = pointers[owner] + offset
        for allocations, action, frees in self._steps:
            for number, allocate, source in allocations:
                tensors[number] = allocate(*tensors[source][:2]) if source else allocate()
                pointers[number] = address(tensors[number])
            action(tensors, pointers, streams)
            for number in frees:
                tensors[number] = None
        if self._lender:
            self._lender.give_back(streams[0], tensors[-1])
        for number, allocate, _ in self._empty_results:
            tensors[number] = allocate()
        return [get(tensors) for get in self._outputs]
