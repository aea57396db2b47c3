"""`grid_sample`. PyTorch's decomposition reads pixel 0 for the padding, and so spreads its NaN."""

import functools
import itertools
from collections.abc import Sequence

from ....compiler.graph.buffers import View
from ....compiler.graph.builder import Body
from ....compiler.graph.expressions import TRUE, Expr, apply, as_index, masked, where
from ....compiler.graph.indices import Indices
from ....compiler.graph.operators.interpolation import cubic_weights
from ....compiler.graph.types import S32
from .table import Site, lowers

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _padded(x: Expr, size: int, padding: int, corners: bool) -> Expr:
    """A coordinate in pixels, brought into the image unless that is padded with zeros."""
    if padding == _ZEROS:
        return x
    start, length = (0, size - 1) if corners else (-0.5, size)
    if padding == _REFLECTION and length:
        distance = abs(x - start)
        rest = distance - apply("floor", distance / (2 * length)) * (2 * length)
        x = where(rest > length, 2 * length - rest, rest) + start
    return where(x > 0, x, 0).min(size - 1)  # NaN becomes 0.


def _taps(
    point: Expr, size: int, mode: int, padding: int, corners: bool
) -> Sequence[tuple[Expr, Expr | int]]:
    """Along one axis: each pixel's coordinate, and its weight."""
    x = (point + 1) * 0.5 * (size - 1) if corners else ((point + 1) * size - 1) * 0.5
    if mode == _CUBIC:
        left = apply("floor", x)
        pixels = (_padded(left + n, size, padding, corners) for n in range(-1, 3))
        return [*zip(pixels, cubic_weights(x - left), strict=True)]
    x = _padded(x, size, padding, corners)
    if mode == _NEAREST:
        return [(apply("rint", x), 1)]
    left = apply("floor", x)
    return [(left, left + 1 - x), (left + 1, x - left)]


@lowers("grid_sampler_2d grid_sampler_3d")
def _sampled(site: Site, image: View, grid: View, mode: int, padding: int, corners: bool) -> Body:
    sizes = image.shape[2:]

    def term(i: Indices, taps: Sequence[tuple[Expr, Expr | int]]) -> Expr:
        inside, at = TRUE, []
        for (pixel, _), size in zip(taps, sizes, strict=True):
            inside &= (pixel >= 0) & (pixel < size)
            at.append(as_index(pixel.to(S32), size))
        value = masked(inside, image[(*i[:2], *at)]).widened
        weighted = functools.reduce(Expr.__mul__, (weight for _, weight in taps), value)
        return weighted if mode == _CUBIC else where(inside, weighted, 0)

    def body(i: Indices) -> Expr:
        point = (
            grid[(i[0], *i[2:], n)].to(site.type.compute_type) for n in reversed(range(len(sizes)))
        )
        axes = (
            _taps(x, size, mode, padding, corners) for x, size in zip(point, sizes, strict=True)
        )
        return functools.reduce(Expr.__add__, (term(i, x) for x in itertools.product(*axes)))

    return body
