"""Kernels that declare their own arrays."""

import numpy as np
import pytest

from ptxgym.grammar import SassError
from ptxgym.grammar.kernels import lower_kernel, parse_kernel

SHARES = """INPUT S16 x[192];
INPUT S64 order[64];
OUTPUT F64 y[192];
FOR.GRID I0, 3 {
  FOR.THREAD I1, 64 {
    LDG R0, order[I1];
    LDG R1, x[64*I0 + R0];
    REDUCE.IMAX R2, R1, I1;
    SCAN.IADD R2, R1, I1;
    I2D R3, R2;
    ISETP.GE P0, R1, 0;
    @P0 STG y[64*I0 + I1], R3;
  }
}
"""


def test_a_kernel_prints_as_it_was_written_and_runs(device):
    rng, kernel = np.random.default_rng(0), parse_kernel(SHARES)
    x, order = rng.integers(-999, 999, (3, 64), np.int16), rng.permutation(64)
    ptx, grid, block = lower_kernel(kernel)
    arrays = [device.to_device(y) for y in (x, order, np.full(x.shape, np.nan))]
    device.load(ptx).kernel("kernel")(*arrays, grid=grid, block=block)
    x = x[:, order]
    expected = np.where(x >= 0, x.max(1, keepdims=True) + x.cumsum(1) - x, np.nan)
    np.testing.assert_array_equal(arrays[2].numpy(), expected)
    assert str(kernel) == SHARES


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("OUTPUT F64", "INPUT F64", "writes to an input"),
        ("I2D R3", "I2F R3", "needs a register of 64 bits"),
        ("order[I1]", "other[I1]", "must name one of x, order, y"),
        ("I1, 64", "I1, 48", "whole warps"),
        ("R2, R1, I1;\n    SCAN", "R2, R1, I0;\n    SCAN", "must name one of: I1"),
        ("@P0 STG", "@P0 RED.FADD", "the operation's own type"),
        ("x[64*I0 + R0]", "x[64*I0 + R9]", "R9"),
        ("S64 order", "S64 x", "different names"),
    ],
)
def test_a_fault_is_named(old, new, cause):
    with pytest.raises(SassError, match=cause):
        lower_kernel(parse_kernel(SHARES.replace(old, new)))
