"""A run's report as one page of HTML, which needs no other file."""

import base64
import io
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from ...files import write_text
from ..search import Progress
from .monitor import curve
from .report import Report


def _trade_off(report: Report) -> Figure:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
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


def write_page(path: Path, report: Report, progress: Progress) -> None:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    pictures = {"curve": curve(progress, "The search"), "trade_off": _trade_off(report)}
    embedded = {name: _embedded(figure) for name, figure in pictures.items()}
    write_text(
        path, environment.get_template("report.html.jinja").render(report=report, **embedded)
    )
