"""25 problems from Warren's Hacker's Delight, as chosen by Gulwani, Jha, Tiwari and Venkatesan."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..task import Task
from ..types import S32, U32, WordType

Array = np.ndarray


def _length(x: Array) -> Array:
    """The number of bits up to the highest 1."""
    return np.frexp(x.astype(np.float64))[1].astype(np.int64)


def _trailing_zeros(x: Array) -> Array:
    count, rest = np.zeros(len(x), np.int64), x.astype(np.int64) | 1 << 32
    for width in (32, 16, 8, 4, 2, 1):
        step = np.where(rest % (1 << width) == 0, width, 0)
        count, rest = count + step, rest >> step
    return count


def _ones(count: Array) -> Array:
    """A word whose lowest `count` bits are set."""
    return ((1 << count) - 1).astype(np.uint32)


def _bit(position: Array) -> Array:
    return (1 << position).astype(np.uint32)


def _lowest_run(x: Array) -> tuple[Array, Array]:
    """Where the lowest run of 1s starts, and how long it is."""
    start = _trailing_zeros(x)
    return start, _trailing_zeros(~(x.astype(np.int64) >> start).astype(np.uint32))


def _next_same_popcount(x: Array) -> Array:
    start, length = _lowest_run(x)
    return x & ~_ones(start + length) | _bit(start + length) | _ones(length - 1)


def _swap_fields(x: Array, m: Array, k: Array) -> Array:
    return x & ~(m | m << k) | (x & m) << k | x >> k & m


def _fields_fit(x: Array, m: Array, k: Array) -> Array:
    return (_length(m) + k <= 32) & (m & m << k == 0)


def _fields(rng: np.random.Generator, n: int) -> tuple[Array, ...]:
    x, m = rng.integers(2**32, size=(2, n), dtype=np.uint32)
    k = rng.integers(1, 32, n, dtype=np.uint32)
    m >>= k
    return x, m & ~(m << k), k


def _is_one_of_three(x: Array, a: Array, b: Array, c: Array) -> Array:
    return (a != b) & (b != c) & (a != c) & ((x == a) | (x == b) | (x == c))


def _one_of_three(rng: np.random.Generator, n: int) -> tuple[Array, ...]:
    three = U32().draw(rng, 3 * n).reshape(3, n)
    return np.choose(rng.integers(3, size=n), three), *three


def _task(
    name: str,
    summary: str,
    formula: str,
    reference: Callable[..., Array],
    inputs: int | Sequence[WordType] = 1,
    **options: Any,
) -> Task:
    """`formula` is the code to race, as the book gives it or as one would write it in CUDA."""
    types = [U32()] * inputs if isinstance(inputs, int) else inputs
    output = S32() if isinstance(types[0], S32) else U32()
    parameters = ", ".join(f"{type_.cuda} {x}" for type_, x in zip(types, "xyzw", strict=False))
    baseline = f"__device__ {output.cuda} plain({parameters}) {{ return {formula}; }}"
    return Task(
        reference, types, [output], baseline=baseline, name=name, summary=summary, **options
    )


TASKS = (
    _task("clear-lowest-one", "clear the lowest 1",
          "x & (x - 1)", lambda x: x & ~_bit(_trailing_zeros(x))),
    _task("clear-trailing-ones", "clear the trailing 1s",
          "x & (x + 1)", lambda x: x & ~_ones(_trailing_zeros(~x))),
    _task("isolate-lowest-one", "keep only the lowest 1",
          "x & -x", lambda x: _bit(_trailing_zeros(x))),
    _task("mask-through-lowest-one", "mask of the lowest 1 and the 0s below it",
          "x ^ (x - 1)", lambda x: _ones(_trailing_zeros(x) + 1)),
    _task("fill-trailing-zeros", "set the trailing 0s",
          "x | (x - 1)", lambda x: x | _ones(_trailing_zeros(x))),
    _task("set-lowest-zero", "set the lowest 0",
          "x | (x + 1)", lambda x: x | _bit(_trailing_zeros(~x))),
    _task("isolate-lowest-zero", "a 1 at the lowest 0",
          "~x & (x + 1)", lambda x: _bit(_trailing_zeros(~x))),
    _task("mask-trailing-zeros", "mask of the trailing 0s",
          "~x & (x - 1)", lambda x: _ones(_trailing_zeros(x))),
    _task("abs", "signed absolute value, wrapping at the least integer", "abs(x)", np.abs, [S32()]),
    _task("clz-equal", "x and y have equally many leading 0s",
          "__clz(x) == __clz(y)", lambda x, y: _length(x) == _length(y), 2),
    _task("clz-less", "x has fewer leading 0s than y",
          "__clz(x) < __clz(y)", lambda x, y: _length(x) > _length(y), 2),
    _task("clz-at-most", "x has no more leading 0s than y",
          "__clz(x) <= __clz(y)", lambda x, y: _length(x) >= _length(y), 2),
    _task("sign", "-1, 0 or 1", "(x > 0) - (x < 0)", np.sign, [S32()]),
    _task("floor-average", "(x + y) / 2, rounded down",
          "((unsigned long long)x + y) / 2", lambda x, y: (x.astype(np.int64) + y) // 2, 2),
    _task("ceil-average", "(x + y) / 2, rounded up",
          "((unsigned long long)x + y + 1) / 2", lambda x, y: (x.astype(np.int64) + y + 1) // 2, 2),
    _task("max", "the larger of x and y, unsigned", "max(x, y)", np.maximum, 2),
    _task("clear-lowest-run", "clear the lowest run of 1s",
          "((x | (x - 1)) + 1) & x", lambda x: x & ~_ones(np.add(*_lowest_run(x)))),
    _task("is-power-of-two", "exactly one bit is set",
          "x != 0 && (x & (x - 1)) == 0", lambda x: np.bitwise_count(x) == 1),
    _task("swap-fields", "swap the bits of x under mask m with those k places higher",
          "(x & ~(y | y << z)) | (x & y) << z | (x >> z & y)", _swap_fields,
          [U32(), U32(), U32(0, 31)], where=_fields_fit, sample=_fields),
    _task("next-same-popcount", "the next larger number with as many 1s",
          "(x + (x & -x)) | ((x ^ (x + (x & -x))) >> 2) / (x & -x)", _next_same_popcount,
          [U32(1, 2**31 - 1)]),
    _task("cycle-three", "x is one of a, b, c: a gives b, b gives c, c gives a",
          "x == y ? z : x == z ? w : y", lambda x, a, b, c: np.select([x == a, x == b], [b, c], a),
          4, where=_is_one_of_three, sample=_one_of_three),
    _task("parity", "the number of 1s is odd", "__popc(x) & 1", lambda x: np.bitwise_count(x) % 2),
    _task("popcount", "the number of 1s", "__popc(x)", np.bitwise_count),
    _task("ceil-power-of-two", "the least power of two that is at least x",
          "1u << (32 - __clz(x - 1))", lambda x: _bit(_length(x - 1)), [U32(1, 2**31)]),
    _task("high-product", "the high word of x * y",
          "(unsigned long long)x * y >> 32", lambda x, y: x.astype(np.uint64) * y >> 32, 2),
)  # fmt: skip
