"""Rewrites each node of a traced model as a call of a PTX layer."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

from . import operations
from .conv import Conv2d, has_hooks, unless_supported
from .tracing import IN_PLACE


class UnsupportedError(Exception):
    """The message is the reason."""


_POOLS = ("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "adaptive_max_pool2d")
_POOL_LAYERS = (nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.AlphaDropout)
_VIEWS = {
    "view",
    "reshape",
    "flatten",
    "contiguous",
    "squeeze",
    "unsqueeze",
    "permute",
    "transpose",
}
_SIZES = {"size", "dim", "numel"}
_TRAINING = "it is in training mode, so call model.eval() first"


def functional_conv2d(layer: Conv2d, **arguments: Any) -> torch.Tensor:
    return layer(**arguments)


class Rewriter:
    def __init__(self, root: nn.Module, graph: fx.Graph, precision: str | None) -> None:
        self.root, self.graph, self.precision = root, graph, precision
        self._sizes: set[fx.Node] = set()  # nodes that hold shapes and numbers, and no tensors

    def replacement(self, node: fx.Node) -> fx.Node:
        """The node itself, if it does no arithmetic on tensors."""
        if node.op == "call_module":
            return self._layer(node, self.root.get_submodule(str(node.target)))
        name = node.target if isinstance(node.target, str) else node.target.__name__
        inputs = node.all_input_nodes
        shape = node.target is getattr and node.args[1] in ("shape", "ndim")
        if (
            shape
            or name in _SIZES
            or inputs
            and self._sizes.issuperset(inputs)
            and self._is_plain(node)
        ):
            self._sizes.add(node)
            return node
        if name == "view" and node.op == "call_method":
            return self.graph.call_function(operations.view, node.args, node.kwargs)
        if name in _VIEWS or isinstance(node.target, type):
            return node
        if node.target is operator.getitem and self._sizes.issuperset(inputs[1:]):
            return node
        rule = getattr(self, f"_{name.removesuffix('_')}_call", None)
        if name in _POOLS or name == "mean":
            rule = lambda *arguments, **options: self._direct(name, *arguments, **options)  # noqa: E731
        if rule is None:
            raise UnsupportedError("there is no PTX kernel for it")
        try:
            return rule(*node.args, **node.kwargs)
        except TypeError as error:
            raise UnsupportedError(f"its arguments are not supported ({error})") from None

    def is_size(self, node: fx.Node) -> bool:
        return node in self._sizes

    @staticmethod
    def _is_plain(node: fx.Node) -> bool:
        return getattr(node.target, "__module__", "") in ("_operator", "builtins", "math")

    def _call(self, function: Callable[..., Any], **arguments: Any) -> fx.Node:
        return self.graph.call_function(function, kwargs=arguments)

    def _layer(self, node: fx.Node, layer: Any) -> fx.Node:
        kind, x = type(layer), (*node.args, *node.kwargs.values())[0]

        def own(*names: str) -> list[Any]:
            return [
                None
                if getattr(layer, name) is None
                else self.graph.get_attr(f"{node.target}.{name}")
                for name in names
            ]

        if isinstance(layer, nn.Conv2d | Conv2d):
            if reason := unless_supported(layer):
                raise UnsupportedError(reason)
            return self.graph.call_module(str(node.target), kwargs={"input": x})
        if has_hooks(layer):
            raise UnsupportedError("it has hooks")
        if kind in (nn.BatchNorm1d, nn.BatchNorm2d):
            statistics = own("running_mean", "running_var", "weight", "bias")
            return self._batch_norm_call(x, *statistics, training=layer.training, eps=layer.eps)
        if kind in _POOL_LAYERS:
            name = _POOLS[_POOL_LAYERS.index(kind)]
            names = list(inspect.signature(getattr(operations, name)).parameters)[1:]
            indices = getattr(layer, "return_indices", False)
            return self._direct(
                name, x, *(getattr(layer, key) for key in names), return_indices=indices
            )
        rules: dict[type, Callable[[], fx.Node]] = {
            nn.ReLU: lambda: self._relu_call(x),
            nn.Linear: lambda: self._linear_call(x, *own("weight", "bias")),
            nn.Softmax: lambda: self._softmax_call(x, layer.dim),
            nn.Identity: lambda: self._dropout_call(x, training=False),
            nn.Flatten: lambda: self.graph.call_function(
                torch.flatten, (x, layer.start_dim, layer.end_dim)
            ),
        }
        rules |= dict.fromkeys(_DROPOUTS, lambda: self._dropout_call(x, layer.p, layer.training))
        if kind not in rules:
            raise UnsupportedError("there is no PTX kernel for it")
        return rules[kind]()

    def _direct(
        self, name: str, *arguments: Any, return_indices: bool = False, **options: Any
    ) -> fx.Node:
        function = getattr(operations, name)
        bound = inspect.signature(function).bind(*arguments, **options).arguments
        if return_indices:
            raise UnsupportedError("it returns indices")
        if name == "mean" and not (
            isinstance(bound["dim"], tuple | list) and set(bound["dim"]) in ({2, 3}, {-2, -1})
        ):
            raise UnsupportedError("only a mean over height and width has a PTX kernel")
        return self._call(function, **bound)

    def _relu_call(self, input: Any, inplace: bool = False) -> fx.Node:
        return self._call(operations.elementwise, input=input, relu=True)

    def _add_call(self, input: Any, other: Any) -> fx.Node:
        if not all(isinstance(x, fx.Node) and x not in self._sizes for x in (input, other)):
            raise UnsupportedError("only two tensors can be added in PTX")
        return self._call(operations.elementwise, input=input, residual=other)

    _iadd_call = _add_call

    def _batch_norm_call(
        self,
        input: Any,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> fx.Node:
        if training or running_mean is None:
            raise UnsupportedError(_TRAINING if training else "it has no running statistics")
        norm = running_mean, running_var, weight, bias, eps
        return self._call(operations.elementwise, input=input, norm=norm)

    def _linear_call(self, input: Any, weight: Any, bias: Any = None) -> fx.Node:
        arguments = {"input": input, "weight": weight, "bias": bias}
        return self._call(operations.linear, **arguments, precision=self.precision)

    def _softmax_call(
        self, input: Any, dim: Any = None, _stacklevel: int = 3, dtype: Any = None
    ) -> fx.Node:
        if dim is None or dtype is not None:
            raise UnsupportedError("a softmax needs a dim, and no dtype")
        return self._call(operations.softmax, input=input, dim=dim)

    def _dropout_call(
        self, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> fx.Node:
        if training and p:
            raise UnsupportedError(_TRAINING)
        return input

    _dropout2d_call = _dropout_call

    def _conv2d_call(
        self,
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> fx.Node:
        """A functional convolution becomes a layer, so that it gets an algorithm too."""
        settings = stride, padding, dilation, groups
        computed: list[fx.Node] = []
        fx.map_arg(settings, computed.append)
        if computed or any(x is not None and x.op != "get_attr" for x in (weight, bias)):
            raise UnsupportedError("its weights or settings are computed during the forward pass")
        tensors: list[Any] = [
            x and operator.attrgetter(x.target)(self.root) for x in (weight, bias)
        ]
        filters, channels, *taps = tensors[0].shape
        layer = nn.Conv2d(channels * groups, filters, (taps[0], taps[1]), *settings, device="meta")
        for name, x in zip(("weight", "bias"), tensors, strict=True):
            setattr(layer, name, None if x is None else nn.Parameter(x, False))
        return self._call(functional_conv2d, layer=layer, input=input, parameters=(weight, bias))


def changed_in_place(root: nn.Module, node: fx.Node) -> list[fx.Node]:
    """The arguments that a call writes to."""
    found: list[fx.Node] = []
    fx.map_arg(node.kwargs.get("out"), found.append)
    if node.op == "call_module":
        changes = getattr(root.get_submodule(str(node.target)), "inplace", False)
    else:
        name = node.target if isinstance(node.target, str) else node.target.__name__
        changes = name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_")
        changes |= name.strip("_") in IN_PLACE or bool(node.kwargs.get("inplace"))
        changes |= node.target is functional.relu and node.args[1:] == (True,)
    first = next(iter((*node.args, *node.kwargs.values())), None)
    return found + [first] if changes and isinstance(first, fx.Node) else found
