"""Matrix products against cuBLAS, through PyTorch, at the same precision."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ...nn_ptx.backend import compile_graph
from ...ptx_kernels import Matmul
from ...ptx_kernels.gemm import tiles_for
from ...ptx_kernels.launching import has_mma
from ...runtime import Device
from ..harness.racing import (
    checked_error,
    open_beside_torch,
    poison,
    race,
    relative_error,
    torch_at_its_best,
)
from ..harness.results import row

Sizes = tuple[int, int, int]  # m, n and k
_DTYPES = {"fp64": torch.float64, "fp16": torch.float16}
_PEERS = {"fp64": "float64", "fp32": "float32", "split": "float32", "tf32": "tf32", "fp16": "half"}
_TOLERANCES = {"fp64": 1e-13, "fp32": 1e-5, "split": 1e-5, "tf32": 1e-3, "fp16": 1e-3}
# Operations a cycle on a Hopper multiprocessor, from NVIDIA's data sheet. `split` takes three tf32.
_PEAKS = {"fp64": 256, "fp32": 256, "split": 2048 / 3, "tf32": 2048, "fp16": 4096}
_ODD_AND_SKINNY = [(1000, 1001, 1003), (1, 4096, 4096), (64, 4096, 4096), (64, 64, 65536)]
_PERCEPTRON = [(65536, 256, 784), (65536, 128, 256), (65536, 10, 128)]


def run(device_name: str | None, tiles: bool = False) -> tuple[str, list[dict[str, Any]]]:
    device = open_beside_torch(device_name)
    if tiles:
        return device.name, _every_tile(device)
    side = 4096 if device.is_gpu else 128
    cases: list[tuple[str, Sizes]] = [
        (precision, (side, side, side)) for precision in ("fp32", "split", "fp16", "tf32", "fp64")
    ]
    if device.is_gpu:
        cases += [(x, sizes) for sizes in _ODD_AND_SKINNY for x in ("fp32", "fp16")]
        cases += [("split", sizes) for sizes in [_ODD_AND_SKINNY[0], *_PERCEPTRON]]
    rows = [x for case in cases for x in compare(device, *case)]
    if has_mma(device):
        tile = next(
            x.name for x in tiles_for(device, "fp16") if x.KERNEL == "mma" and not x.is_thin
        )
        rows += compare(device, "fp16", (side, side, side), [tile])
    return device.name, [*rows, _in_bfloat16(device, side)]


def _every_tile(device: Device) -> list[dict[str, Any]]:
    rows = []
    for precision in ("fp32", "split", "fp16"):
        tiles = [
            tile.name
            for tile in tiles_for(device, precision)
            if ("mma" in tile.name) == (precision != "fp32") and (device.is_gpu or tile.rows <= 64)
            if not tile.is_thin
        ]
        for side in (4096, 768) if device.is_gpu else (128,):
            rows += compare(device, precision, (side, side, side), tiles)
    return rows


def _operands(device: Device, sizes: Sizes, dtype: torch.dtype) -> list[torch.Tensor]:
    (m, n, k), generator = sizes, torch.Generator(device.location).manual_seed(0)
    shapes = (m, k), (k, n)
    return [torch.randn(x, generator=generator, device=device.location).to(dtype) for x in shapes]


def _rates(device: Device, unit: str, sizes: Sizes, seconds: float) -> dict[str, Any]:
    rate = 2 * math.prod(sizes) / seconds
    if not (device.is_gpu and device.arch == 90):
        return {"tflops": rate / 1e12}
    peak = _PEAKS[unit] * device.multiprocessors * device.hertz
    return {"tflops": rate / 1e12, "share_of_peak": rate / peak}


def _in_bfloat16(device: Device, side: int) -> dict[str, Any]:
    """NumPy has no bfloat16, so the same main loop is reached through `torch.compile`."""
    case, sizes = f"bf16-{side}", (side, side, side)
    a, b = _operands(device, sizes, torch.bfloat16)
    exact, options = a.double() @ b.double(), dict[str, Any](strict=True)
    ours = torch.compile(lambda a, b: a @ b, backend=compile_graph, options=options, dynamic=False)
    error = checked_error(case, ours(a, b), exact, 5e-3)
    times = race(device, {}, {"ours": lambda: ours(a, b), "peer": lambda: a @ b})
    more = {"peer_error": relative_error(a @ b, exact), "tile": "compiled"}
    more |= _rates(device, "fp16", sizes, times["ours"])
    return row(case, times["ours"], f"{_library(device)} bfloat16", times["peer"], error, **more)


def _library(device: Device) -> str:
    return "cuBLAS" if device.is_gpu else "PyTorch"


def compare(
    device: Device, precision: str, sizes: Sizes, tiles: Sequence[str] = ()
) -> list[dict[str, Any]]:
    """A row for the tile that the shape chooses, or one for each of `tiles`."""
    (m, n, k), (a, b) = sizes, _operands(device, sizes, _DTYPES.get(precision, torch.float32))
    exact, theirs = a.double() @ b.double(), a @ b
    case = f"{precision}-{m if m == n == k else f'{m}x{n}x{k}'}"
    chosen = Matmul(a, b, precision=precision, device=device)
    ours = {x: Matmul(a, b, precision=precision, tile=x, out=chosen.out) for x in tiles}
    ours, errors = ours or {chosen.tile: chosen}, {}
    for tile, product in ours.items():
        poison(product.out)
        product()
        errors[tile] = checked_error(case, product.out, exact, _TOLERANCES[precision])

    with torch_at_its_best(tf32=precision == "tf32"):
        times = race(device, ours, {"peer": lambda: torch.matmul(a, b, out=theirs)})
    peer, rows = f"{_library(device)} {_PEERS[precision]}", []
    for tile, error in errors.items():
        more = _rates(device, precision if "mma" in tile else "fp32", sizes, times[tile])
        more["peer_error"] = relative_error(theirs, exact)
        label = tile + " (chosen)" * (bool(tiles) and tile == chosen.tile)
        name = f"{case}/{tile}" if tiles else case
        rows.append(row(name, times[tile], peer, times["peer"], error, tile=label, **more))
    return rows
