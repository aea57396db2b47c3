"""Models that run on the hand-written kernels, and their data sets."""

from .mlp import MLP
from .trainer import DivergedError, Trainer

__all__ = ["MLP", "DivergedError", "Trainer"]
