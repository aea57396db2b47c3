"""An answer in any of the three languages, as PTX and its calls at given sizes."""

import math
import re
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from ...grammar.kernels import Kernel, lower_kernel, parse_kernel
from ...grammar.kernels.checks import largest
from ...grammar.kernels.lowering import ENTRY
from ...grammar.kernels.program import Loop, walk
from ...grammar.ptx import parse_ptx
from ...runtime import LaunchError
from ...runtime.isolated import Call, Isolated
from ...runtime.parameters import Signature
from ..tasks.kernel_task import KernelTask, Sizes
from .cuda import Translation, translated
from .expressions import dtype_of, evaluated
from .quoting import with_ptx_lines, with_source_lines
from .reply import LAUNCH_FORM, AnswerError, Launch, Scratch, code_of, comments_of

_SCRATCH_BYTES, _SCRATCH_AN_ELEMENT = 64 << 20, 128  # The limit grows with the problem.


class Outcome(NamedTuple):
    """One way in which a decision about sizes or indices can come out."""

    kernel: str  # the entry whose code or grid it is of, if any
    place: str  # in words
    number: int
    is_of_grid: bool = False


class Program(NamedTuple):
    ptx: str
    calls: list[Call]
    scratch: dict[str, tuple[str, int]]  # the type and the count of each array
    outcomes: set[Outcome]  # those that the sizes settle before anything runs

    @property
    def threads(self) -> int:
        return sum(math.prod((*call.grid, *call.block)) for call in self.calls)

    def nbytes(self, task: KernelTask) -> dict[str, int]:
        """Returns the bytes of each array that its calls can name, at the task's own sizes."""
        own = {name: task.nbytes([name], task.sizes) for name in task.shapes.arrays}
        return own | {name: np.dtype(x).itemsize * n for name, (x, n) in self.scratch.items()}

    @property
    def entries(self) -> list[str]:
        return list(dict.fromkeys(call.kernel for call in self.calls))


class Answer(ABC):
    has_any_sizes = True
    has_own_results = False  # whether lowering has proved that no two threads write one result
    is_compiled_once = True  # for all sizes

    @abstractmethod
    def at(self, sizes: Sizes) -> Program: ...

    def explained(self, fault: str, program: Program) -> str:
        return with_ptx_lines(fault, program.ptx)


class _InOurLanguage(Answer):
    is_compiled_once = False

    def __init__(self, task: KernelTask, kernel: Kernel) -> None:
        if any(task.dtype(name) != "float32" for name in task.shapes.arrays):
            raise AnswerError("the kernel language has float32 arrays only: write CUDA C++ or PTX")
        self._task, self._kernel, self.has_own_results = task, kernel, not kernel.arrays

    def at(self, sizes: Sizes) -> Program:
        lowered = lower_kernel(self._kernel, self._task.shapes, sizes)
        return _with_all_arrays(self._task, *lowered)._replace(outcomes=self._outcomes(sizes))

    def _outcomes(self, sizes: Sizes) -> set[Outcome]:
        """Notes whether each loop repeats, each statement can run, and each guard can fail."""
        outcomes = set[Outcome]()
        for item, around in walk(self._kernel.body):
            if isinstance(item, Loop):
                place = f"the loop over {item.extent} / {item.divisor}"
                ways = [item.count(sizes) > 1]
            else:
                counts = {loop.index: loop.count(sizes) for loop in around}
                guards = [(x.given(sizes), limit.given(sizes).constant) for x, limit in item.guards]
                place, ways = f"`{item}`", [all(x.constant < limit for x, limit in guards)]
                ways += [largest(x, counts) >= limit for x, limit in guards]
            outcomes |= {Outcome("", place, n) for n, way in enumerate(ways) if way}
        return outcomes


class _Specialised(Answer):
    """PTX as `train` writes it, with the task's sizes built in."""

    has_any_sizes = False

    def __init__(self, program: Program) -> None:
        self._program = program

    def at(self, sizes: Sizes) -> Program:
        return self._program


def _with_all_arrays(task: KernelTask, ptx: str, grid: int, block: int) -> Program:
    call = Call(ENTRY, list(task.shapes.arrays), (grid,), (block,))
    _check_arguments(ENTRY, _signatures(ptx), call)
    return Program(ptx, [call], {}, set())


