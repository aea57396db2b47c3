"""Hand-written PTX, each kernel with its launcher."""

from .gemm import Matmul, matmul
from .rows import add_bias, relu, softmax
from .templates import render

__all__ = ["Matmul", "add_bias", "matmul", "relu", "render", "softmax"]
