"""Runs an executable. Its host has the memory, the streams and the functions to call."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from ..graph.nodes import Symbol
from .executable import Array, ArrayView, CallResult, Executable, HostCall, Launch
from .formulas import remembering

Tensor = Any  # the host's object for an array
Getter = Callable[[list[Tensor]], Any]  # It takes the tensors, by their arrays' numbers.


class Host(Protocol):
    address: Callable[[Tensor], int]
    view: Callable[..., Tensor]  # It takes a tensor, a shape, strides and a further offset.

    def allocator(self, array: Array) -> Callable[..., Tensor]:
        """If the array has a `source`, the function takes the shape and the strides."""
        ...

    def stream_getter(self, device: str) -> Callable[[], int]: ...
    def function(self, name: str) -> Callable[..., Any]: ...
    def value_of(self, symbol: Symbol) -> Any: ...
    def conformed(self, tensor: Tensor, array: Array, result: CallResult) -> Tensor: ...


class _Step(NamedTuple):
    allocations: list[tuple[int, Callable[..., Tensor], int | None]]  # with the layouts' sources
    action: Callable[[list[Tensor], list[int], list[int]], None]  # on tensors, pointers and streams
    frees: list[int]


class Runner:
    """`launches` are the kernels, loaded. All that does not change between calls is done here."""

    def __init__(
        self, executable: Executable, host: Host, launches: Sequence[Callable[..., None]]
    ) -> None:
        self._executable, self._host = executable, host
        self._devices = list(dict.fromkeys(kernel.device for kernel in executable.kernels))
        self._stream_getters = list(map(host.stream_getter, self._devices))
        loaded = iter(launches)
        actions = [
            self._launch(step, next(loaded)) if isinstance(step, Launch) else self._call(step)
            for step in executable.steps
        ]
        self._steps = [_Step([], action, []) for action in actions]
        self._empty_results: list[tuple[int, Callable[..., Tensor], int | None]] = []
        self._offsets: list[tuple[int, int]] = []
        for number, life in executable.lives.items():
            self._plan_life(number, life)
        launched = {n for step in executable.steps if isinstance(step, Launch) for n in step.arrays}
        self._num_given = executable.num_inputs - len(executable.formulas)
        self._read_inputs = sorted(number for number in launched if number < self._num_given)
        self._computed = remembering(executable.formulas) if executable.formulas else None
        self._blanks = [None] * (len(executable.arrays) - executable.num_inputs)
        self._outputs = list(map(self._getter, executable.outputs))
        if self._offsets:
            arena = Array("arena", "U8", (executable.arena_bytes,), (1,), self._devices[0])
            self._allocate_arena = host.allocator(arena)

    def _plan_life(self, number: int, life: range) -> None:
        array = self._executable.array(number)
        if array.offset is not None:
            self._offsets.append((number, array.offset))
            return
        if not array.is_given and array.alias is None:
            is_used = life.start < len(self._steps)
            allocations = self._steps[life.start].allocations if is_used else self._empty_results
            allocations.append((number, self._host.allocator(array), array.source))
        if life.stop <= len(self._steps) and array.device:  # A number has no device.
            self._steps[life[-1]].frees.append(number)

    def _getter(self, value: Any) -> Getter:
        if isinstance(value, ArrayView):
            array = self._executable.array(value.array)
            layout = value.shape, value.strides, value.offset
            source = value.source
            if source == array.source and (source or layout == (array.shape, array.strides, 0)):
                return operator.itemgetter(value.array)
            if source:
                return lambda tensors: self._host.view(tensors[value.array], *tensors[source])
            return lambda tensors: self._host.view(tensors[value.array], *layout)
        if isinstance(value, tuple):
            items = list(map(self._getter, value))
            return lambda tensors: [item(tensors) for item in items]
        if isinstance(value, Symbol) and value.kind == "input":
            return operator.itemgetter(value.name)
        constant = self._host.value_of(value) if isinstance(value, Symbol) else value
        return lambda _: constant

    def _launch(self, step: Launch, launch: Callable[..., None]) -> Callable[..., None]:
        device = self._devices.index(step.kernel.device)
        number = step.arrays[-1]
        alone = slice(number, number + 1)
        arguments = operator.itemgetter(*step.arrays if step.arrays[1:] else [alone])
        made = self._executable.array(number)

        def plain(_: list[Tensor], pointers: list[int], streams: list[int]) -> None:
            launch(streams[device], *arguments(pointers))

        def in_place(tensors: list[Tensor], pointers: list[int], streams: list[int]) -> None:
            assert made.alias is not None
            tensors[number] = self._host.view(tensors[made.alias], made.shape, made.strides, 0)
            pointers[number] = pointers[made.alias]
            launch(streams[device], *arguments(pointers))

        takes_over = made.alias in step.arrays and made.offset is None
        return in_place if takes_over else plain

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

    def __call__(self, inputs: list[Any]) -> list[Any]:
        """It empties the list, so that each input is freed after its last use."""
        computed = self._computed(inputs[-1]) if self._computed else ()
        tensors = [*inputs, *computed, *self._blanks]
        inputs.clear()
        address = self._host.address
        pointers: list[Any] = [*[0] * self._num_given, *computed, *self._blanks]
        for number in self._read_inputs:
            pointers[number] = address(tensors[number])
        if self._offsets:
            start = address(_arena := self._allocate_arena())  # The name keeps it alive.
            for number, offset in self._offsets:
                pointers[number] = start + offset
        streams = [get() for get in self._stream_getters]
        for allocations, action, frees in self._steps:
            for number, allocate, source in allocations:
                tensors[number] = allocate(*tensors[source][:2]) if source else allocate()
                pointers[number] = address(tensors[number])
            action(tensors, pointers, streams)
            for number in frees:
                tensors[number] = None
        for number, allocate, _ in self._empty_results:
            tensors[number] = allocate()
        return [get(tensors) for get in self._outputs]
