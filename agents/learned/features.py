"""How a register's values relate to a target's. This is all that the policy knows of a task."""

import numba
import numpy as np

from ...envs.elementwise.closeness import float_agreement, ones
from ...envs.elementwise.probes import LANES

FEATURES = 56
_ALL = 0xFFFFFFFF


@numba.njit(cache=True)
def _length(word: np.int64) -> np.int64:
    for shift in (1, 2, 4, 8, 16):
        word |= word >> shift
    return ones(word)


@numba.njit(cache=True)
def _describe(values: np.ndarray, targets: np.ndarray, inputs: np.ndarray, out: np.ndarray) -> None:
    for lane in range(LANES):
        v, t = np.int64(values[lane]), np.int64(targets[lane])
        longer = _length(t) - _length(v)
        later = ones(~t & t - 1 & _ALL) - ones(~v & v - 1 & _ALL)
        tests = (
            v == t, v & ~t == 0, t & ~v == 0, v & t == 0, t < v, t ^ 1 << 31 < v ^ 1 << 31,
            longer == 0, longer < 0, abs(longer) == 1, later == 0, later < 0, abs(later) == 1,
            (v ^ t) & 1 == 0, (v ^ t) >> 31 == 0, ones(v) == ones(t), v == 0, t == 0,
            (v == 0) == (t == 0), t + 1 & _ALL <= 2, v + 1 & _ALL <= 2, t <= 32, v <= 32,
            ones(t) == 1, (v >> 31 == 0) == (t == 0),
        )  # fmt: skip
        for index, holds in enumerate(tests):
            out[index] += holds
        for index, word in enumerate((t - v, t + v, t ^ v, v, t, t ^ t >> 1)):
            out[24 + index] += ones(word & _ALL) / 32
        for index, word in enumerate((v << 1, v >> 1, v << 8, v >> 8, v << 16, v >> 16)):
            out[30 + index] += (ones((t ^ v) & _ALL) - ones((t ^ word) & _ALL)) / 8
        out[36] += (ones((t ^ v) & _ALL) - ones((t ^ v >> 4) & _ALL)) / 8
        out[37] += (ones((t ^ v) & _ALL) - ones((t ^ v << 4) & _ALL)) / 8
        # How often each pattern of bits occurs, beside the first input and beside the last.
        for side in range(2):
            x = np.int64(inputs[-side, lane])
            for term in range(8):
                bits = (v if term & 1 else ~v) & (t if term & 2 else ~t) & (x if term & 4 else ~x)
                out[38 + 8 * side + term] += ones(bits & _ALL) / 32
    for index in range(54):
        out[index] = (out[index] / LANES) ** 0.5 if index >= 38 else out[index] / LANES
    out[54], out[55] = float_agreement(values.view(np.float32), targets.view(np.float32))


@numba.njit(cache=True)
def describe(values: np.ndarray, targets: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Features for each episode, from one register's values, its target and its inputs."""
    features = np.zeros((len(values), FEATURES), np.float32)
    for episode in range(len(values)):
        _describe(values[episode], targets[episode], inputs[episode], features[episode])
    return features
