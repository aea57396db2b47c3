"""A convolution layer that runs in PTX, and the choice of its algorithm."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ...ptx_kernels.conv import Convolution, Geometry, add_convolution
from ...ptx_kernels.conv.algorithms import (
    ALGORITHMS,
    FAST_PATH,
    GUESS,
    ORDINARY,
    check_able,
    known_name,
    why_not,
)
from .calls import (
    NATIVE,
    Call,
    as_maps,
    autocast,
    cast,
    check_same_type,
    empty_maps,
    inference_only,
    make_ending,
    marked,
    suggests_channels_last,
)
from .operations import PLAIN, Addition, elementwise, fits

Selector = str | Sequence[str] | Callable[..., str] | None
_SETTINGS = "in_channels out_channels kernel_size stride padding dilation groups".split()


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
        precision = NATIVE[layer.weight.dtype]
        cannot = algorithm in ALGORITHMS and why_not(
            algorithm, geometry_of(layer, shape), precision
        )
        return otherwise if cannot else algorithm

    return choose


def has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks)


def unless_supported(layer: nn.Module) -> str:
    if not isinstance(layer, Conv2d) and type(layer) is not nn.Conv2d:
        return "it is a subclass of Conv2d, or has a parametrization"
    if layer.padding_mode != "zeros":
        return f"it pads with {layer.padding_mode!r}, and not with zeros"
    return "it has hooks" * has_hooks(layer)


@inference_only
def _convolve(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    norm: tuple[Any, ...] | None,
    residual: torch.Tensor | None,
    relu: bool,
    layer: "Conv2d",
    channels_last: bool,
    any_layout: bool,
) -> torch.Tensor:
    call = Call(x)
    check_same_type(x, weight)
    geometry, precision = geometry_of(layer, x.shape), layer.precision or NATIVE[x.dtype]
    algorithm = layer.algorithm_for(x.shape)
    if x.dtype == torch.bfloat16 and x.is_cuda and algorithm == GUESS and not layer.precision:
        precision = "tf32"  # It holds every bfloat16.
    elif why_not(FAST_PATH if algorithm == GUESS else algorithm, geometry, precision):
        precision = layer.precision or NATIVE[layer.weight.dtype]  # Autocast chose the type.
    last = channels_last or any_layout and precision not in ORDINARY
    out = empty_maps(x, geometry.result_shape, last)
    given, weights, result = (as_maps(call, tensor) for tensor in (x, weight, out))
    ending = make_ending(call, result, bias, norm, residual, relu)
    conv = Convolution(geometry, given, weights, result, precision, ending)
    if out.numel():
        add_convolution(call.launches, conv, algorithm)
        call.run()
    return marked(cast(out, x.dtype), not channels_last)


class Conv2d(nn.Module):
    """Has the parameters and the settings of the `nn.Conv2d` that it was made from."""

    padding_mode = "zeros"
    prefers_channels_last = False  # If set, a result from the tensor cores has that layout.

    def __init__(
        self, layer: Any, algorithm: str | Callable[..., str], precision: str | None
    ) -> None:
        super().__init__()
        vars(self).update({name: getattr(layer, name) for name in _SETTINGS})
        self.weight, self.bias = layer.weight, layer.bias
        self.algorithm, self.precision, self.training = algorithm, precision, layer.training
        # A function of the layer is given an nn.Conv2d, which must not become a part of this one.
        self._original: list[Any] = getattr(layer, "_original", [layer])

    def algorithm_for(self, shape: Sequence[int]) -> str:
        if isinstance(self.algorithm, str):
            return self.algorithm
        return known_name(self.algorithm(self._original[0], tuple(shape)))

    def forward(
        self,
        input: torch.Tensor,
        norm: tuple[Any, ...] | None = None,
        residual: torch.Tensor | None = None,
        relu: bool = False,
        *,
        addition: Addition = PLAIN,
        parameters: tuple[Any, Any] | None = None,
        any_layout: bool = False,
    ) -> torch.Tensor:
        """`norm` is a batch norm's mean, variance, weight, bias and eps.

        `parameters` stand for the weight and the bias. With `any_layout`, only PTX layers may
        read the result, until it has passed through `as_in_pytorch`.
        """
        if input.ndim == 3:
            out = self.forward(input[None], parameters=parameters)[0]
            fused = norm or residual is not None or relu
            return elementwise(out, norm, residual, relu, addition) if fused else out
        given = input, *(parameters or (self.weight, self.bias))
        last = suggests_channels_last(input) or suggests_channels_last(given[1])
        x, weight, bias = autocast(*given)
        last |= self.prefers_channels_last and (self.precision or NATIVE[x.dtype]) not in ORDINARY
        shape = geometry_of(self, x.shape).result_shape
        last &= 1 not in (shape[1], shape[2] * shape[3])  # Then the two layouts are one.
        if residual is None or fits(residual, shape, x.dtype, last):
            return _convolve(x, weight, bias, norm, residual, relu, self, last, any_layout)
        out = _convolve(x, weight, bias, norm, None, False, self, last, any_layout)
        return elementwise(out, None, residual, relu, addition)

    def extra_repr(self) -> str:
        settings = (f"{name}={getattr(self, name)!r}" for name in _SETTINGS)
        return f"{', '.join(settings)}, algorithm={self.algorithm!r}"


def _wants_shape(function: Callable[..., str]) -> bool:
    parameters = list(inspect.signature(function).parameters.values())[1:2]
    return any(
        x.default is x.empty and x.kind != x.VAR_KEYWORD or "shape" in x.name for x in parameters
    )


def replacements(
    layers: Mapping[str, Any], selector: Selector, precision: str | None
) -> dict[str, Conv2d]:
    """A PTX layer for each. All that can be checked without an input is checked here."""
    if selector is None or isinstance(selector, str):
        choices: list[Any] = [known_name(GUESS if selector is None else selector)] * len(layers)
    elif callable(selector):
        wants = _wants_shape(selector)
        originals = (getattr(x, "_original", [x])[0] for x in layers.values())
        choices = [selector if wants else known_name(selector(layer)) for layer in originals]
    elif isinstance(selector, Sequence):
        choices = list(map(known_name, selector))
    else:
        raise TypeError(f"the algorithm must be a name, a list or a function, not {selector!r}")
    if len(choices) != len(layers):
        raise ValueError(f"there are {len(choices)} algorithms for {len(layers)} convolutions")
    for (name, layer), choice in zip(layers.items(), choices, strict=True):
        try:
            if layer.weight.dtype not in NATIVE:
                raise ValueError(f"its weight is {layer.weight.dtype}")
            chosen = choice if isinstance(choice, str) else GUESS
            check_able(chosen, geometry_of(layer), precision or NATIVE[layer.weight.dtype])
        except ValueError as error:
            raise ValueError(f"the layer {name}: {error}") from None
    return {
        name: Conv2d(layer, choice, precision)
        for (name, layer), choice in zip(layers.items(), choices, strict=True)
    }
