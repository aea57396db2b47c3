"""Turns a traced graph into one of PTX layers, with PyTorch's meaning for aliases and layouts.

A PTX layer returns a new tensor. An operation in place is such a layer and then a `store`, unless
nothing can share its target's memory: then later readers simply get the new tensor.
"""

import warnings
from dataclasses import dataclass, field
from typing import Any

from torch import fx, nn

from . import operations
from .conv import Conv2d
from .rules import Rewriter, UnsupportedError, changed_in_place, functional_conv2d
from .swapping import unsupported
from .tracing import UntraceableError

_STAGES = ("norm", "residual", "relu")  # of an ending, in the order in which a kernel applies them
_LAYERS = "elementwise linear softmax max_pool2d avg_pool2d mean"
_LAYERS += " adaptive_avg_pool2d adaptive_max_pool2d"
_FUNCTIONS = (functional_conv2d, *(getattr(operations, name) for name in _LAYERS.split()))


@dataclass
class Plan:
    root: nn.Module
    graph: fx.Graph
    left: list[fx.Node] = field(default_factory=list)  # to PyTorch
    changes_an_input: bool = False

    def is_conv(self, node: fx.Node) -> bool:
        if node.op != "call_module":
            return node.target is functional_conv2d
        layer = self.root.get_submodule(str(node.target))
        return isinstance(layer, nn.Conv2d | Conv2d) and node not in self.left

    def is_ptx(self, node: fx.Node) -> bool:
        return self.is_conv(node) or node.target in _FUNCTIONS

    def origins(self, node: fx.Node) -> set[fx.Node]:
        """The inputs, weights and constants whose memory it may share."""
        seen, waiting = set(), [node]
        while waiting:
            if (node := waiting.pop()) not in seen and not self.is_ptx(node):
                seen.add(node)
                waiting += node.all_input_nodes
        return {x for x in seen if x.op in ("placeholder", "get_attr")}


def planned(root: nn.Module, graph: fx.Graph, precision: str | None, fallback: bool) -> Plan:
    plan = Plan(root, graph)
    _rewrite(plan, Rewriter(root, graph, precision), fallback)
    _fuse(plan)
    for node in filter(plan.is_ptx, list(graph.nodes)):
        if plan.is_conv(node):
            node.update_kwarg("any_layout", True)
        if not all(map(plan.is_ptx, node.users)):
            with graph.inserting_after(node):
                restored = graph.call_function(operations.as_in_pytorch, (node,))
            node.replace_all_uses_with(restored, lambda user, new=restored: user is not new)
    return plan


def _describe(root: nn.Module, node: fx.Node) -> str:
    if node.op == "call_module":
        path, layer = str(node.target), root.get_submodule(str(node.target))
        return f"the layer {path.partition('.')[2] or 0} ({type(layer).__name__})"
    name = node.target if isinstance(node.target, str) else node.target.__name__
    paths = [path.partition(".")[2] for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return f"the call of {name}" + "".join(f" in {path}" for path in paths[-1:] if path)


def _rewrite(plan: Plan, rewriter: Rewriter, fallback: bool) -> None:
    root, graph, reasons = plan.root, plan.graph, {}
    buffers = {name for name, _ in root.named_buffers()}
    of_buffers = {x for x in graph.find_nodes(op="get_attr") if x.target in buffers}
    for node in [node for node in graph.nodes if node.op.startswith("call")]:
        targets = [x for x in changed_in_place(root, node) if not rewriter.is_size(x)]
        if node.all_input_nodes and of_buffers.issuperset(node.all_input_nodes):
            of_buffers.add(node)
        try:
            with graph.inserting_before(node):
                result = rewriter.replacement(node)
                if targets and result is not targets[0]:
                    result = _in_place(plan, node, targets[0], result)
        except UnsupportedError as error:
            plan.left.append(result := node)
            if node in of_buffers and node.op != "call_module" and not fallback:
                what = _describe(root, node)
                warnings.warn(f"{what} reads only buffers, and is left to PyTorch", stacklevel=2)
            else:
                reasons[_describe(root, node)] = str(error)
        if result is node or result.target is operations.store:
            origins = {x for target in targets for x in plan.origins(target)}
            plan.changes_an_input |= any(x.op == "placeholder" for x in origins)
            if origins and all(x.meta.get("is_constant") for x in origins):
                raise UntraceableError("it changes in place a tensor that it made of constants")
        if result is not node:
            of_buffers |= {result} if node in of_buffers else set()
            node.replace_all_uses_with(result)
            graph.erase_node(node)
    unsupported(reasons, fallback)


def _in_place(plan: Plan, node: fx.Node, target: fx.Node, result: fx.Node) -> fx.Node:
    if "residual" in result.kwargs:
        result.update_kwarg("addition", operations.Addition(in_place=True))
    earlier = (user for user in target.users if user < node)
    if plan.is_ptx(target) and all(map(plan.is_ptx, earlier)):
        target.replace_all_uses_with(result, lambda user: user > node)
        return result
    return plan.graph.call_function(operations.store, (target, result))


def _fuse(plan: Plan) -> None:
    """Moves each batch norm, addition and ReLU into the kernel before it, where it can go."""
    for node in list(plan.graph.nodes):
        if node.target is not operations.elementwise:
            continue
        ending = {name: x for name, x in node.kwargs.items() if name != "input"}
        options: list[Any] = [(node.kwargs["input"], ending)]
        if "residual" in ending:
            how: Any = ending.get("addition", operations.PLAIN)
            flipped = {
                "residual": node.kwargs["input"],
                "addition": how._replace(residual_first=True),
            }
            options.append((ending["residual"], flipped))
        for source, added in options:
            if _can_take(plan, source, added) and not _writes_between(plan, source, node):
                with plan.graph.inserting_before(node):
                    fused = plan.graph.create_node(
                        source.op, source.target, (), source.kwargs | added
                    )
                node.replace_all_uses_with(fused)
                for replaced in (node, source):
                    plan.graph.erase_node(replaced)
                break


def _can_take(plan: Plan, source: fx.Node, added: dict[str, Any]) -> bool:
    if len(source.users) > 1 or added.get("residual") is source:
        return False
    if source.target is operations.linear:
        return list(added) == ["relu"]
    if not (plan.is_conv(source) or source.target is operations.elementwise):
        return False
    return not any(name in source.kwargs for name in _STAGES[_STAGES.index(next(iter(added))) :])


def _writes_between(plan: Plan, first: fx.Node, last: fx.Node) -> bool:
    """The fused kernel reads its inputs later, so they must not have changed."""
    while (first := first.next) is not last:
        if first.target is operations.store or first in plan.left:
            return True
    return False
