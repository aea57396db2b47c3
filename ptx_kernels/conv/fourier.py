"""Convolution as a product of spectra, over whole maps or over tiles."""

import functools
import math
from typing import NamedTuple

import numpy as np

from ...runtime import Device, DeviceArray
from ..launching import Launches, ceil_div, round_up
from .geometry import Convolution, Geometry

TILE = 32
_THREADS = 128


class Spectra(NamedTuple):
    """How the maps are cut up and transformed."""

    down: int  # the lengths of the transforms
    across: int
    tiles: tuple[int, int]  # in one map

    @classmethod
    def of(cls, geometry: Geometry, tiled: bool) -> "Spectra":
        (rows, columns), (taps_y, taps_x) = geometry.results, geometry.taps
        if tiled:
            tiles = ceil_div(rows, TILE + 1 - taps_y), ceil_div(columns, TILE + 1 - taps_x)
            return cls(TILE, TILE, tiles)
        down, across = (1 << (x - 2).bit_length() for x in (rows + taps_y, columns + taps_x))
        return cls(down, across, (1, 1))

    @property
    def stored(self) -> int:
        """The frequencies along a row. The others mirror them, since the maps are real."""
        return self.across // 2 + 1


def elements(geometry: Geometry, tiled: bool) -> int:
    spectra, both = Spectra.of(geometry, tiled), geometry.channels + geometry.filters
    weights = spectra.across * round_up(geometry.taps[0] * geometry.channels * geometry.filters, 32)
    planes = geometry.images * math.prod(spectra.tiles) * both
    rows = 0 if tiled else spectra.across * (spectra.down * planes + 64)
    return 2 * (weights + spectra.down * (spectra.stored * planes + 64) + rows)


def unless_within_tile(geometry: Geometry) -> str:
    too_large = max(geometry.taps) > TILE
    return f"a kernel over {TILE}x{TILE}" if too_large else geometry.unless_plain()


@functools.lru_cache(maxsize=64)
def _roots(device: Device, length: int, dtype: np.dtype) -> DeviceArray:
    roots = np.exp(-2j * np.pi * np.arange(length) / length)
    return device.to_device(roots.view(np.float64).astype(dtype))


def _warps(conv: Convolution) -> int:
    return 8 if conv.device.is_gpu else 1


def _add_lines(
    launches: Launches,
    conv: Convolution,
    job: str,
    source: DeviceArray,
    length: int,
    count: tuple[int, int],
    stored: int = 0,
) -> DeviceArray:
    """See fft_lines.ptx.jinja. There are `count` lines, as (for each plane, planes)."""
    lines = math.prod(count)
    work = (
        source if job == "columns_back" else conv.scratch(launches, length, round_up(lines, 32), 2)
    )
    conv.launch(
        *(launches, "fft_lines", source, source, work, _roots(conv.device, length, work.dtype)),
        *(length, count[1], lines, stored),
        grid=ceil_div(lines, 32),
        block=32 * _warps(conv),
        job=job,
        warps=_warps(conv),
    )
    return work


def _add_products(
    launches: Launches, conv: Convolution, spectra: Spectra, inputs: DeviceArray
) -> DeviceArray:
    geometry, pairs = conv.geometry, conv.geometry.channels * conv.geometry.filters
    count = geometry.taps[0], pairs
    weights = _add_lines(launches, conv, "weights", conv.weight.array, spectra.across, count)
    tiles = geometry.images * math.prod(spectra.tiles)
    pitch = round_up(spectra.stored * tiles * geometry.filters, 32)
    products, each = conv.scratch(launches, spectra.down, pitch, 2), 1 if tiles < 3 else 4
    blocks = ceil_div(ceil_div(tiles, each) * geometry.filters, _THREADS)
    conv.launch(
        *(launches, "fft_product", inputs, weights, products),
        *(_roots(conv.device, spectra.down, products.dtype), spectra.down, spectra.across, tiles),
        *(inputs.shape[1], pitch, weights.shape[1], blocks),
        grid=blocks * spectra.down * spectra.stored,
        block=_THREADS,
        threads=_THREADS,
        each=each,
    )
    return products


def add_whole(launches: Launches, conv: Convolution, _variant: str) -> None:
    geometry, spectra = conv.geometry, Spectra.of(conv.geometry, tiled=False)
    (down, across, _), stored = spectra, spectra.stored
    inputs, outputs = geometry.images * geometry.channels, geometry.images * geometry.filters
    x = _add_lines(launches, conv, "rows", conv.x.array, across, (geometry.size[0], inputs))
    x = _add_lines(launches, conv, "columns", x, down, (stored, inputs))
    y = _add_products(launches, conv, spectra, x)
    _add_lines(launches, conv, "columns_back", y, down, (stored, outputs))
    _add_lines(launches, conv, "rows_back", y, across, (geometry.results[0], outputs), stored)


def add_tiled(launches: Launches, conv: Convolution, _variant: str) -> None:
    geometry, spectra = conv.geometry, Spectra.of(conv.geometry, tiled=True)
    tiles = geometry.images * math.prod(spectra.tiles)

    def transform(values: DeviceArray, planes: int, inverse: bool) -> None:
        conv.launch(
            *(launches, "fft_tiles", conv.x.array, values, _roots(conv.device, TILE, values.dtype)),
            *(*spectra.tiles, values.shape[1]),
            grid=tiles * planes,
            block=32 * _warps(conv),
            warps=_warps(conv),
            inverse=inverse,
        )

    x = conv.scratch(launches, TILE, spectra.stored * tiles * geometry.channels, 2)
    transform(x, geometry.channels, inverse=False)
    transform(_add_products(launches, conv, spectra, x), geometry.filters, inverse=True)
