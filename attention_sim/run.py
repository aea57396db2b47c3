"""A simulation from start to end, and its file."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..files import FileError, Format
from ..ptx_kernels.launching import shared_device
from ..runtime import Device
from ..runtime.checks import check_count, check_number
from .dynamics import MATRICES, Dynamics
from .starts import checked_start
from .stepper import Stepper

PARTICLES = Format("ptxgym-particles", 1)
MAX_STEPS = 100_000_000
MAX_TRAJECTORY_BYTES, _USUAL_BYTES, _USUAL_FRAMES = 512 << 20, 128 << 20, 101
_SLOW_STEP = 1 << 28  # multiply-adds; a GPU must not be many such steps behind the progress shown


@dataclass(frozen=True, eq=False)
class Run:
    """A simulation's frames and measures."""

    times: np.ndarray
    trajectory: np.ndarray
    """[frames, n, d] or [frames, systems, n, d]"""
    dynamics: Dynamics
    settings: dict[str, Any]
    """integrator, dt, seed, and the device's name"""

    @property
    def final(self) -> np.ndarray:
        return self.trajectory[-1]

    def save(self, path: str | os.PathLike[str], **more: np.ndarray) -> None:
        arrays = {"times": self.times, "trajectory": self.trajectory, "final": self.final}
        fields = {"dynamics": self.dynamics.settings(), "settings": self.settings}
        PARTICLES.write_arrays(Path(path), fields, arrays | self.dynamics.matrices | more)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Run":
        fields, arrays = PARTICLES.read_arrays(Path(path))
        try:
            matrices: dict[str, Any] = {name: arrays.get(name) for name in MATRICES}
            dynamics = Dynamics(**fields["dynamics"], **matrices)
            return cls(arrays["times"], arrays["trajectory"], dynamics, fields["settings"])
        except (KeyError, TypeError) as error:
            raise FileError(f"{path} is damaged: {error}") from None


class StoppedError(ValueError):
    """A particle became infinite or NaN. `run` has the frames before that."""

    run: Run


def count_steps(t_end: float, dt: float) -> int:
    steps = t_end / dt * (1 - 1e-12)  # 2 / 0.01 must not round up to 201.
    if steps > MAX_STEPS:
        raise ValueError(f"t_end / dt is {steps:.3g} steps, over the limit of {MAX_STEPS:,}")
    return math.ceil(steps)


def _kept_steps(steps: int, frames: int | None, frame_bytes: int) -> list[int]:
    if frames is None:
        frames = max(2, min(_USUAL_FRAMES, _USUAL_BYTES // frame_bytes))
    frames = min(check_count("frames", frames, 2, 1 << 62), steps + 1)
    if frames > (most := max(2, MAX_TRAJECTORY_BYTES // frame_bytes)):
        raise ValueError(
            f"the trajectory is too large to keep: {frames:,} frames take "
            f"{frames * frame_bytes >> 20:,} MiB, and the limit of "
            f"{MAX_TRAJECTORY_BYTES >> 20} MiB allows {most:,} frames"
        )
    return np.rint(np.linspace(0, steps, frames)).astype(int).tolist()


def simulate(
    x0: Any,
    model: str = "sa",
    beta: Any = 1.0,
    t_end: float | None = None,
    dt: float | None = None,
    integrator: str = "rk4",
    device: str | Device = "auto",
    *,
    steps: int | None = None,
    frames: int | None = None,
    dtype: Any = None,
    seed: int = 0,
    on_step: Callable[[int, int], None] = lambda *_: None,
    **options: Any,
) -> Run:
    """Moves the points x0, of shape (n, d) or (systems, n, d), from time 0 to `t_end`.

    On the sphere they are normalised first, and the defaults are t_end = 2 and dt = 0.01. If dt
    does not divide t_end, the last step is shorter. `gaussian` applies its map once a step, and
    defaults to ten steps of 1. `steps` may stand for t_end. `options` are the other fields of
    `Dynamics`. `on_step` gets the steps done and their total. On Ctrl-C, the interrupt's `run`
    has the frames so far.
    """
    dynamics = Dynamics(model, beta, **options)
    dt = check_number("dt", (1 if dynamics.is_flat else 0.01) if dt is None else dt)
    if steps is not None and t_end is not None:
        raise ValueError("give steps or t_end, not both")
    if steps is not None:
        t_end = check_count("steps", steps, 0, MAX_STEPS) * dt
    t_end = (10 * dt if dynamics.is_flat else 2) if t_end is None else t_end
    t_end = check_number("t_end", t_end, may_be_zero=True)
    steps, seed = count_steps(t_end, dt), check_count("seed", seed, 0, 2**64 - 1)
    start = checked_start(x0, dtype, on_sphere=not dynamics.is_flat)
    kept, device = _kept_steps(steps, frames, start.nbytes), shared_device(device)

    x = device.to_device(start.reshape(-1, *start.shape[-2:]))
    stepper, slow = Stepper(dynamics, x, integrator, seed), x.size * x.shape[1] > _SLOW_STEP
    times = np.minimum(np.array(kept) * dt, t_end)
    trajectory, filled = np.empty((len(kept), *start.shape), start.dtype), 1
    trajectory[0] = start
    settings = {"integrator": integrator, "dt": dt, "seed": seed, "device": device.name}
    try:
        for step in range(1, steps + 1):
            rest = t_end - (step - 1) * dt
            stepper.step(dt if rest > dt * (1 - 1e-7) else rest)
            if step == kept[filled]:
                trajectory[filled] = x.numpy().reshape(start.shape)
                if not np.isfinite(trajectory[filled]).all():
                    raise StoppedError(
                        f"the particles overflowed before t = {times[filled]:g}: "
                        "lower beta, dt or the matrices, or use float64"
                    )
                filled += 1
            elif slow:
                device.synchronize()
            on_step(step, steps)
    except (KeyboardInterrupt, StoppedError) as error:
        vars(error)["run"] = Run(times[:filled], trajectory[:filled], dynamics, settings)
        raise
    return Run(times, trajectory, dynamics, settings)
