"""Brings matrices into the type and layout that a kernel reads."""

import numpy as np

from ...runtime import DeviceArray
from ..launching import MAX_SIZE, PTX_TYPES, SINGLE, Launches, ceil_div, load_builtin, round_up

_DTYPES = {name: dtype for dtype, name in PTX_TYPES.items()} | {"split": SINGLE}


def packed(
    launches: Launches,
    matrices: DeviceArray,
    form: str,
    transpose: bool = False,
    align: int = 1,
    out: DeviceArray | None = None,
) -> DeviceArray:
    """[batch, rows, columns] as `form`, with rows of a multiple of `align` bytes that start at one.

    `form` is a PTX type, or `split`, which makes two matrices of each. Matrices that are
    already so are returned as they are, unless there is an `out`.
    """
    device, dtype = matrices.device, _DTYPES[form]
    source = "s8" if matrices.dtype == np.int8 else PTX_TYPES[matrices.dtype]
    batch, rows, length = matrices.shape
    rows, length = (length, rows) if transpose else (rows, length)
    padded = round_up(length, ceil_div(align, dtype.itemsize))
    if (
        out is None
        and form == source
        and not transpose
        and padded == length
        and not matrices.pointer % align
    ):
        return matrices
    if dtype == SINGLE and form != "f32" and source == "f64":
        matrices, source = packed(launches, matrices, "f32"), "f32"
    shape = batch * (2 if form == "split" else 1), rows, padded
    result = launches.empty(device, shape, dtype) if out is None else out
    narrow = transpose and padded * dtype.itemsize == align == 16 and batch * rows * 8 < MAX_SIZE
    if narrow and {source, form} <= {"f16", "f32"}:
        kernel = load_builtin(device, "gemm/pack_narrow", source=source, form=form)
        count = batch * rows
        launches.add(
            kernel, matrices, result, rows, length, count, grid=ceil_div(count, 256), block=256
        )
        return result
    kernel = load_builtin(device, "gemm/pack", source=source, form=form, transpose=transpose)
    squares = batch * ceil_div(rows, 64) * ceil_div(padded, 64)
    launches.add(kernel, matrices, result, rows, length, padded, grid=squares, block=256)
    return result
