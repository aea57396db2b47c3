"""Traces a model with `torch.fx`, and returns one whose layers all run in PTX."""

import copy
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx, nn

from . import operations
from .conv import Conv2d, Selector, has_hooks, replacements, unless_supported
from .rules import Rewriter, UnsupportedError, changes_its_input
from .swapping import check_operation, unsupported

_STAGES = ("norm", "residual", "relu")  # of an ending, in the order in which a kernel applies them


class _Proxy(fx.Proxy):
    def __iadd__(self, other: Any) -> fx.Proxy:
        # fx would record a plain addition, which the tensor's other names would not see.
        return self.tracer.create_proxy("call_function", operator.iadd, (self, other), {})


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, Conv2d) or super().is_leaf_module(m, module_qualified_name)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)


def _traced(model: nn.Module) -> fx.GraphModule:
    tracer, model = _Tracer(), copy.deepcopy(model)
    model = nn.Sequential(model) if tracer.is_leaf_module(model, "") or has_hooks(model) else model
    try:
        return fx.GraphModule(model, tracer.trace(model), f"Ptx{type(model).__name__}")
    except (ValueError, TypeError, RuntimeError, NameError) as error:
        raise ValueError(
            f"torch.fx cannot trace {type(model).__name__} ({error}); swap_operation needs no trace"
        ) from None


def _describe(root: fx.GraphModule, node: fx.Node) -> str:
    if node.op == "call_module":
        return f"the layer {node.target} ({type(root.get_submodule(str(node.target))).__name__})"
    name = node.target if isinstance(node.target, str) else node.target.__name__
    within = [f" in {path}" for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return f"the call of {name}{''.join(within[-1:])}"


def _rewrite(traced: fx.GraphModule, precision: str | None, fallback: bool) -> None:
    graph, rewriter = traced.graph, Rewriter(traced, precision)
    for node in [node for node in graph.nodes if node.op.startswith("call")]:
        source = next(iter(node.all_input_nodes), None)
        if source and changes_its_input(traced, node) and not rewriter.is_size(source):
            # PTX layers make new tensors, so later readers of this one get the result.
            source.replace_all_uses_with(node, lambda user, node=node: user > node)
        try:
            with graph.inserting_before(node):
                replacement = rewriter.replacement(node)
        except UnsupportedError as error:
            unsupported(_describe(traced, node), str(error), fallback)
            continue
        if replacement is not node:
            node.replace_all_uses_with(replacement)
            graph.erase_node(node)


def _fuse(traced: fx.GraphModule) -> None:
    """Moves each batch norm, addition and ReLU into the kernel before it, where that can take it."""
    for node in list(traced.graph.nodes):
        if node.target is not operations.elementwise:
            continue
        ending = {name: node.kwargs[name] for name in _STAGES if name in node.kwargs}
        options = [(node.kwargs["input"], ending)]
        if list(ending) == ["residual"]:
            options.append((ending["residual"], {"residual": node.kwargs["input"]}))
        for source, added in options:
            if _can_take(traced, source, added):
                with traced.graph.inserting_before(node):
                    fused = traced.graph.create_node(
                        source.op, source.target, (), source.kwargs | added
                    )
                node.replace_all_uses_with(fused)
                for replaced in (node, source):
                    traced.graph.erase_node(replaced)
                break


def _can_take(traced: fx.GraphModule, source: fx.Node, added: dict[str, Any]) -> bool:
    if len(source.users) > 1 or added.get("residual") is source:
        return False
    if source.target is operations.linear:
        return list(added) == ["relu"]
    is_layer = source.op == "call_module"
    if not (
        isinstance(traced.get_submodule(str(source.target)), Conv2d)
        if is_layer
        else source.target is operations.elementwise
    ):
        return False
    return not any(name in source.kwargs for name in _STAGES[_STAGES.index(next(iter(added))) :])


class _FollowsInput(nn.Module):
    """Moves the weights to wherever the input is."""

    def __init__(self, layers: fx.GraphModule) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, *arguments: Any, **options: Any) -> Any:
        given = (x for x in (*arguments, *options.values()) if isinstance(x, torch.Tensor))
        x, held = next(given, None), next(iter([*self.parameters(), *self.buffers()]), None)
        if x is not None and held is not None and held.device != x.device:
            self.to(x.device)
        return self.layers(*arguments, **options)


def convert(
    model: nn.Module,
    algorithms: Mapping[str, Selector] | Selector = None,
    *,
    precision: str | None = None,
    fallback: bool = False,
) -> nn.Module:
    """A copy of the model for inference, in which every layer runs in PTX.

    `algorithms` is `{"conv2d": choice}`, with a choice as in `swap_operation`. A layer that has no
    PTX kernel is an error, or with `fallback` a warning, and then PyTorch runs it.
    """
    if isinstance(algorithms, Mapping):
        for operation in algorithms:
            check_operation(operation)
        algorithms = next(iter(algorithms.values()), None)
    traced = _traced(model)
    _rewrite(traced, precision, fallback)
    order = {name: index for index, (name, _) in enumerate(model.named_modules())}
    found = [(name, x) for name, x in traced.named_modules() if isinstance(x, nn.Conv2d | Conv2d)]
    called = {node.target for node in traced.graph.nodes if node.op == "call_module"}
    layers = {name: x for name, x in found if name in called and not unless_supported(x)}
    layers = dict(sorted(layers.items(), key=lambda item: order.get(item[0], len(order))))
    for name, layer in replacements(layers, algorithms, precision).items():
        layer.prefers_channels_last = True
        traced.set_submodule(name, layer)
    _fuse(traced)
    traced.recompile()
    return _FollowsInput(traced).train(model.training)
