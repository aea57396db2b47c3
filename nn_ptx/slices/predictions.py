"""A detector's answers: computed, scored and drawn."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ...files import Format, new_figure, write_figure
from .data import Volumes
from .model import SliceDetector

PREDICTIONS = Format("ptxgym-slice-predictions", 1)
_PIXELS_AT_ONCE, _DRAWN = 1 << 19, (4, 8)  # volumes and slices


class Predictions(NamedTuple):
    classes: np.ndarray  # [n, slices]
    scores: np.ndarray  # the class's probability
    boxes: np.ndarray


def predict(model: SliceDetector, data: Volumes) -> Predictions:
    """The detector's predictions for a set of volumes."""
    step, parts = max(1, _PIXELS_AT_ONCE // data.volumes[0].size), []
    with torch.no_grad():
        for start in range(0, len(data.volumes), step):
            part = data.take(slice(start, start + step))
            logits, boxes = model(*(torch.tensor(x).to(model.normalisation) for x in part[:2]))
            scores, classes = logits.softmax(-1).max(-1)
            corners = boxes.clamp(0, 1).unflatten(-1, (2, 2)).sort(-2).values.flatten(-2)
            parts.append([x.cpu().numpy() for x in (classes, scores, corners)])
    return Predictions(*map(np.concatenate, zip(*parts, strict=True)))


def _area(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (high - low).clip(0).prod(-1)


def score(found: Predictions, data: Volumes) -> dict[str, float]:
    """The accuracy and the mean intersection over union, of whichever the data has answers for."""
    scores = {}
    if data.labels is not None:
        scores["accuracy"] = float((found.classes == data.labels).mean())
    if data.boxes is not None:
        ours, theirs = np.split(found.boxes, 2, -1), np.split(data.boxes, 2, -1)
        both = _area(np.maximum(ours[0], theirs[0]), np.minimum(ours[1], theirs[1]))
        scores["mean_iou"] = float(
            (both / (_area(*ours) + _area(*theirs) - both).clip(1e-12)).mean()
        )
    return scores


def draw(found: Predictions, data: Volumes, path: str | os.PathLike[str], title: str = "") -> None:
    """Draws the first slices of the first volumes, with the true boxes dashed."""
    from matplotlib.patches import Rectangle

    rows, columns = np.minimum(data.volumes.shape[:2], _DRAWN).tolist()
    figure, grid = new_figure(
        max(1.3 * columns, 4), 1.45 * rows + 0.4, rows, columns, squeeze=False
    )
    for place, axes in np.ndenumerate(grid):
        axes.imshow(data.volumes[place], cmap="gray", extent=(0, 1, 1, 0))
        for boxes, colour, line in ((data.boxes, "lime", "--"), (found.boxes, "red", "-")):
            if boxes is not None:
                left, top, right, bottom = boxes[place]
                size = right - left, bottom - top
                axes.add_patch(
                    Rectangle((left, top), *size, fill=False, color=colour, linestyle=line)
                )
        axes.set_title(f"class {found.classes[place]}, {found.scores[place]:.0%}", fontsize=8)
        axes.set_axis_off()
    figure.suptitle(title, fontsize=10, parse_math=False)
    write_figure(Path(path), figure)
