"""A run's report as one page of HTML, which needs no other file."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ...envs import Task
from ...files import new_figure, write_text
from ..common.search import Progress
from .monitor import curve
from .report import Report

_WIDE = 1e6  # a range that is plotted on a logarithmic scale


def _trade_off(report: Report) -> Figure:
    figure, axes = new_figure()
    styles = {True: ("verified", "o"), False: ("outside the tolerance", "x")}
    for right, (label, marker) in styles.items():
        points = [(x["estimated_cycles"], x["error"]) for x in report.found if x["right"] == right]
        if points:
            axes.scatter(*zip(*points, strict=True), label=label, marker=marker)
    errors = [x["error"] for x in report.found if x["error"]]
    if errors:
        axes.set_yscale("symlog", linthresh=min(errors) / 2)
    axes.set(xlabel="estimated cycles a warp (fewer is faster)", ylabel="largest error")
    axes.set(xlim=(0, None), title="Speed against error")
    if report.found:
        axes.legend()
    return figure


def _embedded(figure: Figure) -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()


def _error_plot(x: np.ndarray, errors: np.ndarray, allowed: np.ndarray) -> Figure:
    figure, axes = new_figure()
    order = np.flatnonzero(np.isfinite(x))
    order = order[np.argsort(x[order])]
    axes.plot(x[order], errors[order], ",", label="ours less the reference")
    for sign, label in ((1, "the tolerance"), (-1, None)) if allowed.any() else ():
        axes.plot(x[order], sign * allowed[order], ",", color="grey", label=label)
    if np.ptp(x[order].astype(float)) > _WIDE:
        axes.set_xscale("symlog")
    axes.set(xlabel="first input", title="Error over the range")
    axes.legend(handles=[Patch(color=x.get_color(), label=x.get_label()) for x in axes.lines[:2]])
    return figure


def _speeds(report: Report) -> list[dict[str, Any]]:
    """A row for our program and for each peer."""
    timing = report.timing or {}
    timings = {"ours": timing, **timing["peers"]} if timing.get("peers") else {}
    return [
        {"name": name, "cycles": x, "ratio": x / report.cycles["ours"], "timing": timings.get(name)}
        for name, x in report.cycles.items()
    ]


def write_page(
    path: Path,
    report: Report,
    progress: Progress,
    task: Task,
    errors: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None,
) -> None:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    pictures = {"curve": curve(progress, "The search"), "trade_off": _trade_off(report)}
    pictures |= {"errors": _error_plot(*errors)} if errors else {}
    embedded = {name: _embedded(figure) for name, figure in pictures.items()}
    yours = report.lifted or (task.origin.body.text if task.origin else task.baseline)
    values = {"report": report, "yours": yours, "speeds": _speeds(report), "pictures": embedded}
    write_text(path, environment.get_template("report.html.jinja").render(**values))
