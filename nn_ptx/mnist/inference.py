"""Classifies a test set or image files with a trained network."""

import math
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from ...files import new_figure, write_figure
from ..images import flatten, open_image
from ..mlp import MLP

_MOST_CLASSES_DRAWN = 1000


class Picture(NamedTuple):
    pixels: np.ndarray
    inverted: bool


def read_picture(path: str | os.PathLike[str], inputs: int, invert: bool | None = None) -> Picture:
    """Grey and square. By default it is inverted if its edge is light, as MNIST's never is."""
    side = math.isqrt(inputs)
    if side * side != inputs:
        raise ValueError(f"the network takes {inputs} inputs, which is not a square image")
    image = open_image(Path(path))
    grey, alpha = np.asarray(image.convert("LA")).transpose(2, 0, 1)
    light_ink = alpha.any() and np.average(grey, weights=alpha) > 127
    image = flatten(image, "black" if light_ink else "white").convert("L")
    pixels = np.asarray(image.resize((side, side), Image.Resampling.BILINEAR))
    if invert is None:
        invert = bool(np.median([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]) > 127)
    return Picture((255 - pixels if invert else pixels).ravel(), invert)


def probabilities(model: MLP, pixels: np.ndarray, mean: float = 0, std: float = 1) -> np.ndarray:
    """The network sees (pixels / 255 - mean) / std."""
    if not (math.isfinite(mean) and 0 < std < math.inf):
        raise ValueError(f"mean must be a number and std a positive one, not {mean} and {std}")
    if pixels.shape[1] != model.shape.widths[0]:
        raise ValueError(
            f"the images have {pixels.shape[1]} pixels, "
            f"and the network {model.shape.widths[0]} inputs"
        )
    found = model.predict_proba((pixels / np.float32(255) - np.float32(mean)) / np.float32(std))
    if not np.isfinite(found).all():
        raise ValueError(
            f"the network gives NaN: its weights hold one, or overflow {model.precision}"
        )
    return found


def confusion_matrix(labels: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """[true class, predicted class]"""
    if labels.max() >= classes:
        raise ValueError(
            f"the data has the label {labels.max()}, and the network {classes} classes"
        )
    if classes > _MOST_CLASSES_DRAWN:
        raise ValueError(f"a confusion matrix takes up to {_MOST_CLASSES_DRAWN:,} classes")
    counts = np.bincount(labels * classes + predicted, minlength=classes**2)
    return counts.reshape(classes, classes)


def plot_confusion(counts: np.ndarray, path: str | os.PathLike[str]) -> None:
    from matplotlib.colors import PowerNorm

    figure, axes = new_figure(6, 5.6)
    axes.imshow(counts, cmap="Blues", norm=PowerNorm(0.4))  # so that a few mistakes still show
    title = f"accuracy {counts.trace() / counts.sum():.2%} on {counts.sum():,} images"
    axes.set(xlabel="predicted class", ylabel="true class", title=title)
    if len(counts) <= 20:
        axes.set(xticks=range(len(counts)), yticks=range(len(counts)))
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if count > counts.max() / 3 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour, size=8)
    write_figure(Path(path), figure)
