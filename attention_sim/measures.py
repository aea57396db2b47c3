"""Energy, clusters and pairwise scores over a run's frames."""

import math
import numbers
from typing import NamedTuple

import numpy as np

from ..ptx_kernels.launching import shared_device
from ..ptx_kernels.particles.pairs import Pairs
from ..runtime import Device
from ..runtime.checks import check_count, check_number
from .run import Run

SAME_CLUSTER, SAME_CLUSTER_FLAT = 0.999, 0.01
_FOLLOWED = 16  # particles whose pairs are kept one by one


class Measures(NamedTuple):
    """A run's measures, each [frames] or [frames, systems]. Flat space uses squared distances."""

    energy: np.ndarray
    """Σ exp(β<x, y>) / (2βn²); Σ <x, y> / (2n²) at β = 0; in flat space Σ weights / (2n²)"""
    mean_weight: np.ndarray
    """the mean of exp(β<x, y> - |β|), which does not overflow at any β"""
    clusters: np.ndarray
    """the groups that chains of near pairs connect"""
    near_share: np.ndarray
    least: np.ndarray
    mean: np.ndarray
    largest: np.ndarray
    """of the pairs' inner products, as are `least` and `mean`"""
    pairs: np.ndarray
    """with one more axis: the inner products among the first 16 particles"""


def _count_clusters(pairs: Pairs, systems: int, n: int) -> np.ndarray:
    """Each round joins every cluster to the lowest that it touches, so a few rounds are enough."""
    labels, rows = np.tile(np.arange(n), (systems, 1)), np.arange(systems)[:, None]
    while not np.array_equal(least := pairs.least_labels(labels), labels):
        np.minimum.at(labels, (rows, labels.copy()), least)
        while not np.array_equal(roots := labels[rows, labels], labels):
            labels = roots
    return (labels == np.arange(n)).sum(axis=1)


def near_threshold(flat: bool, threshold: float | None) -> float:
    """As the kernel compares it: an inner product, or minus a squared distance."""
    if flat:
        return -(
            check_number("threshold", SAME_CLUSTER_FLAT if threshold is None else threshold) ** 2
        )
    threshold = SAME_CLUSTER if threshold is None else threshold
    if not (isinstance(threshold, numbers.Real) and -1 < float(threshold) < 1):
        raise ValueError(f"threshold is an inner product between -1 and 1, not {threshold!r}")
    return float(threshold)


def measure(
    run: Run,
    threshold: float | None = None,
    device: str | Device = "auto",
    *,
    sample: int | None = None,
) -> Measures:
    """Measures a run. `threshold` is a near pair's least inner product, or flat distance.

    The work grows with n², so `sample` looks at no more than that many evenly spaced particles.
    """
    device, flat, x = shared_device(device), run.dynamics.is_flat, run.trajectory
    if sample is not None and check_count("sample", sample, 2, 1 << 62) < x.shape[-2]:
        x = x[..., np.linspace(0, x.shape[-2] - 1, sample).astype(int), :]
    *leading, n, d = x.shape
    x, near = x.reshape(-1, n, d), near_threshold(flat, threshold)
    rates = np.tile(run.dynamics.rates(len(x) // len(run.times)), len(run.times))
    scales = device.to_device((rates / math.log(2)).astype(x.dtype))
    pairs = Pairs(device.to_device(x), scales, near, flat)
    close, total, least, largest, weights = pairs.totals(
        "near", "sum", "least", "largest", "weights"
    )
    first = min(n, _FOLLOWED)
    scores = Pairs(device.to_device(x[:, :first]), scales, near, flat).scores()
    followed = scores[:, *np.triu_indices(first, 1)]
    with np.errstate(all="ignore"):  # One particle has no pairs, and a large β no finite energy.
        mean, share = total / (n * (n - 1)), close / (n * (n - 1))
        mean_weight = (weights + n * (1 if flat else np.exp(rates - abs(rates)))) / n**2
        energy = np.where(rates, mean_weight * np.exp(abs(rates)) / rates, (total + n) / n**2) / 2
    if flat:
        energy, least, mean, largest, followed = mean_weight / 2, -largest, -mean, -least, -followed
    clusters = _count_clusters(pairs, len(x), n)
    found = energy, mean_weight, clusters, share, least, mean, largest, followed
    return Measures(*(values.reshape(*leading, *values.shape[1:]) for values in found))
