"""Builds the nodes of attention for either pass of `flex_attention`."""

import dataclasses
import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

from ....compiler.graph import functions as f
from ....compiler.graph.buffers import View
from ....compiler.graph.expressions import FALSE, Expr, value_of, where
from ....compiler.graph.indices import ZERO, Indices
from ....compiler.graph.operators.attention import Heads, ScoreFunction, Slope
from ....compiler.graph.operators.attention_gradients import Gradients
from ....compiler.graph.operators.masks import BAND, BlockLists
from ....compiler.graph.padding import Digit, Padding
from ....compiler.graph.types import BOOL, S32
from ..attention import fits
from ..operations import TYPES, Site, UnsupportedError
from ..operations.matmuls import heads_of
from ..operations.table import lowers
from .calls import Arguments
from .functions import Array, OnScalars


def _positions(function: OnScalars, pair: Indices, digits: Sequence[Digit]) -> list[Expr]:
    """A pair in the padding stands at the last one that exists, so that its loads are in range."""
    positions = [value_of(index, S32) for index in pair]
    if not any(isinstance(x, Array) and x.digits for x in function.captured):
        return positions
    return [
        position.min(value_of(digit.extent - 1, S32)) if digit.extent.terms else position
        for position, digit in zip(positions, digits, strict=True)
    ]


def _score_function(functions: Sequence[OnScalars], digits: Sequence[Digit]) -> ScoreFunction:
    forward, joint = functions[0], functions[-1]

    def logit(score: Expr, pair: Indices) -> Expr:
        return forward(score, *_positions(forward, pair, digits)).to(score.type)

    def slopes(score: Expr, pair: Indices, slope: Expr) -> tuple[Expr, Sequence[Slope]]:
        own, *others = joint(score, *_positions(joint, pair, digits), slope)
        learned = [x if isinstance(x, tuple) else ((), x) for x in others if x is not None]
        own = slope * 0 if own is None else own.to(slope.type)
        return own, [(at, term.to(slope.type)) for at, term in learned]

    return ScoreFunction(logit, slopes)


def has_lists(lists: Sequence[Any], granule: Sequence[int]) -> bool:
    """Smaller blocks than a kernel's tiles are left to the mask's function, as in eager PyTorch."""
    return lists[0] is not None and not any(size % BAND or size >> 30 for size in granule)


def _block_lists(lists: Sequence[Any], granule: tuple[int, int], held: int) -> BlockLists | None:
    if not has_lists(lists, granule):
        return None
    if lists[0].view.shape[2] * granule[0] < held:
        raise UnsupportedError("its block mask is too small")
    return BlockLists(granule, *(x and x.view for x in lists))


def _heads(site: Site, given: Arguments) -> Heads:
    inputs = queries, keys, values = [x.view for x in given.heads]
    if not all(all(x.shape) for x in inputs):
        raise UnsupportedError("its heads are empty")
    if not fits(site.result, keys.shape[3], values.shape[3], bool(given.saved)):
        raise UnsupportedError("its heads are too wide")
    digits = *given.heads[0].digits[:3], given.heads[1].digits[2]  # of a pair
    lines = site.padding and Padding([[digit] for digit in digits[2:]])
    heads = heads_of(dataclasses.replace(site, padding=lines), inputs, None, False, given.scale)
    allows = OnScalars(site, given.mask_function, given.mask_captured)

    def is_allowed(pair: Indices) -> Expr:
        return allows(*_positions(allows, pair, digits)).to(BOOL)

    heads = heads._replace(mask_function=is_allowed)
    if not given.functions[0].is_identity:
        functions = [OnScalars(site, function, given.captured) for function in given.functions]
        heads = heads._replace(score_function=_score_function(functions, digits))
    blocks = _block_lists(given.lists[:4], given.granule, queries.shape[2])
    by_keys = _block_lists(given.lists[4:], given.granule[::-1], keys.shape[2])
    if given.saved and blocks and not by_keys:
        raise UnsupportedError("its block mask has no lists for the backward pass")
    return heads._replace(blocks=blocks, blocks_by_keys=by_keys, is_grouped=not blocks)


def _forward(site: Site, heads: Heads) -> Any:
    """PyTorch's statistics are in base 2."""
    result, *statistics = heads.attended(site.graph, site.result.stride())
    largest, total = (x.__getitem__ if isinstance(x, View) else x for x in statistics)

    def highest(i: Indices) -> Expr:
        power = largest((*i, ZERO)) * (heads.factors[1] * f.LOG2_E)
        return where(total((*i, ZERO)).eq(0), -math.inf, power)

    return [result, lambda i: highest(i) + f.log2(total((*i, ZERO))), highest][: len(site.results)]


def _backward(site: Site, heads: Heads, given: Arguments) -> Any:
    graph = site.graph
    result, logarithm, gradient, logarithm_gradient = (x and x.view for x in given.saved)
    if heads.keys.shape[0] != heads.queries.shape[0] or gradient is None:
        raise UnsupportedError("its samples share their keys, or its result has no gradient")
    shape = *logarithm.shape, 1
    largest = graph.map(shape, lambda i: logarithm[i[:3]] / (heads.factors[1] * f.LOG2_E))
    total = graph.map(shape, lambda i: (logarithm[i[:3]] > -math.inf).to(largest.type))
    # Each captured tensor has a result, even one that needs no gradient.
    captured = zip(given.captured, given.functions[1].gives(len(given.captured)), strict=True)
    are_learned = [has_slope for x, has_slope in captured if isinstance(x, Array)]
    learned = [(TYPES[x.dtype], tuple(x.shape)) for x in compress(site.results[3:], are_learned)]
    if learned and site.settings.deterministic:
        raise UnsupportedError("its captured tensors' gradients are added in any order")
    gradients = Gradients(heads, graph, gradient, [result, largest, total], learned)
    gradients.repeats = site.settings.deterministic
    if logarithm_gradient:
        gradients.logarithm_gradient = graph.map(
            shape, lambda i: logarithm_gradient[i[:3]] * f.LOG2_E
        )
    made = iter(gradients.all([x.stride() for x in site.results]))
    return [next(made) if has_slope else lambda _: FALSE for has_slope in [True] * 3 + are_learned]


@lowers("ptxgym.flex_attention")
def _lowered(site: Site, tensors: Sequence[View], numbers: Sequence[Any], call: str) -> Any:
    """If sizes vary, the site's padding has the axes of each tensor in turn."""
    whole = [[Digit(size, ZERO + size)] for view in tensors for size in view.shape]
    axes = iter(site.padding.axes if site.padding else whole)
    arrays = [Array(view, [next(axes)[0] for _ in view.shape]) for view in tensors]
    given = Arguments.of(arrays, numbers, call)
    heads = _heads(site, given)
    return _backward(site, heads, given) if given.saved else _forward(site, heads)
