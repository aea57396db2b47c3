import numpy as np
import pytest

from ptxgym.benchmarks import run_suite
from ptxgym.benchmarks.cases.cpu_kernels import Kernels
from ptxgym.benchmarks.suites import cpu


@pytest.fixture(scope="module")
def kernels(any_device):
    return Kernels(any_device)


@pytest.mark.parametrize("n", [0, 1, 1000, 8193, 70001])
def test_saxpy_and_reduce(any_device, kernels, n):
    x, y = np.random.default_rng(n).integers(-9, 9, (2, n)).astype(np.float32)
    for each in (1, 32):
        result = any_device.to_device(y)
        kernels.saxpy(3.0, any_device.to_device(x), result, each)
        np.testing.assert_array_equal(result.numpy(), 3 * x + y)
    total = any_device.zeros(1)
    kernels.reduce(any_device.to_device(x), total)
    assert total.numpy() == x.sum()


def test_matmul(any_device, kernels):
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 96, 96)).astype(np.float32)
    c = any_device.to_device(np.full_like(a, np.nan))
    kernels.matmul(any_device.to_device(a), any_device.to_device(b), c)
    np.testing.assert_array_equal(c.numpy(), a @ b)


def test_the_suite_gives_its_rows(monkeypatch):
    for name, size in {"ELEMENTS": 5000, "MATRIX": 64, "SIMULATED": 256, "_TURNS": 1}.items():
        monkeypatch.setattr(cpu, name, size)
    rows = run_suite("cpu")["rows"]
    assert [row["case"] for row in rows[:3]] == ["saxpy", "reduce", "matmul"]
    for row in rows:
        assert row["speedup"] == row["peer_seconds"] / row["seconds"]
        assert row["error"] < 1e-5
