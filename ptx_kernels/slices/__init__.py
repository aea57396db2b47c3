"""Attention over each slice's tokens by its position, forward and backward."""

from .launchers import Slices

__all__ = ["Slices"]
