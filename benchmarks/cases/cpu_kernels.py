"""Launchers for the three ordinary GPU kernels that the CPU device is measured on."""

from pathlib import Path

from ...ptx_kernels.launching import ceil_div, load_kernel
from ...runtime import Device, DeviceArray

_HERE = Path(__file__).parent
_BLOCK, _EACH, TILE = 256, 256, 32


class Kernels:
    def __init__(self, device: Device) -> None:
        self._saxpy = {x: load_kernel(device, _HERE / "saxpy.ptx.jinja", each=x) for x in (1, 32)}
        self._reduce = load_kernel(device, _HERE / "reduce.ptx.jinja", each=_EACH)
        self._matmul = load_kernel(device, _HERE / "matmul.ptx.jinja", tile=TILE)

    def saxpy(self, a: float, x: DeviceArray, y: DeviceArray, each: int = 32) -> None:
        """`each` is the elements that a thread takes: 32, or 1."""
        self._saxpy[each](a, x, y, x.size, grid=ceil_div(x.size, _BLOCK * each), block=_BLOCK)

    def reduce(self, x: DeviceArray, total: DeviceArray) -> None:
        self._reduce(x, total, x.size, grid=ceil_div(x.size, _BLOCK * _EACH), block=_BLOCK)

    def matmul(self, a: DeviceArray, b: DeviceArray, c: DeviceArray) -> None:
        n = len(a)
        if n % TILE or not a.shape == b.shape == c.shape == (n, n):
            raise ValueError(
                f"this matmul takes square matrices whose size is a multiple of {TILE}"
            )
        self._matmul(a, b, c, n, grid=(n // TILE, n // TILE), block=(TILE, TILE))
