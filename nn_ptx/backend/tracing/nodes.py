"""What an FX node does, and which other nodes share its memory."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg


def inserted(after: Node, op: Any, *arguments: Any, **keywords: Any) -> Node:
    """A new call, with a fake result."""
    with after.graph.inserting_after(after):
        node = after.graph.call_function(op, arguments, keywords)
    values: Any = map_arg(arguments, lambda given: given.meta["val"])
    with node.all_input_nodes[0].meta["val"].fake_mode:
        node.meta = {"val": op(*values, **keywords)}
    return node


def has_tag(node: Node, tag: torch.Tag) -> bool:
    return tag in getattr(node.target, "tags", ())


def is_view(node: Node) -> bool:
    is_unsafe = node.target is torch.ops.aten._unsafe_view.default
    return is_unsafe or getattr(node.target, "is_view", False)


def shares_memory(node: Any) -> bool:
    """With its first argument. A part of a split does so too."""
    return shares_memory(node.args[0]) if node.target is operator.getitem else is_view(node)


def views_behind(node: Any, others: Any = ()) -> list[Node]:
    """From the node that owns the storage to this one, through views and some other operators."""
    chain = [node]
    while shares_memory(chain[-1]) or chain[-1].target in others:
        chain.append(chain[-1].args[0])
    return chain[::-1]


def with_views(node: Node) -> Iterator[Node]:
    yield node
    for user in filter(shares_memory, node.users):
        yield from with_views(user)


def times_returned(node: Node) -> int:
    """How often the graph returns it, itself or as a view."""
    results: Any = node.graph.output_node().args[0]
    return sum(map(results.count, with_views(node)))
