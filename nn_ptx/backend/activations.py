"""Asks the agent which activations a training step saves, and tells the partitioner."""

import math

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from ...compiler.fusion.choices import Activation
from ...compiler.scheduling.rule import Rule
from .recomputing import forward_nodes
from .tracing.nodes import has_tag, with_views


def _bytes(node: Node) -> int:
    value = node.meta.get("val")
    if not isinstance(value, Tensor):
        return 0
    sizes = (size if isinstance(size, int) else size.node.hint or 1 for size in value.shape)
    return math.prod(sizes) * value.element_size()


def _is_elementwise(node: Node) -> bool:
    is_map = has_tag(node, torch.Tag.pointwise) or node.target is torch.ops.aten._to_copy.default
    return is_map and not has_tag(node, torch.Tag.nondeterministic_seeded)


def ask_about_activations(module: GraphModule, agent: Rule) -> None:
    """Of the joint graph. What a checkpoint has settled stays so."""
    backward = set(module.graph.nodes) - forward_nodes(module) - {module.graph.output_node()}
    for node in module.graph.nodes:
        if node in backward or not _is_elementwise(node) or not _bytes(node):
            continue
        aliases = list(with_views(node))
        is_needed = any(user in backward for alias in aliases for user in alias.users)
        if not is_needed or any("recompute" in alias.meta for alias in aliases):
            continue
        read = sum(map(_bytes, node.all_input_nodes))
        answer = agent.saves(Activation(node.target.overloadpacket.__name__, _bytes(node), read))
        if answer:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        elif answer is not None:
            for alias in (alias for alias in aliases if alias not in backward):
                alias.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}
