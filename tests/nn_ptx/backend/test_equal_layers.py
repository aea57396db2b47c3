"""Equal layers share their kernels, and layers that are nearly equal do not."""

import pytest
import torch
from torch import nn

from ptxgym.compiler.codegen import kernels as codegen
from ptxgym.nn_ptx.backend.explaining import recording
from support import h100


@pytest.fixture
def written(monkeypatch):
    """The regions whose programs have been written."""
    regions, write = [], codegen._generated
    monkeypatch.setattr(codegen, "_generated", lambda *x: regions.append(x[0]) or write(*x))
    return regions


def test_a_deeper_model_has_no_more_kernels_to_write_or_assemble(written):
    def counts(depth):
        blocks = [(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()) for _ in range(depth)]
        model = nn.Sequential(*(layer for block in blocks for layer in block)).bfloat16()
        written.clear()
        x = torch.empty(1024, 256, dtype=torch.bfloat16)
        kernels = h100.kernels_of(model, [x], trains=True, agent="rule", graphs=False)
        return len(written), len({kernel.ptx for kernel in kernels})

    assert counts(8) == counts(12)


NEARLY_EQUAL = {
    "a constant": (lambda a, b: a * 2 + b, lambda a, b: a * 3 + b),
    "a zero's sign": (
        lambda a, b: b.copysign(a.abs() * 0.0),
        lambda a, b: b.copysign(a.abs() * -0.0),
    ),
    "the operands' order": (lambda a, b: a - b * b, lambda a, b: b - a * a),
    "a repeated operand": (lambda a, b: a @ b, lambda a, b: a @ a),
    "a transpose": (lambda a, b: a @ b, lambda a, b: a @ b.T),
    "an axis": (lambda a, b: (a * b).sum(0), lambda a, b: (a * b).sum(1)),
    "an offset": (lambda a, b: a[1:-2] + b[3:], lambda a, b: a[2:-1] + b[3:]),
    "a reduction": (lambda a, b: (a @ b).amax(1), lambda a, b: (a @ b).amin(1)),
}


@pytest.mark.parametrize("name", NEARLY_EQUAL)
def test_each_kernel_gets_its_own_arrays_and_its_own_details(agrees, name):
    first, second = NEARLY_EQUAL[name]

    def function(a, b, c, d):
        return first(a, b), second(c, d), first(d, c), second(b, a)

    agrees(function, *(torch.randn(24, 24) for _ in range(4)))


def chained(flat, x, step=24):
    for start in range(0, 9 * step, step):
        x = (x * flat[start : start + 24]).cumsum(0).T % 101
    return x


@pytest.mark.filterwarnings("ignore::ptxgym.nn_ptx.backend.FallbackWarning")
@pytest.mark.parametrize("graphs", [pytest.param(False, marks=pytest.mark.long), True])
@pytest.mark.parametrize(
    ("function", "slices"),
    [
        (chained, 9),
        (lambda flat, x: chained(flat, x, step=25), 0),
        (lambda flat, x: chained(flat, x, step=20), 0),
        (lambda flat, x: (chained(flat, x), flat[24:48]), 0),
        (lambda flat, x: chained(flat, x) + flat[:24].mode().values, 0),
        (lambda flat, x: flat[24:48].copy_(chained(flat, x)[0]) * 2, 0),
    ],
    ids=["apart", "misaligned", "overlapping", "returned", "left to PyTorch", "written"],
)
def test_kernels_point_into_a_flat_input_that_is_only_read(agrees, function, slices, graphs):
    flat, x = torch.randint(1, 99, (240,)), torch.randint(99, (24, 24))
    with recording() as ran:
        agrees(function, flat, x, graphs=graphs, strict=False)
    assert sum(bool(x and x.is_slice) for x in ran[0][0].executable.arrays) == slices
