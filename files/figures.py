"""Makes Matplotlib figures, and saves them whole or not at all."""

import io
from pathlib import Path
from typing import Any

from .atomic import check_writable, write_bytes

FIGURE_SUFFIXES = (".png", ".svg", ".pdf")


def check_figure_path(path: Path) -> None:
    check_writable(path, FIGURE_SUFFIXES)


def new_figure(width: float = 6.4, height: float = 3.6, *grid: int, **options: Any) -> Any:
    """A figure of so many inches, and its axes. Matplotlib is slow to import, so it waits."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.subplots(*grid, **options)


def write_figure(path: Path, figure: Any) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:] or "png", dpi=110)
    write_bytes(path, picture.getvalue())
