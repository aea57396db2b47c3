"""Runs a PyTorch model's layers in PTX, on PyTorch's own tensors."""

from .conv import Conv2d, where_possible
from .conversion import convert
from .swapping import swap_operation

__all__ = ["Conv2d", "convert", "swap_operation", "where_possible"]
