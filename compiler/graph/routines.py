"""Routines that `ptxgym train` found. The tests hold each to its error on every float32."""

from collections.abc import Callable
from typing import NamedTuple

from .expressions import Expr, apply, constant, where
from .types import BF16, F16, F32, S32, Type

_ROUNDING = {BF16: 2.0**-8, F16: 2.0**-11, F32: 2.0**-24}  # relative


def _ramp_beyond(limit: float) -> Callable[[Expr, Expr], Expr]:
    """As a product, so that -inf gives NaN, as it does in PyTorch."""
    return lambda x, inner: where(abs(x) > limit, x * (x > 0).to(F32), inner)


class Routine(NamedTuple):
    """It is within `atol + rtol * |exact|`. `extend` covers what lay outside its task's range."""

    sass: str
    atol: float = 0
    rtol: float = 2.0**-23
    extend: Callable[[Expr, Expr], Expr] = lambda _, found: found

    def __call__(self, x: Expr) -> Expr:
        # Building the Lark parser would take longer than the rest of a compile.
        *statements, (_, result) = map(str.split, self.sass.replace(",", " ").split(";")[:-1])
        values = {"R0": x, "RZ": constant(0, F32)}
        for name, register, *words in statements:
            sources = (values[y] if y in values else constant(float(y), F32) for y in words)
            values[register] = apply(name, *sources)
        return self.extend(x, values[result])


ROUTINES = {
    "tanh": Routine("MUFU.TANH R1, R0; RET R1;", rtol=2.0**-10),
    "sigmoid": Routine(
        "FMUL R1, R0, -0.5; MUFU.TANH R2, R1; FFMA R3, R2, -0.5, 0.5; RET R3;", 1e-3
    ),
    "silu": Routine(
        """FFMA R1, R0, 0.5, RZ; MUFU.TANH R2, R1; FFMA R3, R2, 1.0, 1.0; FFMA R4, R3, R1, RZ;
        RET R4;""",
        1e-3,
    ),
    "gelu": Routine(
        """FMUL R1, R0, R0; FFMA R2, R1, 0.03498, 0.8003; FFMA R3, R0, R2, -8e-06;
        MUFU.TANH R4, R3; FFMA R5, R4, 0.5, 0.5; FFMA R6, R5, R0, -0.000202; RET R6;""",
        1e-3,
    ),
    "erf": Routine(
        """FMUL R1, R0, R0; FFMA R2, R1, 0.09996, 0.1296; FFMA R3, R2, R0, R0; MUFU.TANH R4, R3;
        RET R4;""",
        1e-3,
    ),
    "mish": Routine(
        """FFMA R1, R0, -0.0064154, -0.54344; FFMA R2, R0, R1, 0.25937; MUFU.TANH R3, R2;
        FFMA R4, R3, -0.24173, -0.49997; FFMA R5, R3, R4, 0.74167; FFMA R6, R0, R5, 0.0006721;
        RET R6;""",
        1e-3,
        extend=_ramp_beyond(10),
    ),
}


def four_bits(word: Expr, shift: Expr, zero: int) -> Expr:
    """`((word >> shift) & 15) - zero` as a float, exactly, by the gallery's `u4-pair-to-f16`.

    Fields that lie 16 bits apart become halves together, and the assembler shares that work.
    """
    pair = apply("LOP3.AND.XOR", word >> (shift & 15), 0x000F000F, 0x64006400)
    pair = apply("HADD2", pair, constant((0xE400 + zero) * 0x10001, S32))
    return where(shift < 16, *(Expr(x, F32, pair) for x in ("F2F.F32.F16", "F2F.F32.F16.HI")))


def discovered(name: str, type: Type, atol: float) -> Routine | None:
    """If `atol` allows its error, or that error is relative and far below the type's rounding."""
    routine = ROUTINES.get(name)
    if routine is None or type not in _ROUNDING or routine.atol > atol:
        return None
    # Only routines whose results are at most 1 have a larger rtol, so `atol` covers that too.
    return routine if routine.rtol <= max(_ROUNDING[type] / 4, atol) else None
