"""Convolution, with a choice of algorithm."""

from .algorithms import ALGORITHMS
from .geometry import Convolution, Geometry
from .interface import add_convolution
