"""The arrays and registers that all parts of one kernel share."""

import itertools
from collections.abc import Iterable, Sequence

from ...grammar.kernels import Affine, Kernel, Loop
from ...grammar.kernels.numbers import Resizing
from ...grammar.kernels.program import GLOBAL, THREAD, Array, Body
from ...runtime.tensor_maps import TensorMap
from ..graph.buffers import Buffer
from ..graph.indices import Size, Variable
from ..graph.padding import Digit, Extents
from ..graph.types import Type


class Frame:
    """Names go by position, so that equal kernels have one text."""

    def __init__(self, extents: Extents, is_padded: bool) -> None:
        """If it `is_padded` to a bucket, the kernel should have the same form in other buckets."""
        self._extents, self.is_padded = extents, is_padded
        self.numbers = itertools.count(1)  # for registers
        self.maps: list[tuple[Buffer, TensorMap]] = []  # the kernel's first arguments
        self._inputs: dict[Buffer, str] = {}
        self._outputs: dict[Buffer, str] = {}
        self._own: dict[Buffer, Array] = {}

    def digits_of(self, buffer: Buffer) -> tuple[Digit, ...]:
        """They say which of its elements anybody needs, if not all."""
        layout = buffer.memory.layout
        return layout.digits if layout else self._extents.get(buffer, ())

    @property
    def resizing(self) -> Resizing | None:
        """Of the whole kernel. Strides stay as they are where only the slowest axis varies."""

        def has_fixed_strides(buffer: Buffer) -> bool:
            digits = self.digits_of(buffer)
            return len(digits) == 1 if digits else buffer.position is not None

        names = (self._inputs | self._outputs).items()
        strided = frozenset(name for buffer, name in names if not has_fixed_strides(buffer))
        return Resizing(strided) if self.is_padded else None

    def write_to(self, buffers: Iterable[Buffer]) -> None:
        self._outputs |= {buffer.memory: f"y{n}" for n, buffer in enumerate(buffers)}

    def is_written(self, buffer: Buffer) -> bool:
        return buffer.memory in self._outputs

    def place(self, buffer: Buffer, name: str, space: str, start: int = 0) -> Buffer:
        """In shared memory, or in registers."""
        self._own[buffer] = Array(
            name, buffer.type.name, buffer.storage_size, True, True, space, start
        )
        return buffer

    def declare(self, name: str, type: Type, size: int, space: str, start: int = 0) -> Buffer:
        """A name that comes again gives the same array."""
        for buffer, array in self._own.items():
            if array.name == name:
                return buffer
        buffer = Buffer(-1 - len(self._own), type, (size,), (1,), "", is_on_chip=True)
        return self.place(buffer, name, space, start)

    def add_map(self, buffer: Buffer, described: TensorMap) -> str:
        """Returns the name of its parameter. Some `USE` must name that."""
        self.name_of(buffer)
        if (buffer.memory, described) not in self.maps:
            self.maps.append((buffer.memory, described))
        return f"map{self.maps.index((buffer.memory, described))}"

    def space_of(self, buffer: Buffer) -> str:
        return self._own[buffer].space if buffer in self._own else GLOBAL

    def name_of(self, buffer: Buffer) -> str:
        if buffer in self._own:
            return self._own[buffer].name
        name = self._outputs.get(buffer.memory)
        return name or self._inputs.setdefault(buffer.memory, f"x{len(self._inputs)}")

    def kernel(self, body: Body) -> tuple[Kernel, tuple[Buffer, ...]]:
        """Also returns the buffers that are its arguments."""
        for buffer in [*self._inputs, *self._outputs]:
            for size, _ in buffer.layout.length.terms if buffer.layout else ():
                assert isinstance(size, Size)
                self.name_of(size.buffer)  # The launch needs it, for TMA and for checks.
        names = self._inputs | self._outputs
        given = (
            Array(
                name,
                buffer.type.name,
                buffer.most_elements,
                is_output=buffer in self._outputs,
                aligned=buffer.aligned,
                is_by_value=buffer.is_by_value,
            )
            for buffer, name in names.items()
        )
        return Kernel(body, arrays=(*given, *self._own.values())), tuple(names)


def enclosed(loops: Sequence[tuple[str, Variable]], body: Body) -> Body:
    for kind, variable in reversed(loops):
        if variable.size > 1 or kind == THREAD:
            body = (Loop(kind, variable.name, Affine((), variable.size), body),)
    return body
