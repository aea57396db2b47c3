"""Chooses and launches an attention kernel. Only the widest stores scores, a few rows at a time."""

from dataclasses import dataclass

from ...runtime import Device, DeviceArray
from ..gemm import Product, add_product
from ..launching import PTX_TYPES, SINGLE, Launches, ceil_div, has_mma, load_builtin

MAX_NARROW, MAX_TENSOR = 8, 128  # dimensions
_MOST_SCORES = 1 << 26


@dataclass(frozen=True)
class Narrow:
    d: int
    each: int  # queries in a lane
    warps: int
    unroll: int

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def queries(self) -> int:
        return 32 * self.each

    def shared(self, size: int) -> int:
        return self.each * (self.d + 1) * self.threads * size * (self.warps > 1)


@dataclass(frozen=True)
class Tiled:
    side: int
    unroll: int

    @property
    def threads(self) -> int:
        return (self.side // 4) ** 2

    @property
    def queries(self) -> int:
        return self.side

    def shared(self, size: int) -> int:
        return 2 * self.side * (self.side + 4) * size


@dataclass(frozen=True)
class Tensor:
    width: int  # d, rounded up
    keys: int
    threads: int

    @property
    def queries(self) -> int:
        return self.threads // 2

    def shared(self, _size: int) -> int:
        return 2 * self.keys * (4 * self.width + 16)


@dataclass(frozen=True)
class Wide:
    """Two matrix products, with the weights of so many queries stored between them."""

    queries: int


Form = Narrow | Tiled | Tensor | Wide


def choose_form(device: Device, points: DeviceArray, heads: int, distance: bool) -> Form:
    (systems, n, d), single = points.shape, points.dtype == SINGLE
    if not device.is_gpu:  # Unrolling costs more to compile there than it saves.
        return Narrow(d, 1, 1, 1) if d <= MAX_NARROW else Tiled(32, 1)
    if d <= MAX_NARROW:
        # Several queries in a lane share the load of a key, once there are enough to fill the card.
        each = (8 if d <= 3 else 4 if d <= 5 else 2) // (1 if single else 2)
        plenty = systems * n * heads >= 28 * each * device.multiprocessors and n >= 1024
        return Narrow(
            d, each if plenty else 1, 16 if plenty else 8 if n >= 256 else 1, 2 if plenty else 4
        )
    if single and has_mma(device) and not distance and d <= MAX_TENSOR and n >= 128:
        width = max(16, 1 << (d - 1).bit_length())
        return Tensor(width, 64 if width <= 64 else 32, 128)
    if single and has_mma(device) and not distance and n >= 1024:
        return Wide(max(128, _MOST_SCORES // n // 128 * 128))
    return Tiled(64 if single and n > 32 else 32, 4)


def add_attention(
    launches: Launches,
    queries: DeviceArray,
    points: DeviceArray,
    out: DeviceArray,
    scales: DeviceArray,
    *,
    distance: bool = False,
    causal: bool = False,
    normalise: bool = True,
    bounded: bool = False,
    form: Form | None = None,
) -> None:
    """See attention.ptx.jinja. `points` is [systems, n, d], and the others [systems, n * heads, d].

    With inner products, queries and points must lie in the unit ball. `bounded` promises that a
    query's largest score is 1, or 0 with distances, and that no scale is negative.
    """
    device, (systems, n, d) = points.device, points.shape
    heads, type_ = queries.shape[1] // n, PTX_TYPES[points.dtype]
    form = form or choose_form(device, points, heads, distance)
    if isinstance(form, Wide):
        for system in (slice(x, x + 1) for x in range(systems)):
            arrays = queries[system], points[system], out[system], scales[system]
            _add_wide(launches, *arrays, form, causal=causal, normalise=normalise)
        return
    values = {"form": form, "type": type_, "distance": distance, "causal": causal}
    if isinstance(form, Narrow):
        values["bounded"] = bounded
    if isinstance(form, Tensor):
        same, points = queries.pointer == points.pointer, _halves(launches, points, form.width)
        queries = points if same else _halves(launches, queries, form.width)
    launches.add(
        load_builtin(device, f"particles/{type(form).__name__.lower()}", **values),
        *(queries, points, out, scales, n, d, heads, int(normalise)),
        grid=systems * ceil_div(n * heads, form.queries),
        block=form.threads,
        shared=form.shared(out.dtype.itemsize),
    )


def _add_wide(
    launches: Launches,
    queries: DeviceArray,
    points: DeviceArray,
    out: DeviceArray,
    scale: DeviceArray,
    form: Wide,
    *,
    causal: bool,
    normalise: bool,
) -> None:
    device, (_, n, d), count = points.device, points.shape, queries.shape[1]
    kernel = load_builtin(device, "particles/weights", causal=causal)
    for first in range(0, count, form.queries):
        own, pull = (x[0][first : first + form.queries].reshape(1, -1, d) for x in (queries, out))
        with launches.scratch():
            scores = launches.empty(device, (1, rows := own.shape[1], n))
            add_product(launches, Product(own, points, scores, "split", b_along_k=True))
            sizes = rows, first, n, count // n, int(normalise)
            launches.add(kernel, scores, scale, *sizes, grid=ceil_div(rows, 4), block=128)
            add_product(launches, Product(scores, points, pull, "split"))


def _halves(launches: Launches, x: DeviceArray, width: int) -> DeviceArray:
    systems, n, d = x.shape
    out = x.device.empty((systems, n, width))
    kernel = load_builtin(x.device, "particles/halves", width=width)
    launches.add(kernel, x, out, systems * n, d, grid=ceil_div(out.size, 256), block=256)
    return out
