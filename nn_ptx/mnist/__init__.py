"""MNIST, and data sets in its formats: reading, downloading and training."""

from .data import DataSet, Examples, load, load_test
from .training import Point, Recipe, Training, follow, follow_and_save, train

__all__ = [
    "DataSet",
    "Examples",
    "Point",
    "Recipe",
    "Training",
    "follow",
    "follow_and_save",
    "load",
    "load_test",
    "train",
]
