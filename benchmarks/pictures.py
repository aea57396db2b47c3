"""Draws pictures from the results: `python -m ptxgym.benchmarks.pictures FOLDER`."""

import statistics
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ..files import new_figure, write_figure
from .harness.results import recorded
from .suites import learning
from .suites.kernelbench import level_and_number

_SIZE = (5.4, 3.4)  # inches, so that the two fit side by side
_WIN, _LOSS = "C0", "C3"
_LEVELS = {1: "operators", 2: "fused graphs", 3: "networks"}


def learning_curve() -> Figure:
    """PPO's mean return in each seed, above a random policy's."""
    results = recorded("curve")
    runs = results["rows"]
    figure, axes = new_figure(*_SIZE)
    axes.axhspan(2, 3, color="C2", alpha=0.1, linewidth=0)
    axes.text(0.02, 0.97, "right programs", color="C2", va="top", transform=axes.transAxes)
    lines = [axes.plot(run["episodes"], run["returns"], color=_WIN)[0] for run in runs]
    lines[0].set_label(f"PPO, {len(runs)} seeds")
    random_return = statistics.mean(run["random_return"] for run in runs)
    axes.axhline(random_return, color=_LOSS, linestyle="--", label="a random policy")
    axes.set(xlabel="episodes", ylabel="mean return", xlim=(0, None), ylim=(0, 3))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_title(f"PPO learns to write {results['task']}\non {results['device']}", fontsize=11)
    axes.legend(loc="center right", frameon=False)
    return figure


def untuned_speedups(level: int) -> list[float]:
    """Of a level's even-numbered problems, without those that needed PyTorch's help."""
    rows = recorded("kernelbench")["rows"]
    strict = {level_and_number(row["case"]): row for row in rows if not row.get("help")}
    return [row["speedup"] for key, row in strict.items() if key[0] == level and key[1] % 2 == 0]


def speedups() -> Figure:
    """A dot for each KernelBench problem that the compiler was not tuned to."""
    figure, axes = new_figure(*_SIZE)
    rng, labels = np.random.default_rng(0), []
    for level, kind in _LEVELS.items():
        ratios = untuned_speedups(level)
        mean = statistics.geometric_mean(ratios)
        heights = level + rng.uniform(-0.22, 0.22, len(ratios))
        colours = [_WIN if ratio > 1 else _LOSS for ratio in ratios]
        axes.scatter(ratios, heights, s=14, c=colours, alpha=0.75, linewidths=0)
        axes.plot([mean, mean], [level - 0.28, level + 0.28], color="black")
        axes.text(mean, level - 0.31, f"{mean:.2f}", ha="center", va="bottom")
        labels.append(f"{kind}\n{colours.count(_LOSS)} of {len(ratios)} lose")
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(list(_LEVELS), labels)
    axes.set_ylim(len(_LEVELS) + 0.4, 0.4)
    axes.set_xlabel("speed-up over the better of eager and Inductor")
    device = recorded("kernelbench")["device"]
    title = f"KernelBench's even-numbered problems\non {device}, with TF32 on both sides"
    axes.set_title(title, fontsize=11)
    return figure


if __name__ == "__main__":
    write_figure(Path(sys.argv[1], "curve.png"), learning_curve())
    write_figure(Path(sys.argv[1], "speedups.png"), speedups())
    learning.plot(recorded("learning"), Path(sys.argv[1], "learning.png"))
