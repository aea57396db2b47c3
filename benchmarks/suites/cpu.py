"""The CPU device against plain loops in Numba, on as many cores."""

import time
from functools import partial
from typing import Any

import numba
import numpy as np

from ...runtime import DeviceError, open_device
from ...runtime.timing import Timer, Work
from ..cases.cpu_kernels import Kernels
from ..harness.results import row, within
from ..peers import numba_peers

ELEMENTS, MATRIX, SIMULATED = 1 << 24, 512, 1 << 13
_TURNS = 9
_TOLERANCE = 1e-5
_PEER_TOLERANCE = 1e-3  # One running float32 sum for each vector lane loses more digits.


def _error(got: Any, expected: np.ndarray, tolerance: float = _TOLERANCE) -> float:
    error = float(abs(np.asarray(got) - expected).max() / abs(expected).max())
    return within(tolerance, "a result", error)


def run(device_name: str | None) -> tuple[str, list[dict[str, Any]]]:
    if device_name not in (None, "auto", "cpu"):
        raise DeviceError("the cpu suite measures the CPU device")
    device = open_device("cpu", threads=numba.get_num_threads())
    kernels, rng, rows = Kernels(device), np.random.default_rng(0), []

    def timer(repeats: int) -> Timer:
        pause = partial(time.sleep, 0.05)  # Numba's threads spin for a while after their work.
        return Timer(device.record, _TURNS, before_turn=pause, warm_up=2, samples=repeats)

    def race(case: str, ours: Work, peer: Work, error: float, repeats: int = 7) -> dict[str, Any]:
        times = timer(repeats).in_turns({"ours": ours, "peer": peer})
        return row(case, times["ours"], "Numba", times["peer"], error)

    def saxpy(case: str, n: int, repeats: int = 7, each: int = 32) -> dict[str, Any]:
        x, y = rng.random((2, n), np.float32)
        expected = 2 * x.astype(float) + y
        our_y = device.to_device(y)
        ours = partial(kernels.saxpy, 2.0, device.to_device(x), our_y, each)
        peer = partial(numba_peers.saxpy, np.float32(2), x, y)
        ours()
        peer()
        error, _ = _error(our_y, expected), _error(y, expected)
        if n != SIMULATED:
            return race(case, ours, peer, error, repeats)
        simulated = numba_peers.simulated_saxpy_seconds(n)
        return row(case, timer(repeats).seconds(ours), "Numba's CUDA simulator", simulated, error)

    rows.append(saxpy("saxpy", ELEMENTS))

    x, total = device.to_device(rng.random(ELEMENTS, np.float32)), device.zeros(1)
    host = np.asarray(x)
    expected = host.sum(dtype=float, keepdims=True)
    kernels.reduce(x, total)
    error, _ = _error(total, expected), _error(numba_peers.reduce(host), expected, _PEER_TOLERANCE)
    rows.append(
        race("reduce", partial(kernels.reduce, x, total), partial(numba_peers.reduce, host), error)
    )

    matrices = [device.to_device(m) for m in rng.standard_normal((3, MATRIX, MATRIX), np.float32)]
    a, b, c = map(np.asarray, matrices)
    expected = np.einsum("ik,kj->ij", a.astype(float), b.astype(float))
    kernels.matmul(*matrices)
    error, c[:] = _error(c, expected), np.nan
    numba_peers.matmul(a, b, c)
    _error(c, expected)
    sides = partial(kernels.matmul, *matrices), partial(numba_peers.matmul, a, b, c)
    rows.append(race("matmul", *sides, error))

    rows.append(saxpy("saxpy-one-element-a-thread", ELEMENTS, each=1))
    rows += [saxpy("launch", 32, repeats=301), saxpy(f"saxpy-{SIMULATED}/simulator", SIMULATED)]
    return f"{device.name}, {device.multiprocessors} threads", rows
