"""Pictures of a run and of the phase diagram. Of several systems, they show the first."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from PIL import Image

from ..files import new_figure, write_bytes, write_figure
from .measures import Measures
from .phases import PhaseDiagram, orthonormal_time
from .run import Run

_POINTS, _TRAILS, _GIF_FRAMES = 2000, 100, 51
# A view from the side and a little above: its right, its up, and the way to the viewer.
_VIEW = np.array([[0.866, 0.5, 0], [-0.171, 0.296, 0.94], [0.47, -0.814, 0.342]]).T


def _seen(run: Run) -> tuple[np.ndarray, str]:
    """[frames, particles, 3] on the screen, and what kind of view that is."""
    x = run.trajectory if run.trajectory.ndim == 3 else run.trajectory[:, 0]
    n, d = x.shape[1:]
    x = x[:, np.linspace(0, n - 1, min(n, _POINTS)).astype(int)].astype(float)
    place = f"in {d}-D" if run.dynamics.is_flat else "on the circle" if d == 2 else "on the sphere"
    if d <= 2:
        return np.pad(x, ((0, 0), (0, 0), (0, 3 - d))), place
    if d == 3:
        return x @ _VIEW, place
    ends = x[[0, len(x) // 2, -1]].reshape(-1, d)
    return x @ np.linalg.svd(ends, full_matrices=False)[2][:3].T, f"{d}-D, on two principal axes"


def _draw_paths(axes: Any, run: Run) -> Callable[[int], None]:
    """Returns a function that shows one frame."""
    x, view = _seen(run)
    if not run.dynamics.is_flat:
        angles = np.linspace(0, 2 * np.pi, 200)
        circle = np.stack([np.cos(angles), np.sin(angles), 0 * angles], axis=1)
        axes.plot(*circle.T[:2], color="0.6", linewidth=1)
        for shift in range(3 * (run.final.shape[-1] == 3)):
            axes.plot(*(np.roll(circle, shift, 1) @ _VIEW).T[:2], color="0.85", linewidth=0.7)
    if run.final.shape[-1] == 2 and not run.dynamics.is_flat:
        # Paths on a circle would hide each other, so the past is drawn nearer the middle.
        radii = np.linspace(0.35, 1, len(x))[:, None, None]
        view += " (earlier is further in)"
    else:
        radii = np.ones((len(x), 1, 1))
    colours, some = np.arctan2(x[0, :, 1], x[0, :, 0]), slice(0, None, -(-x.shape[1] // _TRAILS))
    style = {"cmap": "hsv", "clim": (-np.pi, np.pi)}
    trails = axes.add_collection(LineCollection([], array=colours[some], linewidths=0.8, **style))
    dots = axes.scatter(*x[0].T[:2], c=colours, edgecolors="0.2", linewidths=0.4, zorder=3, **style)
    axes.update_datalim(x[..., :2].reshape(-1, 2))
    axes.autoscale_view()
    axes.set_aspect("equal")
    axes.set_axis_off()

    def show(frame: int) -> None:
        past = x[: frame + 1, some, :2] * radii[len(x) - 1 - frame :]
        trails.set_segments(list(past.swapaxes(0, 1)))
        dots.set_offsets(x[frame, :, :2])
        dots.set_sizes(np.where(x[frame, :, 2] < 0, 0.4, 1) * (36 if x.shape[1] <= 200 else 8))
        axes.set_title(f"{run.dynamics.model}, {view}\nt = {run.times[frame]:.3g}", fontsize=10)

    return show


def plot(run: Run, measures: Measures, path: str | os.PathLike[str]) -> None:
    """Plots the paths, the energy, the number of clusters and the pairs' inner products."""
    figure, ((paths, energy), (clusters, pairs)) = new_figure(10, 8, 2, 2)
    _draw_paths(paths, run)(len(run.times) - 1)
    first = Measures(*(x if run.trajectory.ndim == 3 else x[:, 0] for x in measures))
    finite = abs(first.energy).max() < 1e300
    energy.plot(run.times, first.energy if finite else first.mean_weight)
    energy.set(xlabel="t", ylabel="interaction energy" if finite else "energy, rescaled")
    clusters.step(run.times, first.clusters, where="post")
    clusters.set(xlabel="t", ylabel="clusters", ylim=(0, None))
    clusters.yaxis.get_major_locator().set_params(integer=True)
    if first.pairs.size:
        pairs.fill_between(run.times, first.least, first.largest, color="0.9", label="all pairs")
        pairs.plot(run.times, first.pairs, color="C0", linewidth=0.5, alpha=0.5)
        pairs.plot(run.times, first.mean, color="black", label="mean")
        pairs.legend()
    pairs.set(xlabel="t", ylabel="squared distance" if run.dynamics.is_flat else "inner product")
    write_figure(Path(path), figure)


def animate(run: Run, path: str | os.PathLike[str]) -> None:
    """Writes the paths as a GIF."""
    figure, pictures = Figure(figsize=(4.8, 4.8), dpi=90), []
    canvas, show = FigureCanvasAgg(figure), _draw_paths(figure.add_axes((0, 0, 1, 0.9)), run)
    for frame in np.linspace(0, len(run.times) - 1, min(len(run.times), _GIF_FRAMES)).astype(int):
        show(frame)
        canvas.draw()
        pictures.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))
    data, milliseconds = io.BytesIO(), min(400, 4000 // len(pictures))
    pictures[0].save(
        data, "GIF", save_all=True, append_images=pictures[1:], duration=milliseconds, loop=0
    )
    write_bytes(Path(path), data.getvalue())


def plot_phases(diagram: PhaseDiagram, path: str | os.PathLike[str]) -> None:
    """Draws a phase diagram."""
    across = min(len(diagram.dimensions), 3)
    down = -(-len(diagram.dimensions) // across)
    figure = Figure(figsize=(max(3.4 * across + 1, 7), 3 * down + 0.6), layout="constrained")
    betas = np.linspace(diagram.betas[0], diagram.betas[-1], 200)
    curve = orthonormal_time(betas, diagram.n, diagram.threshold)
    for index, (d, shares) in enumerate(zip(diagram.dimensions, diagram.shares, strict=True), 1):
        axes = figure.add_subplot(down, across, index)
        axes.pcolormesh(diagram.times, diagram.betas, shares, cmap="RdBu", vmin=0, vmax=1)
        axes.plot(curve, betas, "k--", label="orthonormal starts")
        axes.set(title=f"d = {d}", xlabel="t", ylabel="β", xlim=(0, diagram.times[-1]))
    figure.axes[0].legend(loc="upper left", fontsize=8)
    label = f"share of pairs with inner product above {diagram.threshold:g}"
    figure.colorbar(figure.axes[0].collections[0], ax=figure.axes, label=label)
    figure.suptitle(
        f"n = {diagram.n}, {diagram.starts:,} starts for each of {len(diagram.betas)} values of β, "
        f"on {diagram.device}",
        fontsize=10,
    )
    write_figure(Path(path), figure)
