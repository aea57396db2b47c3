"""Turns a photo into the network's input, and its output into names."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from ..images import flatten, open_image

SIDE, _CROP = 224, 0.95  # as the default weights were evaluated
_MEAN, _STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


def read_photo(path: str | os.PathLike[str]) -> np.ndarray:
    """The middle of the upright image, as normalised float32 of shape (3, 224, 224)."""
    image = flatten(open_image(Path(path)), "white")
    side = min(image.size) * _CROP
    left, top = (image.width - side) / 2, (image.height - side) / 2
    box = left, top, left + side, top + side
    pixels = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BICUBIC, box), np.float32)
    return ((pixels / 255 - _MEAN) / _STD).transpose(2, 0, 1)


def class_names(count: int) -> list[str]:
    """The classes' names. For a thousand, each is the first word of ImageNet's WordNet synset."""
    names = Path(__file__).with_name("classes.txt").read_text(encoding="utf-8").splitlines()
    return names if count == len(names) else [f"class {index}" for index in range(count)]
