"""Replaces a model's convolutions in place, with layers that have an algorithm."""

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from ...ptx_kernels.conv import Geometry
from ...ptx_kernels.conv import algorithms as table
from ...ptx_kernels.conv.algorithms import FAST_PATH, GUESS, known_name
from ..backend.compiled import Compiled
from ..backend.options import Options
from ..backend.traced import Traced
from .conv import PRECISIONS, convolved
from .gradients import without_gradient

Selector = str | Sequence[str] | Callable[..., str] | None
_SETTINGS = "in_channels out_channels kernel_size stride padding dilation groups".split()
_LAYERS = weakref.WeakValueDictionary[int, Any]()


@dataclass(frozen=True)
class BridgeOptions(Options):
    precision: str | None = None


def geometry_of(layer: Any, shape: Sequence[int] | None = None) -> Geometry:
    """Without a shape, for the least input that the layer takes."""
    least = (
        gap * (taps - 1) + 1 for gap, taps in zip(layer.dilation, layer.kernel_size, strict=True)
    )
    shape = (1, layer.in_channels, *least) if shape is None else tuple(shape)
    settings = layer.stride, layer.padding, layer.dilation, layer.groups
    return Geometry.of(shape, tuple(layer.weight.shape), *settings)


def where_possible(algorithm: str, otherwise: str = FAST_PATH) -> Callable[..., str]:
    """A choice of algorithm that takes the first name for each layer that it can run."""
    algorithm, otherwise = known_name(algorithm), known_name(otherwise)

    def choose(layer: Any, shape: Sequence[int]) -> str:
        precision = PRECISIONS[layer.weight.dtype]
        cannot = algorithm in table.ALGORITHMS and table.why_not(
            algorithm, geometry_of(layer, shape), precision
        )
        return otherwise if cannot else algorithm

    return choose


@functools.cache
def _compiled_layer(precision: str | None) -> Compiled:
    """It makes kernels for each layout of the tensors, and for each value of the settings."""
    graph = fx.Graph()
    inputs = tuple(map(graph.placeholder, inspect.signature(convolved).parameters))
    graph.output([graph.call_function(convolved, inputs)])
    options = BridgeOptions(strict=True, precision=precision)
    return Compiled(Traced.of(fx.GraphModule(nn.Module(), graph)), options)


@torch.compiler.assume_constant_result
def _chosen(identity: int, shape: tuple[int, ...]) -> str:
    """Dynamo runs it while it traces, and can give it only constants."""
    layer = _LAYERS[identity]
    return known_name(layer.algorithm(layer.original[0], shape))


class Conv2d(nn.Module):
    """Has the parameters and the settings of the `nn.Conv2d` that it was made from."""

    padding_mode = "zeros"

    def __init__(
        self, layer: Any, algorithm: str | Callable[..., str] | None, precision: str | None
    ) -> None:
        super().__init__()
        vars(self).update({name: getattr(layer, name) for name in _SETTINGS})
        self.weight, self.bias = layer.weight, layer.bias
        self.algorithm, self.precision, self.training = algorithm, precision, layer.training
        # A function of the layer is given an nn.Conv2d, which must not become a part of this one.
        self.original: list[Any] = getattr(layer, "original", [layer])
        _LAYERS[id(self)] = self

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        _LAYERS[id(self)] = self

    def settings_for(self, x: Tensor) -> tuple[Any, ...]:
        """What `convolved` takes after the tensors."""
        place = x.device.type
        autocast = torch.get_autocast_dtype(place) if torch.is_autocast_enabled(place) else None
        algorithm = self.algorithm
        if not isinstance(algorithm, str) and algorithm is not None:
            algorithm = _chosen(id(self), (1, *x.shape)[-4:])
        settings = self.stride, self.padding, self.dilation, self.groups
        return settings, algorithm, self.precision, autocast

    def forward(self, input: Tensor) -> Tensor:
        tensors = [input, self.weight, self.bias]
        if torch.compiler.is_compiling():
            return convolved(*tensors, *self.settings_for(input))
        if input.device != self.weight.device:
            raise ValueError(f"the input is on {input.device}, the weight on {self.weight.device}")
        (result,) = _compiled_layer(self.precision)([*tensors, *self.settings_for(input)])
        source = next((x for x in tensors if x is not None and x.requires_grad), None)
        return result if source is None else without_gradient(result, source)

    def extra_repr(self) -> str:
        settings = (f"{name}={getattr(self, name)!r}" for name in _SETTINGS)
        return f"{', '.join(settings)}, algorithm={self.algorithm!r}"


