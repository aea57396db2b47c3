"""Compiles the stretches of a graph between the operations that cannot be traced."""

import itertools
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.passes.split_module import split_module

from ...compiler.executable.executable import Executable
from .compiled import Compiled, listeners
from .options import Options
from .programs import Program
from .settings import without_autocast
from .traced import Traced

_BY_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def untraceable(node: Node) -> str:
    """Why an operation cannot be traced with fake tensors, if it cannot."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return "it runs another graph, or has an effect"
    by_data = _BY_DATA.intersection(getattr(node.target, "tags", ()))
    if (
        node.meta.get("unbacked_bindings")
        or by_data
        and node.target is not torch.ops.aten.index.Tensor
    ):
        return "its result's size, or a number that it gives, depends on the data"
    values = [
        x.meta.get("val") for x in (node, *node.all_input_nodes) if node.op == "call_function"
    ]
    if any(isinstance(x, Tensor) and _is_special(x) for x in values):
        return "it has a sparse tensor, or a lazily negated one"
    return ""


def _is_special(x: Tensor) -> bool:
    return x.layout != torch.strided or x.is_neg() or x.is_conj()


def fallbacks_in(module: GraphModule) -> list[tuple[str, str]]:
    """The operations that cannot be traced, each with its reason."""
    nodes = (node for node in module.graph.nodes if node.target is not operator.getitem)
    return [(_name(node), reason) for node in nodes if (reason := untraceable(node))]


def in_pieces(
    module: GraphModule, options: Options, aliasing: Collection[Node]
) -> Callable[..., Any]:
    """The `aliasing` nodes run in PyTorch too. They compute nothing, and so are not reported."""
    left, fallbacks = set(aliasing), []
    for node in (x for x in module.graph.nodes if x not in aliasing):
        if node.target is operator.getitem:
            if node.args[0] in left or untraceable(node):
                left.add(node)
        elif reason := untraceable(node):
            left.add(node)
            fallbacks.append((_name(node), reason))
    options.report(fallbacks)

    def kind(node: Node) -> int:
        return 0 if node in left else 1 + (node.target is torch.ops.aten.copy_.default)

    calls = (x for x in module.graph.nodes if x.op == "call_function")
    runs = [list(nodes) for _, nodes in itertools.groupby(calls, kind)]
    numbers = {node: number for number, nodes in enumerate(runs) for node in nodes}
    whole = split_module(module, module, numbers.__getitem__, keep_original_order=True)
    for number, nodes in enumerate(runs):
        if nodes[0] not in left:
            setattr(whole, f"submod_{number}", _piece(getattr(whole, f"submod_{number}"), options))

    @without_autocast
    def run(inputs: list[Any]) -> Any:
        for listener in listeners:
            listener(Program(Executable(), fallbacks), ())
        return whole(*inputs)

    return run


def _name(node: Node) -> str:
    target = node.args[1] if str(node.target) == "with_effects" else node.target
    return str(getattr(target, "overloadpacket", target))


def _piece(module: GraphModule, options: Options) -> torch.nn.Module:
    output = module.graph.output_node()
    single = not isinstance(output.args[0], list | tuple)
    output.args = ((output.args[0],),) if single else output.args
    compiled = Compiled(Traced.of(module), options)
    piece = torch.nn.Module()
    piece.forward = lambda *inputs: compiled(list(inputs))[0 if single else slice(None)]
    return piece
