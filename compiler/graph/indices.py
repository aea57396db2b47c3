"""Index arithmetic, kept in a simplest form by what is known of each part's range."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .terms import Term, rewriter, walk

# Equal layers, and the tilings of one matmul, repeat most of their arithmetic.
_remembered = functools.lru_cache(maxsize=1 << 15)


class Atom(Term):
    """A whole number from 0 to `size - 1`."""

    size: int

    @functools.cached_property
    def index(self) -> Index:
        return Index(((self, 1),), 0) if self.size != 1 else ZERO


class Variable(Atom):
    def settle(self, *parts: Any) -> None:
        self.name, self.size = parts
        self.variables = frozenset([self])

    def __repr__(self) -> str:
        return self.name


class Quotient(Atom):
    def settle(self, *parts: Any) -> None:
        self.of, self.divisor = parts
        self.size = self.of.high // self.divisor + 1

    def rebuilt(self, change: Callable[[Any], Any]) -> Index:
        return change(self.of) // self.divisor

    def __repr__(self) -> str:
        return f"(({self.of}) // {self.divisor})"


class Remainder(Atom):
    def settle(self, *parts: Any) -> None:
        self.of, self.divisor = parts
        self.size = self.divisor

    def rebuilt(self, change: Callable[[Any], Any]) -> Index:
        return change(self.of) % self.divisor

    def __repr__(self) -> str:
        return f"(({self.of}) % {self.divisor})"


class Gathered(Atom):
    """An expression's value, which its maker has kept in range."""

    def settle(self, *parts: Any) -> None:
        self.value, self.size = parts

    def rebuilt(self, change: Callable[[Any], Any]) -> Index:
        return Gathered(change(self.value), self.size).index

    def __repr__(self) -> str:
        return f"{{{self.value}}}"


class Size(Atom):
    """A number that is known only when the kernel is launched. `buffer` stands for its argument."""

    def settle(self, *parts: Any) -> None:
        self.buffer, self.size = parts

    def rebuilt(self, change: Callable[[Any], Any]) -> Index:
        return self.index

    def __repr__(self) -> str:
        return repr(self.buffer)


class Opaque(Atom):
    """An index that simplification does not look into."""

    def settle(self, *parts: Any) -> None:
        self.of, self.size = parts

    def rebuilt(self, change: Callable[[Any], Any]) -> Index:
        of = change(self.of)
        is_opaque = any(isinstance(atom, Opaque) and of is atom.index for atom, _ in of.terms)
        return of if is_opaque else Opaque(of, self.size).index

    def __repr__(self) -> str:
        return f"<{self.of}>"


