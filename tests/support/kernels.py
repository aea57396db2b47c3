"""Small kernels for tests."""

import importlib.util

import numpy as np
import pytest

from ptxgym.runtime.toolchain import find_tool

HEADER = ".version 7.8\n.target sm_80\n.address_size 64\n"
POISON = 0xDEADBEEF
PROVED = "proved" if importlib.util.find_spec("z3") else "tested"  # a right integer program
needs_toolkit = pytest.mark.skipif(not find_tool("nvcc"), reason="needs nvcc and ptxas")


def module(body, before=""):
    """A kernel `k(out)`. %t is the thread's index, %i its index in the grid, %mine is &out[%i]."""
    return f"""{HEADER}{before}
.visible .entry k(.param .u64 out) {{
    .reg .pred %p<8>; .reg .b32 %r<16>, %t, %i; .reg .b64 %rd<8>, %out, %mine;
    ld.param.u64 %out, [out]; mov.u32 %t, %tid.x; mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ntid.x;
    mad.lo.u32 %i, %r0, %r1, %t; mad.wide.u32 %mine, %i, 4, %out;
{body}
    ret;
}}
"""


def run(device, body, before="", grid=1, block=32, size=None, fill=POISON, shared=0):
    out = device.to_device(np.full(size or grid * block, fill, np.uint32))
    device.load(module(body, before)).kernel("k")(out, grid=grid, block=block, shared=shared)
    return out.numpy()


def line_of(text, marker):
    return 1 + text[: text.index(marker)].count("\n")


def poisoned(device, shape, dtype=np.float32):
    return device.to_device(np.full(shape, np.nan, dtype))


PROBLEM = """import torch

class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = torch.nn.LayerNorm(width)

    def forward(self, x):
        return self.norm(x).relu()

def get_inputs():
    return [torch.randn(5, 33)]

def get_init_inputs():
    return [33]
"""
