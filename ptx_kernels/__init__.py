"""Hand-written PTX, each kernel with its launcher."""

from .conv.algorithms import register_algorithm
from .conv.interface import conv2d
from .gemm import Matmul, matmul
from .maps.channels import batch_norm
from .maps.pooling import adaptive_avg_pool2d, adaptive_max_pool2d, avg_pool2d, max_pool2d
from .rows.launchers import plus_bias, relu, softmax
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
