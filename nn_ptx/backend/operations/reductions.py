"""Reductions, scans and sorts."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....compiler.graph.buffers import View
from ....compiler.graph.centred import matches
from ....compiler.graph.expressions import Expr, as_index, value_of, where
from ....compiler.graph.indices import Indices, with_index
from ....compiler.graph.operators.reductions import count_of, extreme, mean, moments, reduced
from ....compiler.graph.operators.sorting import argsort, keys_of, least
from ....compiler.graph.types import BOOL, F64, U8
from .table import COMPOSITES, RULES, Site, UnsupportedError, axes_of, composes, lowers

Dims = int | Sequence[int] | None
_LONG_SORT, _LARGE_SORT = 1 << 16, 1 << 20  # elements: in a row, and in all


def _plain(op: str, site: Site, x: View, dim: Dims = None, *_: Any, **__: Any) -> View:
    op = {"add": "max", "mul": "min"}.get(op, op) if site.type is BOOL else op
    return reduced(site.graph, op, x, axes_of(x, dim), lambda i: x[i].to(site.type))


_PLAIN = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}
_PLAIN |= {"max.default": "max", "min.default": "min"}
RULES |= {name: functools.partial(_plain, op) for name, op in _PLAIN.items()}


def _logical(op: str, site: Site, x: View, dim: Dims = None, *_: Any, **__: Any) -> View:
    axes = [] if dim == [] else axes_of(x, dim)
    combined = reduced(site.graph, op, x, axes, lambda i: x[i].to(BOOL))
    return combined if count_of(x, axes) else site.graph.then(combined, lambda y: y.to(BOOL))


RULES |= {"any": functools.partial(_logical, "max"), "all": functools.partial(_logical, "min")}


@lowers("mean")
def _mean(site: Site, x: View, dim: Dims = None, *_: Any, **__: Any) -> View:
    return mean(site.graph, x, axes_of(x, dim), lambda i: x[i].to(site.type.compute_type))


@lowers("var_mean.correction")
def _var_mean(site: Site, x: View, dim: Dims = None, correction: Any = None, **_: Any) -> Any:
    is_exact = x.type.bits > 16 and site.graph.origins[0].name.startswith(("var", "std"))
    correction = 1 if correction is None else correction
    return moments(site.graph, x, axes_of(x, dim), correction, is_exact)


@lowers("var.correction")
def _var(site: Site, *given: Any, **options: Any) -> View:
    return _var_mean(site, *given, **options)[0]


def _with_position(op: str, site: Site, x: View, dim: Dims = None, *_: Any, **__: Any) -> Any:
    return extreme(site.graph, op, x, axes_of(x, dim))


def _position(op: str, *given: Any, **options: Any) -> View:
    return _with_position(op, *given, **options)[1]


for _op in ("max", "min"):
    RULES[f"{_op}.dim"] = functools.partial(_with_position, _op)
    RULES[f"arg{_op}"] = functools.partial(_position, _op)


def _cumulative(op: str, site: Site, x: View, dim: int, **_: Any) -> View:
    # PyTorch itself accumulates float32 in float64 on the CPU, and not on a GPU.
    type = F64 if site.type.is_float and site.result.is_cpu else site.type
    type, op = (U8, {"add": "max", "mul": "min"}[op]) if type is BOOL else (type, op)
    return site.graph.scan(
        op, x.shape, dim % max(len(x.shape), 1), lambda i: x[i].to(site.type).to(type)
    )


def _running_best(op: str, site: Site, x: View, dim: int) -> tuple[View, View]:
    axis = dim % max(len(x.shape), 1)
    type = U8 if x.type is BOOL else x.type
    best = site.graph.scan(op, x.shape, axis, lambda i: x[i].to(type))

    def position(i: Indices) -> Expr:
        return where(matches(x[i], best[i]), value_of(i[axis] if i else 0), 0)

    return best, site.graph.scan("max", x.shape, axis, position)


RULES |= {"cumsum": functools.partial(_cumulative, "add")}
RULES |= {"cumprod": functools.partial(_cumulative, "mul")}
RULES |= {f"cum{op}": functools.partial(_running_best, op) for op in ("max", "min")}


@composes("logcumsumexp _logcumsumexp")
def _logcumsumexp(x: torch.Tensor, dim: int) -> torch.Tensor:
    """Each round doubles the stretch that an element covers."""
    total, reach = x.to(torch.float64), 1
    while x.ndim and reach < x.shape[dim]:
        rest = x.shape[dim] - reach
        later = torch.logaddexp(total.narrow(dim, 0, rest), total.narrow(dim, reach, rest))
        total = torch.cat([total.narrow(dim, 0, reach), later], dim)
        reach = 2 * reach
    return total.to(x.dtype, copy=True)


def _ordered(site: Site, x: View, dim: int, descending: bool, choose: Callable[..., View]) -> Any:
    if math.prod(x.shape) <= 1 or x.shape[dim] == 1 or not all(site.shape):
        return x.__getitem__, lambda _: value_of(0)
    if x.shape[dim] > 1 << 29:
        raise NotImplementedError("it sorts at most 2^29 elements")
    order = [n for n in range(len(x.shape)) if n != dim % len(x.shape)] + [dim % len(x.shape)]
    positions = choose(site.graph, keys_of(site.graph, x.permuted(order), descending))
    positions = positions.permuted([order.index(n) for n in range(len(order))])
    return lambda i: x[
        with_index(i, dim, as_index(positions[i], x.shape[dim]))
    ], positions.__getitem__


@lowers("sort")
def _sort(site: Site, x: View, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    is_long = x.shape and x.shape[dim] > _LONG_SORT and math.prod(x.shape) >= _LARGE_SORT
    if is_long and site.result.is_cuda and not site.options.strict:
        raise UnsupportedError("its radix sort is faster for long rows than our merge sort")
    return _ordered(site, x, dim, descending, argsort)


@lowers("topk")
def _topk(site: Site, x: View, k: int, dim: int = -1, largest: bool = True, *_: Any) -> Any:
    return _ordered(site, x, dim, largest, functools.partial(least, k=k))


@composes("kthvalue")
def _kthvalue(x: torch.Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    return tuple(y.narrow(dim, k - 1, 1) if x.ndim else y for y in x.sort(dim))


def _median(skips_nan: bool, x: torch.Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of two middles. A sort puts NaN last."""
    if not x.numel():
        return NotImplemented
    rows, axis = (x.flatten(), 0) if dim is None or not x.ndim else (x, dim)
    numbers = rows.isnan().logical_not().sum(axis, keepdim=True)
    middle = (numbers - 1).clamp(min=0) // 2
    middle = middle if skips_nan else middle.where(numbers == rows.shape[axis], numbers)
    middles = tuple(y.gather(axis, middle) for y in rows.sort(axis))
    return middles[0] if dim is None else middles


COMPOSITES |= {f"{'nan' * x}median": functools.partial(_median, x) for x in (False, True)}
