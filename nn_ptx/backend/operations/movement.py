"""Operators that make, copy or rearrange elements."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table

from ....compiler.graph.buffers import View
from ....compiler.graph.builder import Body
from ....compiler.graph.expressions import (
    Expr,
    apply,
    below,
    constant,
    masked,
    value_of,
    within,
)
from ....compiler.graph.indices import Index, Indices, with_index
from ....compiler.graph.operators import random
from ....compiler.graph.operators.movement import concatenated, padded
from ....compiler.graph.types import BF16, BOOL, F16, F32, F64, S32, S64, Type
from .table import RULES, Site, axes_of, composes, element, lowers

_WIDEST_RANGE = (1 << 63) - 1


@lowers("clone _to_copy lift_fresh_copy prims.convert_element_type prims.copy_strided")
def _copy(site: Site, x: View, *_: Any, **__: Any) -> Body:
    return x.__getitem__


@lowers("copy fill")
def _filled(site: Site, _: View, source: Any, non_blocking: bool = False) -> Body:
    return lambda i: element(source, i, site.type)


def _constant(value: Any = None, position: int = 0) -> Any:
    return lambda site, *given, **_: _filled(
        site, site, given[position] if value is None else value
    )


@lowers("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
def _empty(site: Site, *_: Any, **__: Any) -> Body:
    marked = math.nan if site.type.is_float else site.type.limits[1]
    return lambda _: constant(marked if site.settings.fills_empty else 0, site.type)


RULES |= dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), _constant(0))
RULES |= dict.fromkeys(("ones", "ones_like", "new_ones"), _constant(1))
RULES |= {"scalar_tensor": _constant(), "new_full": _constant(position=2)}
RULES |= dict.fromkeys(("full", "full_like"), _constant(position=1))


@lowers("prims.iota")
def _iota(site: Site, length: int, start: int, step: int, **_: Any) -> Body:
    return lambda i: value_of(i[0] * step + start, S64)


@lowers("flip")
def _flip(site: Site, x: View, dims: Sequence[int]) -> Body:
    axes = axes_of(x, dims) if dims else []
    return lambda i: x[[x.shape[n] - 1 - at if n in axes else at for n, at in enumerate(i)]]


@lowers("cat")
def _cat(site: Site, parts: Sequence[View], dim: int = 0) -> Body:
    return concatenated(site.graph, parts, dim, site.type)


def _shifted(indices: Indices, pad: Sequence[int]) -> list[Index]:
    before = [0] * (len(indices) - len(pad) // 2) + list(pad[-2::-2])
    return [index - shift for index, shift in zip(indices, before, strict=True)]


@lowers("constant_pad_nd")
def _pad(site: Site, x: View, pad: Sequence[int], value: float = 0) -> Body:
    return lambda i: padded(x, _shifted(i, pad), value)


@lowers("slice_scatter")
def _slice_scatter(
    site: Site, x: View, part: View, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Body:
    first = slice(start, end, step).indices(x.shape[dim])[0]

    def body(i: Indices) -> Expr:
        at = i[dim] - first
        inside = within(at, part.shape[dim] * step) & below(at % step, 1)
        new = part[with_index(i, dim, at // step)].to(site.type)
        return masked(inside, new, masked(~inside, x[i]))

    return body


@composes("select_scatter")
def _select_scatter(x: torch.Tensor, part: torch.Tensor, dim: int, index: int) -> torch.Tensor:
    index %= x.shape[dim]
    return x.slice_scatter(part.unsqueeze(dim % x.ndim), dim, index, index + 1)


@composes("as_strided_scatter")
def _as_strided_scatter(x: torch.Tensor, part: torch.Tensor, *layout: Any, **more: Any) -> Any:
    if x.storage_offset() or x.untyped_storage().nbytes() != x.nbytes:
        raise NotImplementedError("its tensor has gaps")
    copy = x.clone()
    copy.as_strided(*layout, **more).copy_(part)
    return copy


@composes("diagonal_scatter")
def _diagonal_scatter(x: torch.Tensor, part: torch.Tensor, *where: Any, **more: Any) -> Any:
    copy = x.clone()
    copy.diagonal(*where, **more).copy_(part)
    return copy


def _bits(x: Expr) -> Expr:
    if x.type is F16:
        return Expr("F2FP.F16", S32, constant(0, F32), x).to(S64)
    word = x.widened.reinterpreted() if x.type.is_float else x
    return word.to(S64) >> 16 if x.type is BF16 else word.to(S64)


def _from_bits(bits: Expr, type: Type) -> Expr:
    if type is F16:
        return Expr("F2F.F32.F16", F32, bits.to(S32))
    if not type.is_float:
        return (bits & 255 if type is BOOL else bits).to(type)
    return (bits if type is F64 else (bits << 32 - type.bits).to(S32)).reinterpreted()


@lowers("view.dtype view_copy.dtype")
def _reinterpreted(site: Site, x: View, _: torch.dtype) -> Body:
    old, new = x.type.bits, site.type.bits

    def body(i: Indices) -> Expr:
        if old == new:
            return _from_bits(_bits(x[i]), site.type)
        if old > new:
            word = _bits(x[with_index(i, -1, i[-1] // (old // new))])
            return _from_bits(word >> value_of(i[-1] % (old // new) * new, S64), site.type)
        word = constant(0, S64)
        for n in range(new // old):
            part = _bits(x[with_index(i, -1, i[-1] * (new // old) + n)])
            word |= (part & (1 << old) - 1) << n * old
        return _from_bits(word, site.type)

    return body


RULES["_assert_tensor_metadata"] = lambda *_, **__: None


def _drawn(site: Site, draw: Any, generator: Any = None) -> Body:
    """PyTorch's generator gives the seed, so `torch.manual_seed` makes the numbers repeat."""
    if generator is not None:
        raise NotImplementedError("it has a generator of its own")
    seed = site.call("seed", (), S64, site.result.device)[()]
    return lambda i: draw(seed, site.position(i))


