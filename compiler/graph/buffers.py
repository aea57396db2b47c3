"""Arrays in memory, and views of them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .expressions import TRUE, Expr, constant
from .indices import ZERO, Index, Indices, Variable, delinearize, dense_strides, linearize
from .padding import RuntimeLayout
from .terms import substitution
from .types import Type

Shape = tuple[int, ...]


@functools.lru_cache(maxsize=4096)
def _variable(axis: int, size: int) -> Variable:
    return Variable(f"i{axis}", size)


def variables_of(shape: Sequence[int]) -> tuple[Variable, ...]:
    return tuple(map(_variable, itertools.count(), shape))


def indices_of(shape: Sequence[int]) -> Indices:
    return tuple([variable.index for variable in variables_of(shape)])


def placed_at(term: Any, variables: Iterable[Variable], indices: Iterable[Index]) -> Any:
    return substitution(dict(zip(variables, indices, strict=True)))(term)


def flipping(variable: Variable) -> Callable[[Any], Any]:
    """Makes a term count along the variable from its other end."""
    return substitution({variable: ZERO + (variable.size - 1) - variable.index})


def storage_size_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from the first to the last."""
    reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return reach + 1 if all(shape) else 0


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array that one node computes. If it has a `base`, that node changes the base's memory."""

    id: int
    type: Type
    shape: Shape
    strides: Shape
    device: str
    aligned: bool = True  # to 16 bytes
    base: Buffer | None = None
    position: int | None = None  # among the graph's inputs
    is_on_chip: bool = False  # in a block's shared memory, or in registers
    is_by_value: bool = False  # It is one number, which kernels take as an argument.
    layout: RuntimeLayout | None = None

    @functools.cached_property
    def storage_size(self) -> int:
        return storage_size_of(self.shape, self.strides)

    @property
    def is_dense(self) -> bool:
        """Whether its elements fill its memory, each with a place of its own."""
        packed = dense_strides(self.shape, self.view.order)
        steps = zip(self.shape, self.strides, packed, strict=True)
        return all(size == 1 or own == dense for size, own, dense in steps)

    @property
    def nbytes(self) -> int:
        return self.storage_size * self.type.size

    @property
    def most_elements(self) -> int:
        """That its memory can span."""
        return self.layout.length.high if self.layout else self.storage_size

    @property
    def memory(self) -> Buffer:
        """The buffer that was allocated for it."""
        return self.base.memory if self.base else self

    @property
    def is_in_an_input(self) -> bool:
        return self.memory.position is not None

    @property
    def view(self) -> View:
        return View(self, self.shape, self.strides)

    @property
    def place(self) -> Index:
        """The offset of the element at its own indices."""
        return linearize(indices_of(self.shape), self.strides)

    @property
    def sort_key(self) -> int:
        return self.id

    def load(self, offset: Index) -> Expr:
        return Expr("load", self.type, self, offset)

    def located(self, offset: Index) -> tuple[Index, Expr]:
        """Where an element lies in memory, and whether it exists."""
        layout = self.memory.layout
        return layout.located(offset) if layout else (offset, TRUE)

    def __repr__(self) -> str:
        if self.is_by_value:
            return f"n{self.position}"
        return f"t{self.id}" if self.position is None else f"x{self.position}"

    def __format__(self, form: str) -> str:
        """With "full", it has its type and shape."""
        return f"{self!r} {self.type.name}{list(self.shape)}" if form else repr(self)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Slice(Buffer):
    """A part of an input that nothing writes. A kernel gets a pointer to its start."""

    whole: Buffer
    start: int

    def __repr__(self) -> str:
        return f"{self.whole!r}[{self.start}:]"


@dataclass(frozen=True)
class View:
    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0
    source: int | None = None  # the input that has its real shape, strides and offset

    @property
    def type(self) -> Type:
        return self.buffer.type

    @property
    def sort_key(self) -> int:
        return hash((self.buffer.id, self.shape, self.strides, self.offset))

    @property
    def is_whole(self) -> bool:
        return not self.offset and self.end == self.buffer.storage_size

    @property
    def is_its_buffer(self) -> bool:
        layout = self.buffer.memory.layout
        return self == replace(self.buffer.view, source=layout.source if layout else None)

    @property
    def end(self) -> int:
        """The offset after its last element, or 0 if it has none."""
        size = storage_size_of(self.shape, self.strides)
        return size and self.offset + size

    def __getitem__(self, indices: Sequence[Index | int]) -> Expr:
        """Broadcasts: extra indices in front are dropped, as are those of axes of size 1."""
        if not all(self.shape):
            return constant(0, self.type)
        own = zip(indices[len(indices) - len(self.shape) :], self.shape, strict=True)
        kept = tuple(ZERO + index if size > 1 else ZERO for index, size in own)
        return Expr("read", self.type, self, kept)

    def permuted(self, order: Sequence[int]) -> View:
        shape = tuple(self.shape[axis] for axis in order)
        return replace(self, shape=shape, strides=tuple(self.strides[axis] for axis in order))

    @property
    def order(self) -> list[int]:
        """Its axes, from the slowest to the fastest."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    def in_buffer(self, indices: Indices) -> Indices:
        """The buffer's own indices of an element. They simplify best before any padding is in."""
        offset = linearize(indices_of(self.shape), self.strides, self.offset)
        change = substitution(dict(zip(variables_of(self.shape), indices, strict=True)))
        return tuple(map(change, delinearize(offset, self.buffer.shape, self.buffer.strides)))

    def __repr__(self) -> str:
        if self == self.buffer.view:
            return repr(self.buffer)
        return f"{self.buffer}.view({self.shape}, {self.strides}, {self.offset})"
