"""Activations, each with a formula that is exact, and one that is exact enough for 16 bits."""

import math
from collections.abc import Callable

from .. import functions as f
from ..expressions import Expr, fma, where

Formula = Callable[..., Expr]
_LINEAR = (8 / math.pi) ** 0.5  # GELU's approximation is x times the sigmoid of a cubic.
_CUBIC = 0.044715 * _LINEAR


def _gelu(share: Formula, sigmoid: Formula) -> Formula:
    def gelu(x: Expr, approximate: str = "none") -> Expr:
        if approximate == "none":
            return x * share(x)
        return x * sigmoid(x * fma(x * x, _CUBIC, _LINEAR))

    return gelu


def _gelu_backward(exp: Formula, sigmoid: Formula, is_exact: bool) -> Formula:
    """The slope crosses zero, so even for 16 bits it needs the exact share."""

    def backward(gradient: Expr, x: Expr, approximate: str = "none") -> Expr:
        if approximate == "none":
            return gradient * fma(x * (2 * math.pi) ** -0.5, exp(x * x * -0.5), f.normal_share(x))
        cubic = x * fma(x * x, _CUBIC, _LINEAR)
        share = sigmoid(cubic)
        rest = sigmoid(-cubic) if is_exact else 1 - share
        return gradient * fma(x * share * rest, fma(x * x, 3 * _CUBIC, _LINEAR), share)

    return backward


def _mish(exp: Formula) -> Formula:
    def mish(x: Expr) -> Expr:
        grown = exp(x.min(20))
        part = grown * (grown + 2)  # tanh(log(1 + e)) is part / (part + 2).
        return x * (part * f.quick_inverse(part + 2))

    return mish


def softplus(x: Expr, beta: Expr | float = 1, threshold: Expr | float = 20) -> Expr:
    return where(x * beta > threshold, x, f.softplus(x * beta) / beta)


ACTIVATIONS: dict[str, tuple[Formula, Formula]] = {
    "tanh": (f.tanh, f.quick_tanh),
    "sigmoid": (f.sigmoid, f.quick_sigmoid),
    "silu": (lambda x: x * f.sigmoid(x), lambda x: x * f.quick_sigmoid(x)),
    "gelu": (_gelu(f.normal_share, f.sigmoid), _gelu(f.quick_normal_share, f.quick_sigmoid)),
    "gelu_backward": (
        _gelu_backward(f.exp, f.sigmoid, is_exact=True),
        _gelu_backward(f.quick_exp, f.quick_sigmoid, is_exact=False),
    ),
    "mish": (_mish(lambda x: f.exp(x, flushes=True)), _mish(f.quick_exp)),
}
