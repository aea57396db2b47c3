"""Hand-written PTX, each kernel with its launcher."""

from .templates import render

__all__ = ["render"]
