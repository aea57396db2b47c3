"""The phase diagram of `sa`: when, for each β, random starts have clustered."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..files import Format
from ..ptx_kernels.launching import shared_device
from ..ptx_kernels.particles.pairs import Pairs
from ..runtime import Device
from ..runtime.checks import check_count, check_number
from .dynamics import Dynamics
from .measures import near_threshold
from .run import count_steps
from .starts import MAX_D, random_points
from .stepper import Stepper

PHASES = Format("ptxgym-phase-diagram", 1)
DIMENSIONS = (2, 8, 32, 128, 512, 1024)
_BETAS, _MOST_FRAMES, _COORDINATES_AT_ONCE = (0.1, 9), 150, 1 << 26


@dataclass(frozen=True, eq=False)
class PhaseDiagram:
    """How far particles have clustered, by beta and by time."""

    shares: np.ndarray
    """[dimensions, betas, times]: the share of pairs with an inner product above the threshold"""
    dimensions: np.ndarray
    betas: np.ndarray
    times: np.ndarray
    n: int
    starts: int
    threshold: float
    device: str

    def save(self, path: str | os.PathLike[str]) -> None:
        arrays = {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        fields = {name: x for name, x in vars(self).items() if name not in arrays}
        PHASES.write_arrays(Path(path), fields, arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "PhaseDiagram":
        fields, arrays = PHASES.read_arrays(Path(path))
        fields.update(arrays)
        return cls(**fields)


def orthonormal_time(betas: np.ndarray, n: int, inner_product: float) -> np.ndarray:
    """When the common inner product g of n orthonormal starts reaches a value, in `sa`.

    It solves g' = 2 e^(βg) (1 - g) ((n - 1) g + 1) / (e^β + (n - 1) e^(βg)), with u = -ln(1 - g).
    """
    u = np.linspace(0, -np.log1p(-inner_product), 20_001)
    g, beta = -np.expm1(-u), np.asarray(betas)[..., None]
    return np.trapezoid((np.exp(beta * (1 - g)) + n - 1) / (2 * ((n - 1) * g + 1)), u)


def uniform_starts(starts: int, n: int, d: int, seed: int) -> np.ndarray:
    """Uniform points on the sphere, in no more than n coordinates.

    The particles never leave the span of their starts. In a basis of it, normal vectors are
    triangular, with chi-distributed diagonals (Bartlett's decomposition).
    """
    x = random_points(n, min(n, d), starts, seed)
    if d > n:
        x, diagonal = np.tril(x), np.arange(n)
        squares = np.random.default_rng([seed, d]).chisquare(d - diagonal, (starts, n))
        x[:, diagonal, diagonal] = np.sqrt(squares)
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def phase_diagram(
    dimensions: Sequence[int] = DIMENSIONS,
    *,
    n: int = 32,
    starts: int | None = None,
    betas: int | None = None,
    t_end: float = 30,
    dt: float = 0.1,
    integrator: str = "rk4",
    threshold: float | None = None,
    seed: int = 0,
    device: str | Device = "auto",
    on_step: Callable[[int, int], None] = lambda *_: None,
    on_panel: Callable[[PhaseDiagram], None] = lambda _: None,
) -> PhaseDiagram:
    """A phase diagram, from 2,048 starts at 90 values of β on a GPU, or 4 at 18 on the CPU.

    `on_panel` gets the diagram so far after each dimension.
    """
    device, threshold = shared_device(device), near_threshold(False, threshold)
    usual_starts, usual_betas = (2048, 90) if device.is_gpu else (4, 18)
    starts = check_count("starts", usual_starts if starts is None else starts, 1, 1 << 20)
    values = np.linspace(
        *_BETAS, check_count("betas", usual_betas if betas is None else betas, 2, 10_000)
    )
    n = check_count("n", n, 2, MAX_D)
    dimensions = [check_count("d", d, 2, 1 << 30) for d in dimensions]
    check_count("the number of dimensions", len(dimensions), 1, 12)
    steps = count_steps(check_number("t_end", t_end), check_number("dt", dt))
    kept = np.rint(np.linspace(0, steps, min(steps, _MOST_FRAMES) + 1)).astype(int)
    shares, dt = np.zeros((len(dimensions), len(values), len(kept))), t_end / steps

    def so_far(count: int) -> PhaseDiagram:
        arrays = shares[:count], np.array(dimensions[:count]), values, kept * dt
        return PhaseDiagram(*arrays, n, starts, threshold, device.name)

    for panel, d in enumerate(dimensions):
        x0 = uniform_starts(starts, n, d, seed)
        at_once = max(1, _COORDINATES_AT_ONCE // x0.size)
        for first in range(0, len(values), at_once):
            part = values[first : first + at_once]
            x = device.to_device(np.tile(x0, (len(part), 1, 1)))
            stepper = Stepper(Dynamics("sa", part.repeat(starts)), x, integrator)
            pairs = Pairs(x, device.zeros(len(x)), threshold)
            for frame, count in enumerate(np.diff(kept, prepend=0)):
                for _ in range(count):
                    stepper.step(dt)
                near = pairs.totals("near")[0].reshape(len(part), starts).mean(axis=1)
                shares[panel, first : first + at_once, frame] = near / (n * (n - 1))
                done = (panel * len(values) + first) * len(kept) + len(part) * (frame + 1)
                on_step(done, shares.size)
        on_panel(so_far(panel + 1))
    return so_far(len(dimensions))
