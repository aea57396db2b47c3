"""Slice detection: a differentiable operator in PTX, a model on it, and its trainer."""

from .config import Config
from .data import Volumes, generate, read_volumes
from .model import SliceDetector
from .operator import detect_slices, pool_slices
from .predictions import draw, predict, score
from .training import load_detector, train

__all__ = [
    "Config",
    "SliceDetector",
    "Volumes",
    "detect_slices",
    "draw",
    "generate",
    "load_detector",
    "pool_slices",
    "predict",
    "read_volumes",
    "score",
    "train",
]
