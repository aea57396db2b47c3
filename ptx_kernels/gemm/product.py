"""Turns a batch of products into launches."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...runtime import DeviceArray, Kernel
from ..launching import HALF, PTX_TYPES, Launches, ceil_div, load_kernel, or_null, round_up
from ..rows import add_finish
from .choice import blocks, choose_tile, span
from .pack import packed
from .tiles import MmaTile, PlainTile, RegisterTile, Tile, WgmmaTile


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
        """The bytes from one of the batch to the next."""
        return operand.nbytes // len(operand) * planes * (len(operand) > planes)

    def kernel(self, tile: Tile, **values: Any) -> Kernel:
        template = Path(__file__).with_name(f"{tile.KERNEL}.ptx.jinja")
        stored = PTX_TYPES[self.c.dtype]
        return load_kernel(self.c.device, template, tile=tile, stored=stored, **values)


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
    if product.bias is not None:
        bias = packed(launches, product.bias.reshape(1, 1, -1), product.sum_type)
        product = replace(product, bias=bias)
    if isinstance(tile, MmaTile):
        _add_mma(launches, product, tile)
    elif isinstance(tile, WgmmaTile):
        _add_wgmma(launches, product, tile)
    else:
        assert isinstance(tile, PlainTile | RegisterTile)
        _add_ordinary(launches, product, tile)


def _is_aligned(array: DeviceArray, size: int) -> bool:
    return not (array.pointer | array.shape[2] * array.dtype.itemsize) % size


def _add_ordinary(launches: Launches, product: Product, tile: PlainTile | RegisterTile) -> None:
    device, (batch, m, n), k = product.c.device, product.c.shape, product.k
    a, b = (packed(launches, x, product.sum_type) for x in (product.a, product.b))
    length, whole = span(device, tile, batch, m, n, k), product
    if length < k:
        parts = launches.empty(device, (batch * ceil_div(k, length), m, n), a.dtype)
        product = replace(product, c=parts, bias=None, relu=False)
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
    if product is not whole:
        add_finish(launches, product.c.reshape(batch, -1, m, n), whole.c, whole.bias, whole.relu)


def _along_k(launches: Launches, product: Product) -> tuple[DeviceArray, DeviceArray]:
    """Both operands with k along their rows, and B rounded or split."""
    forms = ("f16", "f16") if product.precision == "fp16" else ("f32", product.precision)
    a = packed(launches, product.a, forms[0], not product.a_along_k, align=16)
    return a, packed(launches, product.b, forms[1], not product.b_along_k, align=16)


def _add_mma(launches: Launches, product: Product, tile: MmaTile) -> None:
    c, precision = product.c, product.precision
    a, b = _along_k(launches, product)
    launches.add(
        product.kernel(tile, precision=precision, aligned=_is_aligned(c, 2 * c.dtype.itemsize)),
        *(a, b, c, or_null(product.bias), product.step(a)),
        *(product.step(b, tile.planes(precision)), a.shape[2] * a.dtype.itemsize),
        *(*c.shape[1:], int(product.relu)),
        grid=blocks(tile, *c.shape),
        block=tile.threads,
        shared=tile.shared(precision),
    )


def _add_wgmma(launches: Launches, product: Product, tile: WgmmaTile) -> None:
    c, precision, device = product.c, product.precision, product.c.device
    if precision == "fp16":  # wgmma transposes halves as it reads them.
        a, b = (packed(launches, x, "f16", align=16) for x in (product.a, product.b))
        values = {"a_along_k": product.a_along_k, "b_along_k": product.b_along_k}
    else:
        a, b = _along_k(launches, product)
        values = {"a_along_k": True, "b_along_k": True}
    staged, planes = c.dtype == HALF and _is_aligned(c, 16), tile.planes(precision)
    values |= {"staged": staged, "aligned": _is_aligned(c, 2 * c.dtype.itemsize)}
    layout, (batch, m, n) = tile.layout(precision, staged), c.shape
    clusters = blocks(tile, batch, round_up(m, tile.rows * tile.cluster), n) // tile.cluster
    launches.keep(a, b)
    launches.add(
        product.kernel(tile, precision=precision, **values),
        *(device.tensor_map(x, (64, layout.depth)) for x in (a, b)),
        device.tensor_map(c, (16, 64)) if staged else bytes(128),
        *(c, or_null(product.bias), int(len(a) > 1), planes * (len(b) > planes)),
        *(m, n, product.k, clusters, int(product.relu)),
        grid=tile.cluster * min(clusters, device.multiprocessors // tile.cluster),
        block=384,
        shared=layout.shared,
    )
