"""Immediates as text. Hexadecimal gives the bits; a decimal is a value of the operand's kind."""

import re

import numpy as np

from .table import Kind


def bfloat16_bits(values: np.ndarray) -> np.ndarray:
    """Rounds float64 to the nearest bfloat16, ties to even."""
    with np.errstate(all="ignore"):
        step = np.maximum(np.frexp(values)[1], -125) - 8
        rounded = np.ldexp(np.rint(np.ldexp(values, -step)), step).astype(np.float32)
    return (rounded.view(np.uint32) >> 16).astype(np.uint16)


def immediate_bits(text: str, kind: Kind) -> int:
    """Raises ValueError if the number does not fit. In a pair, a decimal fills both halves."""
    if len(text) > 100:
        raise ValueError("a number is longer than 100 characters")
    floating = kind in (Kind.F32, Kind.F16X2, Kind.BF16X2)
    if "x" in text.lower() or (re.fullmatch(r"[-+]?\d+", text) and not floating):
        value = int(text, 16 if "x" in text.lower() else 10)
        low, high = (0, 255) if kind == Kind.TABLE else (-(2**31), 2**32 - 1)
        if not low <= value <= high:
            raise ValueError(f"{text} is not between {low} and {high}")
        return value % 2**32
    if kind == Kind.TABLE:
        raise ValueError(f"{text} is not a whole number")
    value = np.array([float(text)])
    with np.errstate(over="ignore"):
        if kind == Kind.F16X2:
            return int(value.astype(np.float16).view(np.uint16)[0]) * 0x10001
        if kind == Kind.BF16X2:
            return int(bfloat16_bits(value)[0]) * 0x10001
        return int(value.astype(np.float32).view(np.uint32)[0])


def immediate_text(bits: int, kind: Kind) -> str:
    if kind == Kind.TABLE:
        return f"{bits:#04x}"
    if bits == 0:
        return "RZ"
    word = np.uint32(bits)
    if kind == Kind.F32 and np.isfinite(word.view(np.float32)):
        return str(word.view(np.float32))
    if kind in (Kind.WORD, Kind.ANY) and -128 <= word.view(np.int32) <= 128:
        return str(word.view(np.int32))
    return f"{bits:#x}"
