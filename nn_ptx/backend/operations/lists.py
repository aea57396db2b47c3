"""The `_foreach` operators of optimisers, as one operator for each tensor."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .table import COMPOSITES

_SAME_NAME = "add sub mul div neg abs sqrt rsqrt reciprocal exp log pow lerp sign max"
_FUNCTIONS: dict[str, Callable[..., Any]] = {x: getattr(torch, x) for x in _SAME_NAME.split()}
_FUNCTIONS |= dict.fromkeys(("maximum", "clamp_min"), torch.clamp_min)
_FUNCTIONS |= dict.fromkeys(("minimum", "clamp_max"), torch.clamp_max)
_FUNCTIONS |= {
    "addcmul": lambda a, b, c, value=1: torch.addcmul(a, b, c, value=value),
    "addcdiv": lambda a, b, c, value=1: torch.addcdiv(a, b, c, value=value),
    "norm": torch.linalg.vector_norm,
    "zero": torch.zeros_like,
}


def _for_each(function: Callable[..., Any], *given: Any, **options: Any) -> list[torch.Tensor]:
    count = next(len(x) for x in given if isinstance(x, list))
    columns = (x if isinstance(x, list) else [x] * count for x in given)
    return [function(*row, **options) for row in zip(*columns, strict=True)]


def _if_it_varies(function: Callable[..., Any], tensors: Any, number: Any) -> Any:
    is_varying = isinstance(number, torch.SymFloat)
    return _for_each(function, list(tensors), number) if is_varying else NotImplemented


# For AOTAutograd, which can pass a float that changes, such as a learning rate, only to these
# functions. Anywhere else it makes the float a constant, and traces again for each value.
WITH_VARYING_FLOATS = {
    getattr(torch.ops.aten, f"_foreach_{name}").Scalar: functools.partial(
        _if_it_varies, _FUNCTIONS[name]
    )
    for name in ("add", "sub", "mul", "div")
}

for _name, _function in _FUNCTIONS.items():
    # These two take their factors as a tensor, too, which only PyTorch can read.
    for _form in (".Scalar", ".ScalarList") if _name.startswith("addc") else ("",):
        COMPOSITES[f"_foreach_{_name}{_form}"] = functools.partial(_for_each, _function)
