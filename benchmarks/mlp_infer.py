"""The plot of the suite `mlp-infer`."""

import re
from pathlib import Path
from typing import Any

from ..files import write_figure


def plot(results: dict[str, Any], path: Path) -> None:
    """Plots images a second against the size of the batch."""
    from matplotlib.figure import Figure

    ours = {"": "PTX", "eager": "PTX, launched from Python", "copies": "PTX, with copies"}
    lines: dict[str, list[tuple[int, float]]] = {}
    for x in results["rows"]:
        batch, kind = re.findall(r"batch-(\d+)/?(\w*)", x["case"])[0]
        for name, time_taken in ((ours.get(kind), x["seconds"]), (x["peer"], x["peer_seconds"])):
            if name:
                lines.setdefault(name, []).append((int(batch), int(batch) / time_taken))
    figure = Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.subplots()
    for name, points in lines.items():
        axes.loglog(*zip(*points, strict=True), "o-" if "PTX" in name else "s--", label=name)
    axes.set(xlabel="batch size", ylabel="images a second", title=results["device"])
    axes.legend(fontsize=8)
    write_figure(path, figure)
