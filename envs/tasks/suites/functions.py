"""Everyday `__device__` helpers, written plainly. Each is its own reference, start and rival."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Function(NamedTuple):
    name: str
    summary: str
    ranges: Sequence[tuple[float, float]] = ()
    atol: float = 0.0
    rtol: float = 0.0

    @property
    def source(self) -> str:
        return f"{Path(__file__).with_name('functions.cu')}:{self.name.replace('-', '_')}"


_WORD, _SILU = (0, 2**32 - 1), {"ranges": [(-10, 10)], "atol": 1e-2}
_ALL = (
    Function("bf16-round-bits", "a word's high half, rounded to nearest even"),
    Function("f32-to-bf16", "a float to the bits of the nearest bfloat16, keeping NaN"),
    Function("q4-scaled", "a byte's two nibbles, less 8, times a scale", [(0, 255), (-4, 4)]),
    Function("u4x8-in-order", "eight nibbles in order, less 8, as four pairs of halves"),
    Function(
        "awq-pair",
        "nibbles 0 and 4, less a zero point, times a scale",
        [_WORD, (0, 15), (0.001, 1)],
    ),
    Function("e4m3x2-to-half2", "two 8-bit floats to halves, by CUDA's own conversion"),
    Function("e4m3-to-float", "an 8-bit float decoded by hand"),
    Function("mxfp4-table", "the low nibble of each byte, through a constant table"),
    Function("murmur-finaliser", "three xor-shifts and two multiplications"),
    Function("philox-round", "one round of the Philox generator"),
    Function("pcg-output", "xor-shift and rotation of a 64-bit state"),
    Function("divmod-56", "quotient and remainder by 56, through references", [(0, 2**20)]),
    Function("swizzle-128", "bits 7 to 9 xored into bits 4 to 6"),
    Function("morton-spread", "16 bits moved to the even positions"),
    Function("softcap", "30 * tanh(x / 30)", [(-100, 100)], 1e-2),
    Function("swiglu", "silu(g) * u", **_SILU, rtol=4e-3),
    Function("silu-bf16x2", "x * sigmoid(x) on a pair of bfloat16", **_SILU, rtol=1.6e-2),
    Function("silu-bf16", "x * sigmoid(x) on one bfloat16", **_SILU, rtol=1.6e-2),
)
FUNCTIONS = {function.name: function for function in _ALL}
