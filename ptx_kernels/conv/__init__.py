"""Convolution, with a choice of algorithm."""

from .algorithms import ALGORITHMS, Choice, able, register_algorithm
from .geometry import Convolution, Geometry
from .interface import add_convolution, conv2d

__all__ = [
    "ALGORITHMS",
    "Choice",
    "Convolution",
    "Geometry",
    "able",
    "add_convolution",
    "conv2d",
    "register_algorithm",
]
