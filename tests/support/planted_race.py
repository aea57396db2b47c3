"""Transposes a matrix on a GPU with the kernel's barrier taken out, for racecheck to find."""

from pathlib import Path

from ptxgym.ptx_kernels import gemm
from ptxgym.ptx_kernels.templates import render
from ptxgym.runtime import open_device

if __name__ == "__main__":
    template, device = Path(gemm.__file__).with_name("pack.ptx.jinja"), open_device("cuda")
    ptx = render(template, source="f32", form="f32", transpose=True).replace("bar.sync 0;", "")
    arrays = device.zeros((64, 64)), device.zeros((64, 64))
    device.load(ptx).kernel("pack")(*arrays, 64, 64, 64, grid=1, block=256)
    device.synchronize()
