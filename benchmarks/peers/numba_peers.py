"""The CPU suite's peers: plain loops in Numba, and the same saxpy in Numba's CUDA simulator."""

import importlib
import os
import subprocess
import sys

import numba
import numpy as np

from ...runtime.timing import HostEvent, Timer

# `fastmath` lets Numba vectorise the sum and fuse the products, so the loops are at their best.
_loops = numba.njit(parallel=True, fastmath=True)


@_loops
def saxpy(a: np.float32, x: np.ndarray, y: np.ndarray) -> None:
    for i in numba.prange(len(x)):
        y[i] = a * x[i] + y[i]


@_loops
def reduce(x: np.ndarray) -> np.float32:
    total = np.float32(0)
    for i in numba.prange(len(x)):
        total += x[i]
    return total


@_loops
def matmul(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
    for i in numba.prange(len(a)):
        for j in range(b.shape[1]):
            c[i, j] = 0
        for k in range(len(b)):
            left = a[i, k]
            for j in range(b.shape[1]):
                c[i, j] += left * b[k, j]


def simulated_saxpy_seconds(n: int) -> float:
    """The simulator is chosen when Numba is imported, so it gets a process of its own."""
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}
    command = [sys.executable, "-P", "-m", __name__, str(n)]
    return float(
        subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    )


def _simulate(n: int) -> float:
    cuda = importlib.import_module("numba.cuda")

    def kernel(a: float, x: np.ndarray, y: np.ndarray) -> None:
        i = globals()["cuda"].grid(1)
        if i < len(x):
            y[i] = a * x[i] + y[i]

    globals()["cuda"] = cuda  # The simulator swaps this global for each thread's view.
    x, y = np.random.default_rng(0).random((2, n), np.float32)
    expected, launch = 2 * x + y, cuda.jit(kernel)[-(-n // 256), 256]
    seconds = Timer(HostEvent, warm_up=0).seconds(lambda: launch(2.0, x, y))
    np.testing.assert_allclose(y, expected, rtol=1e-6)
    return seconds


if __name__ == "__main__":
    print(_simulate(int(sys.argv[1])))
