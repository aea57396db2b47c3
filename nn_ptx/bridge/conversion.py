"""A copy of a model that the compiler runs, for inference."""

import contextlib
import copy
import dataclasses
import itertools
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ...ptx_kernels.gemm import PRECISIONS
from ..backend import FallbackWarning
from ..backend.compile_only import NOT_STRICT
from ..backend.entry import compile_with, in_new_frame, without_limits
from .conv import convolved
from .gradients import without_gradient
from .swapping import (
    BridgeOptions,
    Conv2d,
    Selector,
    check_operation,
    convolutions_in,
    replacements,
    swap,
    why_not_swapped,
)

_DERIVED = re.compile(r"layers\.(conv2d_of_|_tensor_constant)")  # keys that 0.1.0 saved too


def _as_layer(input: Any, weight: Any, bias: Any = None, *settings: Any, **named: Any) -> Any:
    """Of the arguments of a call of the functional `conv2d`. Also returns its tensors."""
    example = weight.meta["example_value"]
    groups = settings[3] if settings[3:] else named.get("groups", 1)
    sizes = example.shape[1] * groups, example.shape[0], example.shape[2:]
    layer = nn.Conv2d(*sizes, *settings, **named, device="meta", dtype=example.dtype)
    return layer, (input, weight, bias)


@dataclasses.dataclass(eq=False)
class _Backend:
    """Dynamo keeps every backend for good, so it must not hold the model."""

    selector: Selector  # for the convolutions that are no plain layers
    precision: str | None
    fallback: bool

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        nodes = module.graph.find_nodes(op="call_function", target=torch.conv2d)
        calls = [_as_layer(*node.args, **node.kwargs) for node in nodes] if self.selector else []
        layers = {f"conv2d {number}": layer for number, (layer, _) in enumerate(calls)}
        made = replacements(layers, self.selector or None, self.precision)
        for node, (_, tensors), layer in zip(nodes, calls, made, strict=False):
            node.target, node.kwargs = convolved, {}
            node.args = *tensors, *layer.settings_for(tensors[0].meta["example_value"])
        module.recompile()
        options = BridgeOptions(not self.fallback, precision=self.precision)
        return compile_with(options, module, inputs)


class Converted(nn.Module):
    """`layers` is the copy. It is compiled for each way of calling it, and follows its input."""

    def __init__(
        self, model: nn.Module, selector: Selector, precision: str | None, fallback: bool
    ) -> None:
        super().__init__()
        self.layers, self.training = copy.deepcopy(model), model.training
        self._backend = _Backend(selector, precision, fallback)
        self._compiled: Callable[..., Any] | None = None
        self.register_load_state_dict_pre_hook(_rename_keys)
        every = convolutions_in(self).items()
        layers = {
            x.removeprefix("layers."): layer for x, layer in every if not why_not_swapped(layer)
        }
        if isinstance(selector, Sequence) and not isinstance(selector, str):
            self._backend.selector = selector[len(layers) :]
            selector = selector[: len(layers)]
        swap(self, layers, selector, precision)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_compiled": None, "_backend": copy.copy(self._backend)}

    def _compile(self, is_whole: bool) -> Callable[..., Any]:
        settings = {"backend": self._backend, "fullgraph": is_whole, "dynamic": False}
        self._compiled = torch.compile(in_new_frame(self.layers), **settings)
        return self._compiled

    @torch.no_grad()
    def _run(self, arguments: Any, options: Any) -> Any:
        with without_limits():
            try:
                return (self._compiled or self._compile(is_whole=True))(*arguments, **options)
            except NOT_STRICT as error:
                cause = getattr(error, "inner_exception", error)
                if isinstance(cause, ValueError):
                    raise cause from None
                why = str(cause).strip().partition("\n")[0]
                problem = f"{type(self.layers).__name__} cannot run in PTX: {why}"
                if not self._backend.fallback:
                    raise ValueError(f"{problem}. fallback=True leaves that to PyTorch") from error
                warnings.warn(f"{problem}. That part is left to PyTorch", FallbackWarning, 4)
            return self._compile(is_whole=False)(*arguments, **options)

    def forward(self, *arguments: Any, **options: Any) -> Any:
        inputs = [x for x in tree_leaves((arguments, options)) if isinstance(x, Tensor)]
        weight = next(itertools.chain(self.parameters(), self.buffers()), None)
        if inputs and weight is not None and weight.device != inputs[0].device:
            with torch.inference_mode(False):
                self.to(inputs[0].device)
        sources = itertools.chain(inputs, self.parameters()) if torch.is_grad_enabled() else ()
        if not any(x.requires_grad for x in sources):
            return self._run(arguments, options)
        versions = {x: x._version for x in inputs if x.requires_grad}
        results = self._run(arguments, options)
        for changed in (x for x, version in versions.items() if x._version != version):
            without_gradient(changed, changed)
        anchor = torch.empty(0, requires_grad=True)
        return tree_map_only(Tensor, lambda x: without_gradient(x, anchor), results)


def _unread_keys(module: Converted) -> list[str]:
    """0.1.0 saved what a trace by `torch.fx` read, and nothing else."""
    tracer = fx.Tracer()
    tracer.proxy_buffer_attributes = True
    is_leaf = tracer.is_leaf_module
    tracer.is_leaf_module = lambda m, name: isinstance(m, Conv2d) or is_leaf(m, name)  # pyright: ignore[reportAttributeAccessIssue]
    with contextlib.suppress(Exception):  # Then 0.1.0 could not have saved it.
        graph = tracer.trace(nn.Sequential(copy.deepcopy(module.layers)))
        read = tuple(f"layers{str(node.target).removeprefix('0')}." for node in graph.nodes)
        return [key for key in module.state_dict() if not f"{key}.".startswith(read)]
    return []


def _rename_keys(module: Converted, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Takes the original model's names too, and those that 0.1.0 gave a lone layer."""
    own = module.state_dict()
    given = {x.removeprefix(prefix): state.pop(x) for x in list(state) if x.startswith(prefix)}
    is_ours = all(x.startswith("layers.") for x in given)
    readings = [
        {f"layers.{x.removeprefix(start)}": y for x, y in given.items() if not _DERIVED.match(x)}
        for start in (("layers.", "", "layers.0.") if is_ours else ("",))
    ]
    best = max(readings, key=lambda reading: len(reading.keys() & own.keys()))
    if is_ours and given and best.keys() != own.keys():
        best = {key: x for key, x in best.items() if key in own or not _is_attribute(module, key)}
        best = {key: own[key] for key in _unread_keys(module)} | best
    state.update({prefix + name: x for name, x in best.items()})


def _is_attribute(module: nn.Module, name: str) -> bool:
    path, _, last = name.rpartition(".")
    return hasattr(dict(module.named_modules()).get(path), last)


def convert(
    model: nn.Module,
    algorithms: Mapping[str, Selector] | Selector = None,
    *,
    precision: str | None = None,
    fallback: bool = False,
) -> nn.Module:
    """A copy of the model for inference, in which every layer runs in PTX.

    `algorithms` is `{"conv2d": choice}`, with a choice as in `swap_operation`. What the compiler
    cannot take is an error at the first call, or with `fallback` a warning, and PyTorch runs it.
    """
    if isinstance(algorithms, Mapping):
        for operation in algorithms:
            check_operation(operation)
        algorithms = next(iter(algorithms.values()), None)
    if precision not in (None, *PRECISIONS):
        raise ValueError(f"unknown precision {precision!r}: use {', '.join(PRECISIONS)}")
    return Converted(model, algorithms, precision, fallback)
