"""Traces a model with `torch.fx`, and refuses a trace that would not do what the model does."""

import copy
import functools
import operator
from typing import Any

import torch
from torch import fx, nn
from torch.fx.proxy import Attribute
from torch.utils import _pytree as pytree

from .conv import Conv2d

_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
IN_PLACE = (*(f"i{name}" for name in _OPERATORS), "setitem")
TENSOR = "a tensor"  # stands for one among a call's arguments


class UntraceableError(Exception):
    """The message is the reason."""


class _Proxy(fx.Proxy):
    def __getattr__(self, name: str) -> Any:
        return _Attribute(self, name)


class _Attribute(Attribute, _Proxy):
    pass


def _in_place(self: fx.Proxy, function: Any, *others: Any) -> fx.Proxy:
    return self.tracer.create_proxy("call_function", function, (self, *others), {})


# fx would record `h *= 2` as a plain product, which the tensor's other names would not see.
for _name in IN_PLACE:
    setattr(_Proxy, f"__{_name}__", functools.partialmethod(_in_place, getattr(operator, _name)))


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, Conv2d) or super().is_leaf_module(m, module_qualified_name)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)


class _Call(nn.Module):
    """A call of the model, with all but its tensors fixed."""

    def __init__(self, layers: nn.Module, leaves: list[Any], structure: pytree.TreeSpec) -> None:
        super().__init__()
        self.layers, self._leaves, self._structure = layers, leaves, structure

    def forward(self, tensors: Any) -> Any:
        taken = (tensors[number] for number in range(len(self._leaves)))
        leaves = [next(taken) if x is TENSOR else x for x in self._leaves]
        arguments, options = pytree.tree_unflatten(leaves, self._structure)
        return self.layers(*arguments, **options)


def traced(root: nn.Module, leaves: list[Any], structure: pytree.TreeSpec) -> fx.Graph:
    """The graph of a call of `root.layers`. It takes one list of tensors, and runs on `root`."""
    weights = [*root.parameters(), *root.buffers()]

    def fresh() -> _Call:  # Tracing runs the model's code, which may leave proxies in its modules.
        layers = copy.deepcopy(root.get_submodule("layers"), {id(x): x for x in weights})
        return _Call(layers, leaves, structure)

    tracer = _Tracer()
    tracer.proxy_buffer_attributes = True  # Otherwise it would fix a buffer's present values.
    try:
        graph = tracer.trace(call := fresh())
    except Exception:
        tracer.proxy_buffer_attributes = False  # Its control flow may depend on a buffer.
        try:
            graph = tracer.trace(call := fresh())
        except Exception as error:
            raise UntraceableError(str(error)) from None
    held = {id(x) for x in weights}
    values = {x: operator.attrgetter(str(x.target))(call) for x in graph.find_nodes(op="get_attr")}
    constants = {node: x for node, x in values.items() if id(x) not in held}
    if not _repeats(tracer, call, graph, constants):
        raise UntraceableError("its calls differ: it keeps state, or draws random numbers")
    for node, value in constants.items():
        node.target, node.meta["is_constant"] = f"constant{len(root._buffers)}", True
        root.register_buffer(node.target, value, persistent=False)
    return graph


def _repeats(tracer: _Tracer, call: _Call, graph: fx.Graph, constants: dict[fx.Node, Any]) -> bool:
    """Whether a second trace, of the model as the first has left it, is the same."""
    if not all(isinstance(x, torch.Tensor) for x in constants.values()):
        return False

    def shape_of(node: fx.Node, numbers: dict[fx.Node, int]) -> Any:
        return node.op, repr(fx.map_arg((node.args, node.kwargs), lambda x: numbers.get(x)))

    try:
        again = tracer.trace(call)
    except Exception:
        return False
    numbers = [{node: n for n, node in enumerate(x.nodes)} for x in (graph, again)]
    return len(graph.nodes) == len(again.nodes) and all(
        shape_of(old, numbers[0]) == shape_of(new, numbers[1])
        and (
            _same(constants[old], operator.attrgetter(new.target)(call))
            if old in constants
            else old.target == new.target
        )
        for old, new in zip(graph.nodes, again.nodes, strict=True)
    )


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a != a) & (b != b)).all())
