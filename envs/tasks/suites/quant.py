"""Unpacking quantised weights, which inference libraries write by hand. Results are exact."""

from collections.abc import Callable, Sequence

import numpy as np

from ..task import Task
from ..types import F32, S32, U32, BF16x2, F16x2, WordType

Array = np.ndarray
_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def _fields(x: Array, bits: int) -> Array:
    """The nibbles or bytes of each word, from the low end."""
    return (x[:, None] >> np.arange(0, 32, bits)) % (1 << bits)


def _signed_nibbles(x: Array) -> Array:
    nibbles = _fields(x, 4)
    return np.where(nibbles < 8, nibbles, nibbles - 16)


def _fp4(x: Array) -> Array:
    nibbles = _fields(x, 4)
    return np.where(nibbles < 8, 1.0, -1.0) * _FP4[nibbles % 8]


def _e5m2(x: Array) -> Array:
    return (256 * _fields(x, 8)).astype(np.uint16)


def _plain(element: str, cuda: str, results: Sequence[str]) -> str:
    """CUDA with plain casts. `element` is the value `at(x, i)`, from which the results are made."""
    several = len(results) > 1
    outputs = "".join(f", {cuda}* y{index}" for index in range(len(results) * several))
    lines = [f"*y{index} = {x};" if several else f"return {x};" for index, x in enumerate(results)]
    return (
        f"__device__ auto at(unsigned x, int i) {{ {element} }}\n"
        f"__device__ {'void' if several else cuda} plain(unsigned x{outputs}) "
        f"{{ {' '.join(lines)} }}"
    )


_S4 = "return (int)(x << (28 - 4 * i)) >> 28;"
_ELEMENTS = {
    "_u4": "return (int)(x >> 4 * i & 15) - 8;",
    "_u8": "return (int)(x >> 8 * i & 255) - 128;",
    "_signed_nibbles": _S4,
    "_fp4": "unsigned e = x >> (4 * i + 1) & 3, m = x >> 4 * i & 1;"
    " float size = 0.5f * (e ? (2 + m) << (e - 1) : m); return x >> 4 * i & 8 ? -size : size;",
}


def _unpack(
    name: str,
    summary: str,
    values: Callable[[Array], Array],
    pairs: Sequence[tuple[int, int]],
    type_: WordType,
) -> Task:
    def reference(x: Array) -> list[Array]:
        unpacked = values(x).astype(np.float64)
        return [unpacked[:, pair] for pair in pairs]

    half = type_.cuda[:-1]
    results = [f"{type_.cuda}({half}(at(x, {low})), {half}(at(x, {high})))" for low, high in pairs]
    baseline = _plain(_ELEMENTS[values.__name__], type_.cuda, results)
    outputs = [type_] * len(pairs)
    return Task(reference, [U32()], outputs, baseline=baseline, name=name, summary=summary)


def _u4(x: Array) -> Array:
    return _fields(x, 4) - 8


def _u8(x: Array) -> Array:
    return _fields(x, 8) - 128


_APART = [(k, k + 4) for k in range(4)]
_IN_ORDER = [(k, k + 1) for k in range(0, 8, 2)]
_BYTES = [(0, 2), (1, 3)]

TASKS = (
    _unpack("u4-pair-to-f16", "nibbles 0 and 4, less 8, as halves", _u4, _APART[:1], F16x2()),
    _unpack("u4x8-to-f16", "nibbles k and k + 4, less 8, as halves", _u4, _APART, F16x2()),
    _unpack("u4x8-to-bf16", "nibbles k and k + 4, less 8, as bfloat16", _u4, _APART, BF16x2()),
    _unpack("u8x4-to-f16", "bytes k and k + 2, less 128, as halves", _u8, _BYTES, F16x2()),
    _unpack("u8x4-to-bf16", "bytes k and k + 2, less 128, as bfloat16", _u8, _BYTES, BF16x2()),
    _unpack("s4x8-to-f16", "eight signed nibbles as halves", _signed_nibbles, _IN_ORDER, F16x2()),
    Task(
        lambda x: list(_signed_nibbles(x).astype(np.int8).view(np.uint32).T),
        [U32()],
        [U32(), U32()],
        baseline=_plain(
            _S4,
            "unsigned",
            [" | ".join(f"(at(x, {k + i}) & 255u) << {8 * i}" for i in range(4)) for k in (0, 4)],
        ),
        name="s4x8-to-s8",
        summary="eight signed nibbles as signed bytes",
    ),
    _unpack("fp4x4-to-f16", "four 4-bit floats as halves", _fp4, _IN_ORDER[:2], F16x2()),
    Task(
        # Words and not F16x2, because the bits of a NaN must survive too.
        lambda x: list(_e5m2(x).view(np.uint32).T),
        [U32()],
        [U32(), U32()],
        baseline=_plain(
            "return x >> 8 * i & 255;",
            "unsigned",
            [f"at(x, {k}) << 8 | at(x, {k + 1}) << 24" for k in (0, 2)],
        ),
        name="e5m2x4-to-f16",
        summary="each byte as the high byte of a half",
    ),
    Task(
        lambda x: x.astype(np.float64),
        [S32(-(2**22), 2**22)],
        [F32()],
        banned=("cvt",),
        baseline="__device__ float plain(int x) { return (float)x; }",
        name="small-int-to-f32",
        summary="a small integer as float32, without cvt",
    ),
)
