"""Operators on single elements. As in PyTorch, 16-bit floats are computed in float32."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ....compiler.graph import functions as f
from ....compiler.graph.buffers import View
from ....compiler.graph.builder import Body
from ....compiler.graph.expressions import COMPARISONS, FALSE, Expr, apply, constant, fma, where
from ....compiler.graph.operators.activations import ACTIVATIONS, softplus
from ....compiler.graph.routines import discovered
from ....compiler.graph.types import BF16, BOOL, F32, F64, Type
from .table import RULES, TYPES, Site, element, lowers

Formula = Callable[..., Expr]
_SUMS = ("add", "sub", "rsub")


def _operand(x: Any, indices: Any, type: Type, is_rounded: bool) -> Any:
    """Unless it is rounded to the result's type first, it goes straight to the registers' type."""
    if not isinstance(x, View | Expr | int | float):
        return x
    return element(
        x, indices, type if is_rounded or not type.is_float else type.compute_type
    ).widened


def _is_scalar(x: Any) -> bool:
    """A Python float that changes between calls arrives as a tensor on the CPU."""
    return not isinstance(x, torch.Tensor) or x.is_cpu and not x.ndim


def _is_rounded(site: Site, name: str, position: int, operand: Any) -> bool:
    """Whether eager PyTorch rounds an operand to the result's type. Scalars vary by device."""
    if site.result.is_cpu and name in _SUMS:
        return position < 2
    takes_scalars = name in (*_SUMS, "mul", "div") and (position or not site.result.is_cpu)
    return isinstance(operand, View) and not (takes_scalars and _is_scalar(site.given[position]))


def _rule(formula: Formula, quick: Formula | None = None, name: str = "") -> Callable[..., Body]:
    """`quick` is exact enough for a 16-bit result."""

    def rule(site: Site, *given: Any, **options: Any) -> Body:
        chosen = quick if quick and site.type.bits == 16 else formula
        if len(given) == 1 and not options and isinstance(given[0], View):
            chosen = discovered(name, site.type, site.options.atol) or chosen
        operands = [(x, _is_rounded(site, name, n, x)) for n, x in enumerate(given)]
        return lambda i: chosen(*(_operand(x, i, site.type, y) for x, y in operands), **options)

    return rule


def _on_floats(name: str, otherwise: Formula = lambda x: x) -> Formula:
    return lambda x: apply(name, x) if x.type.is_float else otherwise(x)


def _add(a: Expr, b: Expr, alpha: Any = 1) -> Expr:
    if isinstance(alpha, Expr) or alpha != 1:
        return fma(b, alpha, a) if a.type.is_float else a + b * alpha
    return a + b


def _subtract(a: Expr, b: Expr, alpha: Any = 1) -> Expr:
    return _add(a, b, -alpha) if isinstance(alpha, Expr) or alpha != 1 else a - b


def _fmod(a: Expr, b: Expr) -> Expr:
    if not a.type.is_float:
        return apply("rem", a, b)
    return f.copysign(apply("rem", abs(a).to(F64), abs(b).to(F64)).to(a.type), a)


def _rounds_up(rest: Expr, b: Expr) -> Expr:
    return rest.ne(0) & ((rest < 0) ^ (b < 0))


def _remainder(a: Expr, b: Expr) -> Expr:
    rest = _fmod(a, b)
    return where(_rounds_up(rest, b), rest + b, rest)


def _floor_divide(a: Expr, b: Expr) -> Expr:
    rest = _fmod(a, b)
    if not a.type.is_float:
        return a / b - _rounds_up(rest, b).to(a.type)
    whole = f.rint((a - rest) / b - _rounds_up(rest, b).to(a.type))
    return where(b.eq(0), a / b, where(whole.eq(0), f.copysign(0.0, a / b), whole))


@lowers("div true_divide")
def _divide(site: Site, a: Any, b: Any, rounding_mode: str | None = None) -> Body:
    if rounding_mode == "floor":
        return _rule(_floor_divide, name="div")(site, a, b)
    if rounding_mode:
        return _rule(lambda a, b: _on_floats("trunc")((a / b).to(site.type)), name="div")(
            site, a, b
        )
    if site.result.is_cuda and _is_scalar(site.given[1]):  # as PyTorch does there
        if isinstance(b, View | Expr):
            return _rule(lambda a, b: a * (1 / b), name="div")(site, a, b)
        divisor = site.type.compute_type.fitted(b)
        inverse = 1 / divisor if divisor else math.copysign(math.inf, divisor)
        return _rule(Expr.__mul__, name="div")(site, a, inverse)
    # No quotient of two bfloat16s lies so near a tie that two last bits of float32 decide it.
    is_quick = site.type is BF16 and not any(map(_is_scalar, site.given[:2]))
    return _rule(f.quick_quotient if is_quick else Expr.__truediv__, name="div")(site, a, b)


RULES["floor_divide"] = functools.partial(_divide, rounding_mode="floor")


