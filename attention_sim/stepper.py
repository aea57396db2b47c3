"""Moves particles that stay on their device."""

import math
import warnings

import numpy as np

from ..ptx_kernels import matmul
from ..ptx_kernels.gemm import Product, add_product
from ..ptx_kernels.launching import SINGLE, Launches
from ..ptx_kernels.particles.attention import add_attention
from ..ptx_kernels.particles.motion import Stage, add_advance, draw_noise
from ..ptx_kernels.rows.launchers import add_finish
from ..runtime import DeviceArray
from ..runtime.checks import check_choice
from .dynamics import Dynamics

# Each stage's coefficients for dt = 1. The field is evaluated at points scaled back to the sphere,
# which leaves the flow on it, and so the order, as they are.
INTEGRATORS = {
    "euler": [Stage(0, 0, 1, 0)],
    "rk4": [Stage(0, 1, 1 / 2, 0), Stage(1, 2, 1 / 2, 0), Stage(1, 2, 1, 0), Stage(1, 1, 0, 1 / 6)],
}
_TANGENT_STEP = Stage(0, 0, 1, 0)


def _check_rates(dynamics: Dynamics, rates: np.ndarray, dtype: np.dtype) -> None:
    largest, name = np.abs(rates).max(), "1 / width" if dynamics.is_flat else "beta"
    limit, reason = 0.125 / np.finfo(dtype).eps, "the scores' rounding would decide the weights"
    if dynamics.is_flat:
        limit, reason = np.finfo(dtype).max / 2, "it overflows"
    elif dynamics.Q is not None or dynamics.K is not None:
        name = "beta times the size of Q and K"
    elif dynamics.model == "usa":
        limit, reason = math.log(np.finfo(dtype).max) // 2, "usa's field would overflow"
    if largest > limit:
        raise ValueError(f"{name} is {largest:g}, and past {limit:g} in {dtype} {reason}")


class Field:
    """The attention that pulls on each particle, before it is projected onto the tangent plane."""

    def __init__(self, dynamics: Dynamics, like: DeviceArray) -> None:
        """`like` has the device, the type and the shape (systems, n, d) of the points."""
        device, (systems, n, d), dtype = like.device, like.shape, like.dtype
        self.dynamics, self.pull = dynamics, device.empty(like.shape, dtype)
        rates, self._mixing = dynamics.rates(systems), None
        if dynamics.matrices:
            # <Qx, Ky> = <KᵀQx, y>, and V can wait until after the sum. So the keys and the values
            # are the points themselves, and the heads are only more queries.
            q, k, v = dynamics.heads(d)
            forms = matmul(q, k, transpose_a=True, device=device)
            size = math.sqrt(abs(forms).sum(1).max() * abs(forms).sum(2).max()) or 1
            rates = rates * size  # The queries go in the unit ball.
            self._mixing = [
                device.to_device(x[None].astype(dtype))
                for x in (np.hstack(list(forms / size)), np.vstack(list(v.mT)))
            ]
            self._by_head = [device.empty((systems, n * len(v), d), dtype) for _ in range(2)]
        _check_rates(dynamics, rates, dtype)
        self._bounded = not dynamics.matrices and bool(rates.min() >= 0)
        self._scales = device.to_device((rates / math.log(2)).astype(dtype))

    def add(self, launches: Launches, points: DeviceArray) -> None:
        """Adds the launches that compute `pull` at these points."""
        queries, out = self._by_head if self._mixing else (points, self.pull)
        precision = "fp32" if points.dtype == SINGLE else "fp64"

        def mix(x: DeviceArray, matrix: DeviceArray, result: DeviceArray) -> None:
            rows = x.reshape(1, -1, matrix.shape[1]), result.reshape(1, -1, matrix.shape[2])
            add_product(launches, Product(rows[0], matrix, rows[1], precision))

        if self._mixing:
            mix(points, self._mixing[0], queries)
        add_attention(
            *(launches, queries, points, out, self._scales),
            distance=self.dynamics.is_flat,
            causal=self.dynamics.model == "causal",
            normalise=self.dynamics.model != "usa",
            bounded=self._bounded,
        )
        if self._mixing:
            mix(out, self._mixing[1], self.pull)


class Stepper:
    """`x` is (systems, n, d), and each step changes it in place."""

    def __init__(self, dynamics: Dynamics, x: DeviceArray, integrator: str, seed: int = 0) -> None:
        check_choice("integrator", integrator, INTEGRATORS)
        self.dynamics, self.x, self.field = dynamics, x, Field(dynamics, x)
        self._stages, self._seed, self._steps = INTEGRATORS[integrator], seed, 0
        self._dt, self._move, self._kick = math.nan, Launches(), Launches()
        if not dynamics.is_flat:
            self._point, self._slope = (x.device.zeros(x.shape, x.dtype) for _ in range(2))
            add_advance(self._kick, _TANGENT_STEP, x, x, self.field.pull, self._slope, x)

    def step(self, dt: float) -> None:
        if dt != self._dt:
            self._warn_if_stiff(dt)
            self._dt, self._move = dt, self.x.device.graph(self._launches(dt))
        self._move()
        if spread := self.dynamics.noise * dt**0.5:
            flat = self.dynamics.is_flat
            out = self.x if flat else self.field.pull
            draw_noise(self.x, out, float(flat), spread, self._seed, self._steps)
            self._kick()
        self._steps += 1

    def _launches(self, dt: float) -> Launches:
        launches, x, pull = Launches(), self.x, self.field.pull
        if self.dynamics.is_flat:
            self.field.add(launches, x)
            add_finish(launches, pull.reshape(1, 1, *x.shape), x, None, False)
            return launches
        points = [x, *[self._point] * (len(self._stages) - 1), x]
        for (keep, weight, *along), point, out in zip(
            self._stages, points, points[1:], strict=False
        ):
            self.field.add(launches, point)
            stage = Stage(keep, weight, along[0] * dt, along[1] * dt)
            add_advance(launches, stage, x, point, pull, self._slope, out)
        return launches

    def _warn_if_stiff(self, dt: float) -> None:
        plain_usa = self.dynamics.model == "usa" and not self.dynamics.matrices
        if plain_usa and not self._steps and dt > (most := 2 * math.exp(-self.dynamics.beta.max())):
            warnings.warn(
                f"a cluster in usa contracts at the rate exp(beta), so steps over {most:.2g} "
                f"may be unstable, and dt is {dt:g}",
                RuntimeWarning,
                stacklevel=4,
            )
