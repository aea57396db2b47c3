"""Finds the first kernel whose result is wrong, by checking the arrays between the kernels too."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...compiler.executable.executable import Array, ArrayView, CompiledKernel, Launch, arrays_in
from ...compiler.fusion.choices import Cut
from ...compiler.graph.types import Type
from ...compiler.scheduling.rule import Rule
from ...runtime import prepared
from .accuracy import CallCheck, WrongResultError
from .operations import DTYPES
from .options import Options
from .programs import Program, program_for
from .tracing.listing import Listing
from .trees import tensor_at

_MOST_LINES, _MOST_SUSPECTS = 8, 4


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
        self._unchecked = names.keys() - self.checked.keys()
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

    def wrong_arrays(self, inputs: Sequence[Any], atol: float) -> list[int]:
        """Of those that a kernel writes."""
        executable = self._program.executable
        arrays = {f"input {n}": n for n in executable.changed_inputs}
        arrays |= {f"the result[1][{n}]": n for n in self.checked}
        for n, output in enumerate(executable.outputs):
            arrays |= {f"the result[0][{n}]": output.array} if type(output) is ArrayView else {}
        paths = CallCheck(self.eager, inputs).wrong_paths(self.ours, atol)
        return [arrays[path] for path in paths if arrays.get(path) in self.writers]

    def suspects(self, first_wrong: int) -> list[int]:
        """That kernel, and those whose results reach it unchecked, such as partial sums."""
        suspects = {first_wrong}
        for number in range(first_wrong, -1, -1):
            if number in suspects:
                read = set(self._launches[number].arrays) & self._unchecked
                suspects.update(self.writers[array] for array in read)
        return sorted(number for number in suspects if number <= first_wrong)


class _Unfused(Rule):
    """Stores each operation's result, so that each can be checked."""

    def stores(self, cut: Cut) -> bool:
        return True

    def fuses(self) -> bool:
        return False


def _first_wrong_step(
    listing: Listing, inputs: Sequence[Any], layouts: Sequence[Any], options: Options
) -> int | None:
    """None if each operation is right by itself."""
    unfused = dataclasses.replace(options, agent=_Unfused(), measurements=0)
    program = program_for(listing, layouts, unfused)
    steps = {name: step for name, step, _ in program.held}
    wrong = _Inspection(program, listing).wrong_arrays(inputs, options.atol)
    names = (program.executable.array(number).name for number in wrong)
    return min((steps[name] for name in names if name in steps), default=None)


def _described(program: Program, kernel: CompiledKernel) -> str:
    lines = (f"\n    {x}" for x in program.sources_of(kernel)[:_MOST_LINES] if any(x))
    return kernel.name + "".join(lines)


def blamed(
    error: WrongResultError,
    program: Program,
    listing: Listing,
    inputs: Sequence[Any],
    layouts: Sequence[Any],
    options: Options,
) -> WrongResultError:
    """The same error, with the first kernel that is wrong."""
    inspection = _Inspection(program, listing)
    if not (wrong := inspection.wrong_arrays(inputs, options.atol)):
        return error
    first_wrong = min(inspection.writers[array] for array in wrong)
    suspects = [program.kernels[number] for number in inspection.suspects(first_wrong)]
    if len(suspects) > 1:
        step = _first_wrong_step(listing, inputs, layouts, options)
        suspects = [kernel for kernel in suspects if step in kernel.steps][:1] or suspects
    *others, kernel = suspects
    message = f"{error}\nThe first wrong kernel is {_described(program, kernel)}"
    for other in others[-_MOST_SUSPECTS:]:
        message += f"\nor one whose result cannot be checked: {_described(program, other)}"
    blaming = WrongResultError(message)
    blaming.kernel = kernel
    return blaming
