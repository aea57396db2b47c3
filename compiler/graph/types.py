"""The types of elements."""

import math
from enum import Enum

import numpy as np

from ...grammar.immediates import bfloat16_bits

Number = bool | int | float


class Type(Enum):
    """Its name is the kernel language's. Its value has its bits, and its registers' letter."""

    BOOL = "b", 8, "p"
    U8 = "u", 8, "i"
    S8 = "s", 8, "i"
    U16 = "u", 16, "i"
    S16 = "s", 16, "i"
    U32 = "u", 32, "l"
    S32 = "s", 32, "i"
    S64 = "s", 64, "l"
    F16 = "f", 16, "f"
    BF16 = "bf", 16, "f"
    F32 = "f", 32, "f"
    F64 = "f", 64, "d"

    def __init__(self, kind: str, bits: int, letter: str) -> None:
        self.bits, self.size, self.letter = bits, bits // 8, letter
        self.is_float, self.is_signed = letter in "fd", kind not in ("b", "u")

    def __repr__(self) -> str:
        return self.name

    @property
    def compute_type(self) -> "Type":
        """The type of the registers that hold it, in which it is computed."""
        return {"p": BOOL, "i": S32, "l": S64, "f": F32, "d": F64}[self.letter]

    @property
    def limits(self) -> tuple[Number, Number]:
        if self.is_float or self is BOOL:
            return (-math.inf, math.inf) if self.is_float else (False, True)
        low = -(1 << self.bits - 1) * self.is_signed
        return low, low + (1 << self.bits) - 1

    @property
    def lowest(self) -> float:
        """A softmax starts from this finite float, so that a stretch of -inf adds 0 and not NaN."""
        return float(np.finfo(f"f{self.size}").min)

    def fitted(self, value: Number) -> Number:
        """Rounded, or wrapped around."""
        if self is BOOL:
            return bool(value)
        if not self.is_float:
            low = int(self.limits[0])
            return (int(value) - low) % (1 << self.bits) + low if math.isfinite(value) else low
        if value != value:
            return math.nan
        with np.errstate(over="ignore"):
            if self is BF16:
                bits = bfloat16_bits(np.array([value], np.float32).astype(float))
                return float((bits.astype(np.uint32) << 16).view(np.float32)[0])
            return float(np.array(float(value)).astype(f"f{self.size}"))


BOOL, U8, S8, U16, S16, U32, S32, S64, F16, BF16, F32, F64 = Type
