"""MNIST, and data sets in its formats: reading, downloading and training."""

from .data import DataSet, Examples, load
from .training import Point, Recipe, Training, follow, train

__all__ = ["DataSet", "Examples", "Point", "Recipe", "Training", "follow", "load", "train"]
