"""The search's routines, on every input."""

import pytest
import torch
from torch.nn import functional

from ptxgym.compiler.graph.routines import ROUTINES


def faults(name, x):
    """The inputs at which a routine passes its stated error."""
    routine, function = ROUTINES[name], getattr(torch, name, None) or getattr(functional, name)
    ours = torch.compile(lambda x: function(x), backend="ptxgym", options={"atol": 1e-3})(x)
    wide = x.double()
    exact = wide * torch.special.ndtr(wide) if name == "gelu" else function(wide)
    rounding = torch.finfo(x.dtype)
    allowed = routine.atol + (routine.rtol + rounding.eps) * exact.abs().clamp(min=rounding.tiny)
    near = ((ours - exact).abs() <= allowed) & exact.isfinite()
    return x[~(near | (ours == exact) | ours.isnan() & exact.isnan())]


@pytest.mark.parametrize("name", ROUTINES)
def test_every_16_bit_input(place, name):
    bits = torch.arange(1 << 16, device=place).to(torch.int16)
    for x in (bits.view(torch.bfloat16), bits.view(torch.float16)):
        assert faults(name, x).tolist() == faults(name, x.float()).tolist() == []


@pytest.mark.parametrize("name", ROUTINES)
def test_every_float32(gpu, name):
    for start in range(-(1 << 31), 1 << 31, 1 << 26):
        bits = torch.arange(start, start + (1 << 26), device=gpu.location).int()
        assert faults(name, bits.view(torch.float32))[:5].tolist() == []


@pytest.mark.parametrize(
    ("function", "dtype", "atol", "is_used"),
    [
        (torch.tanh, torch.bfloat16, 0, True),
        (torch.tanh, torch.float16, 0, False),
        (torch.tanh, torch.float32, 1e-3, True),
        (torch.tanh, torch.float64, 1e-3, False),
        (functional.mish, torch.bfloat16, 0, False),
        (functional.mish, torch.bfloat16, 1e-4, False),
        (functional.mish, torch.bfloat16, 1e-3, True),
    ],
)
def test_a_routine_is_used_only_where_its_error_is_allowed(agrees, function, dtype, atol, is_used):
    (kernel,) = agrees(lambda x: function(x), torch.randn(99).to(dtype), atol=atol, reparse=True)
    assert ("MUFU.TANH" in kernel.sass) == is_used
