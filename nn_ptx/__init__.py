"""Models that run on the hand-written kernels, and their data sets."""

import importlib
from typing import TYPE_CHECKING, Any

from ..ptx_kernels import register_algorithm
from .mlp import MLP
from .resnet import ResNet18
from .trainer import DivergedError, Trainer

if TYPE_CHECKING:
    from .backend import explain
    from .bridge import convert, swap_operation, where_possible
    from .slices import SliceDetector, detect_slices

__all__ = [
    "MLP",
    "DivergedError",
    "ResNet18",
    "SliceDetector",
    "Trainer",
    "convert",
    "detect_slices",
    "explain",
    "register_algorithm",
    "swap_operation",
    "where_possible",
]

# These import PyTorch, which takes seconds, so they wait until they are asked for.
_WITH_TORCH = dict.fromkeys(["convert", "swap_operation", "where_possible"], ".bridge")
_WITH_TORCH |= dict.fromkeys(["SliceDetector", "detect_slices"], ".slices")
_WITH_TORCH["explain"] = ".backend"


def __getattr__(name: str) -> Any:
    if name not in _WITH_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_WITH_TORCH[name], __name__), name)
