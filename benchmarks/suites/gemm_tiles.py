"""Every tile of every matrix kernel, side by side."""

from typing import Any

from ...ptx_kernels.gemm import tiles_for
from ..harness.racing import open_beside_torch
from .gemm import compare


def run(device_name: str | None) -> tuple[str, list[dict[str, Any]]]:
    device, rows = open_beside_torch(device_name), []
    for precision in ("fp32", "split", "fp16"):
        tiles = [
            tile.name
            for tile in tiles_for(device, precision)
            if ("mma" in tile.name) == (precision != "fp32") and (device.is_gpu or tile.rows <= 64)
            if not tile.is_thin
        ]
        for side in (4096, 768) if device.is_gpu else (128,):
            rows += compare(device, precision, (side, side, side), tiles)
    return device.name, rows
