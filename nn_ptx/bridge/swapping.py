"""Replaces a model's convolutions in place."""

import warnings
from collections.abc import Mapping

from torch import nn

from .conv import Conv2d, Selector, replacements, unless_supported


def check_operation(operation: object) -> None:
    if not isinstance(operation, str) or operation.lower() != "conv2d":
        raise ValueError(f"unknown operation {operation!r}: only conv2d has a choice of algorithm")


def unsupported(reasons: Mapping[str, str], fallback: bool) -> None:
    """Names every part of a model that cannot run in PTX, with its reason."""
    if reasons and not fallback:
        listed = "; ".join(f"{what} cannot run in PTX: {why}" for what, why in reasons.items())
        raise ValueError(f"{listed}. fallback=True leaves that to PyTorch")
    for what, why in reasons.items():
        warnings.warn(f"{what} is left to PyTorch: {why}", stacklevel=3)


def swap_operation(
    operation: str,
    model: nn.Module,
    algorithm: Selector = None,
    *,
    precision: str | None = None,
    fallback: bool = False,
) -> None:
    """Makes each `nn.Conv2d` in the model a PTX layer with the same parameters.

    `algorithm` is a name, a list with one for each in the order of `model.modules()`, or a function
    of the layer, or of the layer and its input's shape. After an error the model is unchanged.
    """
    check_operation(operation)
    if isinstance(model, nn.Conv2d | Conv2d):
        raise ValueError("a lone layer cannot be replaced in place: use convert, or nn.Sequential")
    layers = {name: x for name, x in model.named_modules() if isinstance(x, nn.Conv2d | Conv2d)}
    refused = {name: why for name, x in layers.items() if (why := unless_supported(x))}
    named = {f"the layer {x} ({type(layers.pop(x)).__name__})": why for x, why in refused.items()}
    unsupported(named, fallback)
    made: dict[nn.Module, Conv2d] = {
        layers[name]: x for name, x in replacements(layers, algorithm, precision).items()
    }
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if layer in made:
            model.set_submodule(name, made[layer])
