"""Turns a batch of products into launches."""

from dataclasses import dataclass, replace
from typing import Any

from ...runtime import DeviceArray, Kernel
from ..launching import (
    DOUBLE,
    HALF,
    PTX_TYPES,
    SINGLE,
    Launches,
    ceil_div,
    load_builtin,
    or_null,
    round_up,
)
from ..rows.launchers import add_finish
from .choice import blocks, choose_tile, span
from .pack import packed
from .tiles import LOOP_TYPES, MmaTile, PlainTile, RegisterTile, Tile, WgmmaTile
from .wgmma import WgmmaLoop


@dataclass(frozen=True)
class Product:
    """C = relu(A·B + bias). The arrays have three axes, and A or B may serve the whole batch."""

    a: DeviceArray
    b: DeviceArray
    c: DeviceArray
    precision: str
    a_along_k: bool = True  # whether A is stored as [m, k], and not as [k, m]
    b_along_k: bool = False  # whether B is stored as [n, k]
    bias: DeviceArray | None = None
    relu: bool = False

    @property
    def k(self) -> int:
        return self.a.shape[2 if self.a_along_k else 1]

    @property
    def sum_type(self) -> str:
        return "f64" if self.precision == "fp64" else "f32"

    def step(self, operand: DeviceArray, planes: int = 1) -> int:
        """The bytes from one of the batch to the next, where each has so many matrices."""
        return operand.nbytes // len(operand) * planes * (len(operand) > planes)

    def kernel(self, tile: Tile, **values: Any) -> Kernel:
        stored = PTX_TYPES[self.c.dtype]
        return load_builtin(
            self.c.device, f"gemm/{tile.KERNEL}", tile=tile, stored=stored, **values
        )


def add_product(launches: Launches, product: Product, tile: Tile | None = None) -> Tile:
    """Returns the tile that it took."""
    c = product.c
    if tile is None or not product.k or not c.size:
        batch, m, n = (max(size, 1) for size in c.shape)
        tile = choose_tile(c.device, product.precision, batch, m, n, product.k)
    if c.size:
        with launches.scratch():
            _add(launches, product, tile)
    return tile


def _add(launches: Launches, product: Product, tile: Tile) -> None:
    device, (batch, m, n), k = product.c.device, product.c.shape, product.k
    if product.bias is not None:
        bias = packed(launches, product.bias.reshape(1, 1, -1), product.sum_type)
        product = replace(product, bias=bias)
    length, whole = span(device, tile, batch, m, n, k), product
    if length < k:
        dtype = DOUBLE if product.sum_type == "f64" else SINGLE
        parts = launches.empty(device, (batch * ceil_div(k, length), m, n), dtype)
        product = replace(product, c=parts, bias=None, relu=False)
    if isinstance(tile, MmaTile):
        _add_mma(launches, product, tile)
    elif isinstance(tile, WgmmaTile):
        _add_wgmma(launches, product, tile, length)
    else:
        assert isinstance(tile, PlainTile | RegisterTile)
        _add_ordinary(launches, product, tile, length, batch)
    if product is not whole:
        add_finish(launches, product.c.reshape(batch, -1, m, n), whole.c, whole.bias, whole.relu)


def _is_aligned(array: DeviceArray, size: int) -> bool:
    return not (array.pointer | array.shape[2] * array.dtype.itemsize) % size


def _add_ordinary(
    launches: Launches, product: Product, tile: PlainTile | RegisterTile, length: int, batch: int
) -> None:
    (_, m, n), k = product.c.shape, product.k
    a, b = (packed(launches, x, product.sum_type) for x in (product.a, product.b))
    values = {"a_along_k": product.a_along_k, "b_along_k": product.b_along_k}
    if isinstance(tile, RegisterTile):
        fits = product.c.dtype.itemsize <= a.dtype.itemsize  # A wider result overflows a vector.
        values["aligned"] = fits and all(_is_aligned(x, 16) for x in (a, b, product.c))
    launches.add(
        product.kernel(tile, type=product.sum_type, **values),
        *(a, b, product.c, or_null(product.bias), product.step(a), product.step(b)),
        *(m, n, k, length, int(product.relu)),
        grid=(blocks(tile, batch, m, n), len(product.c) // batch),
        block=tile.threads,
        shared=tile.shared(a.dtype.itemsize),
    )


def _along_k(launches: Launches, product: Product, b_form: str = "") -> list[DeviceArray]:
    """Both operands with k along their rows."""
    form = "f16" if product.precision == "fp16" else product.sum_type
    a = packed(launches, product.a, form, not product.a_along_k, align=16)
    return [a, packed(launches, product.b, b_form or form, not product.b_along_k, align=16)]


def _add_mma(launches: Launches, product: Product, tile: MmaTile) -> None:
    c = product.c
    turned = product.precision == "fp16" and not product.b_along_k and tile.columns >= 64
    a, b = _along_k(launches, replace(product, b_along_k=turned or product.b_along_k))
    stages = min(tile.stages, c.device.max_shared // tile.stage_bytes)
    values = {"stages": stages, "arch": min(c.device.arch // 10 * 10, 90), "type": product.sum_type}
    values |= {"aligned": _is_aligned(c, 2 * c.dtype.itemsize), "b_turned": turned}
    chunks, pitch = a.shape[2] * a.dtype.itemsize // 16, b.shape[2] * b.dtype.itemsize * turned
    launches.add(
        product.kernel(tile, precision=product.precision, **values),
        *(a, b, c, or_null(product.bias), product.step(a), product.step(b), chunks, pitch),
        *(ceil_div(chunks, 8 * tile.slices), *c.shape[1:], product.k, int(product.relu)),
        grid=(blocks(tile, *c.shape), tile.slices),
        block=tile.threads,
        shared=stages * tile.stage_bytes,
    )


def _add_wgmma(launches: Launches, product: Product, tile: WgmmaTile, length: int) -> None:
    c, precision, device = product.c, product.precision, product.c.device
    if precision == "fp16":  # wgmma transposes halves as it reads them.
        a, b = (packed(launches, x, "f16", align=16) for x in (product.a, product.b))
        layouts = product.a_along_k, product.b_along_k
    else:
        a, b = _along_k(launches, product, "split" if precision == "split" else "")
        layouts = True, True
    batch, m, n = c.shape
    by_tma = c.dtype == HALF and _is_aligned(c, 16) and not tile.is_thin
    loop = WgmmaLoop(tile, LOOP_TYPES[precision], *layouts, by_tma)
    if tile.is_thin:
        length = round_up(ceil_div(product.k, tile.slices), loop.depth)
    clusters = blocks(tile, batch, round_up(m, tile.rows * tile.cluster), n) // tile.cluster
    filling = max(device.multiprocessors // tile.cluster, 1)
    at_once = clusters if tile.slices > 1 else min(clusters, filling)
    launches.keep(a, b)
    launches.add(
        product.kernel(tile, L=loop, aligned=_is_aligned(c, 2 * c.dtype.itemsize)),
        *(device.tensor_map(x, (64, loop.depth), precision == "tf32") for x in (a, b)),
        device.tensor_map(c, (16, 64)) if by_tma else bytes(128),
        *(c, or_null(product.bias), int(len(a) > 1), loop.planes * (len(b) > loop.planes)),
        *(m, n, product.k, length, clusters, int(product.relu)),
        grid=(tile.cluster * at_once, tile.slices),
        block=loop.threads,
        shared=loop.shared,
    )