class _Launched(Answer):
    """CUDA C++ or PTX, with comments that launch it."""

    def __init__(
        self,
        task: KernelTask,
        code: str,
        translation: Translation,
        launches: list[Launch],
        scratch: list[Scratch],
    ) -> None:
        self._task, self._code, self._translation = task, code, translation
        self._launches, self._scratch = launches, scratch
        self._signatures = _signatures(translation.ptx)

    def at(self, sizes: Sizes) -> Program:
        names: dict[str, Any] = {name: name for name in self._task.shapes.arrays}
        names |= {name: int(size) for name, size in sizes.items()}
        program, line = Program(self._translation.ptx, [], {}, set()), 0
        room = _SCRATCH_BYTES + _SCRATCH_AN_ELEMENT * self._task.elements(sizes)
        try:
            for type_, name, elements, line in self._scratch:  # noqa: B007
                counts, dtype = evaluated(elements, names), dtype_of(type_)
                if name in names:
                    raise AnswerError(f"the name {name} is taken")
                if len(counts) != 1 or not isinstance(counts[0], int) or counts[0] < 0:
                    raise AnswerError("the size of a scratch array is one whole number")
                if (room := room - counts[0] * dtype.itemsize) < 0:
                    raise AnswerError(
                        f"at {dict(sizes)}, the scratch arrays are {-room:,} bytes over their limit"
                    )
                names[name], program.scratch[name] = name, (dtype.name, counts[0])
            for launch in self._launches:
                line = launch.line
                program.calls.append(self._call(launch, names, program.outcomes))
        except AnswerError as error:
            raise AnswerError(str(error), line) from None
        return program

    def _call(self, launch: Launch, names: dict[str, Any], outcomes: set[Outcome]) -> Call:
        of_grid, of_arguments = set(), set()
        settings = evaluated(launch.configuration, names, of_grid)
        settings = [x if isinstance(x, tuple) else (x,) for x in settings]
        are_whole = all(isinstance(x, int) for setting in settings for x in setting)
        if not (
            are_whole and 2 <= len(settings) <= 3 and len(settings[0]) <= 3 >= len(settings[1])
        ):
            raise AnswerError(
                "between <<< and >>> stand a grid, a block and perhaps bytes of shared memory, "
                "in whole numbers"
            )
        entry = self._translation.entries.get(launch.kernel, launch.kernel)
        grid, block, shared = (*settings, (0,))[:3]
        arguments = evaluated(launch.arguments, names, of_arguments)
        call = Call(entry, arguments, grid, block, math.prod(shared))
        _check_arguments(launch.kernel, self._signatures, call)
        outcomes |= {Outcome(entry, f"the comment's `{x}`", n, True) for x, n in of_grid}
        outcomes |= {Outcome("", f"the comment's `{x}`", n) for x, n in of_arguments}
        return call

    def explained(self, fault: str, program: Program) -> str:
        if not self._translation.origins:
            return super().explained(fault, program)
        for name, entry in self._translation.entries.items():
            fault = fault.replace(entry, name)
        return with_source_lines(fault, self._code, self._translation.origins)


def _signatures(ptx: str) -> dict[str, Signature]:
    return {x.name: Signature.of(x) for x in parse_ptx(ptx, bodies=False).entries}


def _check_arguments(name: str, signatures: dict[str, Signature], call: Call) -> None:
    if call.kernel not in signatures:
        raise AnswerError(
            f"there is no kernel named {name}; there is {', '.join(signatures)[:200] or 'none'}"
        )
    parameters = signatures[call.kernel].parameters
    if len(parameters) != len(call.arguments):
        raise AnswerError(
            f"{name} takes {len(parameters)} arguments, and is given {len(call.arguments)}"
        )
    for number, (parameter, value) in enumerate(zip(parameters, call.arguments, strict=True), 1):
        try:
            if not isinstance(value, str):
                parameter.encode(value)
            elif not parameter.takes_pointer:
                raise ValueError(f"it is no pointer, and {value} is an array")
        except ValueError as error:
            raise AnswerError(f"argument {number} of {name}: {error}") from None


def read_answer(task: KernelTask, reply: Kernel | str, arch: int, compiler: Isolated) -> Answer:
    """Raises `AnswerError`, `SassError` or `PtxError` if the reply cannot be used."""
    if isinstance(reply, Kernel):
        return _InOurLanguage(task, reply)
    code = code_of(reply)
    launches, scratch = comments_of(code)
    if re.search(r"(?m)^[ \t]*\.version\b", code):
        if launches:
            return _Launched(task, code, Translation(code, {}, {}), launches, scratch)
        if shape := re.search(r"grid: (\d{1,10}), block: (\d{1,4})\b", code):
            return _Specialised(_with_all_arrays(task, code, int(shape[1]), int(shape[2])))
        raise AnswerError(f"the PTX needs a comment `{LAUNCH_FORM}`, or `// grid: N, block: N`")
    if "__global__" in code or launches:
        if not launches:
            raise AnswerError(f"no comment says how to launch it: add `{LAUNCH_FORM}`")
        try:
            translation = translated(code, [x.kernel for x in launches], arch, compiler)
        except LaunchError as error:  # The compiler hung, or ran out of memory.
            raise AnswerError(str(error)) from None
        return _Launched(task, code, translation, launches, scratch)
    if not re.search(r"\b(FOR|LDG|STG)\b", code):
        raise AnswerError(
            "there is no kernel: end the reply with a fenced block of CUDA C++ that has a "
            "__global__ function, of PTX, or of the kernel language"
        )
    return _InOurLanguage(task, parse_kernel(code))
