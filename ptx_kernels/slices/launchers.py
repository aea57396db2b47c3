"""Launches the slice kernels. No sum uses atomics, so results repeat bit for bit."""

import math
from dataclasses import dataclass
from typing import Any

from ...runtime import DeviceArray, Kernel
from ..launching import MAX_SIZE, PTX_TYPES, Launches, ceil_div, load_builtin, or_null

_CACHED_BYTES = 60 << 10
_CONSTANTS = {
    "HALF_PI": (math.pi / 2, math.cos(math.pi / 2)),  # The cosine is what float64 leaves out.
    "SINE": tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(9)),
    "COSINE": tuple((-1) ** n / math.factorial(2 * n) for n in range(9)),
}


@dataclass(frozen=True)
class Form:
    """See slices.ptx.jinja."""

    threads: int = 32
    lanes: int = 32
    width: int = 1
    unroll: int = 1
    cached: bool = False

    @property
    def groups(self) -> int:
        return self.threads // self.lanes


def choose_form(x: DeviceArray, *others: DeviceArray | None, reads_twice: bool) -> Form:
    if not x.device.is_gpu:
        return Form()
    *_, length, d = x.shape
    size = x.dtype.itemsize
    aligned = not any(bits % 16 for bits in (d * size, *(a.pointer for a in (x, *others) if a)))
    width = 16 // size if aligned else 1
    lanes = min(32, max(4, 1 << (ceil_div(d, width) - 1).bit_length()))
    threads = 256 if length * lanes >= 1024 else 64
    return Form(threads, lanes, width, 4, reads_twice and length * d * size <= _CACHED_BYTES)


class Slices:
    """x is [volumes, heads, slices, L, D] and not empty, and positions is [volumes, slices]."""

    def __init__(
        self, launches: Launches, x: DeviceArray, positions: DeviceArray, scale: float
    ) -> None:
        self._launches, self._x, self._positions, self._scale = launches, x, positions, scale
        if max(math.prod(x.shape[:3]), x.shape[3], 16 * x.shape[4]) > MAX_SIZE:
            raise ValueError(f"x of shape {x.shape} has too many slices, or too long ones")

    def forward(
        self, weights: DeviceArray, out: DeviceArray, logits: DeviceArray, boxes: DeviceArray
    ) -> None:
        partial, form = self._empty(*self._x.shape[:3]), choose_form(self._x, out, reads_twice=True)
        self._pass("forward", form, self._embedding()[0], weights, out, partial, pooled=False)
        self._over_heads(partial, logits, logits.shape[2] + 4, boxes)

    def pool(self, weights: DeviceArray, pooled: DeviceArray) -> None:
        """`pooled` is `out` summed over heads and rows, and `out` is never stored."""
        d, form = self._x.shape[4], choose_form(self._x, reads_twice=False)
        partial = self._empty(*self._x.shape[:3], d)
        self._pass("forward", form, self._embedding()[0], weights, 0, partial, pooled=True)
        self._over_heads(partial, pooled, d)

    def backward(
        self,
        weights: DeviceArray,
        grads: tuple[DeviceArray | None, DeviceArray | None, DeviceArray | None],
        dx: DeviceArray,
        dp: DeviceArray,
    ) -> None:
        """`grads` are those of out (or of the pooled sums), logits and boxes."""
        grad, partial = grads[0], self._empty(*self._x.shape[:3])
        embedding, from_total = self._embedding(*grads[1:])
        whole = grad is not None and grad.ndim == 5
        form = choose_form(self._x, grad, dx, reads_twice=whole)
        by_row = self._empty(*weights.shape), self._empty(*weights.shape)
        arguments = embedding, weights, or_null(grad), from_total, dx, *by_row, partial
        self._pass("backward", form, *arguments, int(not whole))
        self._over_heads(partial, dp, 1)

    def _empty(self, *shape: int) -> DeviceArray:
        return self._launches.empty(self._x.device, shape, self._x.dtype)

    def _kernel(self, name: str, **values: Any) -> Kernel:
        x = self._x
        return load_builtin(x.device, f"slices/{name}", type=PTX_TYPES[x.dtype], **values)

    def _embedding(
        self, logits: DeviceArray | None = None, boxes: DeviceArray | None = None
    ) -> tuple[DeviceArray, DeviceArray]:
        count, d = self._positions.size, self._x.shape[4]
        embedding, from_total = self._empty(count, 2, d), self._empty(count)
        self._launches.add(
            self._kernel("embedding", **_CONSTANTS),
            *(self._positions, embedding, or_null(logits), or_null(boxes), from_total, d),
            *(0 if logits is None else logits.shape[2], -2 * math.log2(10_000) / d),
            grid=count,
            block=32,
        )
        return embedding, from_total

    def _pass(self, name: str, form: Form, *arguments: Any, **values: Any) -> None:
        x, blocks = self._x, math.prod(self._x.shape[:3])
        self._launches.add(
            self._kernel(name, form=form, **values),
            *(x, *arguments, *x.shape[1:], self._scale),
            grid=blocks,
            block=form.threads,
            shared=256 + form.cached * x.nbytes // blocks,
        )

    def _over_heads(
        self, partial: DeviceArray, out: DeviceArray, width: int, boxes: DeviceArray | None = None
    ) -> None:
        count = self._positions.size * width
        if count > MAX_SIZE:
            raise ValueError(f"{count:,} results are more than the limit of {MAX_SIZE:,}")
        self._launches.add(
            self._kernel("heads", ramps=boxes is not None),
            *(partial, out, or_null(boxes), count, *self._x.shape[1:3], width),
            grid=ceil_div(count, 128),
            block=128,
        )
