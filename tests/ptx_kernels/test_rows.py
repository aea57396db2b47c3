import numpy as np
import pytest
import torch

from ptxgym.ptx_kernels import plus_bias, relu, softmax
from support.kernels import poisoned


@pytest.mark.parametrize(("dtype", "rtol"), [("f2", 1e-3), ("f4", 4e-6), ("f8", 2e-14)])
@pytest.mark.parametrize("shape", [(1,), (37, 10), (2, 3, 33), (2, 70001)], ids=str)
def test_softmax_matches_pytorch_in_float64(device, dtype, rtol, shape):
    x = (3 * np.random.default_rng(0).standard_normal(shape)).astype(dtype)
    x.flat[1::7] = -np.inf
    found = softmax(x, out=poisoned(device, shape, dtype)).numpy()
    expected = torch.tensor(x).double().softmax(-1)
    np.testing.assert_allclose(found, expected, rtol=rtol, atol=6e-8 * (dtype == "f2"))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_softmax_at_the_extremes(device, dtype):
    rows = [[1000, 1000], [-20000, -20000], [-np.inf, 5], [3e38, -3e38], [np.nan, 1], [-np.inf] * 2]
    expected = [[0.5, 0.5], [0.5, 0.5], [0, 1], [1, 0], [np.nan] * 2, [np.nan] * 2]
    np.testing.assert_array_equal(softmax(np.array(rows, dtype), device), expected)
    assert softmax(np.ones((0, 3), dtype), device).shape == (0, 3)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_bias_and_relu(device, dtype):
    rng = np.random.default_rng(0)
    x, bias = rng.standard_normal((3, 901, 7)).astype(dtype), rng.standard_normal(7).astype(dtype)
    x[0, 0, 0] = np.nan
    found = plus_bias(x, bias, out=poisoned(device, x.shape, dtype)).numpy()
    np.testing.assert_array_equal(found, x + bias, strict=True)
    np.testing.assert_array_equal(relu(x, device), np.maximum(x, 0), strict=True)
    np.testing.assert_array_equal(plus_bias(x, bias, device, relu=True), np.maximum(x + bias, 0))
    with pytest.raises(ValueError, match="bias has shape"):
        plus_bias(x, bias[:3], device)
