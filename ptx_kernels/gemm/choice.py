"""Chooses a kernel and a tile for a product."""

from collections.abc import Sequence
from typing import TypeVar

from ...runtime import Device
from ..launching import ceil_div, has_mma, is_hopper, round_up
from .tiles import MmaTile, PlainTile, RegisterTile, Tile, WgmmaTile

T = TypeVar("T", bound=Tile)
PRECISIONS = ("fp64", "fp32", "split", "tf32", "fp16")

# Largest first. A larger tile does more with each byte, and a smaller one fills the card sooner.
_REGISTERS = (
    RegisterTile(128, 128, 16, (4, 2)),
    RegisterTile(128, 64, 16, (2, 2)),
    RegisterTile(64, 64, 16, (2, 1)),
    RegisterTile(32, 32, 8, (1, 1)),
    RegisterTile(16, 32, 16, (1, 1)),
)
_MMA = (MmaTile(128, 128, 64), MmaTile(64, 64, 32), MmaTile(32, 32, 16))
_MMA_HALVES = (MmaTile(128, 128, 64, 64), *_MMA[1:])
_MMA_DOUBLES = (MmaTile(64, 64, 32, stages=4), _MMA[-1])
_WGMMA = (
    WgmmaTile(128, 256, 2),
    WgmmaTile(128, 128, 2),
    WgmmaTile(128, 128, 1),
    WgmmaTile(128, 64, 1),
)
# For few rows, where B's bytes are all the work.
_THIN = (
    MmaTile(16, 128, 16, 64, slices=8),
    MmaTile(32, 128, 16, 128, slices=8),
    WgmmaTile(64, 64, 1, slices=2),
)
_PLAIN = PlainTile(16, 16)

# Below this the rounding of the parts would outweigh that of float32's own short sums.
_LEAST_SPLIT_DEPTH = 128
_LEAST_SPAN, _MOST_SLICES = 64, 128
_BUSY = 0.7  # the share of the card that a tile must keep at work on elements that exist


def tiles_for(device: Device, precision: str) -> list[Tile]:
    """All that can compute in this precision, or a higher one, on this device."""
    tiles: list[Tile] = []
    if precision in ("split", "tf32", "fp16") and device.arch == 90:
        # `split` holds its sums twice, and the widest tile has no registers for that.
        tiles += _WGMMA[precision == "split" :]
    if precision == "fp16" and device.arch == 90:
        tiles += _THIN
    if precision != "fp32" and has_mma(device):
        tiles += {"fp16": _MMA_HALVES, "fp64": _MMA_DOUBLES}.get(precision, _MMA)
    return [*tiles, *_REGISTERS[precision == "fp64" :], _PLAIN]


def named_tile(device: Device, precision: str, name: str) -> Tile:
    """`name` is a tile's, or a kernel's, which stands for its smallest tile."""
    tiles = tiles_for(device, precision)
    found = [x for x in tiles if name == x.name or name == x.KERNEL and not x.is_thin]
    if not found:
        known = ", ".join(tile.name for tile in tiles)
        raise ValueError(f"{device.name} has no tile {name!r} for {precision}: use one of {known}")
    return found[-1]


def blocks(tile: Tile, batch: int, m: int, n: int) -> int:
    return batch * ceil_div(m, tile.rows) * ceil_div(n, tile.columns)


def span(device: Device, tile: Tile, batch: int, m: int, n: int, k: int) -> int:
    """The length of k for one block. A product with few tiles is cut along k, to fill a GPU."""
    if not isinstance(tile, RegisterTile | WgmmaTile) or k < 4 * _LEAST_SPAN or not device.is_gpu:
        return max(k, 1)
    count = blocks(tile, batch, m, n)
    if tile.is_thin:
        return k
    if isinstance(tile, WgmmaTile):
        slices = max(1, min(device.multiprocessors // count, k // (8 * _LEAST_SPAN)))
        return round_up(ceil_div(k, slices), _LEAST_SPAN) if slices > 1 else k
    if count * min(tile.threads, 128) >= _BUSY * 128 * device.multiprocessors:
        return k
    slices = min(512 * device.multiprocessors // (count * tile.threads), _MOST_SLICES)
    return round_up(max(ceil_div(k, slices), _LEAST_SPAN), tile.depth)


def choose_tile(device: Device, precision: str, batch: int, m: int, n: int, k: int) -> Tile:
    tiles = tiles_for(device, precision)
    registers = [x for x in tiles if isinstance(x, RegisterTile)]
    for tile in (x for x in tiles if x.is_thin and m <= x.rows and device.is_gpu):
        count = blocks(tile, batch, m, n) * tile.slices
        room = device.multiprocessors * (3 if isinstance(tile, MmaTile) else 1)
        if room / 3 <= count <= room and k >= 4 * _LEAST_SPAN * tile.slices:
            return tile
    kind = WgmmaTile if is_hopper(device) and precision != "fp64" else MmaTile
    has_cores = device.is_gpu or precision != "fp64"
    tensor = [x for x in tiles if isinstance(x, kind) and not x.is_thin and has_cores]
    ordinary = _best(device, registers, batch, m, n)
    if device.is_gpu and k >= 4 * _LEAST_SPAN and ordinary.threads < 128:
        # Cutting k fills the card, so the tile only has to fit the matrix.
        fitting = (x for x in registers[-3:] if m * n >= _BUSY * _covered(x, 1, m, n))
        ordinary = next(fitting, registers[-1])
    sliced = span(device, ordinary, batch, m, n, k) < k
    # `mma` does not cut k, so a few tiles would leave it most of the card idle.
    few = kind is MmaTile and 16 * blocks(_WGMMA[-1], batch, m, n) < device.multiprocessors
    if not k or sliced and few or precision == "split" and (k < _LEAST_SPLIT_DEPTH or sliced):
        return ordinary
    return _best(device, tensor, batch, m, n) if tensor else ordinary


def _covered(tile: Tile, batch: int, m: int, n: int) -> int:
    rows = round_up(m, tile.rows * getattr(tile, "cluster", 1))
    return batch * rows * round_up(n, tile.columns)


def _best(device: Device, tiles: Sequence[T], batch: int, m: int, n: int) -> T:
    """The largest tile that keeps the card busy."""
    if not device.is_gpu:  # A large tile only spills there, and takes longer to compile.
        return next(tile for tile in tiles if tile.rows == 32)
    for tile in tiles:
        wave = device.multiprocessors * tile.rows * tile.columns
        if batch * m * n >= _BUSY * round_up(_covered(tile, batch, m, n), wave):
            return tile
    return tiles[-1]
