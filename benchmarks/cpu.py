"""The CPU device against plain loops in Numba, on as many cores."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from ..runtime import DeviceError, LaunchError, open_device
from . import numba_peers
from .cpu_kernels import Kernels
from .suites import row

ELEMENTS, MATRIX, SIMULATED = 1 << 24, 512, 1 << 13
_TOLERANCE = 1e-5
_PEER_TOLERANCE = 1e-3  # One running float32 sum for each vector lane loses more digits.


def _error(got: Any, expected: np.ndarray, tolerance: float = _TOLERANCE) -> float:
    error = float(abs(np.asarray(got) - expected).max() / abs(expected).max())
    if not error <= tolerance:
        raise LaunchError(f"a result is wrong by {error:.2g}, so it is not timed")
    return error


def run(device_name: str | None) -> tuple[str, list[dict[str, Any]]]:
    if device_name not in (None, "auto", "cpu"):
        raise DeviceError("the cpu suite measures the CPU device")
    device = open_device("cpu", threads=numba.get_num_threads())
    kernels, rng, rows = Kernels(device), np.random.default_rng(0), []

    def median(work: Callable[[], object], repeats: int = 31) -> float:
        time.sleep(0.1)  # Numba's threads spin for a while after their work.
        return statistics.median(device.time(work, repeats))

    def saxpy(case: str, n: int, repeats: int = 31) -> dict[str, Any]:
        x, y = rng.random((2, n), np.float32)
        ours, a, expected = (
            (device.to_device(x), device.to_device(y)),
            np.float32(2),
            2 * x.astype(float) + y,
        )
        kernels.saxpy(2.0, *ours)
        numba_peers.saxpy(a, x, y)
        error, _ = _error(ours[1], expected), _error(y, expected)
        seconds = median(lambda: kernels.saxpy(2.0, *ours), repeats)
        if n == SIMULATED:
            return row(
                case,
                seconds,
                "Numba's CUDA simulator",
                numba_peers.simulated_saxpy_seconds(n),
                error,
            )
        return row(
            case, seconds, "Numba", median(lambda: numba_peers.saxpy(a, x, y), repeats), error
        )

    rows.append(saxpy("saxpy", ELEMENTS))

    x, total = device.to_device(rng.random(ELEMENTS, np.float32)), device.zeros(1)
    host = np.asarray(x)
    expected = host.sum(dtype=float, keepdims=True)
    kernels.reduce(x, total)
    error, _ = _error(total, expected), _error(numba_peers.reduce(host), expected, _PEER_TOLERANCE)
    seconds = median(lambda: kernels.reduce(x, total))
    rows.append(row("reduce", seconds, "Numba", median(lambda: numba_peers.reduce(host)), error))

    matrices = [device.to_device(m) for m in rng.standard_normal((3, MATRIX, MATRIX), np.float32)]
    a, b, c = map(np.asarray, matrices)
    expected = np.einsum("ik,kj->ij", a.astype(float), b.astype(float))
    kernels.matmul(*matrices)
    error, c[:] = _error(c, expected), np.nan
    numba_peers.matmul(a, b, c)
    _error(c, expected)
    seconds = median(lambda: kernels.matmul(*matrices))
    rows.append(row("matmul", seconds, "Numba", median(lambda: numba_peers.matmul(a, b, c)), error))

    rows += [saxpy("launch", 32, repeats=2001), saxpy(f"saxpy-{SIMULATED}/simulator", SIMULATED)]
    return f"{device.name}, {device.multiprocessors} threads", rows
