"""The plot of the suite `mlp-infer`."""

import re
from pathlib import Path
from typing import Any

from ..files import new_figure, write_figure


def plot(results: dict[str, Any], path: Path) -> None:
    """Plots images a second against the size of the batch."""

    ours = {"": "PTX", "eager": "PTX, launched from Python", "copies": "PTX, with copies"}
    lines: dict[str, list[tuple[int, float]]] = {}
    for x in results["rows"]:
        batch, kind = re.findall(r"batch-(\d+)/?(\w*)", x["case"])[0]
        for name, time_taken in ((ours.get(kind), x["seconds"]), (x["peer"], x["peer_seconds"])):
            if name:
                lines.setdefault(name, []).append((int(batch), int(batch) / time_taken))
    figure, axes = new_figure(7, 4.4)
    for name, points in lines.items():
        axes.loglog(*zip(*points, strict=True), "o-" if "PTX" in name else "s--", label=name)
    axes.set(xlabel="batch size", ylabel="images a second", title=results["device"])
    axes.legend(fontsize=8)
    write_figure(path, figure)
