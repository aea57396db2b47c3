"""The operands that each instruction form is run on: pairs of edge values, then random ones.

They come from a hash, so that they are the same under every release of NumPy.
"""

import functools
import zlib

import numpy as np

from .forms import bits_of

CASES = 4096
FLOAT_FORMATS = {"f16": (16, 10), "bf16": (16, 7), "f32": (32, 23), "f64": (64, 52)}


def noise(*key):
    x = (np.arange(CASES, dtype=np.uint64) + np.uint64(zlib.crc32(repr(key).encode()) << 20)) * (
        np.uint64(0x9E3779B97F4A7C15)
    )
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    return x ^ x >> np.uint64(31)


def _choose(options, *key):
    return np.array(options, np.uint64)[noise(*key) % len(options)]


def _integer_edges(bits):
    top = 1 << bits - 1
    sizes = [1, 2, 3, 127, 128, 255, 256, 32767, 65519, 65520, 2**23, 2**24 + 1, 2**31, 2**53 + 1]
    return [x % (2 * top) for x in (0, top, top - 1, top + 1, *sizes, *(-x for x in sizes))]


def _float_edges(bits, mantissa):
    sign, unit = 1 << bits - 1, 1 << mantissa
    infinity = sign - unit
    one = infinity // unit // 2 * unit
    sizes = [0, 1, unit - 1, unit, unit + 1, one - unit, one - 1, one, one + 1, one + unit // 2]
    sizes += [one + unit + unit // 4, one + 7 * unit, infinity - 1, infinity]
    sizes += [infinity + 5, infinity + unit // 2 + 3]  # a signalling and a quiet NaN
    return sizes + [size | sign for size in sizes]


def _random_integers(bits, key):
    value = (
        noise(key, "bits") >> noise(key, "length") % bits * (noise(key, "short") % 2) + 64 - bits
    )
    value &= ~np.uint64(0) << noise(key, "zeros") % bits * (noise(key, "round") % 4 == 0)
    return np.where(noise(key, "sign") % 4 == 0, -value, value)


def _random_floats(bits, mantissa, key):
    """Short mantissas give ties, and exponents gather where some format or integer type ends."""
    top = (1 << bits - 1 - mantissa) - 1
    ends = [0, 0, 0, 0, 0, 3, 7, 8, 15, 16, 23, 31, 32, 63, 64, 127, -1, -14, -24, -63, -126, -149]
    centres = [top // 2 + end for end in ends if 0 <= top // 2 + end <= top] + [1, top - 1]
    exponent = (
        _choose(centres, key, "centre").astype(np.int64)
        + noise(key, "near").astype(np.int64) % 5
        - 2
    )
    fraction = noise(key, "fraction") >> 64 - mantissa
    tail = (np.uint64(1) << noise(key, "tail") % (mantissa + 1)) - 1
    fraction = np.choose(
        (noise(key, "shape") % 3).astype(int), [fraction, fraction & ~tail, fraction | tail]
    )
    shaped = np.clip(exponent, 0, top - 1).astype(np.uint64) << mantissa | fraction
    shaped |= noise(key, "sign") % 2 << bits - 1
    return np.where(noise(key, "plain") % 5 == 0, noise(key, "bits"), shaped)


@functools.cache
def operand(type_, column):
    """The values of one operand, as uint64."""
    key, bits = (type_, column), bits_of(type_)
    if type_.endswith("x2"):
        low, high = operand(type_[:-2], column), np.roll(operand(type_[:-2], column), 1)
        return low | high << 16
    if type_ in ("pred", "mostly", "lane"):
        return {"pred": noise(key) % 2, "mostly": noise(key) % 40 // 39, "lane": noise(key) % 32}[
            type_
        ]
    if type_ == "count":
        return _choose([*range(70), 255, 256, 257, 260, 2**31, 2**32 - 1], key)
    if type_ in FLOAT_FORMATS:
        edges, values = (
            _float_edges(*FLOAT_FORMATS[type_]),
            _random_floats(*FLOAT_FORMATS[type_], key),
        )
    else:
        edges, values = _integer_edges(bits), _random_integers(bits, key)
    pair = np.arange(2048) // len(edges) ** min(column, 1) % len(edges)
    values[:2048] = np.array(edges, np.uint64)[pair] if column < 2 else _choose(edges, key)[:2048]
    if column < 2:  # The second thousand pairs an edge with a random value.
        start = 1024 + 512 * column
        values[start : start + 512] = values[-512:]
    return (values & np.uint64(2**bits - 1))[np.argsort(noise("order"))]
