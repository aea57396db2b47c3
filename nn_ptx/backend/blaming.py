"""Finds the first kernel whose result is wrong, by checking the arrays between the kernels too."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...compiler.executable.executable import Array, ArrayView, CompiledKernel, Launch, arrays_in
from ...compiler.graph.types import Type
from ...runtime import prepared
from .accuracy import CallCheck, WrongResultError
from .operations import DTYPES
from .programs import Program
from .tracing.listing import Listing
from .trees import tensor_at

_MOST_LINES = 8


class _Inspection:
    """Both sides give the graph's results, and a dictionary of the arrays that are checked."""

    def __init__(self, program: Program, listing: Listing) -> None:
        self._program, self._listing, executable = program, listing, program.executable
        self._launches = [step for step in executable.steps if isinstance(step, Launch)]
        self.writers = {array: n for n, step in enumerate(self._launches) for array in step.writes}
        held = {name: (step, index) for name, step, index in program.held}
        seen = {*range(executable.num_inputs), *arrays_in(executable.outputs)}
        inner = (n for n in sorted(self.writers, key=self.writers.__getitem__) if n not in seen)
        names = {number: executable.array(number).name for number in inner}
        self.checked = {number: held[name] for number, name in names.items() if name in held}
        self._shapes: dict[int, Sequence[int]] = {}

    def eager(self, *inputs: Any) -> Any:
        steps, results = {step for step, _ in self.checked.values()}, {}

        def watched(step: int, call: Callable[[], Any]) -> Any:
            result = call()
            if step in steps:
                results[step] = result if isinstance(result, list | tuple) else [result]
            return result

        outputs = self._listing.run(inputs, watched)
        arrays = {number: results[step][index] for number, (step, index) in self.checked.items()}
        self._shapes = {number: x.shape for number, x in arrays.items()}
        return outputs, arrays

    def _copy(self, number: int, pointer: int) -> Tensor:
        """Without its padding."""
        array: Array = self._program.executable.array(number)
        layout = DTYPES[Type[array.type]], self._shapes[number], array.strides
        return tensor_at(pointer, array.nbytes, torch.device(array.device), *layout).clone()

    def ours(self, *inputs: Any) -> Any:
        arrays, count = {}, itertools.count()

        def around(_: CompiledKernel, launch: prepared.Launch) -> prepared.Launch:
            step = self._launches[next(count)]

            def watched(stream: int, *pointers: int) -> None:
                launch(stream, *pointers)
                for number in self.checked.keys() & step.writes:
                    arrays[number] = self._copy(number, pointers[step.arrays.index(number)])

            return watched

        return self._program.load(around)(list(inputs)), arrays

    def writer_of(self, path: str) -> int | None:
        """The last kernel that writes what a check calls so."""
        executable = self._program.executable
        arrays = {f"input {n}": n for n in executable.changed_inputs}
        arrays |= {f"the result[1][{n}]": n for n in self.checked}
        for n, output in enumerate(executable.outputs):
            arrays |= {f"the result[0][{n}]": output.array} if type(output) is ArrayView else {}
        return self.writers.get(arrays.get(path, -1))


def blamed(
    error: WrongResultError, program: Program, listing: Listing, inputs: Sequence[Any], atol: float
) -> WrongResultError:
    """The same error, with the first kernel that is wrong."""
    inspection = _Inspection(program, listing)
    paths = CallCheck(inspection.eager, inputs).wrong_paths(inspection.ours, atol)
    number = min((x for x in map(inspection.writer_of, paths) if x is not None), default=None)
    if number is None:
        return error
    kernel = program.kernels[number]
    lines = "".join(f"\n    {x}" for x in program.sources_of(kernel)[:_MOST_LINES] if any(x))
    blaming = WrongResultError(f"{error}\nThe first wrong kernel is {kernel.name}{lines}")
    blaming.kernel = kernel
    return blaming
