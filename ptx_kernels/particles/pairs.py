"""Launches the kernel that looks at all pairs of particles."""

import numpy as np

from ...runtime import DeviceArray
from ..launching import PTX_TYPES, ceil_div, load_builtin

_TOTALS = {"near": np.sum, "sum": np.sum, "least": np.min, "largest": np.max, "weights": np.sum}


class Pairs:
    """See pairs.ptx.jinja. `points` is [systems, n, d], and may change between calls."""

    def __init__(
        self, points: DeviceArray, scales: DeviceArray, threshold: float, distance: bool = False
    ) -> None:
        self._points, self._scales, self._threshold = points, scales, threshold
        self._device, (systems, n, _) = points.device, points.shape
        type_ = PTX_TYPES[points.dtype]
        self._kernel = load_builtin(self._device, "particles/pairs", type=type_, distance=distance)
        self._totals = self._device.empty((len(_TOTALS), systems, ceil_div(n, 32)), np.float64)

    def _launch(
        self,
        labels: DeviceArray | int = 0,
        least: DeviceArray | int = 0,
        scores: DeviceArray | int = 0,
    ) -> None:
        arrays = self._points, self._totals, labels, least, scores, self._scales
        sizes = self._points.shape[1:]
        self._kernel(*arrays, *sizes, self._threshold, grid=self._totals[0].size, block=32)

    def totals(self, *names: str) -> list[np.ndarray]:
        """For each system, any of near, sum, least, largest and weights, over ordered pairs."""
        self._launch()
        return [_TOTALS[x](self._totals[list(_TOTALS).index(x)].numpy(), axis=1) for x in names]

    def least_labels(self, labels: np.ndarray) -> np.ndarray:
        least = self._device.empty(labels.shape, np.uint32)
        self._launch(self._device.to_device(labels.astype(np.uint32)), least)
        return least.numpy()

    def scores(self) -> np.ndarray:
        """The whole [systems, n, n] matrix, so only for a few particles."""
        systems, n, _ = self._points.shape
        scores = self._device.empty((systems, n, n), self._points.dtype)
        self._launch(scores=scores)
        return scores.numpy()
