"""Models that run on the hand-written kernels, and their data sets."""

import importlib
from typing import TYPE_CHECKING, Any

from ..ptx_kernels import register_algorithm
from .mlp import MLP
from .resnet import ResNet18
from .trainer import DivergedError, Trainer

if TYPE_CHECKING:
    from .backend import explain
    from .backend.exporting import export
    from .bridge import convert, swap_operation, where_possible
    from .serving import LoadedModel, load
    from .slices import SliceDetector, detect_slices

__all__ = [
    "MLP",
    "DivergedError",
    "LoadedModel",
    "ResNet18",
    "SliceDetector",
    "Trainer",
    "convert",
    "detect_slices",
    "explain",
    "export",
    "load",
    "register_algorithm",
    "swap_operation",
    "where_possible",
]

# These import PyTorch or the compiler, which takes time, so they wait until they are asked for.
_LATER = dict.fromkeys(["convert", "swap_operation", "where_possible"], ".bridge")
_LATER |= dict.fromkeys(["SliceDetector", "detect_slices"], ".slices")
_LATER |= {"explain": ".backend", "export": ".backend.exporting"}
_LATER |= dict.fromkeys(["LoadedModel", "load"], ".serving")


def __getattr__(name: str) -> Any:
    if name not in _LATER:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LATER[name], __name__), name)