@lowers("rand rand_like")
def _uniform(site: Site, *_: Any, generator: Any = None, **__: Any) -> Body:
    return _drawn(site, lambda seed, at: random.uniform(seed, at, site.type), generator)


@lowers("randn randn_like")
def _normal(site: Site, *_: Any, generator: Any = None, **__: Any) -> Body:
    return _drawn(site, lambda seed, at: random.normal(seed, at, site.type), generator)


@lowers("randint.default randint.low")
def _whole(site: Site, *given: Any, **_: Any) -> Body:
    low, high = (0, *given[:-1])[-2:]
    if high - low > _WIDEST_RANGE:
        raise NotImplementedError("its range needs more than 63 random bits")
    return _drawn(site, lambda seed, at: apply("rem", random.whole(seed, at), high - low) + low)


@lowers("bernoulli")
def _bernoulli(site: Site, x: View, p: Any = None, generator: Any = None) -> Body:
    drawn = _drawn(site, lambda seed, at: random.uniform(seed, at, F32), generator)
    return lambda i: drawn(i) < element(x if p is None else p, i, F32)


@lowers("ptxgym.seed")
def _seed(site: Site, *_: Any) -> View:
    return site.call("seed", (), S64, site.result.device)


@lowers("ptxgym.kept")
def _kept(site: Site, _: View, seed: View, rate: float) -> Body:
    return lambda i: random.uniform(seed[()], site.position(i), F32) < 1 - rate


@composes("native_dropout")
def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.bernoulli(torch.empty_like(x, dtype=torch.bool), 1 - p)
    return _dropped(x, kept, 1 / (1 - p) if p < 1 else 0), kept


@composes("native_dropout_backward")
def _dropped(x: torch.Tensor, kept: torch.Tensor, gain: float) -> torch.Tensor:
    """PyTorch's decomposition would round the gain to 16 bits."""
    return x * kept * gain


@composes("uniform")
def _between(x: torch.Tensor, low: float = 0, high: float = 1, **options: Any) -> torch.Tensor:
    """What rounds up to `high` becomes `low`, as in PyTorch."""
    wide = torch.promote_types(x.dtype, torch.float32)
    share = torch.rand_like(x, dtype=wide, **{k: v for k, v in options.items() if v})
    drawn = (share * (high - low) + low).to(x.dtype)
    return torch.where(drawn >= high, low, drawn)


@composes("normal_functional")
def _spread(x: torch.Tensor, mean: float = 0, std: float = 1, **options: Any) -> torch.Tensor:
    return torch.randn_like(x, **{k: v for k, v in options.items() if v}) * std + mean


@composes("randint_like.default randint_like.low_dtype")
def _whole_like(x: torch.Tensor, *ends: Any, **options: Any) -> torch.Tensor:
    like = torch.empty_like(x, **options)
    return like.copy_(torch.randint(*ends, size=x.shape, device=like.device))


@composes("linspace")
def _linspace(start: Any, end: Any, steps: int, **options: Any) -> torch.Tensor:
    """For a result of integers PyTorch cuts the ends first, and its decomposition does not."""
    dtype = options.get("dtype")
    spaced = decomposition_table[torch.ops.aten.linspace.default]
    if not dtype or dtype.is_floating_point:
        return spaced(start, end, steps, **options)
    start, end = (x.to(dtype) if isinstance(x, torch.Tensor) else int(x) for x in (start, end))
    wide = spaced(start, end, steps, **options | {"dtype": torch.float64})
    if wide.is_cuda and steps > 1:  # There its step is a float32, and so is each sum.
        count = torch.arange(steps, dtype=wide.dtype, device=wide.device)
        step = ((wide[-1] - wide[0]) / (steps - 1)).float().double()
        rising, falling = wide[0] + step * count, wide[-1] - step * (steps - 1 - count)
        wide = torch.where(count < steps // 2, rising, falling).float()
    return wide.to(dtype)
