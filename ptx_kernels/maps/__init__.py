"""Feature maps: their layouts, pooling, batch norm and residual addition."""

from .channels import Ending, Norm, add_ending, add_fold, batch_norm
from .layouts import Maps, add_copy, converted, new_maps
from .pooling import (
    Pooling,
    adaptive_avg_pool2d,
    adaptive_max_pool2d,
    add_pooling,
    avg_pool2d,
    max_pool2d,
)

__all__ = [
    "Ending",
    "Maps",
    "Norm",
    "Pooling",
    "adaptive_avg_pool2d",
    "adaptive_max_pool2d",
    "add_copy",
    "add_ending",
    "add_fold",
    "add_pooling",
    "avg_pool2d",
    "batch_norm",
    "converted",
    "max_pool2d",
    "new_maps",
]
