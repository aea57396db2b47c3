"""The types of a task's inputs and outputs. Each is one 32-bit word to a program."""

import math
import numbers
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ...grammar import Kind
from ...grammar.immediates import bfloat16_bits


class TaskError(ValueError):
    """A task that cannot be searched or checked."""


class Field(NamedTuple):
    """A number within a word. It has `count` values, from `first` up; a float's go by rank."""

    bits: int
    is_float: bool
    first: int
    count: int  # pyright: ignore[reportIncompatibleMethodOverride]


class WordType(ABC):
    low: float
    high: float
    kind: ClassVar[Kind]
    cuda: ClassVar[str]
    shape: ClassVar[tuple[int, ...]] = ()  # of one value, as the reference sees it

    @abstractmethod
    def values(self, words: np.ndarray) -> np.ndarray:
        """What the reference sees."""

    @abstractmethod
    def words(self, values: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def contains(self, words: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def edges(self) -> np.ndarray: ...

    @abstractmethod
    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Random words that are in range, with rare shapes made common."""

    @abstractmethod
    def runs(self) -> list[range]:
        """Ranges of words that hold every value in range."""

    @property
    @abstractmethod
    def fields(self) -> tuple[Field, ...]:
        """From the low end. The rest of an input's word is 0, and of an output's is ignored."""

    @property
    @abstractmethod
    def word_range(self) -> tuple[int, int]:
        """The words in range lie between these, modulo 2^32."""

    @property
    def span(self) -> str:
        """Its range, in words."""
        return f"{self.low} to {self.high}"

    def within(self, low: float, high: float) -> "WordType":
        make: Any = type(self)
        return make(low, high)

    def show(self, word: int) -> str:
        return f"{self.values(np.array([word], np.uint32))[0].tolist()} ({word:#010x})"


@dataclass(frozen=True)
class _Integer(WordType):
    """An integer from `low` to `high`, both included."""

    low: int  # pyright: ignore[reportIncompatibleVariableOverride]
    high: int  # pyright: ignore[reportIncompatibleVariableOverride]
    kind = Kind.WORD
    dtype: ClassVar[type[np.integer]]

    def __post_init__(self) -> None:
        limits = np.iinfo(self.dtype)
        if not all(isinstance(end, numbers.Integral) for end in (self.low, self.high)):
            raise TaskError(f"the ends of {self} must be whole numbers")
        if self.low > self.high:
            raise TaskError(f"the range of {self} is empty")
        if self.low < limits.min or self.high > limits.max:
            raise TaskError(f"{self} goes beyond {limits.min} to {limits.max}")

    def values(self, words: np.ndarray) -> np.ndarray:
        return words.astype(self.dtype)

    def words(self, values: np.ndarray) -> np.ndarray:
        return values.astype(np.uint32)

    def contains(self, words: np.ndarray) -> np.ndarray:
        values = self.values(words)
        return (values >= self.low) & (values <= self.high)

    def edges(self) -> np.ndarray:
        near = [centre + step for centre in (self.low, self.high) for step in (-1, 0, 1)]
        near += [(1 << bit) + step for bit in range(33) for step in (-1, 0, 1)]
        near += [0x01010101 * byte for byte in (0x01, 0x0F, 0x33, 0x55, 0x7F, 0x80)]
        words = np.unique(np.array([*near, *(~x for x in near)]).astype(np.uint32))
        return words[self.contains(words)]

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        a, b, c = rng.integers(2**32, size=(3, count), dtype=np.uint32)
        shift, other = rng.integers(32, size=(2, count), dtype=np.uint32)
        one = np.uint32(1)
        shapes = [a, a, a >> shift, a >> shift, a << shift, a >> shift << other, a & b & c]
        shapes += [one << shift, one << shift | one << other]
        words = np.choose(rng.integers(len(shapes), size=count), shapes)
        words = np.where(rng.random(count) < 0.3, ~words, words)
        uniform = rng.integers(self.low, self.high, count, endpoint=True).astype(np.uint32)
        return np.where(self.contains(words), words, uniform)

    def runs(self) -> list[range]:
        return [range(int(self.low), int(self.high) + 1)]

    @property
    def fields(self) -> tuple[Field, ...]:
        return (Field(32, False, int(self.low), int(self.high) - int(self.low) + 1),)

    @property
    def word_range(self) -> tuple[int, int]:
        return int(self.low), int(self.high)


@dataclass(frozen=True)
class U32(_Integer):
    """An unsigned 32-bit integer, optionally within a range."""

    low: int = 0
    high: int = 2**32 - 1
    dtype, cuda = np.uint32, "unsigned"


@dataclass(frozen=True)
class S32(_Integer):
    """A signed 32-bit integer, optionally within a range."""

    low: int = -(2**31)
    high: int = 2**31 - 1
    dtype, cuda = np.int32, "int"


@dataclass(frozen=True)
class FloatType(WordType):
    """Finite values from `low` to `high`. The reference sees them as float64.

    Without `finite` it has every pattern of bits, the infinities and NaN included.
    """

    low: float = -math.inf
    high: float = math.inf
    finite: bool = field(default=True, kw_only=True, repr=False, compare=False)
    bits: ClassVar[int]  # of each element
    infinity: ClassVar[int]

    def decode(self, elements: np.ndarray) -> np.ndarray:
        size = self.bits // 8
        with np.errstate(invalid="ignore"):
            return elements.astype(f"u{size}").view(f"f{size}").astype(np.float64)

    def encode(self, values: np.ndarray) -> np.ndarray:
        """The bits of the nearest element."""
        size = self.bits // 8
        with np.errstate(all="ignore"):
            return values.astype(f"f{size}").view(f"u{size}")

    def __post_init__(self) -> None:
        if not all(isinstance(end, numbers.Real) for end in (self.low, self.high)):
            raise TaskError(f"the ends of {self} must be numbers")
        if not self.finite and (self.low, self.high) != (-math.inf, math.inf):
            raise TaskError(f"{self} has a range, so it holds only finite values")
        first, last = self._ends
        if not self.low <= self.high or first > last:
            raise TaskError(f"the range of {self} is empty")

    def rank(self, elements: np.ndarray) -> np.ndarray:
        """Integers in the order of the values. -0 is -1, and 0 is 0."""
        size = elements.astype(np.int64) & (1 << self.bits - 1) - 1
        return np.where(elements >> self.bits - 1, ~size, size)

    def unrank(self, ranks: np.ndarray) -> np.ndarray:
        return np.where(ranks < 0, ~ranks | 1 << self.bits - 1, ranks).astype(np.uint32)

    def ranks_between(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first and last finite elements that lie between the bounds."""
        first, last = self.encode(low), self.encode(high)
        first = np.where(self.decode(first) == 0, -1, self.rank(first)) + (self.decode(first) < low)
        last = np.where(self.decode(last) == 0, 0, self.rank(last)) - (self.decode(last) > high)
        first, last = first + ((first == 0) & (low > 0)), last - ((last == -1) & (high < 0))
        return np.maximum(first, -self.infinity), np.minimum(last, self.infinity - 1)

    @property
    def _ends(self) -> tuple[int, int]:
        first, last = self.ranks_between(np.array([self.low], float), np.array([self.high], float))
        # A range that starts at zero leaves -0 out.
        return int(first[0]) + int(self.low == 0), int(last[0])

    @property
    def fields(self) -> tuple[Field, ...]:
        first, last = self._ends if self.finite else (-1 << self.bits - 1, (1 << self.bits - 1) - 1)
        return (Field(self.bits, True, first, last - first + 1),) * math.prod(self.shape)

    @property
    def word_range(self) -> tuple[int, int]:
        return 0, (1 << self.bits * len(self.fields)) - 1

    @property
    def span(self) -> str:
        return super().span + " and NaN" * (not self.finite)

    def split(self, words: np.ndarray) -> np.ndarray:
        if self.shape:
            return np.stack([words & 0xFFFF, words >> 16], -1)
        return words & 0xFFFF if self.bits == 16 else words

    def _join(self, elements: np.ndarray) -> np.ndarray:
        elements = elements.astype(np.uint32)
        return elements[..., 0] | elements[..., 1] << 16 if self.shape else elements

    def values(self, words: np.ndarray) -> np.ndarray:
        return self.decode(self.split(words))

    def words(self, values: np.ndarray) -> np.ndarray:
        return self._join(self.encode(values))

    def contains(self, words: np.ndarray) -> np.ndarray:
        ranks, (first, last) = self.rank(self.split(words)), self._ends
        inside = (ranks >= first) & (ranks <= last) | (not self.finite)
        return np.asarray(inside.all(-1)) if self.shape else inside & (words <= self.word_range[1])

    def _not_finite(self) -> np.ndarray:
        """The ranks of the infinities, and of NaN with few and with many bits set."""
        quiet, top = (self.infinity & -self.infinity) >> 1, (1 << self.bits - 1) - 1
        ranks = np.r_[self.infinity + np.array([0, 1, quiet - 1, quiet, quiet + 1]), top]
        return np.r_[ranks, ~ranks]

    def edges(self) -> np.ndarray:
        sizes = [0, 1e-38, 2.0**-24, 2.0**-14, 1e-3, 0.25, 0.5, 1, 1.5, 2, 3, 4, 2.0**23, 2.0**31]
        ranks = self.rank(self.encode(np.array(sizes)))
        ranks = np.r_[ranks, ~ranks, self._ends]
        ranks = np.unique(np.r_[ranks - 1, ranks, ranks + 1].clip(*self._ends))
        elements = self.unrank(ranks if self.finite else np.r_[ranks, self._not_finite()])
        return self._join(np.stack([elements, elements[::-1]], -1) if self.shape else elements)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        (first, last), shape = self._ends, (count, *self.shape)
        low, high = self.decode(self.unrank(np.array([first, last])))
        if high - low > 1e9:  # Spread evenly, they would all be huge.
            spread = rng.standard_cauchy(shape).clip(low, high)
        else:
            spread = rng.uniform(low, high, shape)
        by_value = self.rank(self.encode(spread)).clip(first, last)
        by_bits = rng.integers(first, last, shape, endpoint=True)
        if not self.finite:
            beyond = rng.integers(self.infinity, 1 << self.bits - 1, shape)
            beyond = np.where(rng.random(shape) < 0.2, self.infinity, beyond)
            by_bits = np.where(rng.random(shape) < 0.1, beyond ^ by_bits >> 63, by_bits)
        return self._join(self.unrank(np.where(rng.random(shape) < 0.1, by_bits, by_value)))

    def runs(self) -> list[range]:
        if self.shape or not self.finite:
            return [range(self.word_range[1] + 1)]
        (first, last), sign = self._ends, 1 << self.bits - 1
        negative = range(sign + ~min(last, -1), sign - first) if first < 0 else range(0)
        return [range(max(first, 0), last + 1), negative]


@dataclass(frozen=True)
class F32(FloatType):
    """A float32, optionally within a range."""

    kind, cuda, bits, infinity = Kind.F32, "float", 32, 0x7F800000


@dataclass(frozen=True)
class F16(FloatType):
    """A half, in the low 16 bits."""

    kind, cuda, bits, infinity = Kind.F16X2, "__half", 16, 0x7C00


@dataclass(frozen=True)
class BF16(FloatType):
    """A bfloat16, in the low 16 bits."""

    kind, cuda, bits, infinity = Kind.BF16X2, "__nv_bfloat16", 16, 0x7F80

    def decode(self, elements: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return (elements.astype(np.uint32) << 16).view(np.float32).astype(np.float64)

    def encode(self, values: np.ndarray) -> np.ndarray:
        return bfloat16_bits(values.astype(np.float64))


@dataclass(frozen=True)
class F16x2(F16):
    """Two halves, the low one first. The reference sees an array of shape (n, 2)."""

    cuda, shape = "__half2", (2,)


@dataclass(frozen=True)
class BF16x2(BF16):
    """Two bfloat16, the low one first. The reference sees an array of shape (n, 2)."""

    cuda, shape = "__nv_bfloat162", (2,)
