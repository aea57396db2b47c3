"""How the tensors between a step's two passes lie in memory. Nobody else sees them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ...compiler.fusion.layouts import padded_length
from ...compiler.fusion.slices import LEAST_SLICES, MOST_SLICES
from ...compiler.graph.indices import dense_strides
from .tracing.nodes import inserted, times_returned, views_behind, with_views

aten = torch.ops.aten
_TYPES = torch.float16, torch.bfloat16, torch.float32
_WRITES = aten.copy_.default, aten.set_.source_Tensor
_SMALL_BYTES = 64 << 10


def _value(node: Node) -> Any:
    return node.meta["val"]


def _order(node: Node) -> list[int]:
    """Its axes, from the slowest to the fastest."""
    return sorted(range(_value(node).ndim), key=lambda axis: -_value(node).stride(axis))


def _dense_copy(source: Node) -> Node:
    """Views count on dense strides. No kernel ever stores this copy."""
    return inserted(source, aten.clone.default, source, memory_format=torch.contiguous_format)


def _padded_strides(node: Node) -> tuple[int, ...] | None:
    """For a matmul's result whose rows do not start at multiples of 16 bytes."""
    value, source = _value(node), node
    while source.target in (aten.view.default, aten._unsafe_view.default):
        source = source.all_input_nodes[0]  # Sizes that vary come after it.
        if len(source.users) > 1:
            return None
    if source.target not in (aten.mm.default, aten.addmm.default) or value.ndim < 2:
        return None
    *outer, length = value.shape
    pitch = padded_length(length, value.element_size())
    has_its_rows = length == _value(source).shape[-1] and value.is_contiguous()
    return dense_strides((*outer, pitch)) if has_its_rows and pitch > length else None


def _pad_rows(output: Node, node: Node, saved: Node, strides: Sequence[int]) -> None:
    """TMA can then store logits, and their gradient can overwrite them for its matmuls."""
    padded = inserted(node, torch.ops.prims.copy_strided.default, node, strides)
    output.replace_input_with(node, padded)
    node.replace_all_uses_with(_dense_copy(padded), lambda user: user is not padded)
    saved.meta = saved.meta | padded.meta
    copy = _dense_copy(saved)
    saved.replace_all_uses_with(copy, lambda user: user is not copy)


def _is_small(node: Node) -> bool:
    """It must also be dense, and keep the one after it aligned."""
    value = _value(node)
    size = value.numel() * value.element_size()
    is_dense = value.permute(_order(node)).is_contiguous()
    return 0 < size <= _SMALL_BYTES and not size % 16 and is_dense


def _shows_storage(node: Node) -> bool:
    """`as_strided` counts its offset from the start of a storage, which a view shares."""
    return any("as_strided" in str(user.target) for view in with_views(node) for user in view.users)


def _flattened(after: Node, node: Node) -> Node:
    """In the order of its memory."""
    permuted = inserted(after, aten.permute.default, node, _order(node))
    return inserted(permuted, aten.view.default, permuted, [-1])


def _bundle(output: Node, nodes: Sequence[Node], saved: Sequence[Node]) -> None:
    """Each tensor takes the host some microseconds in each step, however small it is."""
    parts = [_flattened(output.prev, node) for node in nodes]
    whole = inserted(output.prev, aten.cat.default, parts)
    results: Any = output.args[0]
    kept = (whole if node is nodes[0] else node for node in results if node not in nodes[1:])
    output.args = (tuple(kept),)
    graph, start = saved[0].graph, 0
    with graph.inserting_before(saved[0]):
        given = graph.placeholder(f"{saved[0].name}_bundle")
    given.meta = dict(whole.meta)
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    for old in saved:
        value, order = _value(old), _order(old)
        part = inserted(first_call.prev, aten.slice.Tensor, given, 0, start, start + value.numel())
        part = inserted(part, aten.view.default, part, [value.shape[axis] for axis in order])
        back = list(map(order.index, range(value.ndim)))
        old.replace_all_uses_with(inserted(part, aten.permute.default, part, back))
        graph.erase_node(old)
        start += value.numel()


def _is_private(node: Node) -> bool:
    """Whether it has fixed sizes, and memory of its own that only the backward pass gets."""
    value = node.meta.get("val")
    is_plain = isinstance(value, Tensor) and value.layout is torch.strided and value.dtype in _TYPES
    # AOTAutograd counts the tensors whose versions it does not check, so those must stay apart.
    if not is_plain or node.meta.get("saved_tensor_with_no_vc_check"):
        return False
    if not all(type(size) is int for size in (*_value(node).shape, *_value(node).stride())):
        return False
    owner = views_behind(node)[0]
    return owner.op == "call_function" and times_returned(owner) == 1


def lay_out_saved_tensors(
    forward: GraphModule, backward: GraphModule, num_user_outputs: int
) -> None:
    """Pads the ragged rows of a matmul's result, and puts small tensors together."""
    output = forward.graph.output_node()
    results: Any = output.args[0]
    inputs = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    small = defaultdict[Any, list[Node]](list)
    for node in [node for node in results[num_user_outputs:] if _is_private(node)]:
        if strides := _padded_strides(node):
            _pad_rows(output, node, inputs[node.name], strides)
        elif _is_small(node) and not _shows_storage(inputs[node.name]):
            small[_value(node).dtype, _value(node).device].append(node)
    for nodes in small.values():
        for first in range(0, len(nodes) - LEAST_SLICES + 1, MOST_SLICES):
            own = nodes[first : first + MOST_SLICES]
            _bundle(output, own, [inputs[node.name] for node in own])


def _writes(module: GraphModule) -> dict[Node, Node]:
    """For each input that is overwritten, the node that does so at the graph's end."""
    writes = (node for node in module.graph.nodes if node.target in _WRITES)
    return {write.all_input_nodes[0]: write for write in writes}


def save_old_values(forward: GraphModule, backward: GraphModule, num_user_outputs: int) -> None:
    """The partitioner may save an input that the forward pass goes on to overwrite."""
    output, writes = forward.graph.output_node(), _writes(forward)
    results: Any = output.args[0]
    destinations = {node.name for node in _writes(backward)}
    saved = list(results[num_user_outputs:])
    for number, node in enumerate(saved):
        if (write := writes.get(views_behind(node)[0])) and node.name not in destinations:
            saved[number] = inserted(write.prev, aten.clone.default, node)
    output.args = ((*results[:num_user_outputs], *saved),)
