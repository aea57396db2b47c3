"""Winograd's minimal filtering (Lavin and Gray, arXiv 1509.09308), fused and in stages."""

import math
from dataclasses import dataclass
from fractions import Fraction

from ..gemm import Product, add_product
from ..launching import Launches, ceil_div
from .geometry import Convolution, Geometry

Matrix = list[list[float]]
# Where the polynomials are evaluated, besides infinity. 2 and -1/2 lose fewer digits than 2 and -2.
_POINTS = tuple(map(Fraction, (0, 1, -1, 2, -0.5)))


@dataclass(frozen=True)
class Transforms:
    """The Toom-Cook matrices for `results` outputs of a filter with `taps`, along one axis."""

    results: int
    taps: int

    @property
    def side(self) -> int:
        return self.results + self.taps - 1

    @property
    def _points(self) -> tuple[Fraction, ...]:
        return _POINTS[: self.side - 1]

    def _evaluation(self, count: int) -> list[list[Fraction]]:
        rows = [[point**power for power in range(count)] for point in self._points]
        return [*rows, [Fraction(power == count - 1) for power in range(count)]]

    @property
    def of_sums(self) -> Matrix:
        return [list(map(float, row)) for row in zip(*self._evaluation(self.results), strict=True)]

    @property
    def of_weights(self) -> Matrix:
        scales = [math.prod(a - b for b in self._points if b != a) for a in self._points] + [1]
        rows = zip(self._evaluation(self.taps), scales, strict=True)
        return [[float(x / scale) for x in row] for row, scale in rows]

    @property
    def of_input(self) -> Matrix:
        """Each row holds the coefficients of the polynomial whose roots are the other points."""
        rows = []
        for left_out in (*self._points, None):
            row = [Fraction(1)] + [Fraction(0)] * (self.side - 1)
            for root in (point for point in self._points if point != left_out):
                row = [lower - root * x for lower, x in zip([0, *row], row, strict=False)]
            rows.append(list(map(float, row)))
        return rows

    def tiles(self, geometry: Geometry) -> tuple[int, int]:
        return ceil_div(geometry.results[0], self.results), ceil_div(
            geometry.results[1], self.results
        )


def unless_square(geometry: Geometry, *sizes: int) -> str:
    if geometry.taps not in [(size, size) for size in sizes]:
        return f"a kernel of {geometry.taps[0]}x{geometry.taps[1]}"
    return geometry.unless_plain()


def add_fused(launches: Launches, conv: Convolution, _variant: str) -> None:
    geometry, transforms = conv.geometry, Transforms(2, 3)
    warps, filters = (8, 32) if conv.device.is_gpu else (4, 8)
    tiles = transforms.tiles(geometry)
    count = ceil_div(geometry.images * math.prod(tiles), 32)
    conv.launch(
        *(launches, "winograd", conv.x.array, conv.weight.array, *tiles, count),
        grid=count * ceil_div(geometry.filters, filters),
        block=32 * warps,
        shared=2 * 16 * warps * 32 * conv.x.array.dtype.itemsize,
        T=transforms,
        warps=warps,
        each=filters // warps,
    )


def _staged(geometry: Geometry) -> tuple[Transforms, int]:
    transforms = Transforms(7 - geometry.taps[0], geometry.taps[0])
    return transforms, geometry.images * math.prod(transforms.tiles(geometry))


def nonfused_elements(geometry: Geometry) -> int:
    tiles, channels, filters = _staged(geometry)[1], geometry.channels, geometry.filters
    return 36 * (channels * filters + (channels + filters) * tiles)


def add_nonfused(launches: Launches, conv: Convolution, _variant: str) -> None:
    geometry, (transforms, tiles) = conv.geometry, _staged(conv.geometry)
    weights = conv.scratch(launches, 36, geometry.filters, geometry.channels)
    patches = conv.scratch(launches, 36, geometry.channels, tiles)
    sums = conv.scratch(launches, 36, geometry.filters, tiles)
    for stage, planes in (("weights", weights), ("patches", patches), ("results", sums)):
        if planes is sums:
            add_product(launches, Product(weights, patches, sums, conv.precision))
        conv.launch(
            *(launches, "winograd_stages", conv.x.array, conv.weight.array, planes),
            *(*transforms.tiles(geometry), planes[0].size),
            grid=ceil_div(planes[0].size, 128),
            block=128,
            T=transforms,
            stage=stage,
        )
