"""Shows a run: a live line, TensorBoard's log and the learning curve."""

import shutil
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from ...files import new_figure
from ..common.search import Progress, Search

# Protobuf makes these classes as it is imported, where a type checker cannot see them.
Event: Any = vars(event_pb2)["Event"]
Summary: Any = vars(summary_pb2)["Summary"]
_BAR, _HIGHEST_RETURN = 12, 3


class Monitor:
    def __init__(self, search: Search, folder: Path, show: bool) -> None:
        self._search, self._show = search, show
        self._writer = EventFileWriter(str((folder / "tensorboard").resolve()), flush_secs=2)
        self._live = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._shown = -np.inf
        self._width = 0
        self._kept = -np.inf, -np.inf  # the time and the return of the last line that stays
        self._restarts = len(search.progress.restarts)

    def update(self, scalars: dict[str, float]) -> None:
        progress = self._search.progress
        counts = {"best_closeness": progress.best_closeness, "episodes": progress.episodes}
        scalars = scalars | counts
        values = [
            Summary.Value(tag=f"search/{name}", simple_value=x) for name, x in scalars.items()
        ]
        self._writer.add_event(
            Event(wall_time=time.time(), step=progress.steps, summary=Summary(value=values))
        )
        if len(progress.restarts) > self._restarts:
            self._restarts = len(progress.restarts)
            self._write(f"{progress.seconds:5.1f} s | stuck, so the policy starts afresh", True)
        # A log file gets a line now and then, and a terminal one line that changes.
        if self._has_moved(scalars["mean_return"]):
            self._kept = time.monotonic(), scalars["mean_return"]
            self._print(stays=True)
        elif time.monotonic() - self._shown > (0.25 if self._live else 5):
            self._print()

    def _has_moved(self, mean: float) -> bool:
        """A policy that learns from nothing leaves a trail of lines, so that its rise shows."""
        then, before = self._kept
        is_due = self._search.progress.random_return is not None and time.monotonic() > then + 0.3
        return is_due and abs(mean - before) > max(0.25 * abs(mean), 0.03)

    def _returns(self) -> str:
        progress = self._search.progress
        if not progress.curve:
            return ""
        mean = progress.curve[-1][2]
        if progress.random_return is None:
            return f"mean return {mean:.3f} | "
        bar = "#" * round(_BAR * float(np.clip(mean / _HIGHEST_RETURN, 0, 1)))
        return f"mean return {mean:.2f} {bar:{_BAR}} random policy {progress.random_return:.2f} | "

    def _print(self, stays: bool = False) -> None:
        self._shown, progress, best = time.monotonic(), self._search.progress, self._search.best
        found = f"closeness {progress.best_closeness:.3f}"
        if best:
            found = f"verified: {len(best.program)} instructions, {best.cost:.3g} cycles"
        effort = f"{progress.seconds:5.1f} s | {progress.episodes:7,} episodes"
        self._write(f"{effort} | {self._returns()}{found}", stays)

    def _write(self, line: str, stays: bool) -> None:
        if self._live:
            line = "\r" + line.ljust(self._width)[: shutil.get_terminal_size((120, 1)).columns - 1]
            self._width = 0 if stays else len(line.rstrip())
        if self._show:
            print(line, end="\n" if stays or not self._live else "", file=sys.stderr, flush=True)

    def close(self) -> None:
        self._writer.close()
        self._print()
        if self._live and self._show:
            print(file=sys.stderr)


def curve(progress: Progress, title: str) -> Figure:
    last = [progress.seconds, progress.episodes, np.nan, progress.best_closeness]
    seconds, _, returns, closeness = np.array([*progress.curve, last]).T
    figure, axes = new_figure()
    axes.plot(seconds, returns, label="mean return")
    if progress.random_return is not None:
        label = "a random policy's return"
        axes.axhline(progress.random_return, color="C3", linestyle="--", label=label)
    axes.step(seconds, closeness, where="post", label="best closeness (1 is right)")
    if progress.seconds_to_solve is not None:
        axes.axvline(progress.seconds_to_solve, color="grey", linestyle=":", label="first verified")
    for number, moment in enumerate(progress.restarts):
        label = None if number else "stuck, so the policy restarts"
        axes.axvline(moment, color="C4", linestyle="-.", linewidth=1, label=label)
    axes.set(xlabel="seconds of search", xlim=(0, None), ylim=(0, None))
    axes.set_title(title, parse_math=False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize="small")
    return figure
