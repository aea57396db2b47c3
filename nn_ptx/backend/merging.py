"""Which equal values of a training step become one, and which must stay apart."""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .operations import NAMESPACES
from .tracing.nodes import has_tag, inserted, views_behind

aten = torch.ops.aten


def _is_repeatable(node: Node) -> bool:
    """Whether the same arguments give the same result. Another library's operator may draw."""
    if node.op != "call_function" or node.is_impure():
        return False
    is_known = getattr(node.target, "namespace", "aten") in NAMESPACES
    is_random = has_tag(node, torch.Tag.nondeterministic_seeded)
    return is_known and not is_random and "empty" not in str(node.target)


def merge_equal_nodes(module: GraphModule) -> None:
    """PyTorch's own pass would merge two calls of `randn_like`, and take -0.0 for 0.0."""
    graph, firsts = module.graph, dict[Any, Node]()
    graph.eliminate_dead_code()
    returned = {views_behind(node)[0] for node in graph.output_node().all_input_nodes}
    returned |= {node.all_input_nodes[0] for node in returned if node.target is operator.getitem}
    for node in [node for node in graph.nodes if _is_repeatable(node)]:
        if views_behind(node)[0] not in returned:
            first = firsts.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def _collide(first: Tensor, second: Tensor) -> bool:
    """Whether two views of one storage are dense, and may overlap."""
    orders = (first, second), (second, first)
    gaps = (x.storage_offset() + x.numel() <= y.storage_offset() for x, y in orders)
    return not any(map(statically_known_true, gaps)) and all(map(is_dense, (first, second)))


def separate_gradients(backward: GraphModule) -> None:
    """Autograd keeps a dense gradient as `.grad`, unless it sees that another shares its memory.

    It sees that only where the two are the same tensor.
    """
    output, sharing = backward.graph.output_node(), defaultdict[Node, list[Node]](list)
    gradients = list[Any](output.args[0])  # pyright: ignore[reportArgumentType]
    for number, node in enumerate(gradients):
        if not (isinstance(node, Node) and isinstance(node.meta.get("val"), Tensor)):
            continue
        owner = views_behind(node)[0]
        others = (other for other in sharing[owner] if not (other is node is owner))
        if any(_collide(node.meta["val"], other.meta["val"]) for other in others):
            gradients[number] = inserted(output.prev, aten.clone.default, node)
        else:
            sharing[owner].append(node)
    output.args = (tuple(gradients),)