def _whole_power(x: Expr, exponent: int) -> Expr:
    if exponent < 2:
        return x if exponent else constant(1, x.type)
    half = _whole_power(x * x, exponent // 2)
    return half * x if exponent % 2 else half


def _power(x: Expr, y: Expr) -> Expr:
    known = y.number
    if known is not None and known >= 0 and (not x.type.is_float or known in (0, 1, 2, 3, 4)):
        return _whole_power(x, int(known))
    if x.type.is_float:
        special = {0.5: f.sqrt, -0.5: _rsqrt, -1: lambda x: 1 / x, -2: lambda x: 1 / (x * x)}
        return special[known](x) if known in special else f.power(x, y)
    total, square = constant(1, x.type), x
    for bit in range(x.type.bits - 1):
        total = where((y >> bit & 1).eq(1), total * square, total)
        square = square * square
    return where((y < 0) & abs(x).ne(1), 0, total)


def _rsqrt(x: Expr) -> Expr:
    return 1 / f.sqrt(x)


def _clamp(x: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    x = x if min is None else x.max(min)
    return x if max is None else x.min(max)


def _round(x: Expr, decimals: int = 0) -> Expr:
    if not x.type.is_float or not decimals:
        return _on_floats("rint")(x)
    scale = 10.0 ** abs(decimals)
    return f.rint(x * scale) / scale if decimals > 0 else f.rint(x / scale) * scale


def _lerp(a: Expr, b: Expr, weight: Expr) -> Expr:
    return where(abs(weight) < 0.5, fma(weight, b - a, a), fma(weight - 1, b - a, b))


def _next_after(a: Expr, b: Expr) -> Expr:
    bits = a.reinterpreted()
    moved = where((a < b) ^ (a < 0), bits + 1, bits - 1).reinterpreted()
    least = f.copysign(constant(1, bits.type).reinterpreted(), b)
    return where(
        f.is_nan(a) | f.is_nan(b), math.nan, where(a.eq(b), b, where(a.eq(0), least, moved))
    )


def _silu_slope(sigmoid: Formula) -> Formula:
    return lambda gradient, x: gradient * sigmoid(x) * fma(x, 1 - sigmoid(x), 1)


_FORMULAS: dict[str, Any] = {
    "add": _add,
    "sub": _subtract,
    "rsub": lambda a, b, alpha=1: _subtract(b, a, alpha),
    "mul": Expr.__mul__,
    "neg": Expr.__neg__,
    "abs": abs,
    "reciprocal": (lambda x: 1 / x, lambda x: f.quick_quotient(1, x)),
    "rsqrt": (_rsqrt, lambda x: apply("rsqrt", x)),
    "fmod": _fmod,
    "remainder": _remainder,
    "pow": _power,
    "maximum": Expr.max,
    "minimum": Expr.min,
    "fmax": lambda a, b: where(f.is_nan(a), b, where(f.is_nan(b), a, a.max(b))),
    "fmin": lambda a, b: where(f.is_nan(a), b, where(f.is_nan(b), a, a.min(b))),
    "clamp": _clamp,
    "clamp_min": Expr.max,
    "clamp_max": Expr.min,
    "relu": lambda x: x.max(0),
    "sign": lambda x: (x > 0).to(x.type) - (x < 0).to(x.type) if x.type is not BOOL else x,
    "round": _round,
    "lerp": _lerp,
    "addcmul": lambda a, b, c, value=1: _add(a, b * c, value),
    "addcdiv": lambda a, b, c, value=1: _add(a, b / c, value),
    "bitwise_and": Expr.__and__,
    "bitwise_or": Expr.__or__,
    "bitwise_xor": Expr.__xor__,
    "bitwise_not": Expr.__invert__,
    "exp": f.exp,
    "softplus": softplus,
    "silu_backward": (_silu_slope(f.sigmoid), _silu_slope(f.quick_sigmoid)),
    **ACTIVATIONS,
}
_FORMULAS |= dict.fromkeys(("bitwise_left_shift", "__lshift__"), Expr.__lshift__)
_FORMULAS |= dict.fromkeys(("bitwise_right_shift", "__rshift__"), Expr.__rshift__)
_FORMULAS |= {name: _on_floats(name) for name in ("floor", "ceil", "trunc")}
_SAME_NAME = "sqrt copysign exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 hypot"
_SAME_NAME += " sinh cosh asinh acosh atanh erf erfc erfinv lgamma digamma"
_FORMULAS |= {name: getattr(f, name) for name in _SAME_NAME.split()}
for _name, _found in _FORMULAS.items():
    _exact, _quick = _found if isinstance(_found, tuple) else (_found, None)
    RULES[_name] = _rule(_exact, _quick, _name)


def _comparison(name: str, site: Site, a: Any, b: Any) -> Body:
    type = TYPES[torch.result_type(*site.given)]
    return lambda i: apply(name, element(a, i, type), element(b, i, type))


RULES |= {name: functools.partial(_comparison, name) for name in COMPARISONS}
RULES |= {f"logical_{x}": _rule(functools.partial(apply, x)) for x in ("and", "or", "xor", "not")}


def _test(on_floats: Formula, otherwise: Formula = lambda _: FALSE) -> Callable[..., Body]:
    return lambda _, x: lambda i: (on_floats if x.type.is_float else otherwise)(x[i].widened)


RULES |= {"isnan": _test(f.is_nan), "isinf": _test(f.is_inf)}
RULES["signbit"] = _test(lambda x: x.reinterpreted() < 0, lambda x: x < 0)


@lowers("where")
def _where(site: Site, condition: View, a: Any, b: Any) -> Body:
    return lambda i: where(condition[i].to(BOOL), *(element(x, i, site.type) for x in (a, b)))


@lowers("masked_fill")
def _masked_fill(site: Site, x: View, mask: View, value: Any) -> Body:
    return _where(site, mask, value, x)


@lowers("nextafter")
def _next(site: Site, a: View, b: View) -> Body:
    if site.type not in (F32, F64):
        raise NotImplementedError("it steps only through float32 and float64")
    return _rule(_next_after)(site, a, b)
