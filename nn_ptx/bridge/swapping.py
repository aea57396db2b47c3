"""Replaces a model's convolutions in place."""

import warnings

from torch import nn

from .conv import Conv2d, Selector, replacements, unless_supported


def check_operation(operation: object) -> None:
    if not isinstance(operation, str) or operation.lower() != "conv2d":
        raise ValueError(f"unknown operation {operation!r}: only conv2d has a choice of algorithm")


def unsupported(what: str, reason: str, fallback: bool) -> None:
    if not fallback:
        raise ValueError(f"{what} cannot run in PTX: {reason}. fallback=True leaves it to PyTorch")
    warnings.warn(f"{what} is left to PyTorch: {reason}", stacklevel=4)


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
    for name, layer in list(layers.items()):
        if reason := unless_supported(layer):
            unsupported(f"the layer {name} ({type(layer).__name__})", reason, fallback)
            del layers[name]
    made = {layers[name]: x for name, x in replacements(layers, algorithm, precision).items()}
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if layer in made:
            model.set_submodule(name, made[layer])
