"""Saves Matplotlib figures, whole or not at all."""

import io
from pathlib import Path
from typing import Any

from .atomic import check_writable, write_bytes

FIGURE_SUFFIXES = (".png", ".svg", ".pdf")


def check_figure_path(path: Path) -> None:
    check_writable(path, FIGURE_SUFFIXES)


def write_figure(path: Path, figure: Any) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:] or "png", dpi=110)
    write_bytes(path, picture.getvalue())
