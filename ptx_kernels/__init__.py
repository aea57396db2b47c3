"""Hand-written PTX, each kernel with its launcher."""

from .conv import conv2d, register_algorithm
from .gemm import Matmul, matmul
from .maps import adaptive_avg_pool2d, adaptive_max_pool2d, avg_pool2d, batch_norm, max_pool2d
from .rows import plus_bias, relu, softmax
from .templates import render

__all__ = [
    "Matmul",
    "adaptive_avg_pool2d",
    "adaptive_max_pool2d",
    "avg_pool2d",
    "batch_norm",
    "conv2d",
    "matmul",
    "max_pool2d",
    "plus_bias",
    "register_algorithm",
    "relu",
    "render",
    "softmax",
]