def _wants_shape(function: Callable[..., str]) -> bool:
    parameters = list(inspect.signature(function).parameters.values())[1:2]
    return any(
        x.default is x.empty and x.kind != x.VAR_KEYWORD or "shape" in x.name for x in parameters
    )


def _choices(layers: Sequence[Any], selector: Selector) -> list[Any]:
    if selector is None or isinstance(selector, str):
        return [selector if selector is None else known_name(selector)] * len(layers)
    if isinstance(selector, Sequence):
        return list(map(known_name, selector))
    if not callable(selector):
        raise TypeError(f"the algorithm must be a name, a list or a function, not {selector!r}")
    if _wants_shape(selector):
        return [selector] * len(layers)
    return [known_name(selector(getattr(layer, "original", [layer])[0])) for layer in layers]


def replacements(
    layers: Mapping[str, Any], selector: Selector, precision: str | None
) -> list[Conv2d]:
    """A PTX layer for each. All that can be checked without an input is checked here."""
    choices = _choices(list(layers.values()), selector)
    if len(choices) != len(layers):
        raise ValueError(f"there are {len(choices)} algorithms for {len(layers)} convolutions")
    made = []
    for (name, layer), choice in zip(layers.items(), choices, strict=True):
        try:
            if layer.weight.dtype not in PRECISIONS:
                raise ValueError(f"its weight is {layer.weight.dtype}")
            known = choice if isinstance(choice, str) else GUESS
            table.check_able(known, geometry_of(layer), precision or PRECISIONS[layer.weight.dtype])
        except ValueError as error:
            raise ValueError(f"the layer {name}: {error}") from None
        made.append(Conv2d(layer, choice, precision))
    return made


def why_not_swapped(layer: nn.Module) -> str:
    if not isinstance(layer, Conv2d) and type(layer) is not nn.Conv2d:
        return "it is a subclass of Conv2d, or has a parametrization"
    if layer.padding_mode != "zeros":
        return f"it pads with {layer.padding_mode!r}, and not with zeros"
    return "it has hooks" if layer._forward_hooks or layer._forward_pre_hooks else ""


def convolutions_in(model: nn.Module) -> dict[str, nn.Module]:
    return {name: x for name, x in model.named_modules() if isinstance(x, nn.Conv2d | Conv2d)}


def swap(model: nn.Module, layers: Mapping[str, Any], selector: Selector, precision: Any) -> None:
    made = dict(zip(layers.values(), replacements(layers, selector, precision), strict=True))
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if layer in made:
            model.set_submodule(name, made[layer])


def check_operation(operation: object) -> None:
    if not isinstance(operation, str) or operation.lower() != "conv2d":
        raise ValueError(f"unknown operation {operation!r}: only conv2d has a choice of algorithm")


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
    Without one, the compiler writes each layer's kernel.
    """
    check_operation(operation)
    if isinstance(model, nn.Conv2d | Conv2d):
        raise ValueError("a lone layer cannot be replaced in place: use convert, or nn.Sequential")
    layers = convolutions_in(model)
    refused = {name: why for name, layer in layers.items() if (why := why_not_swapped(layer))}
    named = {f"the layer {x} ({type(layers.pop(x)).__name__})": why for x, why in refused.items()}
    if named and not fallback:
        listed = "; ".join(f"{what} cannot run in PTX: {why}" for what, why in named.items())
        raise ValueError(f"{listed}. fallback=True leaves that to PyTorch")
    for what, why in named.items():
        warnings.warn(f"{what} is left to PyTorch: {why}", stacklevel=2)
    swap(model, layers, algorithm, precision)
