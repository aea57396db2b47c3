"""The algorithms that visit every window: direct, im2col, and implicit GEMM on ordinary cores."""

from ..gemm import Product, add_product
from ..gemm.choice import blocks, named_tile
from ..gemm.tiles import RegisterTile
from ..launching import Launches, ceil_div
from ..maps.channels import add_ending
from .geometry import Convolution, Geometry

_THREADS = 128
IMPLICIT_TILES = ("registers-64x64", "registers-32x32")


def add_direct(launches: Launches, conv: Convolution, _variant: str) -> None:
    geometry, each = conv.geometry, 4
    counts = ceil_div(geometry.pixels, _THREADS), ceil_div(geometry.filters, each)
    conv.launch(
        *(launches, "direct", conv.x.array, conv.weight.array, *counts),
        grid=counts[0] * counts[1] * geometry.groups,
        block=_THREADS,
        threads=_THREADS,
        each=each,
    )


def im2col_elements(geometry: Geometry) -> int:
    return geometry.groups * (geometry.terms + geometry.filters) * geometry.pixels


def add_im2col(launches: Launches, conv: Convolution, _variant: str) -> None:
    geometry, groups = conv.geometry, conv.geometry.groups
    windows = conv.scratch(launches, groups, geometry.terms, geometry.pixels)
    sums = conv.scratch(launches, groups, geometry.filters, geometry.pixels)
    count = ceil_div(geometry.pixels, _THREADS)
    grid = count * groups * geometry.channels
    conv.launch(
        launches,
        "im2col",
        conv.x.array,
        windows,
        count,
        grid=grid,
        block=_THREADS,
        threads=_THREADS,
    )
    weights = conv.weight.array.reshape(groups, geometry.filters, geometry.terms)
    add_product(launches, Product(weights, windows, sums, conv.precision))
    add_ending(launches, sums, conv.out, conv.ending, channel_first=True)


def add_implicit(
    launches: Launches, conv: Convolution, variant: str, precomputed: bool = False
) -> None:
    geometry, device = conv.geometry, conv.device
    sizes = geometry.groups, geometry.filters, geometry.pixels
    large, small = (named_tile(device, "fp32", name) for name in IMPLICIT_TILES)
    fills = device.is_gpu and sizes[1] > 32 and blocks(large, *sizes) >= 2 * device.multiprocessors
    tile = named_tile(device, "fp32", variant) if variant else large if fills else small
    assert isinstance(tile, RegisterTile)
    table = 0
    if precomputed:
        count = geometry.terms + 2 * tile.depth  # The loop looks ahead.
        table = launches.empty(device, (count, 4), "u4")
        conv.launch(launches, "terms", table, count, grid=ceil_div(count, _THREADS), block=_THREADS)
    conv.launch(
        *(launches, "implicit", conv.x.array, conv.weight.array, table),
        grid=blocks(tile, *sizes),
        block=tile.threads,
        shared=tile.shared(conv.x.array.dtype.itemsize),
        tile=tile,
        precomputed=precomputed,
    )