class Index(Term):
    """A constant plus multiples of atoms. It lies from `low` to `high`."""

    terms: tuple[tuple[Atom, int], ...]
    constant: int

    def settle(self, *parts: Any) -> None:
        self.terms, self.constant = parts
        reaches = [factor * max(atom.size - 1, 0) for atom, factor in self.terms]
        self.low = self.constant + sum(reach for reach in reaches if reach < 0)
        self.high = self.constant + sum(reach for reach in reaches if reach > 0)

    def rebuilt(self, change: Callable[[Any], Any]) -> Index:
        return weighted([(change(atom), factor) for atom, factor in self.terms], self.constant)

    def __add__(self, other: Index | int) -> Index:
        return weighted([(self, 1), (other, 1)])

    def __sub__(self, other: Index | int) -> Index:
        return weighted([(self, 1), (other, -1)])

    def __rsub__(self, other: int) -> Index:
        return weighted([(self, -1)], other)

    def __mul__(self, factor: int) -> Index:
        return weighted([(self, factor)])

    __radd__, __rmul__ = __add__, __mul__

    @_remembered
    def __floordiv__(self, divisor: int) -> Index:
        whole, rest = self._split(divisor)
        if rest.high < divisor:
            return whole
        if factored := rest.common_factor(divisor):
            return whole + factored[1] // (divisor // factored[0])
        for atom, factor in rest.terms:
            if factor == 1 and isinstance(atom, Quotient):
                merged = (rest - atom.index) * atom.divisor + atom.of
                if rest._is_as_wide_as(merged):
                    return whole + merged // (atom.divisor * divisor)
            if rest is atom.index and isinstance(atom, Remainder) and not atom.divisor % divisor:
                return whole + atom.of // divisor % (atom.divisor // divisor)
        return whole + Quotient(rest, divisor).index

    @_remembered
    def __mod__(self, divisor: int) -> Index:
        rest = self._split(divisor)[1]
        if rest.high < divisor:
            return rest
        if factored := rest.common_factor(divisor):
            factor, multiples, small = factored
            return multiples % (divisor // factor) * factor + small
        for atom, factor in rest.terms:
            if isinstance(atom, Remainder) and not atom.divisor * factor % divisor:
                merged = rest + (atom.of - atom.index) * factor
                if rest._is_as_wide_as(merged):
                    return merged % divisor
        return Remainder(rest, divisor).index

    def _is_as_wide_as(self, other: Index) -> bool:
        """Whether its registers hold the other. Each merging of two divisions widens a dividend."""
        return other.high - other.low < 1 << (31 if self.high < 1 << 31 else 62)

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """Into `divisor * whole + rest`, where the rest's least value is from 0 to the divisor."""
        rest = Index(tuple(term for term in self.terms if term[1] % divisor), self.constant)
        whole = tuple((atom, x // divisor) for atom, x in self.terms if not x % divisor)
        shift = rest.low // divisor
        return Index(whole, shift), Index(rest.terms, rest.constant - shift * divisor)

    @_remembered
    def common_factor(self, divisor: int = 0) -> tuple[int, Index, Index] | None:
        """A factor of the divisor, and a split into `factor * multiples + less than factor`."""
        for step in sorted((abs(x) for _, x in self.terms), reverse=True):
            if (divisor := math.gcd(divisor, step)) == 1:
                break
            multiples, small = self._split(divisor)
            if small.high < divisor:
                return divisor, multiples, small
        return None

    @property
    def is_from_data(self) -> bool:
        return any(isinstance(x, Gathered | Size) for x in walk(self))

    def step(self, variable: Variable) -> int | None:
        """How far it moves with a variable, or None if that varies."""
        if any(variable in atom.variables and atom is not variable for atom, _ in self.terms):
            return None
        return dict(self.terms).get(variable, 0)

    def __repr__(self) -> str:
        parts = [repr(atom) if factor == 1 else f"{factor}*{atom}" for atom, factor in self.terms]
        return " + ".join([*parts, str(self.constant)] if self.constant or not parts else parts)


ZERO = Index((), 0)
Indices = tuple[Index, ...]


def weighted(parts: Iterable[tuple[Index | Atom | int, int]], constant: int = 0) -> Index:
    return _weighted(tuple(parts), constant)


@_remembered
def _weighted(parts: tuple[tuple[Index | Atom | int, int], ...], constant: int) -> Index:
    factors: dict[Atom, int] = {}
    for part, weight in parts:
        if isinstance(part, int):
            constant += part * weight
            continue
        part = part.index if isinstance(part, Atom) else part
        constant += part.constant * weight
        for atom, factor in part.terms:
            factors[atom] = factors.get(atom, 0) + factor * weight
    factors = {atom: factor for atom, factor in factors.items() if factor}
    for atom, factor in factors.items():
        if isinstance(atom, Remainder) and (joined := _joined(atom, factor, factors)):
            return weighted([*factors.items(), *joined], constant)
    return Index(
        tuple(sorted(factors.items(), key=lambda x: (-abs(x[1]), x[0].sort_key))), constant
    )


def _joined(low: Remainder, factor: int, factors: dict[Atom, int]) -> list[tuple[Index, int]]:
    """What to add so that neighbouring digits of a number become one again, if there are any."""
    above, step = low.of // low.divisor, factor * low.divisor
    if above.terms and all(factors.get(atom) == x * step for atom, x in above.terms):
        return [(low.index, -factor), (above, -step), (low.of, factor)]
    for atom, weight in factors.items():
        if weight == step and isinstance(atom, Remainder) and above % atom.divisor is atom.index:
            both = low.of % (low.divisor * atom.divisor)
            if len(both.terms) == 1:
                return [(low.index, -factor), (atom.index, -step), (both, factor)]
    return []


def opaque(index: Index, size: int, granule: int = 1) -> Index:
    """A coordinate below `size`, of which only the place within a granule stays in sight.

    A kernel of a bucket of sizes takes its coordinates so. It then keeps each division and each
    bounds check, whether or not its tile divides this bucket's sizes.
    """
    return Opaque(index // granule, -(-size // granule) + 1).index * granule + index % granule


def opened(index: Index) -> Index:
    """With its opaque terms spelled out, but not those under a division."""
    if not any(isinstance(atom, Opaque) for atom, _ in index.terms):
        return index
    terms = ((opened(x.of) if isinstance(x, Opaque) else x, factor) for x, factor in index.terms)
    return weighted(terms, index.constant)


def transparent(term: Any) -> Any:
    """As it would be if nothing in it were opaque."""
    if not any(isinstance(part, Opaque) for part in walk(term)):
        return term
    return rewriter(lambda part: opened(part) if isinstance(part, Index) else part)(term)


def with_index(indices: tuple[Any, ...], axis: int, index: Any) -> tuple[Any, ...]:
    return tuple(index if n == axis % len(indices) else old for n, old in enumerate(indices))


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """`order` lists the axes from the slowest to the fastest."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def linearize(indices: Sequence[Index | int], strides: Sequence[int], offset: int = 0) -> Index:
    return weighted(zip(indices, strides, strict=True), offset)


def number_of(*digits: Variable) -> Index:
    """The number that has these digits, the slowest first."""
    return linearize([x.index for x in digits], dense_strides([x.size for x in digits]))


def delinearize(
    number: Index, shape: Sequence[int], strides: Sequence[int] | None = None
) -> Indices:
    """The indices of the element at an offset. The strides must not overlap."""
    strides = dense_strides(shape) if strides is None else strides
    indices = [ZERO] * len(shape)
    for axis in sorted(range(len(shape)), key=lambda axis: -strides[axis]):
        if shape[axis] > 1:
            indices[axis], number = number // strides[axis], number % strides[axis]
    return tuple(indices)
