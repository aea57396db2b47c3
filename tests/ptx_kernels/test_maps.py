import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from ptxgym import ptx_kernels

PAIRS = st.tuples(st.integers(1, 4), st.integers(1, 4))
SIZES = st.tuples(st.integers(1, 17), st.integers(1, 17))


def compare(device, name, size, dtype, *arguments):
    x = (np.random.default_rng(size).standard_normal((2, 3, *size)) - 2).astype(dtype)
    x[1, 2, 0, 0] = np.nan
    try:
        expected = getattr(functional, name)(torch.tensor(x), *arguments)
    except RuntimeError:
        assume(False)
    found = getattr(ptx_kernels, name)(x, *arguments, device=device)
    np.testing.assert_allclose(found, expected.numpy(), 0, 20 * np.finfo(dtype).eps, strict=True)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(SIZES, PAIRS, PAIRS, PAIRS, PAIRS, st.booleans(), st.booleans())
def test_sliding_windows_match_pytorch(device, size, window, stride, padding, gap, ceil, counts):
    padding = tuple(min(p - 1, w // 2) for p, w in zip(padding, window, strict=True))
    compare(device, "max_pool2d", size, "f4", window, stride, padding, gap, ceil)
    compare(
        device,
        "avg_pool2d",
        size,
        "f8",
        window,
        stride,
        padding,
        ceil,
        counts,
        gap[0] // 4 * 7 or None,
    )


@pytest.mark.parametrize("stride", [np.int64(2), np.array([2, 2]), None, (), []], ids=repr)
def test_a_stride_may_come_from_numpy_or_be_left_out(device, stride):
    x = np.random.default_rng(0).standard_normal((2, 3, 7, 9), np.float32)
    found = ptx_kernels.max_pool2d(x, 2, stride, device=device)
    np.testing.assert_array_equal(found, functional.max_pool2d(torch.tensor(x), 2, 2).numpy())


@settings(max_examples=30, deadline=None, derandomize=True)
@given(SIZES, SIZES)
def test_adaptive_windows_match_pytorch(device, size, result):
    compare(device, "adaptive_avg_pool2d", size, "f4", result)
    compare(device, "adaptive_max_pool2d", size, "f4", (None, result[1]))


def test_known_edges(device):
    x = np.arange(1, 6, dtype="f4").reshape(1, 1, 5)
    found = ptx_kernels.max_pool2d(x, (1, 2), 2, (0, 1), ceil_mode=True, device=device)
    assert found.ravel().tolist() == [1, 3, 5]
    assert ptx_kernels.adaptive_avg_pool2d(x, (1, 3), device).ravel().tolist() == [1.5, 3, 4.5]
    for arguments, cause in (
        ((2, 1, 2), "more than half"),
        ((3,), "does not fit"),
        ((0,), "kernel_size"),
    ):
        with pytest.raises(ValueError, match=cause):
            ptx_kernels.max_pool2d(x, *arguments, device=device)


@pytest.mark.parametrize("shape", [(5, 3), (2, 3, 7, 9)])
def test_batch_norm_with_a_residual_and_relu(device, shape):
    x, residual = np.random.default_rng(0).standard_normal((2, *shape))
    norm = np.array([[1, 0, -2], [3, 0.5, 9], [4, 0, -1], [5, -1, 2]])
    expected = functional.batch_norm(torch.tensor(x), *torch.tensor(norm)).numpy() + residual
    found = ptx_kernels.batch_norm(x, *norm, device=device, residual=residual, relu=True)
    np.testing.assert_allclose(found, expected.clip(0), 1e-14, 1e-14)
    with pytest.raises(ValueError, match="2 values for 3 channels"):
        ptx_kernels.batch_norm(x, *norm[:, :2], device=device)
