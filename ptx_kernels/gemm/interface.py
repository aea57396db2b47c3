"""`matmul`: checks its arguments, and broadcasts them as NumPy does."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...runtime import Device, DeviceArray
from ...runtime.checks import check_choice
from ..launching import DOUBLE, HALF, SINGLE, Arguments, Launches
from .choice import PRECISIONS, named_tile
from .product import Product, add_product

NATIVE = {HALF: "fp16", SINGLE: "fp32", DOUBLE: "fp64"}


def result_dtype(precision: str, operands: np.dtype) -> np.dtype:
    if precision == "fp16" and operands == HALF:
        return HALF
    return DOUBLE if precision == "fp64" else SINGLE


class Matmul(Launches):
    """A product on fixed arrays. Each call computes `out` afresh, and can be part of a graph."""

    def __init__(
        self,
        a: Any,
        b: Any,
        bias: Any = None,
        *,
        relu: bool = False,
        transpose_a: bool = False,
        transpose_b: bool = False,
        precision: str | None = None,
        tile: str | None = None,
        out: DeviceArray | None = None,
        device: str | Device | None = None,
    ) -> None:
        super().__init__()
        self.arguments = arguments = Arguments(device, a, b, bias, out)
        a, b = arguments.floats("a", a), arguments.floats("b", b)
        bias = arguments.optional("the bias", bias)
        given = np.result_type(a.dtype, b.dtype)
        self.precision = precision = NATIVE[given] if precision is None else precision
        check_choice("precision", precision, PRECISIONS)
        chosen = None if tile is None else named_tile(arguments.device, precision, tile)

        if not a.ndim or not b.ndim:
            raise ValueError(f"matmul takes vectors and matrices, not {a.shape} and {b.shape}")
        shapes = (
            f"a {a.shape}{' transposed' * transpose_a}, b {b.shape}{' transposed' * transpose_b}"
        )
        kept = slice(a.ndim == 1, 1 + (b.ndim > 1))  # A vector has no axis in the result.
        a, transpose_a = (a.reshape(1, a.size), False) if a.ndim == 1 else (a, transpose_a)
        b, transpose_b = (b.reshape(1, b.size), True) if b.ndim == 1 else (b, transpose_b)
        m, k = a.shape[-2:][:: -1 if transpose_a else 1]
        depth, n = b.shape[-2:][:: -1 if transpose_b else 1]
        if k != depth:
            raise ValueError(f"the shapes do not chain ({shapes}): {k} columns meet {depth} rows")
        if bias is not None and bias.shape not in ((n,), (1, n)):
            raise ValueError(f"the bias has shape {bias.shape}, and the product has {n} columns")
        try:
            batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        except ValueError:
            raise ValueError(f"the batches do not broadcast ({shapes})") from None

        dtype = result_dtype(precision, given)
        shape = (*batch, *(m, n)[kept])
        self.out = arguments.output(out, shape, dtype, apart_from=(a, b, bias))
        for arrays in _even_batches(a, b, self.out.reshape(*batch, m, n)):
            product = Product(*arrays, precision, not transpose_a, bool(transpose_b), bias, relu)
            self.tile = add_product(self, product, chosen).name


def _even_batches(
    a: DeviceArray, b: DeviceArray, c: DeviceArray
) -> Iterator[tuple[DeviceArray, DeviceArray, DeviceArray]]:
    """Parts in which each operand has one matrix, or one for each of the result's."""
    counts = [math.prod(x.shape[:-2]) for x in (a, b, c)]
    if not c.size or all(count in (1, counts[2]) for count in counts):
        a, b, c = (x.reshape(n, *x.shape[-2:]) for x, n in zip((a, b, c), counts, strict=True))
        yield a, b, c
        return
    for index in range(len(c)):
        left, right = (x[index % len(x)] if x.ndim == c.ndim else x for x in (a, b))
        yield from _even_batches(left, right, c[index])


def matmul(
    a: Any, b: Any, bias: Any = None, *, device: str | Device | None = None, **options: Any
) -> Any:
    """a @ b + bias, with the shapes and broadcasting of `numpy.matmul`.

    NumPy arrays give a NumPy array, and device arrays a device array. The options are:

    - `relu`: makes negative results zero.
    - `transpose_a`, `transpose_b`: swap an operand's last two axes.
    - `precision`: fp64, fp32, split, tf32 or fp16. The default is that of the operands.
    - `tile`: a kernel or one of its tiles, in place of the choice by shape.
    - `out`: a device array for the result.
    """
    product = Matmul(a, b, bias, device=device, **options)
    product()
    return product.arguments.result(product.out)
