"""Models that run on the hand-written kernels, and their data sets."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..ptx_kernels import register_algorithm
    from .backend import explain
    from .backend.exporting import export
    from .bridge import convert, swap_operation, where_possible
    from .mlp import MLP
    from .resnet import ResNet18
    from .serving import LoadedModel, load
    from .slices import SliceDetector, detect_slices
    from .trainer import DivergedError, Trainer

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

# Each takes time to import, and most programs need only one, so they wait until they are asked for.
_LATER = dict.fromkeys(["convert", "swap_operation", "where_possible"], ".bridge")
_LATER |= dict.fromkeys(["SliceDetector", "detect_slices"], ".slices")
_LATER |= {"explain": ".backend", "export": ".backend.exporting"}
_LATER |= dict.fromkeys(["LoadedModel", "load"], ".serving")
_LATER |= {"MLP": ".mlp", "ResNet18": ".resnet", "register_algorithm": "..ptx_kernels"}
_LATER |= dict.fromkeys(["DivergedError", "Trainer"], ".trainer")


def __getattr__(name: str) -> Any:
    if name not in _LATER:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LATER[name], __name__), name)
